"""A run's own metric, without and with a change."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from lesion.core.engine.edits import Means
from lesion.core.engine.model import Model
from lesion.core.engine.scoring import Baseline
from lesion.core.methods.pair_metric import PairMetric
from lesion.core.model.answers import Pair, Query
from lesion.core.model.changes import Change
from lesion.core.stats.intervals import Arrays


def on_baseline(baseline: Baseline, pairs: Sequence[Pair], change: Change, metric: str) -> np.ndarray:
    """Return a metric of one token as pairs × (intact, changed). The baseline's first rows are those of the pairs."""
    rows = baseline.queries[: len(pairs)]
    starts = [0, *accumulate(len(row.ids) - len(row.prompt) + 1 for row in rows)]
    read = [start + pair.shared for start, pair in zip(starts, pairs, strict=False)]
    finals = [baseline.intact_finals[read], baseline.finals_under(change, len(rows))[read]]
    with baseline.model.locked():
        measured = PairMetric(baseline.model, pairs, metric)
        measured.anchor(finals[0], finals[0])
        return torch.stack([measured(final) for final in finals], 1).float().cpu().numpy()


def metric_under(
    model: Model, rows: Sequence[tuple[Query, Pair]], change: Change, metric: str, means: Means
) -> Arrays:
    """`metric` is as `on_baseline` gives it. Each row is a query with what the change needs, and its pair."""
    baseline = Baseline(model, [replace(query, also=()) for query, _ in rows], [change], means)
    return {"metric": on_baseline(baseline, [pair for _, pair in rows], change, metric)}
