"""How many typos were made, which for a short text is fewer than were asked for."""

from collections.abc import Iterable

import pandas as pd

from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, row_of
from lesion.core.stages.stage import Table
from lesion.core.tasks.typos.build import KeptWord, TypoStudy, typos_made

MADE = Table(
    "The typos that were made",
    {
        "typos": "How many were asked for",
        "made": "The mean number made",
        "fewest": "In any sample",
        "most": "Likewise",
    }
    | c.N,
)
UNCOUNTED = "It does not say how many of the typos asked for were made."


def made_table(study: TypoStudy, asked: Iterable[tuple[KeptWord, int]]) -> pd.DataFrame:
    rows = pd.DataFrame(
        [(count, typos_made(study, sample, count)) for sample, count in asked], columns=["typos", "made"]
    )
    return rows.groupby("typos")["made"].agg(made="mean", fewest="min", most="max", n="size").reset_index()


def typos_words(tables: Tables, name: str, asked: int) -> str:
    """Return a count of typos in words, such as "4 to 11 typos (7.0 on average; 16 were asked for)"."""
    if name not in tables:
        return f"up to {counted(asked, 'typo')}"
    row = row_of(tables[name], typos=asked)
    if row["fewest"] == asked:
        return counted(asked, "typo")
    return (
        f"{row['fewest']:.0f} to {row['most']:.0f} typos ({row['made']:.1f} on average, of {asked} asked for)"
    )
