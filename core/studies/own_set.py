"""What the `set` stages share: the user's set ablated, or with `keep_only` all but it."""

from collections.abc import Callable, Collection
from typing import Any

from lesion.core.methods.controls import with_controls
from lesion.core.model.units import Intervention, Unit, parse_units
from lesion.core.runs.run import Tables
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.sentences import ablated, beside_draws, counted, interval, row_of, with_tests
from lesion.core.studies.set_tests import SetTests, tests_tables
from lesion.core.studies.settings import Settings
from lesion.core.studies.study import Study

_NAMED = 8


def _change(study: Study[Any, Any]) -> Callable[[Collection[Unit]], Intervention]:
    return study.keep_only if study.settings.keep_only else study.knock_out


def conditions(study: Study[Any, Any], labelled: bool = False) -> Conditions:
    """The intact model, the set, and its controls. `labelled` adds the typo tables' column `units`."""
    settings, made = study.settings, Conditions()
    made.add(Intervention(), 0, **({"units": "none"} if labelled else {}), choice="none")
    for choice, draw, units in with_controls(
        study.shape, parse_units(settings.units), settings.seed, settings.draws
    ):
        made.add(_change(study)(units), draw, **({"units": "set"} if labelled else {}), choice=choice)
    return made


def tested(study: Study[Any, Any], tests: SetTests) -> Tables:
    tests.add(parse_units(study.settings.units), change=_change(study), better=study.settings.keep_only)
    return tests_tables("set", tests)


def finding(tables: Tables, settings: Settings, which: str, accuracy: str) -> str:
    intact, own = (row_of(tables["set"], input=which, choice=choice) for choice in ("none", "top"))
    names = settings.units.split(",")
    named = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
    where = " at the last position" if getattr(settings, "where", "all") == "last" else ""
    done = f"With only {named} kept" if settings.keep_only else f"With {named} ablated"
    return (
        f"{done}{where}, {accuracy} on {counted(own['n'], 'sample')} goes from {intact['accuracy']:.0%} to "
        f"{interval(own, 'accuracy')}.{with_tests(tables, 'set')} If these samples chose the set, that overstates it."
    )


def methods(tables: Tables, settings: Settings) -> str:
    units = "Every unit of its kind but the set" if settings.keep_only else "The set"
    return (
        f"{units} {settings.units} was ablated on {counted(tables['set']['n'].iloc[0], 'sample')}, "
        f"{beside_draws(tables, 'set', settings)}. {ablated(settings)}"
    )
