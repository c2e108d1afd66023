"""What the stages' sentences share: reading a table, and writing a number with its interval."""

from typing import Any

import pandas as pd


def interval(row: Any, value: str, form: str = ".0%", prefix: str = "") -> str:
    """A value and its interval, as "62% [51%, 73%]"."""
    low, high = row[f"{prefix}low"], row[f"{prefix}high"]
    text = f"{row[value]:{form}}" + ("" if pd.isna(low) else f" [{low:{form}}, {high:{form}}]")
    return text.replace("-", "−")


def counted(number: int, noun: str) -> str:
    """As "1 pair" or "1,000 pairs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def row_of(table: pd.DataFrame, **labels: Any) -> pd.Series:
    """The first row with these labels."""
    return table[(table[list(labels)] == pd.Series(labels)).all(axis=1)].iloc[0]


def leaders(table: pd.DataFrame, form: str, count: int = 2) -> str:
    """The units with the largest exact effects, each with its effect."""
    rows = largest_rows(table, "effect", count).iterrows()
    return " and ".join(f"{row['unit']} at {interval(row, 'effect', form)}" for _, row in rows)


def unit_names(table: pd.DataFrame) -> pd.Series:
    """Each row's unit as users write it."""
    layers = table["layer"].astype(str)
    if "kind" in table:
        names = table["kind"].map({"head": "", "neuron": "n", "mlp": "m"}) + layers
        return names.where(table["kind"] == "mlp", names + "." + table["index"].astype(str))
    if "neuron" in table:
        return "n" + layers + "." + table["neuron"].astype(str)
    return layers + "." + table["head"].astype(str) if "head" in table else "m" + layers


def largest_rows(table: pd.DataFrame, value: str, count: int) -> pd.DataFrame:
    """The rows of largest magnitude that are not mere estimates, with their units' names."""
    exact = table[table["exact"]] if "exact" in table else table
    rows = exact.loc[exact[value].abs().nlargest(count).index]
    return rows.assign(unit=unit_names(rows))
