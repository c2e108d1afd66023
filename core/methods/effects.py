"""From each pair's change of the metric to a table of effects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lesion.core.methods.metrics import Metric, Scale, metric_of
from lesion.core.model.units import UNIT_KINDS, Kind, Shape
from lesion.core.stats.intervals import Arrays, Bootstrap, mean_interval

_ROUNDING = 1e-4
_WITH_EFFECTS = (
    "heads",
    "mlps",
    "total",
    "receivers",
    "position_spans",
    "operation_heads",
    "counterfactual_heads",
)


def unit_columns(shape: Shape, kind: Kind, count: int | None = None) -> pd.DataFrame:
    """The first columns of a table with a row for each unit of a kind, or for the first `count`."""
    row, number = np.divmod(np.arange(shape.count(kind) if count is None else count), shape.per_layer(kind))
    layer = np.array(shape.layers_of(kind))[row]
    return pd.DataFrame({"layer": layer, kind: number} if UNIT_KINDS[kind].numbered else {"layer": layer})


def clearly_positive(values: np.ndarray, group_of: np.ndarray) -> bool:
    """Whether the mean's interval is above 0 or, as a few samples have a wide one or none, every value is."""
    return bool((values > _ROUNDING).all() or mean_interval(values, group_of)[0] > _ROUNDING)


def gap_is_clear(sides: Arrays, group_of: np.ndarray) -> bool:
    """Whether the metric plainly differs between the pairs' two runs, so that an effect can be a share of that."""
    gaps = sides["reference"].astype(float) - sides["other"]
    return clearly_positive(gaps, group_of) or clearly_positive(-gaps, group_of)


class Scaling(NamedTuple):
    """What a run's changes are divided by. `gap` is that of all its finding pairs, if the scale is the gap."""

    scale: Scale = "raw"
    gap: float = 0.0

    def divisors(self, patched: Arrays) -> np.ndarray:
        """A value for each pair, whose mean's magnitude divides the mean change.

        A few pairs can by chance have almost no gap. If theirs is under half of the run's, the run's is used.
        """
        reference = patched["reference"].astype(float)
        if self.scale != "gap":
            return reference if self.scale == "mean" else np.ones_like(reference)
        gaps = reference - patched["other"]
        return gaps if abs(gaps.mean()) >= self.gap / 2 else np.full_like(gaps, self.gap)


def effect_columns(patched: Arrays, scaling: Scaling, bootstrap: Bootstrap) -> Arrays:
    """Effects of the exact senders, with the raw change and its share of the gap to the other run."""
    change, divisors = patched["change"].astype(float), scaling.divisors(patched)
    raw_low, raw_high = mean_interval(change, bootstrap.group_of)
    low, high = (raw_low, raw_high) if scaling.scale == "raw" else bootstrap.ratio(change, divisors)
    raw = change.mean(axis=0)
    gap = patched["other"].mean(dtype=float) - patched["reference"].mean(dtype=float)
    return {
        "effect": raw / abs(divisors.mean()),
        "low": low,
        "high": high,
        "raw": raw,
        "raw_low": raw_low,
        "raw_high": raw_high,
        "gap_share": raw / gap if abs(gap) > _ROUNDING else raw * np.nan,
    }


def effect_table(
    units: pd.DataFrame,
    senders: Sequence[int] | np.ndarray,
    patched: Arrays,
    metric: str,
    bootstrap: Bootstrap,
    scaling: Scaling,
) -> pd.DataFrame:
    """A row for each unit. Those not among the exact `senders` show their estimate, with no interval.

    Where the estimate is of a surrogate they show nothing.
    """
    n, divisor = bootstrap.n, abs(scaling.divisors(patched).mean())
    table = units.join(pd.DataFrame(effect_columns(patched, scaling, bootstrap), index=np.asarray(senders)))
    table["exact"] = table.index.isin(senders)
    if "estimate" in patched and not metric_of(metric).surrogate:
        table["estimate"] = patched["estimate"] / n / divisor
        table["magnitude"] = patched["magnitude"] / n / divisor
        table["effect"] = table["effect"].where(table["exact"], table["estimate"])
        table["raw"] = table["raw"].where(table["exact"], patched["estimate"] / n)
    return table.assign(n=n, scale=scaling.scale)


def shown_metric(tables: Mapping[str, pd.DataFrame], settings: Mapping[str, Any]) -> Metric:
    """A run's metric, with the scale that its effects have."""
    metric = metric_of(settings["metric"])
    table = next((tables[name] for name in _WITH_EFFECTS if name in tables), None)
    if table is not None and "scale" in table:
        return replace(metric, scale=table["scale"].iloc[0])
    # A table that does not name its scale is from a release that had no gap scale.
    return replace(metric, scale="mean") if metric.scale == "gap" else metric


def support(effects: Any, reverse: bool) -> Any:
    """Above 0 for a unit that works for the answer: its patch lowers the metric or, in reverse, raises it."""
    return effects if reverse else -effects
