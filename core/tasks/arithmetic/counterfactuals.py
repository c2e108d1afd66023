"""The `counterfactuals` stage: both kinds of counterfactual, side by side."""

import pandas as pd

from lesion.core.model.changes import Change
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.pairs.costs import sweep_cost
from lesion.core.stages.sentences import counted, interval
from lesion.core.stages.settings import ArithmeticSettings
from lesion.core.stages.stage import NARROW_INTERVALS, Sizes, Stage, Table
from lesion.core.stages.study import Unavailable
from lesion.core.stages.tables import labelled
from lesion.core.tasks.arithmetic.build import LEAK, ArithmeticStudy
from lesion.core.tasks.arithmetic.overlaps import OVERLAPS, overlaps


def _knocked_out(study: ArithmeticStudy) -> pd.DataFrame:
    conditions, heads = Conditions(), study.key_heads
    conditions.add(Change(), heads="none out")
    conditions.add(study.knock_out(heads), heads=f"top {len(heads)} out")
    conditions.add(
        study.knock_out(set(study.shape.units("head")) - set(heads)), heads=f"only top {len(heads)} kept"
    )
    scores = study.under("Knocking heads out", study.queries(study.evaluate), conditions.interventions)
    return conditions.accuracy(scores, study.bootstrap(study.evaluate))


def counterfactuals(study: ArithmeticStudy) -> Tables:
    """The map, the leak and the knockout with the other kind of counterfactual, beside this run's."""
    own = study.settings.counterfactual
    kind = "words" if own == "operands" else "operands"
    other = ArithmeticStudy(study.settings.changed(counterfactual=kind), study.runners, study.progress)
    if shortage := other.shortage():
        raise Unavailable(f"With {kind} counterfactuals: {shortage}")
    label = f"Patching with {kind} counterfactuals"
    other.patched_heads = other.patched(label, other.identify, "head", study.settings.estimate)
    both = {own: study, kind: other}
    leaks = [
        {"counterfactual": name, **s.summary(pd.DataFrame(s.addition.tried))} for name, s in both.items()
    ]
    return {
        "counterfactual_heads": labelled("counterfactual", {name: s.heads for name, s in both.items()}),
        "counterfactual_leak": pd.DataFrame(leaks)[
            ["counterfactual", "leak", "leak_low", "leak_high", "leak_n"]
        ],
        "counterfactual_knockout": labelled(
            "counterfactual", {name: _knocked_out(s) for name, s in both.items()}
        ),
        "counterfactual_overlap": overlaps(
            study, {name: (s.identify, s.patched_heads) for name, s in both.items()}
        ),
    }


def _finding(tables: Tables, settings: ArithmeticSettings) -> str:
    row, leaks = tables["counterfactual_overlap"].iloc[0], tables["counterfactual_leak"]
    parts = " and ".join(
        f"{interval(leak, 'leak', prefix='leak_')} for {leak['counterfactual']}"
        for _, leak in leaks.iterrows()
    )
    return (
        f"The two kinds of counterfactual share {round(row['overlap'] * row['units'])} of their top "
        f"{row['units']} heads, on at least {counted(row['n'], 'pair')} each. The leak is {parts}."
    )


def _methods(tables: Tables, settings: ArithmeticSettings) -> str:
    other = tables["counterfactual_heads"].iloc[-1]
    return (
        f"Screening, patching and knockout were repeated with counterfactuals that change the "
        f"{other['counterfactual']}, patching {counted(other['n'], 'pair')}."
    )


def _cost(settings: ArithmeticSettings, sizes: Sizes) -> float:
    screening = 6 * sizes.length * sizes.samples
    return screening + sizes.identify * sweep_cost(settings, sizes) + 2 * sizes.evaluate * sizes.length


_KIND = {"counterfactual": "`operands` or `words`"}
COUNTERFACTUALS = Stage(
    name="counterfactuals",
    question="Does the kind of counterfactual change which heads are found?",
    compute=counterfactuals,
    tables={
        "counterfactual_heads": Table("Each head's effect under each kind", _KIND | c.HEAD | c.ESTIMATED),
        "counterfactual_leak": Table("How often each kind still gives the answer", _KIND | LEAK),
        "counterfactual_knockout": Table(
            "Held-out accuracy without each kind's key heads",
            _KIND | {"heads": "Which are out"} | c.CONDITION,
        ),
        "counterfactual_overlap": Table("How far the two kinds' key heads agree", OVERLAPS),
    },
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
    changes=(NARROW_INTERVALS,),
)
