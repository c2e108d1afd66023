"""Reading the user's own data in the app, and showing how it was read before anything long starts."""

from functools import partial
from importlib.resources import files as packaged
from typing import Any

import pandas as pd
import streamlit as st

from lesion.core.data import sources
from lesion.core.data.reading import cells
from lesion.core.data.reading.decoding import ENCODINGS, MAX_BYTES, MAX_ROWS
from lesion.core.data.reading.layouts import PAIRS, WORDS, Layout, MissingColumns
from lesion.core.data.reading.rows import FaultyRows, Rows
from lesion.core.data.templates import slots
from lesion.core.errors import LesionError
from lesion.core.methods.metrics import metric_of
from lesion.core.requests.request import Request
from lesion.core.stages.sentences import counted
from lesion.core.tasks.pairs.reading import pair_data
from lesion.core.tasks.registry import finding_stages
from lesion.core.tasks.typos.reading import typo_data
from lesion.ui import navigation, sidebar, work
from lesion.ui.panels import steering
from lesion.ui.panels.results import Results
from lesion.ui.state import choices, session
from lesion.ui.state.fields import Form
from lesion.ui.state.tasks import holds_out
from lesion.ui.state.view import Upload, View
from lesion.ui.widgets import controls, text

_SOURCES = {"pairs": "Pairs file", "template": "Template", "words": "For typos", "texts": "Two sets of texts"}
_EXAMPLES = {"pairs": "pairs.csv", "template": "template.toml", "words": "words.csv"}
_ABOUT = {
    "pairs": "Columns `prompt`, `counterfactual`, `answer` and, for a difference, `wrong_answer`. An answer may "
    "be a list, of which any member counts.",
    "template": "A prompt, a counterfactual and an answer with `{slots}`, and the values of each slot.",
    "words": "Columns `word` and `definition`; or any `prompt` and `answer`, with your own "
    "`misspelt` prompts if you like.",
}
_SHOWN = 1000  # rows


def _example(source: str) -> bytes:
    return packaged("lesion.core.data").joinpath("examples", _EXAMPLES[source]).read_bytes()


def _template(view: View) -> str:
    return _example("template").decode() if view.template is None else view.template


def _layout(view: View) -> Layout:
    if view.source == "words":
        return WORDS
    needs = metric_of(choices.spelt_out(view).settings.get("metric", "logprob")).needs
    return PAIRS.allowing("answer") if needs == "nothing" else PAIRS


@st.cache_resource(show_spinner="Reading the file", max_entries=4)
def _parsed(_upload: Upload, _layout: Layout, key: object, seed: int, hold_out: bool) -> Rows | LesionError:
    options: dict[str, Any] = {
        "encoding": _upload.encoding,
        "lists_as_text": _upload.lists_as_text,
        "pair_rows": _upload.pair_rows,
    }
    try:
        if _layout == WORDS:
            return sources.load_for_typos(_upload.data, columns=dict(_upload.columns), seed=seed, **options)
        return sources.load(
            _upload.data, _layout, columns=dict(_upload.columns), seed=seed, hold_out=hold_out, **options
        )
    except LesionError as error:
        return error


@st.cache_resource(show_spinner=False, max_entries=4)
def _expanded(template: str, count: int, seed: int, hold_out: bool) -> Rows | LesionError:
    try:
        return slots.expand(template.encode(), count, seed, hold_out=hold_out)
    except LesionError as error:
        return error


def _read(view: View) -> Rows | LesionError | None:
    """The rows, or why they cannot be read; `None` without a file."""
    chosen, upload = choices.spelt_out(view).settings, view.uploads.get(view.source)
    seed = chosen.get("seed", 0)

    def read(hold_out: bool) -> Rows | LesionError | None:
        if view.source == "template":
            return _expanded(_template(view), view.count, seed, hold_out)
        layout = _layout(view)
        return upload and _parsed(
            upload, layout, (hash(upload), layout.name, layout.optional), seed, hold_out
        )

    found = read(False)
    # Counterfactuals that Lesion draws must come from their own half, if there are to be halves.
    drawn = view.source == "template" or (upload is not None and upload.pair_rows)
    if drawn and isinstance(found, Rows) and holds_out(len(found.rows), chosen):
        return read(True)
    return found


