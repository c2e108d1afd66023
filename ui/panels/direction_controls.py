"""A slider for each of the model's directions, wherever a change is made."""

from functools import partial

import streamlit as st

from lesion.core.model.changes import INTACT
from lesion.core.model.directions import Direction, Strength
from lesion.ui.state import changing, choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import plain

_TO_MEAN = (
    "Set the part along this direction to its mean on the second set of texts. Typing the direction's name among the "
    "units zeroes it instead."
)
_TO_ZERO = "Set the part along this direction to zero. The mean of a second set of texts is not known for it."


def _steer(name: str, view: View, strength: float) -> View:
    return changing.steered(view, name, strength)


def _remove(name: str, how: Strength | None, view: View, removed: bool) -> View:
    return changing.steered(view, name, how if removed else 0)


def slider(direction: Direction) -> None:
    """Draw a direction's strength and, if it is one vector, the box that removes it."""
    name = direction.name
    active = next((one for one in (session.view().change or INTACT).directions if one.name == name), None)
    strength = (active and active.strength) or 0.0
    most = max(4.0, abs(strength))
    unit = "the vector as its file has it" if direction.imported else "the gap between the two sets of texts"
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        label, help = f"Add {plain(f'd:{name}')}", f"1 is {unit}. Below 0 it steers the other way."
        controls.slider(
            label, f"strength-{name}", strength, -most, most, partial(_steer, name), step=0.25, help=help
        )
        if direction.vectors.ndim == 2:
            how: Strength | None = None if direction.second_means is None else "mean"
            removed, then = active is not None and not active.is_added, partial(_remove, name, how)
            controls.check("Remove", f"remove-{name}", removed, then, help=_TO_MEAN if how else _TO_ZERO)


def sliders() -> None:
    for direction in resources.directions(choices.spec_of(session.view()).name).values():
        slider(direction)
