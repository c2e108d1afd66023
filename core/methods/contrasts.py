"""Testing a chosen set of units against draws of a control, measured on the same samples."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lesion.core.methods.stats import student, wilson

Measure = Literal["accuracy", "logprob"]
#: `more` and `no more` are decided. `untested` had too few draws for any p to reach the level.
Verdict = Literal["more", "no more", "undecided", "untested"]
Groups = Sequence[Hashable] | None

LEVEL = 0.05
#: The fewest draws with which a rank p can reach `LEVEL`.
FULL_DRAWS = 19
#: The smallest difference worth having: five points, or a tenth of a nat.
WORTH: dict[Measure, float] = {"accuracy": 0.05, "logprob": 0.1}
_ROUNDING = 1e-6  # two means this close are a tie


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN where the data cannot give one."""

    value: float
    low: float
    high: float


def _numbered(groups: Groups, n: int) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(g, len(numbers)) for g in (range(n) if groups is None else groups)])


def _mean(values: np.ndarray, group_of: np.ndarray) -> Estimate:
    """A mean with Student's interval, from leaving out one group at a time, and longer on its skewed side."""
    mean, sizes = float(values.mean()), np.bincount(group_of)
    count = len(sizes)
    if count < 2:
        return Estimate(mean, np.nan, np.nan)
    without = (values.sum() - np.bincount(group_of, values)) / (len(values) - sizes)
    pull = without.mean() - without
    error, t = np.sqrt((count - 1) * np.mean(pull**2)), student(count - 1)
    # The first term of the Cornish–Fisher expansion of t. It only ever lengthens a side.
    skew = np.mean(pull**3) / np.mean(pull**2) ** 1.5 if error > 1e-12 else 0.0
    shift = skew * (2 * t**2 + 1) / (6 * np.sqrt(count))
    return Estimate(mean, mean - (t + max(-shift, 0)) * error, mean + (t + max(shift, 0)) * error)


def _with_draws(over_samples: Estimate, by_draw: np.ndarray, complete: bool) -> Estimate:
    """Add the uncertainty of which sets were drawn, in quadrature on each side (Zou and Donner's MOVER)."""
    if complete or len(by_draw) < 2:
        return over_samples
    value, over_draws = over_samples.value, _mean(by_draw, np.arange(len(by_draw)))
    below = np.hypot(value - over_samples.low, over_draws.value - over_draws.low)
    above = np.hypot(over_samples.high - value, over_draws.high - over_draws.value)
    return Estimate(value, value - below, value + above)


def _within(estimate: Estimate, least: float, most: float) -> Estimate:
    return Estimate(*map(float, np.clip(estimate, least, most)))


def difference(
    chosen: np.ndarray, draws: np.ndarray, measure: Measure, groups: Groups = None, complete: bool = False
) -> Estimate:
    """The mean of `chosen` (samples) less that of `draws` (samples × draws, or samples), paired by sample.

    The interval allows for the samples and for the draws. With one draw it is about that draw alone, and with
    `complete` the draws are all the sets that there are. Samples of one group count as one.
    """
    paired = np.asarray(chosen, float)[:, None] - np.asarray(draws, float).reshape(len(chosen), -1)
    by_sample, group_of = paired.mean(axis=1), _numbered(groups, len(paired))
    over_samples = _mean(by_sample, group_of)
    if measure == "logprob":
        return _with_draws(over_samples, paired.mean(axis=0), complete)
    if group_of.max():
        # One more sample each way (Bonett and Price), so that samples which all agree do not give certainty.
        padded = _mean(np.append(by_sample, [-1, 1]), np.append(group_of, group_of.max() + np.array([1, 2])))
        value = over_samples.value
        over_samples = Estimate(value, min(padded.low, value), max(padded.high, value))
    return _within(_with_draws(over_samples, paired.mean(axis=0), complete), -1, 1)


def level(draws: np.ndarray, measure: Measure, groups: Groups = None, complete: bool = False) -> Estimate:
    """The mean of a control (samples × draws) or of one condition (samples), allowing for both."""
    values = np.asarray(draws, float).reshape(len(draws), -1)
    group_of = _numbered(groups, len(values))
    over_samples = _mean(values.mean(axis=1), group_of)
    if measure == "logprob":
        return _with_draws(over_samples, values.mean(axis=0), complete)
    low, high = wilson(over_samples.value, len(values))
    if group_of.max() + 1 < len(values):
        low, high = np.fmin(low, over_samples.low), np.fmax(high, over_samples.high)
    over_samples = Estimate(over_samples.value, float(low), float(high))
    return _within(_with_draws(over_samples, values.mean(axis=0), complete), 0, 1)


def rank_p(chosen: float, draws: np.ndarray, better: bool = False) -> float:
    """(1 + the draws that do at least as much harm) / (draws + 1); with `better`, at least as well."""
    sign = 1 if better else -1
    return float(1 + np.sum(sign * draws >= sign * chosen - _ROUNDING)) / (len(draws) + 1)


def verdict(test: Any) -> Verdict:
    """What a row of a tests table allows a sentence to say."""
    low, high = (test["low"], test["high"]) if test["better"] else (-test["high"], -test["low"])
    if test["p"] <= LEVEL and low > 0:
        return "more"
    enough = test["draws"] >= FULL_DRAWS
    if (enough or test["complete"]) and high < WORTH[test["measure"]]:
        return "no more"
    return "undecided" if enough else "untested"


def contrast(
    chosen: np.ndarray,
    draws: np.ndarray,
    measure: Measure,
    groups: Groups = None,
    *,
    better: bool = False,
    complete: bool = False,
) -> dict[str, Any]:
    """A row of a tests table, from a set's scores (samples) and a control's (samples × draws).

    The question is whether the set does more harm than the control or, with `better`, more good.
    """
    chosen, draws = np.asarray(chosen, float), np.asarray(draws, float).reshape(len(chosen), -1)
    apart = control = Estimate(np.nan, np.nan, np.nan)
    if draws.size:
        apart = difference(chosen, draws, measure, groups, complete)
        control = level(draws, measure, groups, complete)
    own = level(chosen, measure, groups)
    row = {
        "measure": measure,
        **dict(zip(("difference", "low", "high"), apart, strict=True)),
        "p": rank_p(own.value, draws.mean(axis=0), better),
        "draws": draws.shape[1],
        "complete": complete,
        "better": better,
        **dict(zip(("set_mean", "set_low", "set_high"), own, strict=True)),
        **dict(zip(("control_mean", "control_low", "control_high"), control, strict=True)),
        "n": len(chosen),
    }
    return row | {"verdict": verdict(row)}
