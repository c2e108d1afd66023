"""Units' means over unrelated prose, for a change that has no samples of its own to take means from."""

from typing import TYPE_CHECKING

from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.methods import routines
from lesion.core.methods.means import MeanPlan, from_sums
from lesion.core.model.answers import BETWEEN, FIRST, Pair, Query
from lesion.core.model.info import ModelInfo
from lesion.core.model.tokens import Ids
from lesion.core.stats.intervals import Arrays

if TYPE_CHECKING:
    from lesion.core.runs.runner import Runner


class _ProsePlan(MeanPlan):
    """One mean for the first position, and one that all other positions share."""

    def averaged(self) -> list[tuple[Ids, Ids]]:
        return [(ids, (FIRST, *[BETWEEN] * (len(ids) - 1))) for ids in self._prompts]

    def placed(self, query: Query, pair: Pair | None = None) -> Query:
        return query


def unrelated_plan(info: ModelInfo, bos: bool | None) -> MeanPlan:
    tokens = info.tokens.framed(bos=bos)
    return _ProsePlan([tokens.encode(text)[: info.shape.context] for text in unrelated_sentences()], "all")


def unrelated_means(runner: "Runner", bos: bool | None) -> Arrays:
    """Return the table of means that `unrelated_plan` describes."""
    plan = unrelated_plan(runner.info, bos)
    return from_sums(runner.call(routines.ablation.activation_sums, plan.averaged(), plan.where, plan.size))
