"""The `set` stage: the user's own set of units, against its controls."""

from lesion.core.experiments.controls import control_read
from lesion.core.model.units import parse_units
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages import own_set, side_effects
from lesion.core.stages.pairs.costs import condition_cost
from lesion.core.stages.pairs.study import PairStudy
from lesion.core.stages.set_tests import described_tests, planned_draws, tests_tables
from lesion.core.stages.set_verdict import tests_twice
from lesion.core.stages.settings import PatchSettings
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage, Table


def _resampled(study: PairStudy) -> Tables:
    """The set's second test, with its values on the counterfactuals."""
    if not tests_twice(study.settings) or study.settings.keep_only:
        return {}
    study, units = study.for_named_units("resample"), parse_units(study.settings.units)
    tests = study.tests(study.samples)
    tests.add(units, draws={control_read(study.shape, units): study.test_draws})
    return tests_tables("set_resampled", tests)


def named_set(study: PairStudy) -> Tables:
    """The user's own set, on every sample."""
    samples, study = study.samples, study.for_named_units()
    conditions = own_set.conditions(study)
    scores = study.under("Testing the set", study.queries(samples), conditions.interventions)
    tests = study.tests(samples)
    tests.learn(conditions.interventions, scores)
    return {
        "set": conditions.accuracy(scores, study.bootstrap(samples), input="prompt"),
        "set_samples": conditions.rows(scores, [sample.number for sample in samples]),
        **own_set.tested(study, tests),
        **_resampled(study),
    }


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    conditions = settings.draws + 3 * planned_draws(settings, named=True)
    one = condition_cost(settings, sizes, True)
    return sizes.samples * (3 * sizes.length + conditions * one) + side_effects.cost(
        settings, conditions, one > 1
    )


SET = Stage(
    name="set",
    question="What does this set of units do?",
    compute=named_set,
    tables={
        "set": Table(
            "Accuracy with the set and its controls ablated", c.CHOICE | {"input": "`prompt`"} | c.CONDITION
        ),
        "set_samples": Table("Each sample in each draw", c.SAMPLE | c.CHOICE | c.DRAW | c.SCORE),
        **described_tests("set", "The set"),
        **described_tests("set_resampled", "The set given its values on the counterfactuals"),
        **own_set.SIDE_TABLES,
    },
    check=side_effects.check,
    cost=_cost,
    finding=lambda tables, settings: own_set.finding(tables, settings, "prompt", "accuracy"),
    methods=own_set.methods,
    given="units",
    changes=(NARROW_INTERVALS, NO_TESTS),
)
