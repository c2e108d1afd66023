"""Reading the user's own data in the app, and showing how it was read before anything long starts."""

from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from lesion.core.data.reading import cells
from lesion.core.data.reading.decoding import ENCODINGS, MAX_BYTES, MAX_ROWS
from lesion.core.data.reading.layouts import Layout, MissingColumns
from lesion.core.data.reading.rows import FaultyRows, Rows
from lesion.core.errors import LesionError
from lesion.core.methods.metrics import metric_of
from lesion.core.requests.request import Request
from lesion.core.runs.run import Run
from lesion.core.stages.sentences import counted
from lesion.core.tasks.registry import TASKS, finding_stages
from lesion.ui import navigation, sidebar, work
from lesion.ui.panels import ablations, habits, set_test, steering
from lesion.ui.panels.results import Results
from lesion.ui.state import choices, own_rows, resources, session, typed_prompts
from lesion.ui.state.fields import Form
from lesion.ui.state.own_rows import SOURCES
from lesion.ui.state.view import Upload, View
from lesion.ui.widgets import controls, text

_SHOWN = 1000  # rows


def form_of(view: View) -> Form:
    if choices.other_rows(view):
        return choices.form_of(view)
    view = choices.spelt_out(view)
    return choices.form_for(SOURCES[view.source].study, view.size, own_rows.read(view).data)


def _with_upload(view: View, upload: Upload | None) -> View:
    return choices.on_own_data(view.with_upload(view.source, upload))


def _with_template(view: View, text: str) -> View:
    return _with_upload(view, Upload("your template", text.encode(errors="replace")))


def _with_source(view: View, source: str) -> View:
    return choices.on_own_data(view.replace(source=source))


def _reading(option: str, view: View, value: Any) -> View:
    return _with_upload(view, view.uploads[view.source]._replace(**{option: value}))


def _naming(column: str, view: View, name: str) -> View:
    return _reading(
        "columns", view, tuple((dict(view.uploads[view.source].columns) | {column: name}).items())
    )


def _columns(layout: Layout) -> list[str]:
    """Return the columns that a layout uses. That of prompts has a counterfactual only so that pairs can be read."""
    return [name for name in layout.columns if name != "counterfactual" or name not in layout.optional]


def _picker(upload: Upload, layout: Layout, found: Rows | LesionError) -> None:
    """Which column is which, and the other choices that reading made."""
    if isinstance(found, Rows | MissingColumns | FaultyRows):
        names = {"": "none"} | {name: name for name in found.header}
        taken = {**found.columns, **dict(upload.columns)}
        for place, column in zip(st.columns(len(_columns(layout))), _columns(layout), strict=True):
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
        if "counterfactual" in _columns(layout):
            help = (
                "Give a row without a counterfactual the prompt of another row that has a different answer."
            )
            controls.check(
                "Pair the rows", "pair-rows", upload.pair_rows, partial(_reading, "pair_rows"), help=help
            )
        if layout.answers:
            help = "Read an answer such as ['a', 'b'] as that text, and not as a set of answers."
            then = partial(_reading, "lists_as_text")
            controls.check("Keep lists as text", "lists-as-text", upload.lists_as_text, then, help=help)


def _type(view: View, text: str) -> View:
    return _with_upload(view, typed_prompts.upload(text))


def _typed(upload: Upload | None) -> None:
    """Draw the box for prompts with answers."""
    controls.area(
        "One on each line: prompt => answer => wrong answer, which is optional",
        "typed-prompts",
        upload.data.decode() if upload else "",
        _type,
        placeholder="The capital of Australia is => Canberra => Sydney",
        help="The answer is what the model should say. Write ↵ for a new line within a prompt.",
        height=140,
    )
    if upload and all(len(row) == 3 for row in typed_prompts.rows(upload)):
        swapped = typed_prompts.as_lines((row[0], row[2], row[1]) for row in typed_prompts.rows(upload))
        controls.button(
            "Swap the answers and the wrong answers", partial(_type, text=swapped), type="tertiary"
        )


def _as_prompts(view: View) -> View:
    upload = view.uploads["pairs"]._replace(pair_rows=False)
    return _with_upload(view.with_upload("pairs", None).replace(source="prompts"), upload)


def _missing(found: MissingColumns) -> None:
    """Ask which column is which. The pickers above take the answer."""
    st.error(text.plain(found.question))
    if found.can_pair:
        st.caption(
            "If it has no counterfactuals, Pair the rows gives each row another's prompt. To test units that you have "
            "already chosen, none are needed."
        )
        controls.button("Use it as prompts with answers", _as_prompts)


