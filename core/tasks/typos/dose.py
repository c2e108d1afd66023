"""The typo study's `dose` stage: whether strengthening the compensation neurons helps with typos."""

from lesion.core.errors import Unavailable
from lesion.core.runs.run import Tables
from lesion.core.stages.dose import DOSE_TABLES, FACTORS, dose_tables, doubling, scaled_by
from lesion.core.stages.sentences import counted, paragraphs
from lesion.core.stages.stage import Sizes, Stage
from lesion.core.tasks.typos.build import TypoStudy, require_neurons, unscreened
from lesion.core.tasks.typos.roles import nominate
from lesion.core.tasks.typos.screening import noun_of
from lesion.core.tasks.typos.settings import TypoSettings


def dose(study: TypoStudy) -> Tables:
    require_neurons(study)
    if not (samples := unscreened(study)):
        raise Unavailable(f"No sample is left to test on. Add more {noun_of(study.settings)}s.")
    return dose_tables(study, nominate(study)[0]["neuron", "compensation"], samples, ("typo", "clean"))


def _finding(tables: Tables, settings: TypoSettings) -> str:
    row = tables["dose"].iloc[0]
    done = f"Doubling the {counted(row['units'], 'compensation neuron')}"
    return paragraphs(
        str(doubling(tables, settings, "typo", done)),
        " ".join(doubling(tables, settings, "clean", "Without typos, doubling them").lead[:2]),
        "These samples were taken whether or not the model answers them, so "
        "accuracy starts lower than in the test of the typo neurons. The neurons differ too. These are the ones "
        "whose response to a typo is estimated to help most, and the typo neurons are the ones that respond most.",
    )


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    conditions = 1 + (len(FACTORS) - 1) * (1 + settings.test_draws())
    return 100 * sizes.identify + sizes.evaluate * (65 + 2 * sizes.length * conditions)


DOSE = Stage(
    name="dose",
    question="Does strengthening the compensation neurons help with typos?",
    compute=dose,
    tables=DOSE_TABLES,
    cost=_cost,
    finding=_finding,
    methods=lambda tables, settings: (
        f"The values {settings.change().at()} of the neurons nominated for compensation were "
        f"{scaled_by(tables, 'sample')}."
    ),
    holds_out=True,
    default=False,
)
