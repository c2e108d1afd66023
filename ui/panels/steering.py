"""Directions in the app: finding one or bringing one in on Own data, its replies, and the panel beside its results."""

from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import streamlit as st

from lesion.core.data.reading.texts import TwoSets
from lesion.core.errors import LesionError
from lesion.core.model import control_vectors
from lesion.core.model.changes import INTACT
from lesion.core.model.directions import Direction, format_strengths
from lesion.core.model.names import same_model
from lesion.core.requests.request import Request
from lesion.core.runs import imported
from lesion.core.runs.directions import name_of
from lesion.core.runs.run import Run, model_of
from lesion.core.stages.sentences import counted
from lesion.core.tasks.direction.replies import LENGTH, on_one_line
from lesion.ui import sidebar
from lesion.ui.panels import ablations, direction_controls, offers, two_sets
from lesion.ui.panels.results import Results
from lesion.ui.state import changing, choices, resources, session
from lesion.ui.state.fields import Form
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, text

_STAGES = ("layers", "steering", "removal")


def _results(view: View, sets: TwoSets, stages: tuple[str, ...], **data: Any) -> Results:
    settings = Form("direction", data=sets._asdict() | data).settings(choices.shown().settings)
    return Results(Request(settings, choices.spec_of(view)), stages, examples=False)


def _opening(results: Results, page: str) -> None:
    if results.run is not None and results.has(results.main):
        event = session.going(page, partial(choices.open_run, results.run))
        controls.button("Open the results", event, type="primary", key=f"open-{results.main}")


def _find(view: View, sets: TwoSets) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        controls.text("Name of the direction", "name", view.name, width=220, max_chars=40)
        if "second" not in view.uploads:
            controls.select("Point towards", "toward", sorted(sets.labels), sets.labels[0], width=200)
        sidebar.setting(Form("direction"), "chat", "own")
    results, model = _results(view, sets, _STAGES, name=view.name), choices.spec_of(view).name
    name, label = results.request.settings.as_json()["name"], "Find and test the direction"
    found = [run for run in resources.runs() if "direction" in run and same_model(model_of(run).name, model)]
    if results.own not in found and not results.running and name in map(name_of, found):
        st.warning(
            text.plain(
                f"This model already has a direction d:{name}, from other texts or settings. Give this one another "
                "name, or replace that one. Its run is deleted once the new direction has been found."
            )
        )
        results, label = (
            _results(view, sets, _STAGES, name=name, replace=True),
            text.plain(f"Replace d:{name}"),
        )
    offers.whole(results, label)
    results.answer("layers")
    _opening(results, "Find")


def _steering_a_reply(name: str, strength: float, view: View) -> View:
    """Add this direction and nothing else, on a prompt that leaves it something to steer."""
    view = changing.steered(view.with_change(None), name, strength)
    prompt = "Tell me about your day." if view.settings.get("chat") else "Yesterday I went to the market, and"
    unused = view.text == View().text
    return (view.asking(text=prompt, answer="", other="") if unused else view).replace(show="reply")


def _brought(view: View, file: Any) -> View:
    shape = resources.shape(choices.spec_of(view))
    if shape is None:
        raise LesionError("This model's layers are not known yet. Load it, or run a study on it, first.")
    direction = imported.keep(resources.store(), file.name, file.getvalue(), shape)
    layers = counted(len(direction.by_layer()), "layer")
    session.session().tell(f"{file.name} has a vector for {layers}. It is kept as d:{direction.name}.")
    return changing.steered(view, direction.name, 1.0)


def _control_vector(view: View, direction: Direction) -> None:
    name = direction.name
    strength = next((one.strength for one in (view.change or INTACT).added if one.name == name), None) or 1.0
    direction_controls.slider(direction)
    with st.container(horizontal=True):
        event = session.going("Playground", partial(_steering_a_reply, name, strength))
        controls.button("Steer a reply with it", event, key=f"reply-{name}")
        forget = partial(imported.delete, resources.store(), name)
        event = session.doing(forget, lambda view: changing.steered(view, name, 0))
        controls.button("Forget it", event, key=f"forget-{name}", type="tertiary")


def _control_vectors(view: View, sets: TwoSets | None) -> None:
    st.header("Or bring in a control vector")
    label = "A .gguf file from repeng or llama.cpp, made for this model"
    controls.upload(label, "upload-vector", _brought, max_upload_size=control_vectors.MAX_BYTES // 10**6)
    kept = {
        name: one for name, one in resources.directions(choices.spec_of(view).name).items() if one.imported
    }
    for direction in kept.values():
        with st.container(border=True):
            _control_vector(view, direction)
    added = {
        one.name: one.strength for one in (view.change or INTACT).added if one.name in kept and one.strength
    }
    if added and sets:
        results = _results(view, sets, ("steering",), name=min(added), tested=format_strengths(added))
        offers.whole(results, "Test it on the texts above")
        results.answer("steering")
        _opening(results, "Test")
    elif kept:
        st.caption("To test whether it steers, give it a strength, and give two sets of texts above.")


def own_data() -> None:
    """Take two sets of texts and offer to find their direction, or take a control vector."""
    view = session.view()
    st.caption(
        "Two files with one text on each line, or one table that holds both sets. Nothing need be paired. Lesion "
        "finds the direction between the two sets, and tests whether it steers the model."
    )
    if sets := two_sets.read(view):
        with text.explained():
            _find(view, sets)
    _control_vectors(view, sets)


def _replies(name: str, results: Results) -> None:
    """Draw a stage's replies side by side, with a row for each prompt. An earlier release's run has none."""
    if name not in results.tables:
        return
    table = results.tables[name]
    head = "".join(f"<th>{escape(title)}</th>" for title in ("Given", *table["change"].unique()))
    body = ""
    for _, rows in table.groupby("sample", sort=False):
        cells = [on_one_line(row["reply"]) + ("" if row["finished"] else "…") for _, row in rows.iterrows()]
        given = escape(on_one_line(rows["prompt"].iloc[0][-200:]))
        body += f"<tr><th>{given}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
    st.html(f'<table class="replies"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>')
    st.caption(
        f"Greedy replies of up to {LENGTH} tokens, for the first held-out texts. None was picked for its result."
    )


#: What stands between a stage's answer and its evidence.
REPLIES: dict[str, Callable[[Results], None]] = {
    stage: partial(_replies, f"{stage}_replies") for stage in _STAGES[1:]
}


def _try(run: Run, view: View) -> View:
    return _steering_a_reply(name_of(run), 2.0, choices.adopting(view, run))


def panel(results: Results) -> None:
    """Texts have no answers to score, so this panel leads to the Playground."""
    if results.run is None or "direction" not in results.run:
        ablations.panel()
        return
    ablations.header(
        f"The direction d:{name_of(results.run)} can be added or removed on every task of this model."
    )
    controls.button(
        "Steer a reply with it", session.going("Playground", partial(_try, results.run)), type="primary"
    )
    ablations.by_name_and_scale()
    direction_controls.sliders()
    with st.container(horizontal=True):
        ablations.more()
