"""The `dose` stage: whether strengthening the key heads makes the model better."""

from lesion.core.methods.replacing import where_of, where_words
from lesion.core.runs.run import Tables
from lesion.core.stages.dose import DOSE_TABLES, FACTORS, against_matched, dose_tables, doubled, scaled_by
from lesion.core.stages.pairs.costs import condition_cost
from lesion.core.stages.pairs.study import PairStudy
from lesion.core.stages.sentences import counted
from lesion.core.stages.set_tests import planned_draws
from lesion.core.stages.settings import PatchSettings
from lesion.core.stages.stage import Sizes, Stage
from lesion.core.stages.study import Unavailable


def dose(study: PairStudy) -> Tables:
    if not (samples := study.unseen(study.unscreened())):
        raise Unavailable(
            "No held-out prompt is left to test on. Add pairs whose prompts are no counterfactuals."
        )
    queries = {"prompt": [sample.pair.query for sample in samples]}
    return dose_tables(study, study.key_heads, queries, [sample.group for sample in samples])


def _finding(tables: Tables, settings: PatchSettings) -> str:
    row = tables["dose"].iloc[0]
    return (
        f"On {counted(row['n'], 'unscreened prompt')}, doubling the top {counted(row['units'], 'head')} "
        f"{doubled(tables, 'prompt')}. {against_matched(tables, 'prompt')}"
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    where = where_words(where_of(settings.as_json()))
    return f"The key heads' outputs at {where} were {scaled_by(tables, 'prompt')}."


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    conditions = (len(FACTORS) - 1) * (1 + planned_draws(settings))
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
