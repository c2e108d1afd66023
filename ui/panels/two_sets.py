"""Two sets of texts on Own data: their files, their columns, and how they were read."""

from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from lesion.core.data.reading import texts
from lesion.core.data.reading.decoding import MAX_BYTES
from lesion.core.data.reading.text_columns import NoClasses, UnclearColumns
from lesion.core.data.reading.texts import ColumnChoices, NamedBytes, Text, TwoSets
from lesion.core.errors import LesionError
from lesion.core.model.directions import name_from_file
from lesion.core.stages.sentences import counted
from lesion.ui.state.view import Upload, View
from lesion.ui.widgets import controls, text

_SIDES = {"first": "Texts that have the behaviour", "second": "Texts that lack it"}
_EXAMPLES = {
    "glad": "Try glad and sad",
    "french": "Try French and English",
    "formal": "Try formal and casual",
}
_SHOWN = 1000


def _keep(side: str, view: View, upload: Upload | None) -> View:
    """The columns were chosen for the files as they were, so another file forgets them."""
    if first := view.uploads.get("first"):
        view = view.with_upload("first", first._replace(columns=()))
    name = name_from_file(upload.name) if upload and side == "first" else view.name
    return view.with_upload(side, upload).replace(name=name, toward="")


def _uploaded(side: str, view: View, file: Any) -> View:
    return _keep(side, view, Upload(file.name, file.getvalue()))


def _example(name: str, view: View) -> View:
    for side, part in zip(_SIDES, texts.EXAMPLES[name], strict=True):
        view = _keep(side, view, Upload(*texts.example_set(part)))
    return view


def _files(view: View) -> None:
    for place, (side, label) in zip(st.columns(2), _SIDES.items(), strict=True):
        with place:
            if upload := view.uploads.get(side):
                with st.container(horizontal=True, vertical_alignment="center", border=True):
                    st.markdown(f"{label}: **{text.plain(upload.name)}**")
                    controls.button(
                        "Use another", partial(_keep, side, upload=None), key=f"drop-{side}", type="tertiary"
                    )
            else:
                controls.upload(
                    label, f"upload-{side}", partial(_uploaded, side), max_upload_size=MAX_BYTES // 10**6
                )
    with st.container(horizontal=True):
        for name, label in _EXAMPLES.items():
            controls.button(label, partial(_example, name), type="tertiary")


@st.cache_resource(show_spinner="Reading the texts", max_entries=4)
def _read(first: Upload, second: Upload | None, name: str, toward: str) -> TwoSets:
    return texts.read_two_sets(
        NamedBytes(*first[:2]), second and NamedBytes(*second[:2]), name, toward or None, dict(first.columns)
    )


@st.cache_resource(show_spinner=False, max_entries=4)
def _choices(first: Upload, both_sets: bool) -> ColumnChoices:
    return texts.column_choices(NamedBytes(*first[:2]), both_sets, dict(first.columns))


def _with_columns(columns: dict[str, str], view: View) -> View:
    upload = view.uploads["first"]._replace(columns=tuple(columns.items()))
    return view.with_upload("first", upload).replace(toward="")


def _naming(picked: dict[str, str], role: str, view: View, column: str) -> View:
    """Give a column one role. A table has either a column for each set, or one of texts and one of classes."""
    forms = ("text", "class"), ("first", "second")
    rival = next((other for form, other in (forms, forms[::-1]) if column and role in form), ())
    kept = {name: "" if name in rival or own == column else own for name, own in picked.items()}
    return _with_columns(kept | {role: column}, view)


def _picker(view: View, unread: bool) -> None:
    """Which column is which, for a table that has several."""
    upload = view.uploads["first"]
    if len((choices := _choices(upload, "second" not in view.uploads)).columns) < 2:
        return
    picked = {role: choices.chosen.get(role, "") for role in choices.roles} | dict(upload.columns)
    options = {"": "none"} | {name: name for name in choices.columns}
    for place, (role, words) in zip(
        st.columns(len(choices.roles), vertical_alignment="bottom"), choices.roles.items(), strict=True
    ):
        with place:
            controls.select(
                f"Column for {words}", f"column-{role}", options, picked[role], partial(_naming, picked, role)
            )
    if unread and not upload.columns and choices.chosen:
        controls.button("Read these columns", partial(_with_columns, picked), type="primary")


def _preview(sets: TwoSets) -> None:
    shown = {}
    for side, label in enumerate(sets.labels):
        messages = [Text("", turns).message for turns in sets.before[side][:_SHOWN]] if sets.before else []
        if any(messages) and not (side and sets.before[0] == sets.before[1]):
            shown[f"before “{label}”" if side or sets.before[0] != sets.before[1] else "before both"] = (
                messages
            )
        shown[label] = list((sets.second if side else sets.first)[:_SHOWN])
    st.dataframe(
        pd.DataFrame({name: pd.Series(cells) for name, cells in shown.items()}), hide_index=True, height=180
    )


def read(view: View) -> TwoSets | None:
    """Take the files, and show what was read from them."""
    _files(view)
    if "first" not in view.uploads:
        return None
    try:
        sets = _read(view.uploads["first"], view.uploads.get("second"), view.name, view.toward)
    except NoClasses as error:
        st.info(text.said(f"Now give the texts that lack the behaviour. {error}"))
        _picker(view, unread=False)
        return None
    except LesionError as error:
        st.error(text.said(str(error)))
        with suppress(LesionError):  # a file that is no table has no columns
            _picker(view, unread=isinstance(error, UnclearColumns))
        return None
    _picker(view, unread=False)
    counts = [
        f"{counted(len(some), 'text')} of “{label}”"
        for label, some in zip(sets.labels, sets[:2], strict=True)
    ]
    st.header(text.plain(f"{' and '.join(counts)} were read"))
    for note in sets.reading:
        st.caption(text.said(note))
    _preview(sets)
    return sets
