"""Two sets of texts in the app: reading them on Own data, and the panel beside their direction's results."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st

from lesion.core.data.reading import texts
from lesion.core.data.reading.decoding import MAX_BYTES
from lesion.core.data.reading.texts import NamedBytes, TwoSets
from lesion.core.requests.request import Request
from lesion.core.runs.directions import name_of
from lesion.core.runs.run import Run
from lesion.core.stages.sentences import counted
from lesion.ui import sidebar
from lesion.ui.panels import ablations, offers
from lesion.ui.panels.results import Results
from lesion.ui.state import changing, choices, session
from lesion.ui.state.fields import Form
from lesion.ui.state.view import Upload, View
from lesion.ui.widgets import controls, text

_SIDES = {"first": "Texts that have the behaviour", "second": "Texts that lack it"}
_EXAMPLES = {"glad": "Try glad and sad", "french": "Try French and English"}
_STAGES = ("layers", "steering")


def _keep(side: str, view: View, upload: Upload | None) -> View:
    others = {name: kept for name, kept in view.uploads.items() if name != side}
    name = Path(upload.name).stem[:40] if upload and side == "first" else view.name
    return view.replace(uploads=others | ({side: upload} if upload else {}), name=name, toward="")


def _uploaded(side: str, view: View, file: Any) -> View:
    return _keep(side, view, Upload(file.name, file.getvalue()))


def _example(name: str, view: View) -> View:
    for side, part in zip(_SIDES, texts.EXAMPLES[name], strict=True):
        view = _keep(side, view, Upload(*texts.example_set(part)))
    return view


@st.cache_resource(show_spinner="Reading the texts", max_entries=4)
def _read(first: Upload, second: Upload | None, name: str, toward: str) -> TwoSets:
    return texts.read_two_sets(
        NamedBytes(*first[:2]), second and NamedBytes(*second[:2]), name, toward or None
    )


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


def own_data() -> None:
    """Take two sets of texts, show how they were read, and offer to find their direction."""
    view = session.view()
    st.caption(
        "Two files with one text on each line, or one table with the columns `text` and `class`. Nothing need be "
        "paired. Lesion finds the direction between the two sets, and tests whether it steers the model."
    )
    _files(view)
    if "first" not in view.uploads:
        return
    try:
        sets = _read(view.uploads["first"], view.uploads.get("second"), view.name, view.toward)
    except texts.NoClasses as error:
        st.info(text.said(f"Now give the texts that lack the behaviour. {error}"))
        return
    form = Form("direction", data=sets._asdict() | {"name": view.name})
    counts = [
        f"{counted(len(some), 'text')} of “{label}”"
        for label, some in zip(sets.labels, sets[:2], strict=True)
    ]
    st.header(text.plain(f"{' and '.join(counts)} were read"))
    for note in sets.reading:
        st.caption(text.said(note))
    shown = {label: pd.Series(some[:1000]) for label, some in zip(sets.labels, sets[:2], strict=True)}
    st.dataframe(pd.DataFrame(shown), hide_index=True, height=180)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        controls.text("Name of the direction", "name", view.name, width=220, max_chars=40)
        if "second" not in view.uploads:
            controls.select("Point towards", "toward", sorted(sets.labels), sets.labels[0], width=200)
        sidebar.setting(form, "chat", "own")
    results = Results(
        Request(form.settings(choices.shown().settings), choices.spec_of(view)), _STAGES, examples=False
    )
    offers.whole(results, "Find and test the direction")
    results.answer("layers")
    if results.run is not None and results.has("layers"):
        controls.button(
            "Open the results", session.going("Find", partial(choices.open_run, results.run)), type="primary"
        )


def _try(run: Run, view: View) -> View:
    view = changing.steered(choices.adopting(view, run).with_change(None), name_of(run), 2.0)
    opening = view.text == View().text  # a sum leaves a direction nothing to steer
    prompt = "Tell me about your day." if view.settings.get("chat") else "Yesterday I went to the market, and"
    return (view.asking(text=prompt, answer="", other="") if opening else view).replace(show="reply")


def panel(results: Results) -> None:
    """Texts have no answers to score, so this panel leads to the Playground."""
    if results.run is None or not results.has("layers"):
        ablations.panel()
        return
    ablations.header(
        f"The direction d:{name_of(results.run)} can be added or removed on every task of this model."
    )
    controls.button(
        "Steer a reply with it", session.going("Playground", partial(_try, results.run)), type="primary"
    )
    ablations.by_name_and_scale()
    ablations.steering()
    with st.container(horizontal=True):
        ablations.more()
