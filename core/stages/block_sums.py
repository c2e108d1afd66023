"""Sums over blocks of samples, which a run keeps so that it can be compared with another."""

import numpy as np
import pandas as pd

from lesion.core.model.units import Kind
from lesion.core.stages.stage import Table
from lesion.core.stats.intervals import Arrays

#: However many samples there are, a run keeps this many sums for each unit.
_BLOCKS = 64
_SUMS = {"block": "Its number", "n": "Samples in it"}
BLOCK_SUMS = Table(
    "Sums over blocks of samples, from which two runs get a paired difference",
    {"kind": "`head`, `mlp` or `neuron`"}
    | _SUMS
    | {
        "reference": "The unpatched metric",
        "other": "The metric in the other run",
        "units": "Those patched, as layer × per layer + number",
        "change": "Theirs",
    },
)
DELTA_SUMS = Table(
    BLOCK_SUMS.about,
    _SUMS | {name: f"Each head's score on {name} inputs" for name in ("clean", "typo", "split")},
)


def block_sums(kind: Kind, patched: Arrays, group_of: np.ndarray) -> pd.DataFrame:
    """Samples of one group go into one block."""
    return pd.DataFrame(
        {
            "kind": kind,
            "block": block,
            "n": rows.sum(),
            "reference": patched["reference"][rows].sum(dtype=float),
            "other": patched["other"][rows].sum(dtype=float),
        }
        | {"units": patched["senders"], "change": patched["change"][rows].sum(axis=0)}
        for block in np.unique(group_of % _BLOCKS)
        for rows in [group_of % _BLOCKS == block]
    )
