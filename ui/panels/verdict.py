"""A verdict in the live panel, and the prompts that a change flipped, there and on a page."""

from html import escape

import numpy as np
import pandas as pd
import streamlit as st

from lesion.core.runs.run import Tables
from lesion.core.stages.verdict import Verdict
from lesion.ui.state import fields

_WAYS = {"to wrong": "From right to wrong", "to right": "From wrong to right"}
#: A table shows so many rows. The run's own table has them all.
_SHOWN = 500


def _paragraphs(paragraphs: tuple[str, ...]) -> str:
    return "".join(f"<p>{escape(fields.with_labels(paragraph))}</p>" for paragraph in paragraphs)


def _readable(rows: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "prompt": rows["prompt"],
        "answer": rows["answers"].map(" | ".join),
        "said before": rows["said_before"],
        "says now": rows["said_after"],
        "answer's probability before": np.exp(rows["logprob_before"]),
        "and now": np.exp(rows["logprob_after"]),
    }
    return pd.DataFrame(({"units": rows["units"]} if "units" in rows else {}) | columns)


def flipped(prompts: pd.DataFrame, key: str) -> None:
    """Offer the prompts that flipped, each way, behind one click. Nothing is drawn if none did."""
    if not (count := int((prompts["flip"] != "none").sum())):
        return
    title = f"The {count:,} prompts that flipped" if count > 1 else "The prompt that flipped"
    fold = st.expander(title, key=f"flipped-{key}", on_change="rerun")
    if not fold.open:
        return
    percent = st.column_config.NumberColumn(format="percent")
    for way, words in _WAYS.items():
        rows = prompts[prompts["flip"] == way]
        cut = f", of which the first {_SHOWN} are shown" if len(rows) > _SHOWN else ""
        fold.caption(f"{words}: {len(rows) or 'none'}{cut}.")
        if len(rows):
            table = _readable(rows[:_SHOWN])
            shares = dict.fromkeys(table.columns[-2:], percent)
            fold.dataframe(
                table, hide_index=True, height=min(260, 38 + 35 * len(table)), column_config=shares
            )


def of_stage(tables: Tables, stage: str) -> None:
    """Offer the prompts that a stage's change flipped, if the run lists them."""
    if f"{stage}_prompts" in tables:
        flipped(tables[f"{stage}_prompts"], stage)


def in_panel(verdict: Verdict, samples: pd.DataFrame) -> None:
    """Draw the answer, with the evidence and the flipped prompts a click away. `samples` is the run's table."""
    answer = _paragraphs((" ".join(verdict.lead),))
    more = f"<details><summary>The evidence</summary>{_paragraphs(verdict.evidence)}</details>"
    st.html(
        f'<div id="live-test" data-effect="{verdict.effect}">{answer}{more if verdict.evidence else ""}</div>'
    )
    if (prompts := verdict.prompts) is None:
        return
    if "prompt" in samples:  # the panel has only token ids, which in a chat include the template
        prompts = prompts.assign(prompt=prompts["sample"].map(samples.set_index("sample")["prompt"]))
    flipped(prompts, "live")
