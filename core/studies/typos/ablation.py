"""The `ablation` stage: held-out accuracy without the typo neurons and heads."""

from lesion.core.methods.controls import with_controls
from lesion.core.model.units import Intervention
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.sentences import counted, interval, row_of
from lesion.core.studies.settings import TypoSettings
from lesion.core.studies.stage import Stage
from lesion.core.studies.typos.accuracy import THREE_INPUTS, accuracy_tables, described
from lesion.core.studies.typos.blocks import SCORED_KINDS
from lesion.core.studies.typos.study import TypoStudy


def ablation(study: TypoStudy) -> Tables:
    """Tables 1 and 3, with layer-matched controls and the split input."""
    settings, conditions = study.settings, Conditions()
    conditions.add(Intervention(), units="none", choice="none", count=0)
    for kind in SCORED_KINDS:
        for choice, draw, units in with_controls(
            study.shape, study.deltas.top_units(kind), settings.seed, settings.draws
        ):
            conditions.add(Intervention(units), draw, units=f"{kind}s", choice=choice, count=len(units))
    return accuracy_tables(study, "ablation", study.evaluate, conditions)


def _finding(tables: Tables, settings: TypoSettings) -> str:
    table = tables["ablation"].query("input == 'typo'")
    parts = [
        f"Zeroing the typo {units} leaves {interval(row_of(table, units=units, choice='top'), 'accuracy')} "
        f"(random: {row_of(table, units=units, choice='random')['accuracy']:.0%}; layer-matched: "
        f"{row_of(table, units=units, choice='matched')['accuracy']:.0%})."
        for units in ("neurons", "heads")
    ]
    return (
        f"With typos the model names {interval(row_of(table, units='none'), 'accuracy')} of the "
        f"held-out words. {' '.join(parts)}"
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    return (
        f"The typo neurons and heads were zeroed at every position on {tables['ablation']['n'].iloc[0]:,} held-out "
        f"samples, which share no answer with those that chose them, beside {counted(settings.draws, 'draw')} each "
        "of uniform and of layer-matched controls."
    )


ABLATION = Stage(
    name="ablation",
    question="Does the model need the typo units?",
    compute=ablation,
    tables=described(
        "ablation",
        "specificity",
        {"units": "`none`, `neurons` or `heads`"} | c.CHOICE | {"count": "How many go"},
    ),
    cost=lambda settings, sizes: THREE_INPUTS * sizes.evaluate * (3 + 4 * settings.draws),
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
