"""How far apart two sets of texts lie."""

import numpy as np

from lesion.core.stats.intervals import RESAMPLES, Arrays, Z, percentiles, wilson


def _auc(first: np.ndarray, second: np.ndarray, weights: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the AUC under each row of weights for the two sets. A tie counts as a half."""
    order = np.argsort(second)
    below = np.pad(np.cumsum(others[:, order], axis=1), ((0, 0), (1, 0)))
    ends = [np.searchsorted(second[order], first, side) for side in ("left", "right")]
    return np.asarray((weights * (below[:, ends[0]] + below[:, ends[1]]) / 2).sum(axis=1))


def auc(first: np.ndarray, second: np.ndarray, seed: int) -> Arrays:
    """Return, for each column, how often a value of the first set is above one of the second, with its interval.

    The interval is a bootstrap's within each set. That has no width where the sets lie wholly apart, so it is never
    narrower than Wilson's for as many texts.
    """
    generator, found = np.random.default_rng(seed), []
    evenly = [np.full(len(values), 1 / len(values)) for values in (first, second)]
    for step in range(RESAMPLES // 100 + 1):  # a hundred at a time bounds the memory
        drawn = [generator.multinomial(len(p), p, size=100) / len(p) if step else p[None] for p in evenly]
        found.append(np.stack([_auc(a, b, *drawn) for a, b in zip(first.T, second.T, strict=True)], axis=1))
    value = found[0][0].round(12)
    (low, high), least = percentiles(np.concatenate(found[1:])), wilson(value, len(first) + len(second))
    return {"auc": value, "low": np.minimum(low, least[0]), "high": np.maximum(high, least[1]).clip(max=1)}


def spread(sums: np.ndarray, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the pooled variance within two sets, from their sums and sums of squares (the first axis)."""
    within = squares - sums**2 / counts.reshape(2, *[1] * (sums.ndim - 1))
    return np.asarray(
        np.maximum(within.sum(axis=0), 1e-12 * squares.sum(axis=0) + 1e-30) / (counts.sum() - 2)
    )


def standardised(sums: np.ndarray, squares: np.ndarray, counts: np.ndarray) -> Arrays:
    """Return Cohen's d for each unit, with its large-sample interval (Hedges and Olkin, 1985)."""
    d = ((sums[0] / counts[0] - sums[1] / counts[1]) / np.sqrt(spread(sums, squares, counts))).ravel()
    half = Z * np.sqrt((1 / counts).sum() + d**2 / (2 * (counts.sum() - 2)))
    return {"effect": d, "low": d - half, "high": d + half}
