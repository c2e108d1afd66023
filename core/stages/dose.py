"""What the `dose` stages share: chosen units scaled by a range of factors, beside layer-matched sets."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from lesion.core.experiments.controls import rivals
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.sentences import counted, row_of
from lesion.core.stages.set_tests import SetTests, described_tests, tests_tables
from lesion.core.stages.stage import Table
from lesion.core.stages.study import Study
from lesion.core.stats.claims import amount, tested
from lesion.core.stats.intervals import Bootstrap

FACTORS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
#: The factor that a finding tests. It is fixed, since the best of several would be picked for its result.
TESTED = 2.0


def dose_tables(
    study: Study[Any, Any],
    units: Collection[Unit],
    inputs: Mapping[str, Sequence[Query]],
    groups: Sequence[Hashable],
) -> Tables:
    """`inputs` has the same samples in each of its forms."""

    def scaled(factor: float, chosen: Collection[Unit]) -> Change:
        return Change(frozenset(chosen), "scale", study.where, factor) if factor != 1 else Change()

    others = rivals(study.shape, units, "matched", study.settings.seed, study.test_draws).sets
    conditions = Conditions()
    for choice, sets in (("top", [units]), ("matched", others)):
        for factor in FACTORS:
            for draw, chosen in enumerate(sets):
                conditions.add(scaled(factor, chosen), draw, choice=choice, factor=factor)
    bootstrap, levels, draws, made = Bootstrap(groups, study.settings.seed), [], [], []
    for name, queries in inputs.items():
        tests = SetTests(study, queries, groups)
        values = tests.scores(conditions.interventions)
        gains = {measure: values[measure] - intact for measure, intact in tests.scores([Change()]).items()}
        scores = {"correct": values["accuracy"], "logprob": values["logprob"]}
        table = conditions.accuracy(scores, bootstrap).assign(
            input=name,
            units=len(units),
            **conditions.gains(values["accuracy"], FACTORS.index(1), bootstrap, "accuracy", "gain_"),
            **conditions.gains(values["logprob"], FACTORS.index(1), bootstrap, "logprob", "change_"),
        )
        levels.append(table)
        draws.append(conditions.draws(scores, bootstrap, input=name, change=gains["logprob"].mean(axis=0)))
        for factor in FACTORS:
            if factor != 1:
                labels, change = {"input": name, "factor": factor}, partial(scaled, factor)
                tests.add(
                    units, labels, change=change, draws={"matched": study.test_draws}, better=factor > 1
                )
        made.append(tests)
    tables = {"dose": pd.concat(levels, ignore_index=True), "dose_draws": pd.concat(draws, ignore_index=True)}
    return tables | dict(tests_tables("dose", *made))


def doubled(tables: Tables, name: str) -> str:
    """What the tested factor does on one input, to follow "Doubling them"."""
    intact, row = (row_of(tables["dose"], input=name, choice="top", factor=factor) for factor in (1, TESTED))
    gain = amount(row["gain"], row["gain_low"], row["gain_high"], "accuracy")
    change = amount(row["change"], row["change_low"], row["change_high"], "logprob")
    return (
        f"takes accuracy from {intact['accuracy']:.0%} to {row['accuracy']:.0%}, by {gain}, and changes "
        f"log-probability by {change}"
    )


def against_matched(tables: Tables, name: str) -> str:
    tests = tables["dose_tests"]
    return tested(tests[(tests["input"] == name) & (tests["factor"] == TESTED)], "the doubled set")


def scaled_by(tables: Tables, noun: str) -> str:
    """For the methods, to follow "were"."""
    factors, test = ", ".join(f"{factor:g}" for factor in FACTORS), tables["dose_tests"].iloc[0]
    return (
        f"multiplied by {factors} on {counted(test['n'], noun)} that took no part in choosing them and were not "
        f"screened for being answered, beside {counted(test['draws'], 'layer-matched set')}"
    )


_FACTOR = {"factor": "What the units' values are multiplied by"}
_INPUT = {"input": "`prompt`; for typos, `clean` or `typo`"}
_DOSE = {"choice": "The chosen units (`top`), or layer-`matched` sets"} | _FACTOR | _INPUT
_CHANGE = "The change of log-probability from the intact model"
DOSE_TABLES = {
    "dose": Table(
        "Accuracy as the units are weakened and strengthened",
        _DOSE
        | c.CONDITION
        | {"units": "How many are scaled"}
        | c.bounded("gain", "The change of accuracy from the intact model")
        | c.bounded("change", _CHANGE),
    ),
    "dose_draws": Table("Each draw of that", _DOSE | c.ONE_DRAW | {"change": _CHANGE}),
    **described_tests("dose", "Each factor", _INPUT | _FACTOR),
}
