"""Units' means over unrelated prose, for a change that has no samples of its own to take means from."""

from typing import TYPE_CHECKING

from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.methods import routines
from lesion.core.methods.means import from_sums
from lesion.core.model.answers import BETWEEN, FIRST, LAST
from lesion.core.stats.intervals import Arrays

if TYPE_CHECKING:
    from lesion.core.runs.runner import Runner


def unrelated_means(runner: "Runner", bos: bool | None) -> Arrays:
    """Return a table of means with one row for the first position, and one that all other positions share."""
    info = runner.info
    texts = [info.tokens.framed(bos=bos).encode(text)[: info.shape.context] for text in unrelated_sentences()]
    rows = [(ids, (FIRST, *[BETWEEN] * (len(ids) - 1))) for ids in texts]
    return from_sums(runner.call(routines.ablation.activation_sums, rows, "all", LAST + 1))
