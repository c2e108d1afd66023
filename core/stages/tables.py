"""Small helpers for building tables. Importing this does not import torch."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd


def labelled(column: str, tables: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    """Tables one under another, with a first column that says which is which."""
    return pd.concat(tables, names=[column]).reset_index(level=0).reset_index(drop=True)


def dropped_table(reasons: Counter[str]) -> pd.DataFrame:
    return pd.DataFrame((+reasons).most_common(), columns=["reason", "count"]).astype(
        {"reason": str, "count": int}
    )


def live_samples(samples: pd.DataFrame) -> pd.DataFrame:
    """The samples that live toggles are tried on: up to 64, held out if any are."""
    held_out = samples[samples["role"] == "evaluate"]
    return (held_out if len(held_out) else samples)[:64]
