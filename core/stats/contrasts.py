"""Testing a chosen set of units against draws of a control, measured on the same samples."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lesion.core.stats.intervals import Interval, mean_interval, numbered, share_interval, wilson, with_draws

Measure = Literal["accuracy", "logprob"]
#: `more` and `no more` are decided. `untested` had too few draws for any p to reach the level.
Verdict = Literal["more", "no more", "undecided", "untested"]
Groups = Sequence[Hashable] | np.ndarray | None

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


def _by_draw(values: np.ndarray) -> np.ndarray:
    """Return scores as samples × draws. A condition without draws becomes one column."""
    return np.asarray(values, float).reshape(len(values), -1)


def _group_of(groups: Groups, n: int) -> np.ndarray:
    return numbered(n if groups is None else list(groups))


def _estimate(
    values: np.ndarray, over_samples: Interval, complete: bool, least: float, most: float
) -> Estimate:
    value = values.mean()
    interval = over_samples if complete else with_draws(value, over_samples, values.mean(axis=0))
    return Estimate(float(value), *map(float, np.clip(interval, least, most)))


def difference(
    chosen: np.ndarray, draws: np.ndarray, measure: Measure, groups: Groups = None, complete: bool = False
) -> Estimate:
    """The mean of `chosen` (samples) less that of `draws` (samples × draws, or samples), paired by sample.

    The interval allows for the samples and for the draws. With one draw it is about that draw alone, and with
    `complete` the draws are all the sets that there are. Samples of one group count as one.
    """
    paired = _by_draw(chosen) - _by_draw(draws)
    by_sample, group_of = paired.mean(axis=1), _group_of(groups, len(paired))
    if measure == "logprob" or not group_of.max():
        return _estimate(paired, mean_interval(by_sample, group_of), complete, -np.inf, np.inf)
    # One more sample each way (Bonett and Price), so that samples which all agree do not give certainty.
    size = round(len(group_of) / (group_of.max() + 1))  # each as heavy as a group
    extra, added = np.repeat(group_of.max() + np.array([1, 2]), size), np.repeat([-1, 1], size)
    low, high = mean_interval(np.append(by_sample, added), np.append(group_of, extra))
    most = max(1.0, np.abs(paired).max())  # a difference of differences can pass 1
    # Near the ends, those two look like great skew. Wilson's interval is that of the most varied samples that
    # could have this mean, so none need be wider.
    sizes = np.bincount(group_of)
    ends = wilson((paired.mean() / most + 1) / 2, sizes.sum() ** 2 / np.sum(sizes**2))
    low, high = np.maximum(low, (2 * ends[0] - 1) * most), np.minimum(high, (2 * ends[1] - 1) * most)
    over_samples = np.minimum(low, paired.mean()), np.maximum(high, paired.mean())
    return _estimate(paired, over_samples, complete, -most, most)


def level(draws: np.ndarray, measure: Measure, groups: Groups = None, complete: bool = False) -> Estimate:
    """The mean of a control (samples × draws) or of one condition (samples), allowing for both."""
    values = _by_draw(draws)
    by_sample, group_of = values.mean(axis=1), _group_of(groups, len(values))
    if measure == "logprob":
        return _estimate(values, mean_interval(by_sample, group_of), complete, -np.inf, np.inf)
    return _estimate(values, share_interval(by_sample, group_of), complete, 0, 1)


def rank_p(chosen: float, draws: np.ndarray, better: bool = False) -> float:
    """(1 + the draws that do at least as much harm) / (draws + 1); with `better`, at least as well."""
    sign = 1 if better else -1
    return float(1 + np.sum(sign * draws >= sign * chosen - _ROUNDING)) / (len(draws) + 1)


def gain_bounds(test: Any) -> tuple[float, float]:
    """The interval of a test's difference, signed so that above 0 the set does more than its controls."""
    return (test["low"], test["high"]) if test["better"] else (-test["high"], -test["low"])


def ruled_out(test: Any) -> bool:
    """Whether the test excludes any difference worth having, at the positions that it changed."""
    return bool(
        (test["draws"] >= FULL_DRAWS or test["complete"]) and gain_bounds(test)[1] < WORTH[test["measure"]]
    )


def verdict(test: Any) -> Verdict:
    """What a row of a tests table allows a sentence to say.

    A set that was changed at some positions alone is never cleared, since it may act at another.
    """
    if test["p"] <= LEVEL and gain_bounds(test)[0] > 0:
        return "more"
    if ruled_out(test):
        return "no more" if test["where"] == "all" else "undecided"
    return "undecided" if test["draws"] >= FULL_DRAWS else "untested"


def contrast(
    chosen: np.ndarray,
    draws: np.ndarray,
    measure: Measure,
    groups: Groups = None,
    *,
    better: bool = False,
    complete: bool = False,
    where: str = "all",
) -> dict[str, Any]:
    """A row of a tests table, from a set's scores (samples) and a control's (samples × draws).

    The question is whether the set does more harm than the control or, with `better`, more good.
    """
    chosen, draws = np.asarray(chosen, float), _by_draw(draws)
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
        "where": where,
        **dict(zip(("set_mean", "set_low", "set_high"), own, strict=True)),
        **dict(zip(("control_mean", "control_low", "control_high"), control, strict=True)),
        "n": len(chosen),
        "independent": int(_group_of(groups, len(chosen)).max()) + 1,
    }
    return row | {"verdict": verdict(row)}
