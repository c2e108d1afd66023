"""The typo study's `set` stage: the user's own set of units, against its controls."""

from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages import own_set, side_effects
from lesion.core.stages.set_tests import described_tests, planned_draws
from lesion.core.stages.settings import TypoSettings
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage
from lesion.core.tasks.typos.accuracy import THREE_INPUTS, accuracy_tables, described
from lesion.core.tasks.typos.build import TypoStudy


def named_set(study: TypoStudy) -> Tables:
    """The user's own set, on every sample."""
    samples, study = study.samples, study.for_named_units()
    made, tests = accuracy_tables(study, "set", samples, own_set.conditions(study, labelled=True))
    tables = dict(made)
    tables["set_specificity"] = tables.pop("specificity")
    return {**tables, **own_set.tested(study, tests)}


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    tests = 2 * planned_draws(settings, named=True) - settings.draws
    elsewhere = side_effects.cost(settings, tests, everywhere=True)
    return sizes.samples * (THREE_INPUTS * (2 + 2 * settings.draws) + sizes.length * (1 + tests)) + elsewhere


SET = Stage(
    name="set",
    question="What does this set of units do?",
    compute=named_set,
    tables=described("set", "set_specificity", {"units": "`none` or `set`"} | c.CHOICE)
    | described_tests("set", "The set on typo inputs")
    | own_set.SIDE_TABLES,
    check=side_effects.check,
    cost=_cost,
    finding=lambda tables, settings: own_set.finding(tables, settings, "typo", "accuracy with typos"),
    methods=own_set.methods,
    given="units",
    changes=(NARROW_INTERVALS, NO_TESTS),
)