def form_of(view: View) -> Form:
    if view.source == "texts":
        return Form("direction")
    found, size = _read(view), choices.spelt_out(view).size
    study, data_of = ("typos", typo_data) if view.source == "words" else ("pairs", pair_data)
    data = {}
    if isinstance(found, Rows):
        data = data_of(found)
        data["source"] = view.uploads[view.source].name if view.source in view.uploads else "your template"
    return choices.form_for(study, size, data)


def _with_upload(view: View, upload: Upload | None) -> View:
    others = {source: kept for source, kept in view.uploads.items() if source != view.source}
    if upload is None:
        return view.replace(uploads=others, file="")
    return view.replace(uploads=others | {view.source: upload}, file=upload.name[:200])


def _reading(option: str, view: View, value: Any) -> View:
    return _with_upload(view, view.uploads[view.source]._replace(**{option: value}))


def _naming(column: str, view: View, name: str) -> View:
    return _reading(
        "columns", view, tuple((dict(view.uploads[view.source].columns) | {column: name}).items())
    )


def _picker(upload: Upload, layout: Layout, found: Rows | LesionError) -> None:
    """Which column is which, and the other choices that reading made."""
    if isinstance(found, Rows | MissingColumns | FaultyRows):
        names = {"": "none"} | {name: name for name in found.header}
        taken = {**found.columns, **dict(upload.columns)}
        for place, column in zip(st.columns(len(layout.columns)), layout.columns, strict=True):
            with place:
                label = f"Column for {column.replace('_', ' ')}"
                controls.select(
                    label, f"column-{column}", names, taken.get(column, ""), partial(_naming, column)
                )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        guessed = found.encoding if isinstance(found, Rows) else None
        if upload.encoding or guessed or not isinstance(found, Rows):
            encodings = {
                None: f"guessed: {ENCODINGS.get(guessed, guessed)}" if guessed else "guessed"
            } | ENCODINGS
            if upload.encoding:
                encodings[None] = "guessed"
            controls.select(
                "Encoding", "encoding", encodings, upload.encoding, partial(_reading, "encoding"), width=340
            )
        if "counterfactual" in layout.columns:
            help = (
                "Give a row without a counterfactual the prompt of another row that has a different answer."
            )
            controls.check(
                "Pair the rows", "pair-rows", upload.pair_rows, partial(_reading, "pair_rows"), help=help
            )
            help = "Read an answer such as ['a', 'b'] as that text, and not as a set of answers."
            then = partial(_reading, "lists_as_text")
            controls.check("Keep lists as text", "lists-as-text", upload.lists_as_text, then, help=help)


def _file(view: View, found: Rows | LesionError | None) -> None:
    upload = view.uploads.get(view.source)
    if upload is None or found is None:
        if view.file and not view.uploads:
            lost = f"An upload lasts only until the page is reloaded, so choose {view.file} again."
            st.info(text.plain(f"{lost} Any run that you made of it is on the Runs page."))
        controls.upload(
            "CSV, TSV, JSON, JSON Lines, Parquet or xlsx",
            "upload",
            lambda view, file: _with_upload(view, Upload(file.name, file.getvalue())),
            max_upload_size=MAX_BYTES // 10**6,
        )
        example = Upload(_EXAMPLES[view.source], _example(view.source))
        controls.button("Try the example", lambda view: _with_upload(view, example), type="tertiary")
        return
    with st.container(horizontal=True, vertical_alignment="center", border=True):
        st.markdown(
            f":material/description: **{text.plain(upload.name)}**, {len(upload.data) / 1000:,.1f} kB"
        )
        controls.button("Use another file", lambda view: _with_upload(view, None), type="tertiary")
    _picker(upload, found.layout if isinstance(found, Rows) else _layout(view), found)


