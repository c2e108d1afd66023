"""What the `dose` stages share: chosen units scaled by a range of factors, beside layer-matched sets."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.experiment import Experiment, measure
from lesion.core.experiments.samples import Sample
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, row_of
from lesion.core.stages.set_tests import described_tests, tests_tables
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Table
from lesion.core.stages.study import Study
from lesion.core.stages.verdict import Tested, Verdict, verdict
from lesion.core.stats.contrasts import Estimate

FACTORS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
#: The factor that a finding tests. It is fixed, since the best of several would be picked for its result.
TESTED = 2.0


def dose_tables(
    study: Study[Any], units: Collection[Unit], samples: Sequence[Sample], inputs: Sequence[str]
) -> Tables:
    settings = study.settings
    scaled = replace(settings.change(units), action="scale")
    conditions = [
        Condition(replace(scaled, amount=factor), {"factor": factor}, {"matched": settings.test_draws()})
        for factor in FACTORS
    ]
    results = measure(Experiment(samples, conditions, settings.seed, inputs), study, "Scaling the units")
    levels, draws = [], []
    for name, measured in results.items():
        gains = measured.gains("accuracy", "gain") | measured.gains("logprob", "change")
        levels.append(measured.accuracy(input=name, units=len(units)).assign(**gains))
        change = measured.scores["logprob"].astype(float) - measured.intact["logprob"][:, None]
        draws.append(measured.draws(input=name, change=change.mean(axis=0)))
    tables = {"dose": pd.concat(levels, ignore_index=True), "dose_draws": pd.concat(draws, ignore_index=True)}
    tests = (measured.tests("factor", input=name) for name, measured in results.items())
    return {**tables, **tests_tables("dose", *tests)}


def doubling(tables: Tables, settings: Settings, name: str, done: str) -> Verdict:
    """Return the verdict on the tested factor for one input. `done` names that change."""
    tested = Tested.among(tables, "dose", input=name, factor=TESTED)
    assert tested
    gain = row_of(tables["dose"], input=name, choice="top", factor=TESTED)[["gain", "gain_low", "gain_high"]]
    change = replace(settings.change(), action="scale", amount=TESTED)
    return verdict(done, change, replace(tested, gain=Estimate(*gain)), settings, f"new {settings.noun}")


def scaled_by(tables: Tables, noun: str) -> str:
    """Return the part of a methods sentence that follows "The units were"."""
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
