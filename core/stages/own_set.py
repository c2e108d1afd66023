"""What the `set` stages share: the user's set ablated, or with `keep_only` all but it."""

from collections.abc import Callable, Collection
from typing import Any

from lesion.core.experiments.controls import with_controls
from lesion.core.methods.replacing import mode_of, where_of, where_words
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit, parse_units
from lesion.core.runs.run import Tables
from lesion.core.stages import side_effects
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.sentences import (
    ablated,
    beside_draws,
    counted,
    interval,
    outcome,
    row_of,
    tested_on,
    writes_in,
)
from lesion.core.stages.set_tests import SetTests, tests_tables
from lesion.core.stages.set_verdict import set_verdict
from lesion.core.stages.settings import Settings
from lesion.core.stages.study import Study
from lesion.core.stats import claims

_NAMED = 8


def _change(study: Study[Any, Any]) -> Callable[[Collection[Unit]], Change]:
    return study.keep_only if study.settings.keep_only else study.knock_out


def conditions(study: Study[Any, Any], labelled: bool = False) -> Conditions:
    """The intact model, the set, and its controls. `labelled` adds the typo tables' column `units`."""
    settings, made = study.settings, Conditions()
    made.add(Change(), 0, **({"units": "none"} if labelled else {}), choice="none")
    for choice, draw, units in with_controls(
        study.shape, parse_units(settings.units), settings.seed, settings.draws
    ):
        made.add(_change(study)(units), draw, **({"units": "set"} if labelled else {}), choice=choice)
    return made


def tested(study: Study[Any, Any], tests: SetTests) -> Tables:
    """The set against its controls, on the samples of `tests` and away from the task."""
    units, change, alone = parse_units(study.settings.units), _change(study), Conditions()
    tests.add(units, change=change, better=study.settings.keep_only)
    alone.add(Change(), choice="none")
    alone.add(change(units), choice="top")
    return {**tests_tables("set", tests), **side_effects.side_effects(study, "set_", alone, units, change)}


def finding(tables: Tables, settings: Settings, which: str, accuracy: str) -> str:
    names = settings.units.split(",")
    named = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
    done = f"Keeping only {named}" if settings.keep_only else f"Ablating {named}"
    done += f" at {where_words(where_of(settings.as_json(), named=True))} takes {accuracy} on"
    if "set_tests" not in tables:
        intact, own = (row_of(tables["set"], input=which, choice=choice) for choice in ("none", "top"))
        return f"{done} {counted(own['n'], 'sample')} from {intact['accuracy']:.0%} to {interval(own, 'accuracy')}."
    tests = tables["set_tests"]
    mode, resampled = mode_of(settings.study, settings.ablation), tables.get("set_resampled_tests")
    verdict = claims.tested(tests) if settings.keep_only else set_verdict(tests, resampled, mode)
    basis = tested_on(tests.iloc[0], settings, "sample" if settings.study == "typos" else "prompt")
    return (
        f"{done} {basis} {outcome(tests)}. {verdict}"
        f"{writes_in(settings)}{side_effects.finding(tables, 'set_', settings)} If you chose these units by "
        "looking at these same prompts, test them on new ones too."
    )


def methods(tables: Tables, settings: Settings) -> str:
    again = (
        " It was tested again with its values on the counterfactuals."
        if "set_resampled_tests" in tables
        else ""
    )
    units = "Every unit of its kind but the set" if settings.keep_only else "The set"
    return (
        f"{units} {settings.units} was ablated on {counted(tables['set']['n'].iloc[0], 'sample')}, "
        f"{beside_draws(tables, 'set', settings)}. {ablated(settings, named=True)}"
        f"{again}{side_effects.methods(tables, 'set_', settings)}"
    )


#: The tables that `tested` adds to a stage's own.
SIDE_TABLES = side_effects.described("set_", "The set")
