"""A habit of replies in the app: its prompts on Own data, and its replies with their matches marked."""

from collections.abc import Mapping
from functools import partial
from html import escape
from typing import Any

import streamlit as st

from lesion.core.data.reading import texts
from lesion.core.data.reading.cells import visible
from lesion.core.data.reading.decoding import MAX_BYTES
from lesion.core.data.reading.texts import NamedBytes
from lesion.core.methods.habit_matching import LOOP, Span
from lesion.core.requests.request import Request
from lesion.core.runs.store import is_example
from lesion.core.stages.sentences import counted
from lesion.core.tasks.replies import reading
from lesion.core.tasks.replies.prompts import some_replies, too_rare
from lesion.core.tasks.replies.verdict import FAULTS
from lesion.ui import sidebar
from lesion.ui.panels import offers
from lesion.ui.panels.results import Results
from lesion.ui.state import choices, resources, session
from lesion.ui.state.fields import Form
from lesion.ui.state.view import Upload, View
from lesion.ui.widgets import controls, text

_STUDY, _SLOT = "replies", "habit"
_WAYS = {"words": "By words", "match": "By a pattern", "loops": "It loops"}
_BOXES = {
    "words": (
        "Words of the habit",
        "sorry, apolog*",
        "Whole words or phrases, in any case, with commas between them. A \\* stands for any letters.",
    ),
    "match": (
        "Pattern",
        r"^\d+\.",
        "A regular expression. In it, ^ and \\$ are the start and the end of a line.",
    ),
}
_FAULTS = {
    "empty": "It is empty.",
    "looping": "It loops.",
    "stunted": "It stops far too early.",
    "garbled": "It is garbled.",
}
#: How many pairs of replies are shown at once, and how many on request.
_FIRST, _MOST = 3, 200


def marked(reply: str, span: Span | None, more: str = "") -> str:
    """Return HTML for a reply with its match marked."""
    start, end = span or (0, 0)
    before, match, after = (escape(visible(part)) for part in (reply[:start], reply[start:end], reply[end:]))
    return f'<p class="reply">{before}{f"<mark>{match}</mark>" if match else ""}{after}{more}</p>'


def _stored(row: Mapping[Any, Any], cut_off: bool) -> str:
    return marked(row["text"], (row["start"], row["end"]) if row["matched"] else None, "…" if cut_off else "")


def _table(titles: list[str], rows: list[tuple[str, list[str]]]) -> None:
    """Draw replies in columns, with each row's prompt above them."""
    head = "".join(f"<th>{escape(title)}</th>" for title in titles)
    body = "".join(
        f'<tr><th colspan="{len(cells)}">{escape(visible(prompt[:300]))}</th></tr>'
        f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for prompt, cells in rows
    )
    st.html(f'<table class="replies habit"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>')


def side_by_side(results: Results) -> None:
    """Draw the replies to the held-out prompts, intact and changed. The first are shown, and none is picked."""
    replies, rates = results.tables["replies"], results.tables["rates"]
    units = counted(int(rates["k"].max()), dict(results.settings)["unit_kind"])
    titles = {"intact": "Intact", "top": f"{units} off", "instruction": "The instruction alone"}
    whole = replies[replies["choice"].isin(titles)]

    def cell(row: Mapping[Any, Any]) -> str:
        wider = ["It matches the wider pattern."] if row["also"] is True and not row["matched"] else []
        said = " ".join([*wider, *(_FAULTS[fault] for fault in FAULTS if row[fault])])
        return _stored(row, row["cut_off"]) + (f"<small><b>{said}</b></small>" if said else "")

    rows = [
        (own["prompt"].iloc[0], list(map(cell, own.to_dict("records"))))
        for _, own in whole[whole["sample"].isin(whole["sample"].unique()[:_MOST])].groupby(
            "sample", sort=False
        )
    ]
    shown = [titles[choice] for choice in whole["choice"].unique()]
    st.subheader("The replies, side by side")
    _table(shown, rows[:_FIRST])
    st.caption(
        "These are the first held-out prompts. A reply's first match is marked, and … means that it was cut off."
    )
    fold = st.expander(
        f"The next {counted(len(rows[_FIRST:]), 'prompt')}", key="fold-replies", on_change="rerun"
    )
    if fold.open:
        with fold:
            _table(shown, rows[_FIRST:])


def _example(name: str, view: View) -> View:
    file, given = reading.EXAMPLES[name]
    way = next(way for way in _WAYS if way in given)
    view = choices.spelt_out(view).with_model(reading.EXAMPLE_MODEL)
    view = view.with_upload(_SLOT, Upload(*texts.example_set(file))).replace(told_by=way, habit=given[way])
    session.session().tell(
        f"The example is for {reading.EXAMPLE_MODEL.partition('/')[2]}, so that model is chosen."
    )
    return view.replace(settings={"chat": True} | {name: given[name] for name in given if name != way})


