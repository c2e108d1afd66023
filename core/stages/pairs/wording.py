"""Effects in sentences: which unit, by how much, and whether it works for the answer or against it."""

from typing import Any

import pandas as pd

from lesion.core.errors import listed_in_words
from lesion.core.methods.effects import shown_metric, support
from lesion.core.runs.run import Tables
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.sentences import (
    counted,
    interval,
    largest_rows,
    supported,
    ties,
    unit_names,
)

#: A unit is named only if its effect is at least this share of the gap between prompt and counterfactual.
NOTABLE = 0.02


def _noun(name: str) -> str:
    return {"m": "MLP", "n": "neuron"}.get(name[0], "head")


def with_kind(name: str) -> str:
    """Return a row's unit with its kind, such as "head 9.9" or "MLP m0"."""
    return f"{_noun(name)} {name}"


class Wording:
    """How one run's effects are written."""

    def __init__(self, tables: Tables, settings: PatchSettings) -> None:
        self.metric, self._reverse = shown_metric(tables, settings.as_json()), settings.reverse

    def support(self, effects: Any) -> Any:
        return support(effects, self._reverse)

    def patching(self, row: pd.Series, fine: bool = False) -> str:
        """Return what patching a row's unit does, such as "patching it lowers the answer's logit by 6.8%"."""
        metric, sign = self.metric, -1 if row["effect"] < 0 else 1
        low, high = sorted([sign * row["low"], sign * row["high"]])
        size = interval({"effect": abs(row["effect"]), "low": low, "high": high}, "effect", metric.form(fine))
        of = {"gap": " of the gap between prompt and counterfactual", "mean": "", "raw": f" {metric.unit}"}
        return f"patching it {'lowers' if sign < 0 else 'raises'} {metric.words} by {size}{of[metric.scale].rstrip()}"

    def largest(self, table: pd.DataFrame, most: str = "matters most", noun: str = "other") -> str:
        """Return sentences on the unit of largest exact effect, and on how many others may be as strong."""
        rows = largest_rows(table, "effect", 1)
        row, role = rows.iloc[0], ""
        name = with_kind(row["unit"]) + (f" at “{row['position']}”" if "position" in row else "")
        if self.metric.signed and row["low"] * row["high"] <= 0:
            role = " Whether it supports the answer or works against it is uncertain."
        elif self.metric.signed:
            role = f" So it {'supports' if self.support(row['effect']) > 0 else 'works against'} the answer."
        return f"{name[0].upper()}{name[1:]} {most}: {self.patching(row)}.{role}{ties(table, rows, noun)}"

    def notable(self, table: pd.DataFrame) -> pd.DataFrame:
        """The exact rows, largest first, whose effect is not tiny and, if any has an interval, excludes 0."""
        rows = largest_rows(table, "effect", len(table))
        share = rows["gap_share"].abs().fillna(rows["effect"].abs() / rows["effect"].abs().max())
        clear = rows["low"] * rows["high"] > 0 if rows["low"].notna().any() else True
        return rows[(share >= NOTABLE) & clear]

    def _size(self, row: pd.Series) -> str:
        return f"{abs(row['effect']):{supported(self.metric.form(), row['low'], row['high'])}}"

    def named(self, rows: pd.DataFrame, most: int) -> str:
        names = pd.Series([self._size(row) for _, row in rows.iterrows()], rows.index, str)
        names = (unit_names(rows) + " (" + names + ")")[:most]
        parts = []
        for noun, some in names.groupby(names.map(_noun), sort=False):
            parts.append(f"{noun}{'s' if len(some) > 1 else ''} {listed_in_words(list(some))}")
        more = [counted(len(rows) - most, "weaker unit")] if len(rows) > most else []
        return ", and by ".join(parts + more)

    def roles(self, rows: pd.DataFrame, most: int) -> str:
        """Some notable rows as a clause: those for the answer, and those against it."""
        if not self.metric.signed:
            return f"the prediction is changed by {self.named(rows, most)}"
        helping = self.support(rows["effect"]) > 0
        sides = {"supported by": rows[helping], "opposed by": rows[~helping]}
        return "the answer is " + ". It is ".join(
            f"{verb} {self.named(some, most)}" for verb, some in sides.items() if len(some)
        )
