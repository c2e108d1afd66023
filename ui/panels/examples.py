"""Samples, shown as the model reads them."""

from difflib import SequenceMatcher

import pandas as pd
import streamlit as st

from lesion.core.experiments.samples import Sample
from lesion.core.stages.sentences import counted
from lesion.core.tasks.registry import TASKS
from lesion.ui.panels.results import Results
from lesion.ui.state import resources, session
from lesion.ui.state.tasks import app_task
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import strip


def all_samples(results: Results) -> None:
    if "samples" not in results.tables:
        return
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


def _chosen(results: Results) -> tuple[pd.Series, Sample] | None:
    if results.run is None or "samples" not in results.run or not TASKS[results.study].tests_sets:
        return None
    samples = resources.samples_of(results.run)
    place = min(session.view().example, len(samples) - 1)
    return results.tables["samples"].iloc[place], samples[place]


def first(results: Results) -> None:
    """One sample as the model reads it: each of its inputs, and the answer that is scored."""
    if app_task(results.study).two_sets and "samples" in results.tables:
        rows = results.tables["samples"].drop_duplicates("set")
        st.html(
            "".join(
                strip(label, [text[:200]]) for label, text in zip(rows["set"], rows["prompt"], strict=True)
            )
        )
        st.caption("One text of each set.")
    if (chosen := _chosen(results)) is None:
        return
    (row, sample), table = chosen, results.tables["samples"][:500]
    inputs = sorted(sample.inputs, key=lambda name: name != "clean")
    with st.container(key="example", border=True, gap="xxsmall"):
        names = {
            n: f"Example {n + 1}: {name}"
            for n, name in enumerate(table["word" if "word" in table else "prompt"])
        }
        controls.select("Example", "example", names, session.view().example, label_visibility="collapsed")
        tokens = {name: list(row[f"{name}_tokens"]) for name in inputs}
        marked = {name: sample.positions.get("changed", {}).get(name, ()) for name in inputs}
        if sample.is_pair:
            matcher = SequenceMatcher(None, tokens["prompt"], tokens["counterfactual"], autojunk=False)
            apart = [stretch for stretch in matcher.get_opcodes() if stretch[0] != "equal"]
            marked["prompt"] = tuple(n for _, start, end, _, _ in apart for n in range(start, end))
            marked["counterfactual"] = tuple(n for _, _, _, start, end in apart for n in range(start, end))
        answer = row["answer_tokens"] if "answer_tokens" in row else [row["word"]] if "word" in row else []
        strips = [strip(name, tokens[name], marked[name]) for name in inputs]
        st.html("".join([*strips, strip("answer", answer) if len(answer) else ""]))
        st.caption("The answer is what is scored. Outlined tokens differ. ␣ is a space, and ↵ a new line.")


def positions(results: Results) -> None:
    """Which tokens each named position stands for, in the example."""
    if (chosen := _chosen(results)) is None or not chosen[1].positions:
        return
    row, sample = chosen
    st.caption("The rows of these maps are named positions. In the example, they are these tokens:")
    named = (
        strip(name, [row["prompt_tokens"][n] for n in at["prompt"]]) for name, at in sample.positions.items()
    )
    st.html(f'<div class="positions">{"".join(named)}</div>')
