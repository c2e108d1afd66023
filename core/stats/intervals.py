"""Intervals and tests. Every interval is at 95%, and is NaN where one sample cannot give one.

`tests/methods/test_calibration.py` holds each kind to that level at the smallest sizes in use.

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


def from_sums(mean: np.ndarray, squares: np.ndarray, n: int) -> Interval:
    """A t interval, from a mean and the sum of the squared values. Under eight samples there is none."""
    half = student(n - 1) * np.sqrt(np.maximum(squares - n * mean**2, 0) / (n - 1) / n) if n >= 8 else np.nan
    return mean - half, mean + half


def numbered(groups: int | Sequence[Hashable]) -> np.ndarray:
    """Each sample's group as a number from 0. A count stands for that many independent samples."""
    numbers: dict[Hashable, int] = {}
    labels = range(groups) if isinstance(groups, int) else groups
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], dtype=int)


def skewness(deviations: np.ndarray) -> np.ndarray:
    """Return the skewness of each column of values that are centred on 0. It is 0 for a constant column."""
    variance = np.mean(deviations**2, axis=0)
    return np.asarray(np.mean(deviations**3, axis=0) / np.maximum(variance, 1e-24) ** 1.5)


def skewed_t(value: np.ndarray, error: np.ndarray, skew: np.ndarray | float, count: int) -> Interval:
    """Student's interval from `count` independent samples, made longer on the side of the estimate's `skew`.

    The addition is the first term of the Cornish–Fisher expansion of t. It never shortens the other side.
    """
    if count < 2:
        return value * np.nan, value * np.nan
    t = student(count - 1)
    shift = skew * (2 * t**2 + 1) / 6
    return value - (t + np.maximum(-shift, 0)) * error, value + (t + np.maximum(shift, 0)) * error


def _pulls(values: np.ndarray, group_of: np.ndarray) -> np.ndarray:
    """How far each group pulls the mean its way: what leaving it out would take off, centred on 0."""
    sizes = np.bincount(group_of).reshape(-1, *[1] * (values.ndim - 1))
    sums = np.zeros((len(sizes), *values.shape[1:]))
    np.add.at(sums, group_of, values)
    without = (sums.sum(axis=0) - sums) / np.maximum(len(values) - sizes, 1)
    return np.asarray(without.mean(axis=0) - without)


def _error(pulls: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt((len(pulls) - 1) * np.mean(pulls**2, axis=0)))


def mean_interval(values: np.ndarray, group_of: np.ndarray) -> Interval:
    """Return the 95% interval of the mean over samples (the first axis). Samples of one group count as one."""
    values = np.asarray(values, dtype=float)
    pulls = _pulls(values, group_of)
    return skewed_t(values.mean(axis=0), _error(pulls), skewness(pulls) / np.sqrt(len(pulls)), len(pulls))


def share_interval(correct: np.ndarray, group_of: np.ndarray) -> Interval:
    """Wilson's interval, at as many independent samples as the groups are worth (Korn and Graubard's rule).

    Groups that all agree show nothing of how alike their members are, so each then counts as one sample.
    """
    correct, sizes = np.asarray(correct, dtype=float), np.bincount(group_of)
    share, n = correct.mean(axis=0), len(correct)
    if len(sizes) in (1, n):
        return wilson(share, len(sizes))
    fewest, error = n**2 / np.sum(sizes**2), _error(_pulls(correct, group_of))
    worth = np.where(error > 1e-9, share * (1 - share) / np.maximum(error, 1e-9) ** 2, fewest)
    worth = worth * (student(n - 1) / student(len(sizes) - 1)) ** 2
    return wilson(share, np.clip(worth, fewest, n))


def with_draws(value: np.ndarray, over_samples: Interval, by_draw: np.ndarray) -> Interval:
    """Add the doubt of which sets were drawn, in quadrature on each side (Zou and Donner's MOVER)."""
    if len(by_draw) < 2:
        return over_samples
    low, high = mean_interval(by_draw, np.arange(len(by_draw)))
    below = np.hypot(value - over_samples[0], value - low)
    above = np.hypot(over_samples[1] - value, high - value)
    return value - below, value + above


class Bootstrap:
    """Intervals over the same groups of samples, so that every statistic is paired with every other.

    Means and their ratios need no resampling. Compute any other statistic on `means`, and give it to `interval`.
    """

    def __init__(self, groups: int | Sequence[Hashable], seed: int) -> None:
        self.group_of, self._seed = numbered(groups), seed
        self.groups, self.n = len(set(self.group_of)), len(self.group_of)

    def _weights(self) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(self._seed)
        for _ in range(RESAMPLES // 100):  # a hundred at a time bounds the memory
            counts = generator.multinomial(self.groups, np.full(self.groups, 1 / self.groups), size=100)
            weights = counts[:, self.group_of].astype(float)
            yield weights / weights.sum(1, keepdims=True)

    def means(self, values: np.ndarray) -> np.ndarray:
        """The mean over samples (the first axis) in each resample."""
        values = np.asarray(values, dtype=float)
        means = np.concatenate([np.tensordot(weights, values, 1) for weights in self._weights()])
        return means if self.groups > 1 else means * np.nan

    def interval(self, value: np.ndarray | float, resampled: np.ndarray) -> Interval:
        """Return a statistic's 95% interval from its resamples.

        Plain percentiles would be too narrow for few samples.
        """
        error = resampled.std(axis=0) * np.sqrt(self.groups / max(self.groups - 1, 1))
        return skewed_t(np.asarray(value), error, skewness(resampled - resampled.mean(axis=0)), self.groups)

    def ratio(self, above: np.ndarray, below: np.ndarray) -> Interval:
        """Return the 95% interval of one mean divided by another, both over the same samples."""
        above, below = np.asarray(above, dtype=float), np.asarray(below, dtype=float)
        residuals = above - np.multiply.outer(below, above.mean(axis=0) / below.mean())
        low, high = mean_interval(residuals, self.group_of)
        value, scale = above.mean(axis=0), np.abs(below.mean())
        return (value + low) / scale, (value + high) / scale

    def mean(self, values: np.ndarray, prefix: str = "", name: str = "", share: bool = False) -> Arrays:
        """Columns for a table: the mean, under `name`, with `low` and `high` after any prefix.

        The interval of a `share` stays between 0 and 1.
        """
        low, high = mean_interval(values, self.group_of)
        if share:
            low, high = np.clip(low, 0, 1), np.clip(high, 0, 1)
        mean = np.mean(values, axis=0, dtype=float)
        return {name or prefix.rstrip("_"): mean, f"{prefix}low": low, f"{prefix}high": high}

    def accuracy(self, correct: np.ndarray) -> Arrays:
        """Columns for a table: `accuracy`, `low`, `high` and `n`."""
        share = np.mean(correct, axis=0, dtype=float)
        low, high = share_interval(correct, self.group_of)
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