def _file(view: View) -> Upload | None:
    if upload := view.uploads.get(_SLOT):
        with st.container(horizontal=True, vertical_alignment="center", border=True):
            st.markdown(f":material/description: **{text.plain(upload.name)}**")
            controls.button("Use another file", lambda view: view.with_upload(_SLOT, None), type="tertiary")
        return upload
    controls.upload(
        "Prompts, one on each line or in a table",
        "upload-habit",
        lambda view, file: view.with_upload(_SLOT, Upload(file.name, file.getvalue())),
        max_upload_size=MAX_BYTES // 10**6,
    )
    with st.container(horizontal=True):
        for name in reading.EXAMPLES:
            controls.button(f"Try {name}", partial(_example, name), type="tertiary")
        for run in (run for run in resources.runs() if is_example(run) and "rates" in run):
            opening = session.going("Test", partial(choices.open_run, run))
            controls.button("See the stored example", opening, type="tertiary")
    return None


@st.cache_resource(show_spinner="Reading the prompts", max_entries=4)
def _read(upload: Upload) -> dict[str, Any]:
    return reading.read_prompts(NamedBytes(*upload[:2]), dict(upload.columns))


@st.cache_resource(show_spinner=False, max_entries=4)
def _columns(upload: Upload) -> tuple[str, ...]:
    return texts.column_choices(NamedBytes(*upload[:2]), False).columns


def _with_column(view: View, name: str) -> View:
    columns = (("text", name), ("prompt", "")) if name else ()
    return view.with_upload(_SLOT, view.uploads[_SLOT]._replace(columns=columns))


def _prompts(upload: Upload) -> dict[str, Any]:
    if len(columns := _columns(upload)) > 1:
        options, chosen = (
            {"": "guessed"} | {name: name for name in columns},
            dict(upload.columns).get("text", ""),
        )
        controls.select("Column for the prompts", "column-habit", options, chosen, _with_column, width=280)
    data = _read(upload)
    first = f"The first is “{data['prompts'][0]:.200}”"
    st.caption(
        text.said(
            " ".join([f"The file has {counted(len(data['prompts']), 'prompt')}.", *data["reading"], first])
        )
    )
    return data


def _habit(view: View) -> dict[str, Any]:
    """Take the way to tell the habit. Return it as a setting, or nothing if it has not been typed yet."""
    with st.container(horizontal=True, vertical_alignment="bottom"):
        way = controls.segments("How to tell the habit", "told_by", _WAYS, view.told_by)
        if way in _BOXES:
            label, such, help = _BOXES[way]
            controls.text(label, "habit", view.habit, placeholder=such, help=help)
        sidebar.setting(Form(_STUDY), "chat", "own")
    if way not in _BOXES:
        st.caption(f"A reply loops if {LOOP} characters in a row have come before in it.")
        return {way: True}
    return {way: view.habit} if view.habit.strip() else {}


def _offer(request: Request) -> None:
    """Offer the short look at the replies first, and the long search only once that shows enough of the habit."""
    preview = Results(request, ("samples",), examples=False)
    if not preview.has("samples"):
        offers.whole(preview, "Write the replies, and mark the habit")
        return
    preview.answer("samples")
    samples = preview.tables["samples"]
    rows = some_replies(samples, 3).to_dict("records")
    for place, row in zip(st.columns(len(rows), border=True), rows, strict=True):
        place.html(
            f'<div class="habit"><b>{escape(visible(row["prompt"][:300]))}</b>{_stored(row, not row["finished"])}</div>'
        )
    if too_rare(samples):
        return
    results = Results(request, ("growth", "rates"), examples=False)
    if not results.has("rates"):
        with st.container(horizontal=True):
            sidebar.setting(Form(_STUDY), "also", "own")
            if request.settings.chat:
                sidebar.setting(Form(_STUDY), "instruction", "own")
    if not results.has("rates") or results.running:
        offers.whole(results, "Find the units, and test them")
    for note in results.record["notes"].get("growth", []):
        st.info(text.said(note))
    if results.run is not None and (found := results.finding("rates")):
        text.finding(found.partition("\n")[0])
        opening = session.going("Find", partial(choices.open_run, results.run))
        controls.button("Open the results", opening, type="primary")


def own_data() -> None:
    """Take prompts and a way to tell the habit, show it in the replies, and offer to take it out."""
    view = choices.shown()
    st.caption(
        "For a complaint such as “it always answers with a list”. Give prompts that bring the habit out, and say how "
        "to tell it. Lesion finds the neurons behind it, and tests whether switching them off takes it out."
    )
    if not (upload := _file(view)):
        return
    data = _prompts(upload)
    if not (habit := _habit(view)):
        st.info("Now type the words, or the pattern, by which a reply with the habit can be told.")
        return
    _offer(Request(Form(_STUDY, data=data | habit).settings(view.settings), choices.spec_of(view)))
