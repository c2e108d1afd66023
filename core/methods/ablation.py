"""Scoring samples under interventions, and the means that a knockout puts in."""

from collections.abc import Sequence

import numpy as np
import torch

from lesion.core.methods.stats import Arrays
from lesion.core.model.answers import Query
from lesion.core.model.batches import everywhere, record
from lesion.core.model.model import Model
from lesion.core.model.scoring import Means, score, score_under
from lesion.core.model.tokens import Ids
from lesion.core.model.units import KINDS, Intervention, Where


def answer(model: Model, queries: Sequence[Query]) -> Arrays:
    """The intact model's scores, one row a query."""
    return dict(vars(score(model, queries))) if queries else {"correct": np.zeros(0), "logprob": np.zeros(0)}


def ablate(
    model: Model, queries: Sequence[Query], interventions: Sequence[Intervention], means: Means | None = None
) -> Arrays:
    """Scores as queries × interventions."""
    scores = score_under(model, queries, interventions, means)
    return {name: values.swapaxes(0, 1) for name, values in vars(scores).items()}


def activation_sums(model: Model, rows: Sequence[Ids], where: Where) -> Arrays:
    """For each kind of unit, its values summed over the last or all tokens of the rows: layers × columns."""
    sums: Arrays = {"count": np.array(0)}
    step = 64 if where == "last" else 4  # all of a row's activations are large
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        starts = [len(row) - 1 if where == "last" else 0 for row in some]
        trace = record(model, some, starts, everywhere(model, *KINDS))
        sums["count"] = sums["count"] + trace.offsets[-1]
        for kind in KINDS:
            layers = [trace[place].float().sum(0).cpu() for place in everywhere(model, kind)]
            sums[kind] = sums.get(kind, 0) + torch.stack(layers).numpy()
    return sums
