"""Judging circuits from their scores: faithfulness, and its summaries over sizes. This does not import torch.

Scores are those of `circuits.measure_circuits`: pairs × (all edges, no edges, each circuit).
"""

import numpy as np
import pandas as pd

from lesion.core.stats.intervals import Arrays, Bootstrap

#: The shares of the edges at which MIB measures a circuit.
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_SMALL = (16, 32, 64, 128, 256)
#: How far from 1 a faithfulness may be and still be near it.
NEAR = 0.15
#: Differences below this are rounding.
NOTHING = 1e-5


def mib_sizes(edges: int) -> list[int]:
    return [int(share * edges + 1e-9) for share in SHARES]


def sizes_of(edges: int) -> list[int]:
    """The sizes at which an order of so many edges is measured, smallest first."""
    return sorted({*mib_sizes(edges), *(size for size in _SMALL if size < edges)} - {0})


def score_alike(metric: np.ndarray, bootstrap: Bootstrap) -> bool:
    """Whether prompts cannot be told from their counterfactuals, so that faithfulness would divide by noise."""
    gaps = metric[:, 0] - metric[:, 1]
    low, high = bootstrap.interval(gaps.mean(), bootstrap.means(gaps))
    return bool(abs(gaps.mean()) <= NOTHING * max(1, np.abs(metric[:, :2]).mean()) or low <= 0 <= high)


def faithfulness(metric: np.ndarray, bootstrap: Bootstrap) -> tuple[np.ndarray, np.ndarray]:
    """f = (m(circuit) − m(no edges)) / (m(all edges) − m(no edges)) for each column, and in each resample.

    It is NaN where prompts and counterfactuals `score_alike`.
    """
    kept = metric.astype(float) - metric[:, 1:2]
    means = np.vstack([kept.mean(axis=0), bootstrap.means(kept)])
    f = np.full(means.shape, np.nan)
    if not score_alike(metric, bootstrap):
        np.divide(means, means[:, :1], out=f, where=means[:, :1] != 0)
    return f[0], f[1:]


def judged(scores: Arrays, bootstrap: Bootstrap) -> pd.DataFrame:
    """A row for each column of the scores: faithfulness, KL, accuracy and the metric, with their intervals."""
    f, resampled = faithfulness(scores["metric"], bootstrap)
    low, high = bootstrap.interval(f, resampled)
    accuracy = bootstrap.accuracy(scores["correct"])
    return pd.DataFrame(
        {"faithfulness": f, "low": low, "high": high}
        | {name: values.clip(min=0) for name, values in bootstrap.mean(scores["kl"], "kl_").items()}
        | {
            "accuracy": accuracy["accuracy"],
            "accuracy_low": accuracy["low"],
            "accuracy_high": accuracy["high"],
        }
        | bootstrap.mean(scores["metric"], "metric_")
        | {"n": accuracy["n"]}
    )


def summarised(metric: np.ndarray, sizes: list[int], edges: int, bootstrap: Bootstrap) -> dict[str, float]:
    """CPR and CMD (Mueller et al. 2025), and the smallest size from which f stays near 1.

    The circuits of `metric` are an order's beginnings of these `sizes`. Where they lack one of MIB's, the
    areas are NaN.
    """
    f, resampled = faithfulness(metric, bootstrap)
    column = {0: 1} | {size: number for number, size in enumerate(sizes, start=2)}
    curves = np.column_stack([np.vstack([f, resampled]), np.full(len(resampled) + 1, np.nan)])
    curves = curves[:, [column.get(size, -1) for size in mib_sizes(edges)]]
    row: dict[str, float] = {}
    for name, heights, floor in (("cpr", curves, -np.inf), ("cmd", np.abs(1 - curves), 0.0)):
        areas = (heights[:, 1:] + heights[:, :-1]) / 2 @ np.diff(SHARES)
        low, high = bootstrap.interval(areas[0], areas[1:])
        row |= {name: float(areas[0]), f"{name}_low": max(float(low), floor), f"{name}_high": float(high)}
    stays = np.logical_and.accumulate(np.abs(1 - f[2:][::-1]) <= NEAR)[::-1]
    return row | {"near_from": sizes[stays.argmax()] if stays.any() else np.nan}
