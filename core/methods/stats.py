"""Intervals and tests. Every interval is at 95%, and is NaN where one sample cannot give one.

SciPy is imported only where it is used: the app's first page imports this module.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from statistics import NormalDist

import numpy as np

#: What one task computes for one shard of samples.
Arrays = dict[str, np.ndarray]
Interval = tuple[np.ndarray, np.ndarray]

RESAMPLES = 2000
Z = NormalDist().inv_cdf(0.975)


def student(freedom: int) -> float:
    """Student's t for a 95% interval, in the place of `Z`."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def wilson(share: float | np.ndarray, n: int | np.ndarray) -> Interval:
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * np.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return np.clip(centre - half, 0, share), np.clip(centre + half, share, 1)


def normal(mean: np.ndarray, squares: np.ndarray, n: int) -> Interval:
    """The normal approximation, from a mean and the sum of the squared values."""
    variance = np.maximum(squares - n * mean**2, 0) / (n - 1) if n > 1 else np.nan
    return mean - Z * np.sqrt(variance / n), mean + Z * np.sqrt(variance / n)


class Bootstrap:
    """A paired bootstrap: every statistic sees the same resamples of the same groups of samples."""

    def __init__(self, groups: int | Sequence[Hashable], seed: int) -> None:
        labels = range(groups) if isinstance(groups, int) else groups
        numbers: dict[Hashable, int] = {}
        self._group_of = np.array([numbers.setdefault(label, len(numbers)) for label in labels])
        self.groups, self.n, self._seed = len(numbers), len(self._group_of), seed

    def _weights(self) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(self._seed)
        for _ in range(RESAMPLES // 100):  # a hundred at a time bounds the memory
            counts = generator.multinomial(self.groups, np.full(self.groups, 1 / self.groups), size=100)
            weights = counts[:, self._group_of].astype(float)
            yield weights / weights.sum(1, keepdims=True)

    def means(self, values: np.ndarray) -> np.ndarray:
        """The mean over samples (the first axis) in each resample."""
        values = np.asarray(values, dtype=float)
        means = np.concatenate([np.tensordot(weights, values, 1) for weights in self._weights()])
        return means if self.groups > 1 else means * np.nan

    def mean(self, values: np.ndarray, prefix: str = "", name: str = "") -> Arrays:
        """Columns for a table: the mean, under `name`, with `low` and `high` after any prefix."""
        low, high = percentiles(self.means(values))
        mean = np.mean(values, axis=0, dtype=float)
        return {name or prefix.rstrip("_"): mean, f"{prefix}low": low, f"{prefix}high": high}

    def accuracy(self, correct: np.ndarray) -> Arrays:
        """Wilson's interval, widened to the bootstrap's when samples come in groups."""
        share = np.mean(correct, axis=0, dtype=float)
        low, high = wilson(share, self.n)
        if 1 < self.groups < self.n:
            lower, upper = percentiles(self.means(correct))
            low, high = np.minimum(low, lower), np.maximum(high, upper)
        return {"accuracy": share, "low": low, "high": high, "n": np.full(np.shape(share), self.n)[()]}


def percentiles(resampled: np.ndarray) -> Interval:
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0)
    return low, high


def jackknife(blocks: int, statistic: Callable[[np.ndarray], np.ndarray | float]) -> Arrays:
    """A statistic of all blocks of samples, and a t interval from leaving each block out in turn.

    It serves what is known only as sums over blocks. `statistic` takes a mask of the blocks to use.
    """
    value = np.asarray(statistic(np.ones(blocks, dtype=bool)), dtype=float)
    half = value * np.nan
    if blocks > 2:
        without = np.array([statistic(np.arange(blocks) != block) for block in range(blocks)], dtype=float)
        half = student(blocks - 1) * np.sqrt((blocks - 1) * without.var(axis=0))
    return {"value": value[()], "low": value - half, "high": value + half}


def p_values(effects: np.ndarray) -> np.ndarray:
    """Two-sided t tests that each column's mean is 0. A column that never varies shows nothing."""
    from scipy.special import stdtr

    n = len(effects)
    if n < 2:
        return np.ones(effects.shape[1])
    error = effects.std(axis=0, ddof=1) / np.sqrt(n)
    t = np.divide(effects.mean(axis=0), error, out=np.zeros(effects.shape[1]), where=error > 0)
    return np.asarray(2 * stdtr(n - 1, -np.abs(t)))


def benjamini_hochberg(p: np.ndarray, rate: float = 0.05) -> np.ndarray:
    """Which findings survive at this false discovery rate."""
    from scipy.stats import false_discovery_control

    return np.asarray(false_discovery_control(p) <= rate)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Flat indices of the `count` largest values, largest first. Ties go to the earlier."""
    flat = values.ravel()
    count = min(count, len(flat))
    candidates = np.flatnonzero(flat >= np.partition(flat, -count)[-count]) if count else np.empty(0, int)
    return candidates[np.argsort(-flat[candidates], kind="stable")][:count]


def top_count(share: float, total: int) -> int:
    """A share of the units: rounded down, and at least one."""
    return max(1, int(share * total + 1e-9))
