"""Reading the user's own data in the app, and checking it with the model."""

from importlib.resources import files as packaged

import pandas as pd
import streamlit as st

from lesion.core.data import files, slots
from lesion.core.data.decoding import MAX_BYTES, MAX_ROWS
from lesion.core.findings import interval
from lesion.core.methods.stats import Bootstrap
from lesion.core.seeds import digest
from lesion.ui import resources, sidebar, text
from lesion.ui.jobs import Request

#: For each kind of data: its example, and what it holds.
SOURCES = {
    "Pairs file": (
        "pairs.csv",
        "Columns `prompt`, `counterfactual`, `answer` and, for the logit difference, `wrong_answer`.",
    ),
    "Template": (
        "template.toml",
        "A prompt, a counterfactual and an answer with `{slots}`, and the values of each slot.",
    ),
    "Words file": ("words.csv", "Columns `word` and `definition`, for the typo study."),
}


@st.cache_data(show_spinner="Reading the file", max_entries=4)
def _parsed(data: bytes, source: str, count: int, seed: int) -> files.Rows:
    if source == "Template":
        return slots.expand(data, count, seed)
    return files.parse(data, files.WORDS if source == "Words file" else files.PAIRS)


def rows(source: str) -> files.Rows | None:
    """Take a file or a template, and show what was read from it. An upload outlasts a change of page."""
    name, about = SOURCES[source]
    example, count = packaged("lesion.core.data").joinpath("examples", name).read_bytes(), 0
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(about)
        st.download_button(
            "Download an example",
            example,
            name,
            on_click="ignore",
            type="tertiary",
            icon=":material/download:",
        )
    if source == "Template":
        data = st.text_area(
            "Template", example.decode(), height=280, key="template", persist_state="session"
        ).encode()
        count = st.number_input(
            "Pairs to draw", 1, MAX_ROWS, 32, width=200, key="template-count", persist_state="session"
        )
    else:
        key, kept = f"upload-{name}", f"kept-{name}"

        def keep() -> None:
            upload = st.session_state[key]
            st.session_state[kept] = upload.getvalue() if upload else None

        st.file_uploader(
            "CSV, TSV, JSON, JSON Lines or xlsx", key=key, on_change=keep, max_upload_size=MAX_BYTES // 10**6
        )
        if st.session_state.get(kept) is None:
            return None
        data = st.session_state[kept]
    with text.explained(stop=True):
        found = _parsed(data, source, count, st.session_state["seed"])
    columns = list((files.WORDS if source == "Words file" else files.PAIRS).columns)
    st.markdown(f"**{len(found.rows):,} rows**")
    table = pd.DataFrame(
        list(found.rows[:1000]), columns=columns, index=pd.Index(found.lines[:1000], name="row")
    )
    st.dataframe(table, height=min(240, 38 + 35 * len(table)))
    return found


@st.cache_data(show_spinner="Loading the model and scoring the first rows", max_entries=4)
def _previewed(_request: Request, key: str) -> pd.DataFrame:
    from lesion.core.live.preview import preview

    return preview(resources.models().get(_request.spec), _request.settings)


def checked(request: Request) -> bool:
    """A button that shows the rows' tokens and the baseline accuracy. True once it has."""
    key = digest(request.settings, request.spec)
    if st.session_state.get("checked") != request.spec:
        label = f"Check with the model{sidebar.download_note(request.spec.name)}"
        st.button(
            label, type="primary", on_click=st.session_state.__setitem__, args=("checked", request.spec)
        )
        return False
    with text.explained(stop=True):
        table = _previewed(request, key)
    accuracy = interval(Bootstrap(len(table), 0).accuracy(table["correct"].to_numpy()), "accuracy")
    text.finding(f"The model answers {accuracy} of the first {len(table)} rows.")
    st.dataframe(table, hide_index=True, height=min(240, 38 + 35 * len(table)))
    return True
