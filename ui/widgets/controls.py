"""Widgets that show the view and send events. None owns a value, so none can reset one.

`field` names a widget. Unless `then` gives its event, a new value goes to the view's field of that name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import streamlit as st

from lesion.ui.state import session
from lesion.ui.state.view import View

Then = Callable[[View, Any], View]
_NONE = "none"


def reading(key: str, use: Callable[[Any], None]) -> Callable[[], None]:
    """A callback that hands on the value of the widget with this key, whatever else is going on."""

    def changed() -> None:
        try:
            st.session_state.get(key)  # Streamlit breaks off here if a newer rerun waits
        finally:
            use(st.session_state[key])

    return changed


def _bound(field: str, value: Any, then: Then | None) -> dict[str, Any]:
    """Return a widget's key and callback. A widget that holds another value than the view's is replaced."""
    tab = session.session()
    generation = tab.generations.get(field, 0)
    if st.session_state.get(f"{field}-{generation}", value) != value:
        generation = tab.generations[field] = generation + 1

    key = f"{field}-{generation}"
    tab.sent[field] = key, value

    def send(new: Any) -> None:
        # The browser can report a widget's value again, even after that widget was replaced. That is no move.
        current, known = tab.sent[field]
        if current == key and new != known:
            tab.sent[field] = key, new
            tab.send(lambda view: then(view, new) if then else view.replace(**{field: new}))
            tab.refused = (field, new) if tab.message and tab.message[0] == "error" else None

    return {"key": key, "on_change": reading(key, send)}


def button(label: str, event: session.Event, **style: Any) -> None:
    st.button(label, on_click=session.session().send, args=(event,), **style)


def select(
    label: str,
    field: str,
    options: Sequence[Any] | Mapping[Any, str],
    value: Any,
    then: Then | None = None,
    **style: Any,
) -> Any:
    """`options` may map each to its label. Returns what is shown: the first, if `value` is not among them."""
    if None in options:  # to Streamlit that means no choice
        assert isinstance(options, Mapping) and then
        named = {_NONE if option is None else option: name for option, name in options.items()}
        return select(
            label,
            field,
            named,
            value or _NONE,
            lambda view, new: then(view, None if new == _NONE else new),
            **style,
        )
    values = list(options)
    shown = value if value in values else values[0]
    if isinstance(options, Mapping):
        style["format_func"] = lambda option: options.get(option, option)
        # The browser knows a choice by its label, so new labels need a new widget.
        if (tab := session.session()).labels.setdefault(field, options) != options:
            tab.labels[field] = options
            tab.generations[field] = tab.generations.get(field, 0) + 1
    st.selectbox(label, values, values.index(shown), **_bound(field, shown, then), **style)
    return shown


def several(
    label: str, field: str, options: Mapping[str, str], values: Sequence[str], **style: Any
) -> list[str]:
    shown = [value for value in dict.fromkeys(values) if value in options][: style.get("max_selections")]
    bound = _bound(field, shown, lambda view, new: view.replace(**{field: tuple(new)}))
    st.multiselect(label, list(options), shown, format_func=options.__getitem__, **bound, **style)
    return shown


def segments(label: str, field: str, options: Mapping[str, str], value: str, then: Then | None = None) -> str:
    shown = value if value in options else next(iter(options))
    st.segmented_control(
        label,
        list(options),
        default=shown,
        required=True,
        format_func=options.__getitem__,
        label_visibility="collapsed",
        **_bound(field, shown, then),
    )
    return shown


def slider(
    label: str, field: str, value: Any, low: Any, high: Any, then: Then | None = None, **style: Any
) -> None:
    st.slider(label, low, high, value, **_bound(field, value, then), **style)


def steps(label: str, field: str, options: Sequence[int], value: int) -> None:
    st.select_slider(label, options, value, **_bound(field, value, None))


def number(
    label: str, field: str, value: Any, low: Any, high: Any, then: Then | None = None, **style: Any
) -> None:
    st.number_input(label, low, high, value, **_bound(field, value, then), **style)


def check(label: str, field: str, value: bool, then: Then | None = None, **style: Any) -> None:
    st.checkbox(label, value, **_bound(field, value, then), **style)


def _typed(field: str, value: str) -> str:
    """Return what a box shows. A text that was refused stays beside its message, so that it can be corrected."""
    tab = session.session()
    return str(tab.refused[1]) if tab.message and tab.refused and tab.refused[0] == field else value


def text(label: str, field: str, value: str, then: Then | None = None, **style: Any) -> None:
    value = _typed(field, value)
    st.text_input(label, value, **_bound(field, value, then), **style)


def area(label: str, field: str, value: str, then: Then | None = None, **style: Any) -> None:
    value = _typed(field, value)
    st.text_area(label, value, **_bound(field, value, then), **style)


def upload(label: str, field: str, then: Then, **style: Any) -> None:
    """Hands its file to the event, and is empty again."""
    bound = _bound(field, None, lambda view, file: then(view, file) if file else view)
    st.file_uploader(label, **bound, **style)
