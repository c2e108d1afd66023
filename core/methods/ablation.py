"""Scoring samples and writing replies under changes, and the means that a knockout puts in."""

from collections.abc import Sequence

import numpy as np
import torch

from lesion.core.engine.batches import everywhere, record
from lesion.core.engine.edits import Means
from lesion.core.engine.generation import Sampling, write_replies
from lesion.core.engine.model import Model
from lesion.core.engine.scoring import score, score_under
from lesion.core.methods.joining import RowForEach
from lesion.core.methods.means import MeanPlan, from_sums
from lesion.core.model.answers import BETWEEN, LAST, Query
from lesion.core.model.changes import Change
from lesion.core.model.positions import Where
from lesion.core.model.tokens import Ids
from lesion.core.model.units import KINDS
from lesion.core.stats.intervals import Arrays


@RowForEach("queries")
def answer(model: Model, queries: Sequence[Query]) -> Arrays:
    """Return the intact model's scores, one row a query."""
    return dict(vars(score(model, queries))) if queries else {"correct": np.zeros(0), "logprob": np.zeros(0)}


@RowForEach("queries")
def ablate(
    model: Model, queries: Sequence[Query], changes: Sequence[Change], means: Means | None = None
) -> Arrays:
    """Return scores as queries × changes."""
    scores = score_under(model, queries, changes, means)
    return {name: values.swapaxes(0, 1) for name, values in vars(scores).items()}


@RowForEach("queries")
def replies(
    model: Model,
    queries: Sequence[Query],
    changes: Sequence[Change],
    length: int,
    means: Means | None = None,
    temperature: float = 0.0,
    seed: int = 0,
) -> Arrays:
    """Return the replies to the queries' prompts. The queries' answers are ignored, and may be empty.

    `tokens` is queries × changes × `length`, with -1 after a reply's last token, and `lengths` counts them. A reply
    that is `finished` has a token that ends it as its last. Any other was cut off.
    """
    asked = [(query, change) for query in queries for change in changes]
    tokens, lengths = np.full((len(asked), length), -1, np.int32), np.zeros(len(asked), int)
    for step in write_replies(model, asked, length, means, Sampling(temperature, seed)):
        rows = list(step)
        tokens[rows, lengths[rows]] = list(step.values())
        lengths[rows] += 1
    arrays = {
        "tokens": tokens,
        "lengths": lengths,
        "finished": np.isin(tokens, list(model.tokens.endings)).any(1),
    }
    return {
        name: values.reshape(len(queries), len(changes), *values.shape[1:]) for name, values in arrays.items()
    }


def activation_sums(model: Model, rows: Sequence[tuple[Ids, Ids]], where: Where, width: int) -> Arrays:
    """Return each kind of unit's values, summed by their row of means: layers × `width` × columns, with a `count`.

    `rows` are prompts, each with the rows of as many of its last tokens as are to be summed.
    """
    sums: Arrays = {}
    step = 128 if where == "last" else 16  # all of a row's activations are large
    # First tokens go by themselves, so that the other rows can share a long beginning.
    parts = [[row for row in rows if (len(row[0]) == 1) == alone] for alone in (True, False)]
    for some in (part[first : first + step] for part in parts for first in range(0, len(part), step)):
        starts = [len(ids) - len(own) for ids, own in some]
        trace = record(model, [ids for ids, _ in some], starts, everywhere(model, *KINDS))
        taken = torch.tensor([row for _, own in some for row in own])
        weights = torch.nn.functional.one_hot(taken, width).T.float()
        weights[BETWEEN] += taken > LAST  # a token that has no name in another prompt is like any of these
        sums["count"] = sums.get("count", 0) + weights.sum(1).numpy()
        for kind in KINDS:
            shape = (model.shape.layers, width, model.shape.columns_of(kind))
            total = sums.setdefault(kind, np.zeros(shape, np.float32))
            for place in everywhere(model, kind):
                total[place[1]] += (weights @ trace[place].float().cpu()).numpy()
    return sums


def unit_means(model: Model, plan: MeanPlan) -> Means:
    """Return a plan's table of means, computed now and not stored."""
    return from_sums(activation_sums(model, plan.averaged(), plan.where, plan.size))
