"""The controls of the active ablations, and the words for them."""

from collections.abc import Collection
from functools import partial
from html import escape

import streamlit as st

from lesion.core.errors import LesionError
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.names import same_model
from lesion.core.model.positions import at_words
from lesion.core.model.units import Kind
from lesion.core.runs import sets
from lesion.core.runs.run import Run, shape_of
from lesion.core.stages.sentences import change_in_words, counted
from lesion.core.stages.settings import MAX_SCALE
from lesion.core.tasks.registry import TASKS
from lesion.ui.panels import direction_controls, saving
from lesion.ui.state import changing, choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import members_named, plain, units_counted


def verb(change: Change) -> str:
    """What is done to the active units. A scaled unit is not off."""
    if change.added:
        return "changed" if change.units or change.removed else "added"
    return f"× {change.amount:g}" if change.amount else "off"


def headline(change: Change) -> str:
    if change.is_empty:
        return "Nothing is switched off"
    counts = [units_counted(change.units)] if change.units else []
    counts += [counted(len(change.directions), "direction")] if change.directions else []
    count = " and ".join(counts)
    return f"All but {count} {verb(change)}" if change.keep_only else f"{count} {verb(change)}"


def in_words(change: Change) -> str:
    said = change_in_words(change)
    return f"{said[:1].upper()}{said[1:]}."


def header(status: str) -> None:
    """The headline, Clear, and two lines on which units and how. Its height never changes."""
    view = session.view()
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.html(f'<p class="headline">{escape(headline(view.change or INTACT))}</p>')
        controls.button("Clear", View.cleared, type="tertiary", disabled=view.change is None, key="clear")
    if status:
        st.html(f'<p class="status" title="{escape(status)}">{escape(status)}</p>')


def reminder() -> None:
    """Say which units are off, on a page that has no panel."""
    if not (change := session.view().change or INTACT).is_empty:
        with st.container(key="reminder", horizontal=True, vertical_alignment="center", wrap=False):
            st.caption(plain(f"{headline(change)}: {members_named(change, 4)}"))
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
        lambda view, new: changing.with_top(view, run.id, kind, new),
        help=f"Move it to choose this run's k strongest {kind}s, and no other {kind}.",
    )


def by_name_and_scale() -> None:
    change = changing.current(session.view())
    left, right = st.columns([5, 4], gap="xsmall")
    with left:
        help = (
            "24.2 is head 2 of layer 24, n24.700 a neuron, m24 an MLP, and d:NAME a direction. Everything counts "
            "from 0."
        )
        controls.text(
            "Toggle by name",
            "typed-units",
            "",
            changing.named,
            placeholder="24.2, n30.17",
            help=help,
        )
    with right:
        help = "Empty: switch them off as the study does. 0 zeroes them, 1 leaves them alone, and 2 doubles them."
        controls.number(
            "Scale them by",
            "scale",
            change.amount if change.action == "scale" else None,
            0.0,
            MAX_SCALE,
            changing.with_scale,
            step=0.25,
            placeholder="off",
            help=help,
        )


def how_and_where(positions: Collection[str]) -> None:
    """How the units are ablated, and at which positions. `positions` are the names that the samples have."""
    view = session.view()
    change = changing.current(view)
    actions = {"mean": "To the mean", "resample": "Resampled", "zero": "To zero"}
    places = {name: at_words(name) for name in ("all", "last", *positions, change.common_positions)}
    places |= {"all": "everywhere", "last": "at the last token"}
    left, right = st.columns([6, 7], gap="xsmall")
    with left:
        scaled = change.action == "scale"
        controls.select(
            "Ablation",
            "action",
            {"scale": "Scaled"} if scaled else actions,
            change.action,
            changing.with_action,
            disabled=scaled,
            label_visibility="collapsed",
        )
    with right:
        controls.select(
            "Positions",
            "at",
            places,
            change.common_positions,
            changing.with_positions,
            label_visibility="collapsed",
        )


def _save(model: str, source: sets.Source | None, view: View, name: str) -> View:
    sets.save(resources.store(), name, model, view.change or INTACT, source)
    tab = session.session()
    place = "At the foot of this page" if tab.page == "Transfer" else "On Transfer,"
    tab.tell(f"Saved the set “{name.strip()}”. {place} you can test it on other samples.")
    return view


def _use(named: sets.NamedSet, view: View) -> View:
    found = resources.directions(named.model)
    for steering in named.change.directions:
        if steering.name not in found or steering.digest not in ("", found[steering.name].digest):
            raise LesionError(
                f"The set “{named.name}” was saved with a direction {steering} that the store no longer has. Import "
                "the run that found it, on Runs."
            )
    if named.note:
        session.session().tell(named.note)
    return view.with_change(named.change)


def more(source: sets.Source | None = None, sliders: bool = False) -> None:
    """Keeping only the active units, saved sets, and saving the model.

    `source` is the run that gives the change its means here. `sliders` adds the directions', for a panel that has no
    room for them itself.
    """
    view = session.view()
    change, model = view.change or INTACT, choices.spec_of(view).name
    with st.popover("Sets", type="tertiary", icon=":material/bookmark:"), st.container(width=300):
        if sliders:
            direction_controls.sliders()
        help = "Ablate every other unit of their kind, to see whether these are enough."
        controls.check(
            "Keep only these units",
            "only",
            change.keep_only,
            changing.keeping_only,
            help=help,
            disabled=not change.units,
        )
        then = partial(_save, model, source)
        controls.text(
            "Save this change as", "set-name", "", then, placeholder="a name", disabled=change.is_empty
        )
        for number, named in enumerate(sets.saved(resources.store())):
            if same_model(named.model, model):
                label = f"Use “{plain(named.name)}”"
                help = plain(in_words(named.change))
                controls.button(label, partial(_use, named), key=f"use-{number}", width="stretch", help=help)
    if not change.is_empty:
        saving.button(change)


def panel() -> None:
    """The controls alone, where no run has samples to try them on."""
    change = session.view().change or INTACT
    header(
        "Once there is a run, its samples show here what an ablation does."
        if change.is_empty
        else in_words(change)
    )
    by_name_and_scale()
    direction_controls.sliders()
    with st.container(horizontal=True):
        more()
