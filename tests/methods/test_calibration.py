"""Intervals cover a known truth 95% of the time, and chance passes a test 5% of it, at the `quick` preset's sizes.

The truth is a tiny model's value on a whole population of prompts, and of sets. Each trial draws from those.
"""

from itertools import combinations, islice

import numpy as np
import pytest

from lesion.core import load_model
from lesion.core.data.papers import arithmetic
from lesion.core.experiments.controls import CONTROLS, control_changes
from lesion.core.methods.ablation import ablate
from lesion.core.methods.effects import Scaling, effect_columns
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Pair
from lesion.core.model.changes import Change
from lesion.core.stats import contrasts, intervals

TRIALS = 400
#: 400 trials put a true 95% within 0.022 of that, 19 times in 20.
ENOUGH = 0.92
SCORES = {"accuracy": "correct", "logprob": "logprob"}


@pytest.fixture(scope="module")
def model(trained):
    return load_model(trained)


@pytest.fixture(scope="module")
def queries(model):
    problems = arithmetic.drawn_evenly(arithmetic.templates("addition"), arithmetic.pools(model.tokens), 0)
    made = (problem.query(model.tokens) for problem in problems)
    return list(islice((query for query in made if len(query.prompt) < 26), 120))


@pytest.fixture(scope="module")
def patched(model, queries):
    pairs = [Pair(q.prompt, other.prompt, q.answer) for q, other in zip(queries, queries[::-1], strict=True)]
    return patch_to_logits(model, pairs)


@pytest.fixture(scope="module")
def knocked(model, queries):
    """Every set of three of the twelve heads, and its scores as samples × sets."""
    sets = [frozenset(units) for units in combinations(model.shape.units("head"), 3)]
    return sets, ablate(model, queries, [Change(units, "zero", "last") for units in sets])


def coverage(trial):
    generator = np.random.default_rng(0)
    results = [trial(generator) for _ in range(TRIALS)]
    return np.mean([(low - 1e-9 <= truth) & (truth <= high + 1e-9) for low, truth, high in results])


@pytest.mark.parametrize("n", [2, 4, 8, 24])
@pytest.mark.parametrize("copies", [1, 3])
def test_an_effect(patched, n, copies):
    truth = patched["change"].mean(axis=0) / abs(patched["reference"].mean())

    def trial(generator):
        rows = np.repeat(generator.integers(120, size=n), copies)
        part = {name: patched[name][rows] for name in ("change", "reference", "other")}
        found = effect_columns(
            part, Scaling("mean"), intervals.Bootstrap(list(np.repeat(range(n), copies)), 0)
        )
        return found["low"], truth, found["high"]

    assert ENOUGH < coverage(trial) < 0.985


@pytest.mark.parametrize("n", [4, 24])
def test_any_statistic_of_resampled_means(patched, n, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 200)
    change, gap = patched["change"], np.abs(patched["reference"])

    def trial(generator):
        rows, bootstrap = generator.integers(120, size=n), intervals.Bootstrap(n, 0)
        resampled = bootstrap.means(change[rows]) / bootstrap.means(gap[rows])[:, None]
        low, high = bootstrap.interval(change[rows].mean(axis=0) / gap[rows].mean(), resampled)
        return low, change.mean(axis=0) / gap.mean(), high

    assert ENOUGH < coverage(trial) < 0.985


@pytest.mark.parametrize(("n", "copies"), [(8, 1), (24, 1), (4, 3), (12, 2)])
def test_an_accuracy_even_with_repeated_prompts(knocked, n, copies):
    correct = knocked[1]["correct"]

    def trial(generator):
        rows = np.repeat(generator.integers(120, size=n), copies)
        found = intervals.Bootstrap(list(np.repeat(range(n), copies)), 0).accuracy(correct[rows])
        return found["low"], correct.mean(axis=0), found["high"]

    assert ENOUGH < coverage(trial) < 0.985


@pytest.mark.parametrize("measure", SCORES)
@pytest.mark.parametrize("draws", [2, 19])
def test_a_control_and_a_difference_from_it(knocked, measure, draws):
    values = knocked[1][SCORES[measure]].astype(float)

    def drawn(generator):
        rows = values[generator.integers(120, size=24)]
        return rows, rows[:, generator.integers(values.shape[1], size=draws)]

    def control(generator):
        found = contrasts.level(drawn(generator)[1], measure)
        return found.low, values.mean(), found.high

    def difference(generator):
        (rows, others), chosen = drawn(generator), generator.integers(values.shape[1])
        found = contrasts.difference(rows[:, chosen], others, measure)
        return found.low, values[:, chosen].mean() - values.mean(), found.high

    assert coverage(control) > ENOUGH
    assert coverage(difference) > ENOUGH


@pytest.mark.parametrize("n", [6, 12, 24])
@pytest.mark.parametrize(("own", "others"), [(0.02, 0.98), (0.1, 0.9), (0.2, 1.0), (0.9, 1.0), (0.98, 0.98)])
def test_a_difference_of_accuracies_near_the_ends(n, own, others):
    def trial(generator):
        found = contrasts.difference(
            generator.random(n) < own, generator.random((n, 19)) < others, "accuracy"
        )
        return found.low, own - others, found.high

    assert coverage(trial) > ENOUGH


@pytest.mark.parametrize("n", [6, 12])
def test_a_set_that_loses_every_answer_beside_controls_that_lose_none_is_decided(n):
    test = contrasts.contrast(np.zeros(n), np.ones((n, 19)), "accuracy")
    assert test["verdict"] == "more" and test["high"] < -0.2


@pytest.mark.parametrize("control", CONTROLS)
def test_a_random_set_reaches_the_level_one_time_in_twenty(model, knocked, control):
    sets, scores = knocked
    column, generator = {units: n for n, units in enumerate(sets)}, np.random.default_rng(0)
    reached = {measure: [] for measure in SCORES}
    for seed in range(600):
        chosen, rows = sets[generator.integers(len(sets))], generator.integers(120, size=24)
        others = [
            column[drawn.units]
            for drawn in control_changes(model.shape, Change(chosen), control, seed, 19).changes
        ]
        for measure, name in SCORES.items():
            means = scores[name][rows].mean(axis=0)
            reached[measure].append(contrasts.rank_p(means[column[chosen]], means[others]) <= 0.05)
    assert 0.025 < np.mean(reached["logprob"]) < 0.07
    assert np.mean(reached["accuracy"]) < 0.07  # ties count against the set, so this one is lower
