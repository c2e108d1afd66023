"""The typo study's `dose` stage: whether strengthening the compensation neurons helps with typos."""

from lesion.core.runs.run import Tables
from lesion.core.stages.dose import DOSE_TABLES, FACTORS, against_matched, dose_tables, doubled, scaled_by
from lesion.core.stages.sentences import counted
from lesion.core.stages.set_tests import planned_draws
from lesion.core.stages.settings import TypoSettings
from lesion.core.stages.stage import Sizes, Stage
from lesion.core.stages.study import Unavailable
from lesion.core.tasks.typos.build import TypoStudy
from lesion.core.tasks.typos.roles import nominate
from lesion.core.tasks.typos.screening import noun_of


def dose(study: TypoStudy) -> Tables:
    study.require_neurons()
    if not (samples := study.unscreened()):
        raise Unavailable(f"No sample is left to test on. Add more {noun_of(study.settings)}s.")
    inputs = {name: [sample.query(name) for sample in samples] for name in ("typo", "clean")}
    return dose_tables(study, nominate(study)[0]["neuron", "compensation"], inputs, range(len(samples)))


def _finding(tables: Tables, settings: TypoSettings) -> str:
    row = tables["dose"].iloc[0]
    return (
        f"On {counted(row['n'], 'unscreened sample')} with typos, doubling the "
        f"{counted(row['units'], 'compensation neuron')} {doubled(tables, 'typo')}. {against_matched(tables, 'typo')} "
        f"Without typos it {doubled(tables, 'clean')}."
    )


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    conditions = 1 + (len(FACTORS) - 1) * (1 + planned_draws(settings))
    return 100 * sizes.identify + sizes.evaluate * (65 + 2 * sizes.length * conditions)


DOSE = Stage(
    name="dose",
    question="Does strengthening the compensation neurons help with typos?",
    compute=dose,
    tables=DOSE_TABLES,
    cost=_cost,
    finding=_finding,
    methods=lambda tables, settings: (
        f"At every position, the neurons nominated for compensation were {scaled_by(tables, 'sample')}."
    ),
    holds_out=True,
    default=False,
)
