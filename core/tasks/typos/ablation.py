"""The `ablation` stage: held-out accuracy without the typo neurons and heads."""

from lesion.core.experiments.controls import with_controls
from lesion.core.model.changes import Change
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.sentences import ablated, beside_draws, counted, interval, row_of, with_tests
from lesion.core.stages.set_tests import described_tests, planned_draws, tests_tables
from lesion.core.stages.settings import TypoSettings
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage
from lesion.core.tasks.typos.accuracy import THREE_INPUTS, accuracy_tables, described
from lesion.core.tasks.typos.blocks import scored_kinds
from lesion.core.tasks.typos.build import TypoStudy


def ablation(study: TypoStudy) -> Tables:
    """Tables 1 and 3, with layer-matched controls and the split input."""
    settings, conditions = study.settings, Conditions()
    conditions.add(Change(), units="none", choice="none", count=0)
    chosen = {kind: study.deltas.top_units(kind) for kind in scored_kinds(study.shape)}
    for kind, top in chosen.items():
        for choice, draw, units in with_controls(study.shape, top, settings.seed, settings.draws):
            conditions.add(study.knock_out(units), draw, units=f"{kind}s", choice=choice, count=len(units))
    tables, tests = accuracy_tables(study, "ablation", study.evaluate, conditions)
    for kind, top in chosen.items():
        matched = max(settings.neuron_draws or 0, study.test_draws) if kind == "neuron" else study.test_draws
        tests.add(top, {"units": f"{kind}s"}, draws={"random": study.test_draws, "matched": matched})
    return {**tables, **tests_tables("ablation", tests)}


def _finding(tables: Tables, settings: TypoSettings) -> str:
    table = tables["ablation"]
    intact = {name: row_of(table, units="none", input=name) for name in ("typo", "clean")}
    said = (
        f"With typos the model answers {interval(intact['typo'], 'accuracy')} of "
        f"{counted(intact['typo']['n'], 'held-out sample')}."
    )
    for units in table["units"].unique()[1:]:
        typo, clean = (row_of(table, units=units, choice="top", input=name) for name in ("typo", "clean"))
        said += (
            f" Ablating the {counted(typo['count'], 'typo ' + units[:-1])} leaves "
            f"{interval(typo, 'accuracy')}, and takes "
            f"clean accuracy from {intact['clean']['accuracy']:.0%} to {interval(clean, 'accuracy')}."
            f"{with_tests(tables, 'ablation', units=units)}"
        )
    return said


def _methods(tables: Tables, settings: TypoSettings) -> str:
    table = tables["ablation"]
    return (
        f"The typo {' and '.join(table['units'].unique()[1:])} were ablated on {table['n'].iloc[0]:,} "
        "held-out samples, "
        f"which share no answer with those that chose them, {beside_draws(tables, 'ablation', settings)}. "
        f"{ablated(settings)}"
    )


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    draws = planned_draws(settings)
    tests = 3 * draws - 2 * settings.draws + max(draws, settings.neuron_draws or 0)
    return sizes.evaluate * (THREE_INPUTS * (3 + 4 * settings.draws) + sizes.length * (2 + tests))


ABLATION = Stage(
    name="ablation",
    question="Does the model need the typo units?",
    compute=ablation,
    tables=described(
        "ablation",
        "specificity",
        {"units": "`none`, `neurons` or `heads`"} | c.CHOICE | {"count": "How many go"},
    )
    | described_tests("ablation", "The typo units on typo inputs", {"units": "`neurons` or `heads`"}),
    changes=(NARROW_INTERVALS, NO_TESTS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