def _table(table: pd.DataFrame, **style: Any) -> None:
    st.dataframe(table, height=min(220, 38 + 35 * len(table)), **style)


def source() -> bool:
    """Take a file or a template, and show what was read from it. True if there are rows."""
    view = session.view()
    if controls.segments("Kind of data", "source", _SOURCES, view.source) == "texts":
        steering.own_data()
        return False
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(_ABOUT[view.source])
        example, name = _example(view.source), _EXAMPLES[view.source]
        st.download_button("Download an example", example, name, on_click="ignore", type="tertiary")
    found = _read(view)
    if view.source == "template":
        controls.area("Template", "template", _template(view), height=260)
        controls.number("Pairs to draw", "count", view.count, 1, MAX_ROWS, width=200)
    else:
        _file(view, found)
    if isinstance(found, LesionError):
        st.error(text.said(found.sentence if isinstance(found, MissingColumns) else str(found)))
    if not isinstance(found, Rows):
        return False
    st.header(f"{counted(len(found.rows), 'row')} were read" if len(found.rows) > 1 else "1 row was read")
    for note in found.notes:
        st.caption(text.said(note))
    rows = [[cells.shown(cell) for cell in row] for row in found.rows[:_SHOWN]]
    _table(pd.DataFrame(rows, pd.Index(found.lines[:_SHOWN], name="row"), list(found.layout.columns)))
    return True


def options() -> Request:
    """The settings that bear on how the rows are read. The sidebar has the rest."""
    view = session.view()
    form = form_of(view)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        for name in ("metric", "hold_out", "only_correct", "add_spaces", "keep_copies", "chat"):
            if name in form.options:
                sidebar.setting(form, name, "own", **({"width": 180} if name == "metric" else {}))
    settings = form.settings(choices.spelt_out(view).settings)
    needs_wrong = settings.metric_name and metric_of(settings.metric_name).needs == "wrong answer"
    if needs_wrong and (bare := sum(row[3] == "" for row in settings.given_rows)):
        raise LesionError(
            f"The metric {settings.metric_name} needs a wrong answer in every row, and {bare:,} of "
            f"{counted(len(settings.given_rows), 'row')} have none. Add them, or choose the metric logprob."
        )
    return Request(settings, choices.spec_of(view))


def tokens(request: Request) -> None:
    """The first rows as this model's tokens, and how many of them it answers."""

    def compute(model: Any) -> Any:
        from lesion.core.inspect.preview import preview

        return preview(model, request.settings), model.tokens.has_template

    st.header("How does the model read them?")
    if not work.may_load(request.spec, "Check with the model"):
        return
    if (found := work.result("own", request.spec, request.settings, compute)) is None:
        return
    table, has_template = found
    text.finding(f"The model gets {table['correct'].sum()} of the first {counted(len(table), 'row')} right.")
    if has_template and not request.settings.chat:
        st.caption("This model has a chat template. Turn Chat on to put each prompt to it as a message.")
    _table(table, hide_index=True)


def run(request: Request) -> None:
    testing = bool(request.settings.units)  # units that the user brought are tested, and need not be found
    page = navigation.PAGES["Test" if testing else "Find"]
    results = Results(request, ["set"] if testing else finding_stages(request.settings))
    st.header(page.title)
    tab = session.session()

    def follow(view: View) -> View:
        tab.started = request
        return choices.spelt_out(view).with_task(request.settings.study)

    results.heading("Run", follow)
    if results.run is not None and results.answer(results.main) and results.has(results.main):
        controls.button(
            "Open the results",
            session.going(page.name, partial(choices.on_rows_of, results.run)),
            type="primary",
        )
