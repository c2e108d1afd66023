"""The `dose` stage: whether strengthening the key heads makes the model better."""

from lesion.core.errors import Unavailable
from lesion.core.experiments.samples import unseen
from lesion.core.runs.run import Tables
from lesion.core.stages.dose import DOSE_TABLES, FACTORS, dose_tables, doubling, scaled_by
from lesion.core.stages.pairs.ranking import PairStudy, key_heads
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.sentences import paragraphs
from lesion.core.stages.stage import Sizes, Stage, condition_cost


def dose(study: PairStudy) -> Tables:
    if not (samples := unseen(study.task.unscreened(study), study.identify, study.note)):
        raise Unavailable(
            "No held-out prompt is left to test on. Add pairs whose prompts are no counterfactuals."
        )
    return dose_tables(study, key_heads(study), samples, ["prompt"])


def _finding(tables: Tables, settings: PatchSettings) -> str:
    row = tables["dose"].iloc[0]
    heads = f"the top {row['units']} heads" if row["units"] > 1 else "the top head"
    return paragraphs(
        str(doubling(tables, settings, "prompt", f"Doubling {heads} {settings.change().at()}")),
        "These prompts were taken whether or not the model answers them, so that accuracy has room to rise.",
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    return f"The key heads' outputs {settings.change().at()} were {scaled_by(tables, 'prompt')}."


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    conditions = (len(FACTORS) - 1) * (1 + settings.test_draws())
    return sizes.evaluate * (sizes.length + conditions * condition_cost(settings, sizes))


DOSE = Stage(
    name="dose",
    question="Does strengthening the key heads make the model better?",
    compute=dose,
    tables=DOSE_TABLES,
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
    default=False,
)
