"""Samples, shown as the model reads them."""

import pandas as pd
import streamlit as st

from lesion.ui.panels.results import Results
from lesion.ui.state import session
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import counted, strip


def _all_samples(results: Results) -> None:
    table = results.tables["samples"]
    fold = st.expander(
        f"The {counted(len(table), 'sample')}, and what was dropped", key="fold-samples", on_change="rerun"
    )
    if not fold.open:
        return
    with fold:
        columns = [name for name in table if not str(name).endswith(("_ids", "_marked", "_tokens"))]
        st.dataframe(table[columns][:1000], hide_index=True)
        if len(table) > 1000:
            st.caption("The first 1,000. An export has them all.")
        if len(dropped := results.tables["dropped"]):
            st.dataframe(dropped, hide_index=True, width="content")


def _pair(row: pd.Series) -> str:
    parts = {name: list(row[f"{name}_tokens"]) for name in ("prompt", "counterfactual")}
    changed = [n for n, (first, second) in enumerate(zip(*parts.values(), strict=False)) if first != second]
    return "".join(strip(name, labels, changed) for name, labels in parts.items()) + strip(
        "answer", row["answer_tokens"]
    )


def tokenisations(results: Results) -> None:
    """A word's clean, typo and split inputs, or a prompt beside its counterfactual."""
    if "samples" not in results.tables:
        return
    samples, typos = results.tables["samples"][:500], results.study == "typos"
    st.header("What does the model read?")
    names = {n: f"{n + 1}. {name}" for n, name in enumerate(samples["word" if typos else "prompt"])}
    row = samples.iloc[controls.select("Example", "example", names, session.view().example)]
    if typos:
        inputs = ("clean", "typo", "split")
        st.html("".join(strip(name, row[f"{name}_tokens"], row[f"{name}_marked"]) for name in inputs))
        st.caption("Outlined tokens count towards a neuron's score. ␣ is a space, and ↵ a new line.")
    else:
        st.html(_pair(row))
        st.caption("Outlined tokens differ between the two. ␣ is a space.")
    _all_samples(results)
