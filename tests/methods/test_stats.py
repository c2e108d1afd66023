from collections import Counter

import numpy as np
import pytest
import scipy.stats

from lesion.core.experiments.controls import control_changes, random_order
from lesion.core.methods.effects import Scaling, effect_columns, gap_is_clear
from lesion.core.model.changes import Change
from lesion.core.model.units import Shape, Unit
from lesion.core.stats import intervals

VALUES = np.random.default_rng(0).normal(3, 2, 200)
SHAPE = Shape(layers=6, heads=5, head_width=4, neurons=30, hidden=20, context=50)


@pytest.mark.parametrize(("hits", "n"), [(0, 10), (7, 10), (36, 36)])
def test_wilson_equals_scipy(hits, n):
    assert intervals.wilson(hits / n, n) == pytest.approx(
        scipy.stats.binomtest(hits, n).proportion_ci(method="wilson")
    )


def test_sums_bootstrap_and_jackknife_agree_with_the_textbook_on_a_mean():
    textbook = scipy.stats.t.interval(0.95, 199, VALUES.mean(), scipy.stats.sem(VALUES))
    assert intervals.from_sums(VALUES.mean(), (VALUES**2).sum(), 200) == pytest.approx(textbook)
    resampled = intervals.Bootstrap(200, 0).mean(VALUES, name="mean")
    assert (resampled["low"], resampled["high"]) == pytest.approx(textbook, abs=0.03)
    left_out = intervals.jackknife(200, lambda mask: VALUES[mask].mean())
    assert (left_out["low"], left_out["high"]) == pytest.approx(
        scipy.stats.ttest_1samp(VALUES, 0).confidence_interval()
    )


def test_copies_of_a_sample_in_one_group_do_not_narrow_the_interval():
    once = intervals.Bootstrap(20, 0).mean(VALUES[:20], name="mean")
    grouped = intervals.Bootstrap(list(np.repeat(range(20), 9)), 0).mean(
        np.repeat(VALUES[:20], 9), name="mean"
    )
    assert grouped == pytest.approx(once)


def test_one_sample_has_no_interval():
    assert np.isnan(intervals.Bootstrap(1, 0).mean(VALUES[:1], name="mean")["low"])
    assert np.isnan(intervals.from_sums(np.ones(1), np.ones(1), 1)[0])


def test_an_effect_is_a_ratio_of_means_resampled_in_pairs():
    reference = -np.abs(VALUES) - 1
    patched = {
        "reference": reference,
        "other": reference * 3,
        "change": np.stack([reference / 4, np.ones(200)], 1),
    }
    columns = effect_columns(patched, Scaling("mean"), intervals.Bootstrap(200, 0))
    assert columns["effect"] == pytest.approx([-0.25, 1 / -reference.mean()])
    assert (columns["low"][0], columns["high"][0], columns["gap_share"][0]) == pytest.approx(
        (-0.25, -0.25, 0.125)
    )
    assert effect_columns(patched, Scaling("raw"), intervals.Bootstrap(200, 0))["effect"][1] == pytest.approx(
        1
    )


def test_a_share_of_the_gap_is_bounded_where_the_prompts_mean_is_near_zero():
    reference = VALUES - VALUES.mean() + 0.01
    patched = {"reference": reference, "other": reference - 2, "change": np.full((200, 1), -0.7)}
    columns = effect_columns(patched, Scaling("gap", 2), intervals.Bootstrap(200, 0))
    assert [columns[name][0] for name in ("effect", "low", "high")] == pytest.approx([-0.35] * 3)
    assert gap_is_clear(patched, np.arange(200))
    assert not gap_is_clear(patched | {"other": reference[::-1]}, np.arange(200))


def test_a_few_pairs_with_almost_no_gap_take_the_runs():
    patched = {"reference": np.ones(2), "other": np.full(2, 0.999), "change": np.full((2, 1), -0.5)}
    assert effect_columns(patched, Scaling("gap", 2), intervals.Bootstrap(2, 0))["effect"] == pytest.approx(
        [-0.25]
    )


def test_tests_and_their_correction():
    effects = np.stack([VALUES, VALUES - 3, np.zeros(200)], 1)
    assert intervals.p_values(effects) == pytest.approx(
        [*scipy.stats.ttest_1samp(effects[:, :2], 0).pvalue, 1]
    )
    assert list(intervals.benjamini_hochberg(np.array([0.02, 0.9, 0.024, 0.045]))) == [
        True,
        False,
        True,
        False,
    ]


def test_the_papers_counts_of_typo_heads():
    assert [intervals.top_count(0.015, heads) for heads in (26 * 8, 42 * 16, 46 * 32, 12)] == [3, 10, 22, 1]
    assert list(intervals.largest(np.array([1, 5, 3, 5, 0]), 3)) == [1, 3, 2]


def test_controls_match_the_chosen_set():
    chosen = {
        Unit("head", 1, 0),
        Unit("head", 1, 4),
        Unit("neuron", 5, 3),
        *(Unit("head", 2, n) for n in range(4)),
    }

    def drawn(control, count):
        return [
            other.units
            for other in control_changes(SHAPE, Change(frozenset(chosen)), control, 0, count).changes
        ]

    draws = drawn("matched", 10)
    assert len({*draws, frozenset(chosen)}) == 11
    assert drawn("matched", 3) == draws[:3]
    for control in draws:
        assert Counter(unit[:2] for unit in control) == Counter(unit[:2] for unit in chosen)
    assert Counter(unit.kind for unit in drawn("random", 1)[0]) == {"head": 6, "neuron": 1}
    assert random_order(SHAPE, "head", 9, 0, 0)[:4] == random_order(SHAPE, "head", 4, 0, 0)