def _file(view: View, found: Rows | LesionError | None) -> None:
    upload = view.uploads.get(view.source)
    if view.source == "prompts" and (upload is None or upload.name == typed_prompts.NAME):
        _typed(upload)
        if upload:
            return
    if upload is None or found is None:
        controls.upload(
            "CSV, TSV, JSON, JSON Lines, Parquet or xlsx",
            "upload",
            lambda view, file: _with_upload(view, Upload(file.name, file.getvalue())),
            max_upload_size=MAX_BYTES // 10**6,
        )
        example = own_rows.example(view.source)
        controls.button("Try the example", lambda view: _with_upload(view, example), type="tertiary")
        return
    with st.container(horizontal=True, vertical_alignment="center", border=True):
        st.markdown(
            f":material/description: **{text.plain(upload.name)}**, {len(upload.data) / 1000:,.1f} kB"
        )
        controls.button("Use another file", lambda view: _with_upload(view, None), type="tertiary")
    _picker(upload, found.layout if isinstance(found, Rows) else own_rows.layout_of(view), found)


def _table(table: pd.DataFrame, **style: Any) -> None:
    st.dataframe(table, height=min(220, 38 + 35 * len(table)), **style)


def _stored(run: Run) -> None:
    """Draw the rows that the other pages show, which came with a stored run and not from a file that is here."""

    def leave(view: View) -> View:
        view = choices.spelt_out(view)
        return choices.on_own_data(view.with_task(view.task))

    settings = resources.settings_of(run)
    with st.container(horizontal=True, vertical_alignment="center", border=True):
        st.markdown(f":material/description: The pages show the data of the run **{text.plain(run.title)}**")
        controls.button("Use other data", leave, type="primary")
    if (file := TASKS[run.study].rows_file) and settings.given_rows:
        rows = [[cells.shown(cell) for cell in row] for row in settings.given_rows[:_SHOWN]]
        layout = file.layout(settings)
        _table(pd.DataFrame(rows, columns=list(layout.columns))[_columns(layout)], hide_index=True)


def source() -> bool:
    """Take a file or a template, and show what was read from it. True if there are rows."""
    if (run := choices.other_rows(session.view())) is not None:
        _stored(run)
        return False
    view, titles = choices.shown(), {name: source.title for name, source in SOURCES.items()}
    chosen = controls.segments("Kind of data", "source", titles, view.source, _with_source)
    if own_panel := {"texts": steering.own_data, "habit": habits.own_data}.get(chosen):
        own_panel()
        return False
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(SOURCES[view.source].about)
        name, data, *_ = own_rows.example(view.source)
        st.download_button("Download an example", data, name, on_click="ignore", type="tertiary")
    found = own_rows.read(view).found
    if view.source == "template" and (template := own_rows.upload_of(view)):
        controls.area(
            "Template", "template", template.data.decode(errors="replace"), _with_template, height=260
        )
        controls.number("Pairs to draw", "count", view.count, 1, MAX_ROWS, width=200)
    else:
        _file(view, found)
    if found and view.settings.get("chat") and SOURCES[view.source].layout.answers:
        help = "The answer is scored after these words. Put a column's or a slot's name in braces to use its value."
        controls.text("The reply begins", "reply_start", view.reply_start, help=help)
    if isinstance(found, MissingColumns):
        _missing(found)
    elif isinstance(found, LesionError):
        st.error(text.said(str(found)))
    if not isinstance(found, Rows):
        return False
    st.header(f"{counted(len(found.rows), 'row')} were read" if len(found.rows) > 1 else "1 row was read")
    for note in found.notes:
        st.caption(text.said(note))
    rows = [[cells.shown(cell) for cell in row] for row in found.rows[:_SHOWN]]
    table = pd.DataFrame(rows, pd.Index(found.lines[:_SHOWN], name="row"), list(found.layout.columns))
    _table(table[_columns(found.layout)])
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
    right = int(table["correct"].sum())
    if len(table) == 1:
        text.finding(f"The model gets this row {'right' if right else 'wrong'}.")
    else:
        text.finding(f"The model gets {right} of the first {len(table)} rows right.")
    if has_template and not request.settings.chat:
        st.caption("This model has a chat template. Turn Chat on to put each prompt to it as a message.")
    _table(table, hide_index=True)


def _opening(results: Results, page: str, event: session.Event) -> None:
    if results.has(results.main):
        controls.button(f"Open the results on {page}", session.going(page, event), type="primary")


def run(request: Request) -> None:
    """Offer to test the units that the user brought, and to find the units that do the job."""
    if (tested := set_test.of_view(request, choices.on_own_data)) and tested.run is not None:
        _opening(tested, "Test", partial(choices.open_run, tested.run))
    if stages := finding_stages(request.settings):
        st.header(navigation.PAGES["Find"].title)
        results = Results(request, stages)
        results.heading("Run", choices.on_own_data)
        results.answer(results.main)
        _opening(results, "Find", choices.on_own_data)
    elif tested is None:
        st.info("Choose the units to test: cut them in the Playground, or click them on another task's Find.")
        ablations.by_name_and_scale()
