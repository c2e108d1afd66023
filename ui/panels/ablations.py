"""The controls of the active ablations, and the words for them."""

from collections.abc import Collection, Mapping
from functools import partial
from html import escape
from typing import Any

import streamlit as st

from lesion.core.errors import LesionError
from lesion.core.model.changes import Change, at_words
from lesion.core.model.units import Kind, Unit, parse_units
from lesion.core.runs import sets
from lesion.core.runs.run import Run, shape_of
from lesion.core.runs.store import Store
from lesion.core.stages.settings import MAX_SCALE, Settings
from lesion.core.tasks.registry import TASKS
from lesion.ui.panels import saving
from lesion.ui.state import choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import plain, units_counted, units_named


def verb(view: View) -> str:
    """What is done to the active units. A scaled unit is not off."""
    if view.strengths:
        return "added" if len(view.strengths) == len(session.active()) else "changed"
    return "off" if not view.scale else f"× {view.scale:g}"


def headline(view: View, units: Collection[Unit]) -> str:
    if not units:
        return "Nothing is switched off"
    return (
        f"All but {units_counted(units)} {verb(view)}"
        if view.only
        else f"{units_counted(units)} {verb(view)}"
    )


def header(status: str) -> None:
    """The headline, Clear, and two lines on which units and how. Its height never changes."""
    view, units = session.view(), session.active()
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.html(f'<p class="headline">{escape(headline(view, units))}</p>')
        idle = not units and view.scale is None and not (view.only or view.at or view.action)
        controls.button("Clear", View.cleared, type="tertiary", disabled=idle, key="clear")
    if status:
        st.html(f'<p class="status" title="{escape(status)}">{escape(status)}</p>')


def reminder() -> None:
    """Say which units are off, on a page that has no panel."""
    if units := session.active():
        with st.container(key="reminder", horizontal=True, vertical_alignment="center", wrap=False):
            st.caption(f"{headline(session.view(), units)}: {units_named(units, 4)}")
            controls.button("Clear", View.cleared, type="tertiary", key="clear")


def _count_in_force(run: Run, kind: Kind) -> int | None:
    """k, if this run's k strongest units of the kind are the ones that are off, and else `None`."""
    units = {unit for unit in session.active() if unit.kind == kind}
    return len(units) if units == set(resources.top(run.id, kind, len(units))) else None


