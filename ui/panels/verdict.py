"""A verdict in the live panel, and the prompts that a change flipped, there and on a page."""

import math
from html import escape
from typing import Any

import pandas as pd
import streamlit as st

from lesion.core.model.tokens import shown
from lesion.core.runs.run import Tables
from lesion.core.stages.verdict import Verdict
from lesion.ui.state import fields
from lesion.ui.widgets import text

_WAYS = {"to wrong": "From right to wrong", "to right": "From wrong to right"}
#: A list shows so many prompts, and so many of the last characters of each. The run's own table has them whole.
_SHOWN, _CHARACTERS = 200, 300
_LIST_STYLE = "max-height: 18rem; overflow-y: auto; overflow-wrap: anywhere; font-size: .85rem"


def _paragraphs(paragraphs: tuple[str, ...]) -> str:
    return "".join(f"<p>{escape(fields.with_labels(paragraph))}</p>" for paragraph in paragraphs)


def _case(row: Any) -> str:
    """Return HTML for one prompt, with what the model says after it without and with the change."""
    prompt = row["prompt"] if len(row["prompt"]) <= _CHARACTERS else f"…{row['prompt'][-_CHARACTERS:]}"
    before, after = (text.token(shown(row[f"said_{when}"])) for when in ("before", "after"))
    was, now = (f"{math.exp(row[f'logprob_{when}']):.0%}" for when in ("before", "after"))
    answer = escape(row["answers"][0].strip())
    others = " or another right answer" if len(row["answers"]) > 1 else ""
    units = f"Without the {escape(row['units'])}: " if "units" in row else ""
    return (
        f"<p>{escape(prompt)}<br><small>{units}{before} becomes {after}. The probability of “{answer}”{others} goes "
        f"from {was} to {now}.</small></p>"
    )


def flipped(prompts: pd.DataFrame, key: str) -> None:
    """Offer the prompts that flipped, each way, behind one click. Nothing is drawn if none did."""
    if not (count := int((prompts["flip"] != "none").sum())):
        return
    title = f"The {count:,} prompts that flipped" if count > 1 else "The prompt that flipped"
    fold = st.expander(title, key=f"flipped-{key}", on_change="rerun")
    if not fold.open:
        return
    for way, words in _WAYS.items():
        rows = prompts[prompts["flip"] == way]
        cut = f", of which the first {_SHOWN} are shown" if len(rows) > _SHOWN else ""
        fold.caption(f"{words}: {len(rows) or 'none'}{cut}.")
        if cases := "".join(map(_case, rows[:_SHOWN].to_dict("records"))):
            fold.html(f'<div class="flipped" style="{_LIST_STYLE}">{cases}</div>')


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
