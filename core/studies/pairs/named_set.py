"""The `set` stage: the user's own set of units, against its controls."""

from lesion.core.model.units import parse_units
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.pairs.costs import condition_cost
from lesion.core.studies.pairs.knockout import against_controls
from lesion.core.studies.pairs.study import PairStudy
from lesion.core.studies.sentences import counted, interval, row_of
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import Stage, Table


def named_set(study: PairStudy) -> Tables:
    """The user's own set, knocked out on every sample."""
    conditions = against_controls(study, sorted(parse_units(study.settings.units)))
    scores = study.under("Knocking the set out", [sample.pair.query for sample in study.samples], conditions)
    return {
        "set": conditions.accuracy(scores, study.bootstrap(study.samples), input="prompt"),
        "set_samples": conditions.rows(scores, [sample.number for sample in study.samples]),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    none, top, random = (
        interval(row_of(tables["set"], choice=x), "accuracy") for x in ("none", "top", "random")
    )
    return f"Without the set, accuracy goes from {none} to {top}; random units leave {random}."


def _methods(tables: Tables, settings: PatchSettings) -> str:
    return (
        f"The set {settings.units} was knocked out on {counted(tables['set']['n'].iloc[0], 'prompt')}, beside "
        f"{counted(settings.draws, 'draw')} each of uniform and of layer-matched controls."
    )


SET = Stage(
    name="set",
    question="Does the model need this set of units?",
    compute=named_set,
    tables={
        "set": Table(
            "Accuracy without the set and its controls", c.CHOICE | {"input": "`prompt`"} | c.CONDITION
        ),
        "set_samples": Table("Each sample in each draw", c.SAMPLE | c.CHOICE | c.DRAW | c.SCORE),
    },
    cost=lambda settings, sizes: (
        sizes.samples * (2 * sizes.length + 2 * settings.draws * condition_cost(settings, sizes))
    ),
    finding=_finding,
    methods=_methods,
    given="units",
)