def top_slider(run: Run, kind: Kind) -> None:
    """Draw the slider that switches off a run's top units. Its label changes if the user chose other units."""
    total, count = shape_of(run).count(kind), sum(unit.kind == kind for unit in session.active())
    chosen_kind, chosen = TASKS[run.study].chosen(run)
    usual = max(20, total // 20) if kind == "head" else max(32, 4 * chosen * (chosen_kind == kind))
    exact = _count_in_force(run, kind) is not None
    controls.slider(
        f"Top {kind}s" if exact else f"{kind.capitalize()}s that you chose",
        f"top-{kind}s",
        count,
        0,
        max(min(usual, total), count),
        lambda view, new: view.with_top(run.id, kind, new, resources.top),
        help=f"Move it to choose this run's k strongest {kind}s, and no other {kind}.",
    )


def _typed(view: View, text: str) -> View:
    tab = session.session()
    tab.typed = text  # if it is refused, the box keeps it
    units = parse_units(text)
    if units:
        shape = resources.shape(choices.spec_of(view))
        if shape is None:
            raise LesionError("This model's heads are not known yet. Load it, or run a study on it, first.")
        shape.require(units)
        if lacking := {unit for unit in units if unit.is_direction} - set(
            resources.directions(choices.spec_of(view).name)
        ):
            raise LesionError(
                f"This model has no direction {min(lacking)}. Find one from two sets of texts, on Own data."
            )
    for unit in sorted(units):
        view = view.toggled(unit, resources.top)
    tab.typed = ""
    return view


def by_name_and_scale() -> None:
    left, right = st.columns([5, 4], gap="xsmall")
    with left:
        help = (
            "24.2 is head 2 of layer 24, n24.700 a neuron, m24 an MLP, and d:NAME a direction. Everything counts "
            "from 0."
        )
        controls.text(
            "Toggle by name",
            "typed-units",
            session.session().typed,
            _typed,
            placeholder="24.2, n30.17",
            help=help,
        )
    with right:
        help = "Empty: switch them off as the study does. 0 zeroes them, 1 leaves them alone, and 2 doubles them."
        controls.number(
            "Scale them by",
            "scale",
            session.view().scale,
            0.0,
            MAX_SCALE,
            step=0.25,
            placeholder="off",
            help=help,
        )


def using(units: Collection[Unit], view: View) -> View:
    """The event that chooses these units and no others."""
    return view.with_only(units)


def how_and_where(change: Change, usual: Change, positions: Collection[str]) -> None:
    """How the units are ablated, and at which positions. `usual` is what the run's settings would do."""
    actions = {"mean": "To the mean", "resample": "Resampled", "zero": "To zero"}
    places = {name: at_words(name) for name in ("all", "last", *positions, change.positions)}
    places |= {"all": "everywhere", "last": "at the last token"}
    left, right = st.columns([6, 7], gap="xsmall")
    with left:
        scaled = change.action == "scale" or change.has_directions
        chosen = "zero" if change.has_directions else session.view().action or usual.action
        controls.select("Ablation", "action", actions, chosen, disabled=scaled, label_visibility="collapsed")
    with right:
        controls.select("Positions", "at", places, change.positions, label_visibility="collapsed")


def _save(model: str, settings: Mapping[str, Any], view: View, name: str) -> View:
    sets.save(Store(), name, model, view.active(resources.top), settings)
    session.session().tell(f"Saved the set “{name.strip()}”. The Runs page can test it on other samples.")
    return view


def _use(named: sets.NamedSet, view: View) -> View:
    saved = named.settings
    return view.with_only(parse_units(named.units)).replace(
        scale=saved.get("scale_by"),
        added=saved.get("add", ""),
        only=saved.get("keep_only", False),
        at=saved.get("where", ""),
        action=saved.get("ablation", ""),
    )


def plain_change(view: View) -> Change:
    """Return the active change as it can act on any prompt. With no means or donors, units are zeroed or scaled."""
    change = Change(view.active(resources.top), "scale", "all", view.scale or 0.0, view.only, view.strengths)
    change.require_consistent()
    return change


def _steer(unit: Unit, view: View, strength: float) -> View:
    return view.steered(unit, strength)


def _remove(unit: Unit, view: View, removed: bool) -> View:
    return view.steered(unit, None if removed else 0)


def steering() -> None:
    """Draw a slider for each of the model's directions."""
    view = session.view()
    for unit in resources.directions(choices.spec_of(view).name):
        strength = dict(view.strengths).get(unit.name, 0.0)
        most, help = (
            max(4.0, abs(strength)),
            "1 is the gap between the two sets of texts. Below 0 it steers the other way.",
        )
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            label, then = f"Add {plain(str(unit))}", partial(_steer, unit)
            controls.slider(label, f"strength-{unit.name}", strength, -most, most, then, step=0.25, help=help)
            controls.check(
                "Remove", f"remove-{unit.name}", unit in view.off and not strength, partial(_remove, unit)
            )


def more(tested: Settings | None = None) -> None:
    """Keeping only the active units, saved sets, and saving the model. `tested` says what the panel does to them."""
    view, units = session.view(), session.active()
    model = choices.spec_of(view).name
    alone = {
        "add": view.added,
        "scale_by": view.scale,
        "keep_only": view.only,
        "where": view.at or None,
        "ablation": view.action or None,
    }
    with st.popover("Sets", type="tertiary", icon=":material/bookmark:"), st.container(width=300):
        if tested:  # the other panels have room for the sliders themselves
            steering()
        help = "Ablate every other unit of their kind, to see whether these are enough."
        controls.check("Keep only these units", "only", view.only, help=help)
        then = partial(_save, model, tested.as_json() if tested else alone)
        controls.text("Save this change as", "set-name", "", then, placeholder="a name", disabled=not units)
        for number, named in enumerate(sets.saved(Store())):
            if named.model == model:
                label = f"Use “{plain(named.name)}”"
                controls.button(label, partial(_use, named), key=f"use-{number}", width="stretch")
    if units:
        saving.button(partial(plain_change, view), tested.set_change if tested else None)


def panel() -> None:
    """The controls alone, where no run has samples to try them on."""
    units = session.active()
    header(
        units_named(units) if units else "Once there is a run, its samples show here what an ablation does."
    )
    by_name_and_scale()
    steering()
    with st.container(horizontal=True):
        more()
