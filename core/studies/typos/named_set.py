"""The typo study's `set` stage: the user's own set of units, against its controls."""

from lesion.core.methods.controls import with_controls
from lesion.core.model.units import Intervention, parse_units
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.sentences import counted, interval, row_of
from lesion.core.studies.settings import TypoSettings
from lesion.core.studies.stage import Stage
from lesion.core.studies.typos.accuracy import THREE_INPUTS, accuracy_tables, described
from lesion.core.studies.typos.study import TypoStudy


def named_set(study: TypoStudy) -> Tables:
    """The user's own set, zeroed on every sample."""
    settings, conditions = study.settings, Conditions()
    conditions.add(Intervention(), units="none", choice="none")
    for choice, draw, units in with_controls(
        study.shape, parse_units(settings.units), settings.seed, settings.draws
    ):
        conditions.add(Intervention(units), draw, units="set", choice=choice)
    tables = dict(accuracy_tables(study, "set", study.samples, conditions))
    tables["set_specificity"] = tables.pop("specificity")
    return tables


def _finding(tables: Tables, settings: TypoSettings) -> str:
    none, top, random = (
        interval(row_of(tables["set"], input="typo", choice=x), "accuracy") for x in ("none", "top", "random")
    )
    return f"Without the set, accuracy with typos goes from {none} to {top}; random units leave {random}."


def _methods(tables: Tables, settings: TypoSettings) -> str:
    return (
        f"The set {settings.units} was zeroed on {counted(tables['set']['n'].iloc[0], 'sample')}, beside "
        f"{counted(settings.draws, 'draw')} each of uniform and of layer-matched controls."
    )


SET = Stage(
    name="set",
    question="Does the model need this set of units?",
    compute=named_set,
    tables=described("set", "set_specificity", {"units": "`none` or `set`"} | c.CHOICE),
    cost=lambda settings, sizes: THREE_INPUTS * sizes.samples * (2 + 2 * settings.draws),
    finding=_finding,
    methods=_methods,
    given="units",
)
