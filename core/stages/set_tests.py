"""The test of a chosen set against random sets, as the two tables that every stage with a control writes."""

from typing import Any

import pandas as pd

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.controls import CONTROLS
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.samples import unseen
from lesion.core.model.changes import Change
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.flips import study_prompts
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Table
from lesion.core.stages.study import Study

Tests = tuple[pd.DataFrame, pd.DataFrame]


def against_controls(settings: Settings, change: Change, named: bool = False, **labels: Any) -> Condition:
    """Return a change beside as many random and layer-matched sets as its test takes."""
    return Condition(change, labels, dict.fromkeys(CONTROLS, settings.test_draws(named)))


def tests_tables(name: str, *made: Tests) -> Tables:
    """Return the results of `Measurements.tests` as a stage's two tables, or none if nothing was tested."""
    if not (some := [tests for tests in made if len(tests[0])]):
        return {}
    tests, draws = (pd.concat(tables, ignore_index=True) for tables in zip(*some, strict=True))
    return {f"{name}_tests": tests, f"{name}_test_draws": draws}


def held_out_tests(study: Study[Any], name: str, measured: Measurements, **labels: Any) -> Tables:
    """Return the tests of units that the study chose, on those held-out samples that took no part in the choice."""
    samples = unseen(measured.samples, study.identify, study.note)
    tests = tests_tables(name, measured.of_samples(samples).tests(**labels)) if samples else {}
    return tests and {**tests, f"{name}_prompts": study_prompts(study, measured.of_samples(samples))}


def described_tests(name: str, what: str, labels: c.Columns | None = None) -> dict[str, Table]:
    """What `tests_tables` makes for sets with these labels."""
    control = (labels or {}) | {
        "control": "`random`, or layer-`matched`. Either may draw the chosen units too. For a direction, `shuffled`"
    }
    tests = (
        {"measure": "`accuracy`, or `logprob` as a change from the intact model"}
        | c.bounded("difference", "The set's mean less the draws', paired by sample", "")
        | {
            "p": "(1 + the draws that do at least as much) / (draws + 1)",
            "draws": "How many sets were drawn",
            "complete": "Whether those are all the sets that there are",
            "better": "Whether the question is of more good, and not of more harm",
            "where": "The positions at which the units were changed: `last`, `all`, or some by name",
        }
        | c.bounded("set_mean", "The measure with the chosen set", "set_")
        | c.bounded("control_mean", "Its mean over the draws", "control_")
        | c.N
        | {
            "independent": "How many of them are independent",
            "verdict": "`more`, `no more` (only if `where` is `all`), `undecided`, or `untested` for too few draws",
            "intact": "The intact model's accuracy or log-probability",
        }
    )
    draws = c.DRAW | {"accuracy": "With that set", "logprob": "The change from the intact model, in nats"}
    draws |= {"drawn": "The set's units"}
    return {
        f"{name}_tests": Table(f"{what}, tested against random sets", control | tests),
        f"{name}_test_draws": Table("Each of those random sets", control | draws),
    }
