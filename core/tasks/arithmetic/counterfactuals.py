"""The `counterfactuals` stage: both kinds of counterfactual, side by side."""

from dataclasses import replace

import pandas as pd

from lesion.core.errors import Unavailable
from lesion.core.experiments.conditions import Condition
from lesion.core.model.changes import INTACT
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import head_effects, key_heads, patch_units, patched_heads, sweep_cost
from lesion.core.stages.sentences import counted, interval, paragraphs
from lesion.core.stages.stage import NARROW_INTERVALS, Sizes, Stage, Table
from lesion.core.stages.study import Study
from lesion.core.stages.tables import labelled
from lesion.core.tasks.arithmetic.build import (
    LEAK,
    ArithmeticStudy,
    screened_sums,
    screening_summary,
    shortage,
)
from lesion.core.tasks.arithmetic.overlaps import OVERLAPS, overlaps
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings


def _knocked_out(study: ArithmeticStudy) -> pd.DataFrame:
    heads, off = key_heads(study), study.settings.change(key_heads(study))
    changes = {
        "none out": INTACT,
        f"top {len(heads)} out": off,
        f"only top {len(heads)} kept": replace(off, keep_only=True),
    }
    conditions = [Condition(change, {"heads": name}) for name, change in changes.items()]
    return study.measure("Knocking heads out", study.evaluate, conditions).accuracy().drop(columns="choice")


def counterfactuals(study: ArithmeticStudy) -> Tables:
    """The map, the leak and the knockout with the other kind of counterfactual, beside this run's."""
    own = study.settings.counterfactual
    kind = "words" if own == "operands" else "operands"
    other = Study(study.task, study.settings.changed(counterfactual=kind), study.runners, study.progress)
    if too_few := shortage(other):
        raise Unavailable(f"With {kind} counterfactuals: {too_few}")
    label = f"Patching with {kind} counterfactuals"
    other.computed[patched_heads] = patch_units(other, label, other.identify, "head", study.settings.estimate)
    both = {own: study, kind: other}
    leaks = [
        {"counterfactual": name, **screening_summary(s, pd.DataFrame(screened_sums(s).tried))}
        for name, s in both.items()
    ]
    return {
        "counterfactual_heads": labelled(
            "counterfactual", {name: head_effects(s) for name, s in both.items()}
        ),
        "counterfactual_leak": pd.DataFrame(leaks)[
            ["counterfactual", "leak", "leak_low", "leak_high", "leak_n"]
        ],
        "counterfactual_knockout": labelled(
            "counterfactual", {name: _knocked_out(s) for name, s in both.items()}
        ),
        "counterfactual_overlap": overlaps(
            study, {name: (s.identify, patched_heads(s)) for name, s in both.items()}
        ),
    }


def _finding(tables: Tables, settings: ArithmeticSettings) -> str:
    row, leaks = tables["counterfactual_overlap"].iloc[0], tables["counterfactual_leak"]
    parts = " and after ".join(
        f"{interval(leak, 'leak', prefix='leak_')} of those that change the {leak['counterfactual']}"
        for _, leak in leaks.iterrows()
    )
    return paragraphs(
        f"Counterfactuals that change the numbers and those that change the words agree on "
        f"{round(row['overlap'] * row['units'])} of the top {row['units']} heads. Each kind had at least "
        f"{counted(row['n'], 'pair')}.",
        f"A good counterfactual changes the answer. The model still gives the original answer after {parts}.",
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
