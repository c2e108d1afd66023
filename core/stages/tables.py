"""Small helpers for building tables. Importing this does not import torch."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from lesion.core.experiments.experiment import Results
from lesion.core.stages import columns as c
from lesion.core.stages.stage import Table


def labelled(column: str, tables: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    """Tables one under another, with a first column that says which is which."""
    return pd.concat(tables, names=[column]).reset_index(level=0).reset_index(drop=True)


def dropped_table(reasons: Counter[str]) -> pd.DataFrame:
    return pd.DataFrame((+reasons).most_common(), columns=["reason", "count"]).astype(
        {"reason": str, "count": int}
    )


def by_input(results: Results, name: str) -> dict[str, pd.DataFrame]:
    """Return the tables of `described_by_input` for an experiment on one or more inputs."""
    inputs = sorted(results.items(), key=lambda item: item[0] != "clean")  # the plain wording is read first
    accuracy = pd.concat([measured.accuracy(input=which) for which, measured in inputs])
    first = ["units", "choice", "input", "accuracy", "low", "high"]
    return {
        name: accuracy[[*first, *accuracy.columns.drop(first)]]
        .sort_index(kind="stable")
        .reset_index(drop=True),
        f"{name}_draws": pd.concat(
            [measured.draws(input=which) for which, measured in inputs], ignore_index=True
        ),
        f"{name}_samples": pd.concat(
            [measured.rows(input=which) for which, measured in inputs], ignore_index=True
        ),
    }


def described_by_input(name: str, about: str, labels: c.Columns) -> dict[str, Table]:
    labels = (
        labels | c.CHOICE | {"input": "Which of a sample's inputs: `prompt`, or `typo`, `clean` or `split`"}
    )
    return {
        name: Table(about, labels | c.CONDITION),
        f"{name}_draws": Table("Each draw", labels | c.ONE_DRAW),
        f"{name}_samples": Table("Each sample in each draw", c.SAMPLE | labels | c.DRAW | c.SCORE),
    }


def described_targets(*inputs: str) -> Table:
    """Describe what `targets_table` makes of samples with these inputs."""
    return Table(
        "The samples as token ids, from which they can be tried again",
        c.SAMPLE
        | c.ROLE
        | {"group": "Samples of one group count as one in an interval"}
        | {f"{name}_ids": f"The input `{name}`" for name in inputs}
        | {
            "right_ids": "Each right answer, as JSON",
            "wrong_ids": "The first token of each wrong answer",
            "shared": "How many of an input's last tokens begin both the right and the wrong answer",
            "positions": "Each named position with its tokens in each input, as JSON",
            "whole_word": "Whether an answer is wrong if the next token continues it",
        },
    )


PAIR_TARGETS = described_targets("prompt", "counterfactual")
