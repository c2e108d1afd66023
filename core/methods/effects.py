"""From each pair's change of the metric to a table of effects."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.core.methods.metrics import metric_of
from lesion.core.methods.stats import Arrays, Bootstrap, mean_interval
from lesion.core.model.units import Kind, Shape


def unit_columns(shape: Shape, kind: Kind, count: int | None = None) -> pd.DataFrame:
    """The first columns of a table with a row for each unit of a kind, or for the first `count`."""
    layer, number = np.divmod(np.arange(shape.count(kind) if count is None else count), shape.per_layer(kind))
    return pd.DataFrame({"layer": layer} if kind == "mlp" else {"layer": layer, kind: number})


def relative(change: np.ndarray, reference: np.ndarray, metric: str) -> np.ndarray:
    """Effect = (mean patched − mean reference) / |mean reference|, or the raw change where the metric says so."""
    return change / np.abs(reference) if metric_of(metric).relative else change


def effect_columns(patched: Arrays, metric: str, bootstrap: Bootstrap) -> Arrays:
    """Effects of the exact senders, with the raw change and its share of the gap to the other run."""
    change, reference = patched["change"].astype(float), patched["reference"].astype(float)
    raw_low, raw_high = mean_interval(change, bootstrap.group_of)
    low, high = bootstrap.ratio(change, reference) if metric_of(metric).relative else (raw_low, raw_high)
    raw, gap = change.mean(axis=0), patched["other"].mean(dtype=float) - reference.mean()
    return {
        "effect": relative(raw, reference.mean(), metric),
        "low": low,
        "high": high,
        "raw": raw,
        "raw_low": raw_low,
        "raw_high": raw_high,
        "gap_share": raw / gap if abs(gap) > 1e-4 else raw * np.nan,
    }


def effect_table(
    units: pd.DataFrame,
    senders: Sequence[int] | np.ndarray,
    patched: Arrays,
    metric: str,
    bootstrap: Bootstrap,
) -> pd.DataFrame:
    """A row for each unit. Those not among the exact `senders` show their estimate, with no interval.

    Where the estimate is of a surrogate they show nothing.
    """
    n, reference = bootstrap.n, patched["reference"].mean(dtype=float)
    table = units.join(pd.DataFrame(effect_columns(patched, metric, bootstrap), index=np.asarray(senders)))
    table["exact"] = table.index.isin(senders)
    if "estimate" in patched and not metric_of(metric).surrogate:
        table["estimate"] = relative(patched["estimate"] / n, reference, metric)
        table["magnitude"] = relative(patched["magnitude"] / n, reference, metric)
        table["effect"] = table["effect"].where(table["exact"], table["estimate"])
        table["raw"] = table["raw"].where(table["exact"], patched["estimate"] / n)
    return table.assign(n=n)
