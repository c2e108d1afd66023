"""Seeking a small set of heads that keeps the answers when every other head is knocked out."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from lesion.core.engine.batches import FINAL, in_batches, record
from lesion.core.engine.edits import Edit, taps
from lesion.core.engine.gradients import BACKWARD, taped
from lesion.core.engine.hardware import gradient_cost
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.scoring import Branches, answer_logprobs, judge
from lesion.core.model.answers import Query
from lesion.core.model.positions import Where
from lesion.core.stats.intervals import Arrays, largest

_KEPT_A_STEP = 0.88
_PATIENCE = 3  # steps below the target before the search ends


class Gated:
    """Queries whose heads each have a gate: 1 leaves the head alone, and 0 gives it its mean.

    `means` is layers × rows × columns.
    """

    def __init__(self, model: Model, queries: Sequence[Query], means: np.ndarray, where: Where) -> None:
        self.model, self.queries, self.means = model, queries, torch.tensor(means)
        self.branches = Branches(queries)
        rows = self.branches.rows
        lasts = [len(row.prompt) - 1 for row in rows]
        self.starts = lasts if where == "last" else [row.first_averaged() for row in rows]
        self.trace = record(model, [row.ids for row in rows], lasts, [], cache=any(self.starts))
        self.intact = self.branches.merged(judge(model, rows, self.trace[FINAL])).correct.mean()

    def _batch(self, kept: np.ndarray, numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        model, shape, bounds = self.model, self.model.shape, self.branches.bounds
        batch = Branches([self.queries[n] for n in numbers])
        tails = [
            Row(self.branches.rows[r].ids[self.starts[r] :], self.trace.paths[r][: self.starts[r]], owner)
            for owner, n in enumerate(numbers)
            for r in range(bounds[n], bounds[n + 1])
        ]
        tree = pack(tails, self.trace.cached)
        owners = {node: tail.tag for tail, path in zip(tails, tree.paths, strict=True) for node in path}
        taken = {
            node: row
            for query, tail, path in zip(batch.rows, tails, tree.paths, strict=True)
            for node, row in zip(path, query.means_taken()[len(tail.past) :], strict=True)
        }
        opened = torch.zeros(len(numbers), shape.count("head"))
        opened[:, kept] = 1
        with taped(model) as tape:
            gates = tape.watch("gates", opened)[torch.tensor(list(owners.values()))]
            gates = gates.unflatten(1, (-1, shape.heads)).repeat_interleave(shape.head_width, 2)
            gating = [
                Edit(("head", layer), keep=gate, new=(1 - gate) * self.means[layer][list(taken.values())])
                for layer, gate in zip(shape.layers_of("head"), gates.unbind(1), strict=True)
            ]
            final = model.run(tree, taps(gating), cache=self.trace.cache, grad=True)
            firsts = [len(q.prompt) - 1 - len(tail.past) for q, tail in zip(batch.rows, tails, strict=True)]
            final = final[tree.nodes(firsts).to(final.device)]
            logprobs = answer_logprobs(model, batch.rows, final).tensor_split(batch.bounds[1:-1])
            gradient = tape.gradients(torch.stack([part.logsumexp(0) for part in logprobs]))["gates"]
        return batch.merged(judge(model, batch.rows, final.detach())).correct, model.finite(gradient).numpy()

    def with_only(self, kept: np.ndarray) -> tuple[float, np.ndarray]:
        """The accuracy with only these heads, and each query's gradient at every gate."""
        tails = [len(row.ids) - start for row, start in zip(self.branches.rows, self.starts, strict=True)]
        costs = (BACKWARD * np.add.reduceat(tails, self.branches.bounds[:-1])).tolist()
        rows = zip(tails, self.branches.rows, strict=True)
        held = [gradient_cost(self.model.shape, tail, len(row.ids)) for tail, row in rows]
        by_query = np.add.reduceat(held, self.branches.bounds[:-1]).tolist()
        parts = in_batches(self.model, range(len(costs)), costs, partial(self._batch, kept), by_query)
        correct, gradients = (np.concatenate(column) for column in zip(*parts, strict=True))
        return float(correct.mean()), gradients


def prune_heads(
    model: Model, queries: Sequence[Query], means: np.ndarray, where: Where, share: float
) -> Arrays:
    """Prune step by step, and return the smallest set on the way that keeps `share` of the accuracy.

    Each step drops the heads whose gates the answer's log-probability depends on least, given those already
    gone, so a head that matters only through another is kept. The set is the smallest found, not the
    smallest possible.
    """
    gated = Gated(model, queries, means, where)
    kept = np.arange(model.shape.count("head"))
    best, failures = (kept, float(gated.intact)), 0
    while failures < _PATIENCE and len(kept):
        accuracy, gradients = gated.with_only(kept)
        if accuracy >= share * gated.intact - 1e-9:
            best, failures = (kept, accuracy), 0
        else:
            failures += 1
        kept = kept[largest(np.abs(gradients[:, kept]).mean(axis=0), int(_KEPT_A_STEP * len(kept)))]
    return {"kept": best[0], "accuracy": np.array(best[1])}
