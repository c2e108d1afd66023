"""Gradients of the answer's log-probability: which tokens matter, and which units to nominate."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import everywhere, gradient_costs, in_batches, record
from lesion.core.engine.gradients import BACKWARD, first_order, taped
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack, Row, pack
from lesion.core.engine.scoring import answer_logprobs
from lesion.core.model.answers import Query
from lesion.core.model.units import Kind
from lesion.core.stats.intervals import Arrays

_EMBEDDINGS: Place = ("embeddings", 0)


def _differentiate(
    model: Model, queries: Sequence[Query], places: Sequence[Place]
) -> tuple[Pack, dict[Place, Tensor], dict[Place, Tensor]]:
    """The values at `places` and at the input embeddings, and the gradients there."""
    # Rows share no node here: a shared one would get the sum of their gradients.
    tree = pack([Row(query.prompt + query.answer[:-1], tag=n) for n, query in enumerate(queries)])
    with taped(model) as tape:
        embeddings = tape.watch(_EMBEDDINGS, model.embed(tree).detach())
        final = model.run(tree, tape.taps(places), embeddings=embeddings, grad=True)
        scored = tree.nodes([len(query.prompt) - 1 for query in queries])
        gradients = tape.gradients(answer_logprobs(model, queries, final[scored.to(final.device)]))
    return tree, {place: value.detach() for place, value in tape.values.items()}, gradients


def importance(model: Model, queries: Sequence[Query]) -> Arrays:
    """The norm of the gradient at each prompt token's embedding, one prompt after another."""

    def work(batch: Sequence[Query]) -> np.ndarray:
        tree, _, gradients = _differentiate(model, batch, [])
        norms = model.finite(gradients[_EMBEDDINGS].float().norm(dim=-1)).cpu().numpy()
        return np.concatenate(
            [norms[path[: len(q.prompt)]] for q, path in zip(batch, tree.paths, strict=True)]
        )

    costs = [BACKWARD * len(query.ids) for query in queries]
    return {
        "importance": np.concatenate(
            list(in_batches(model, queries, costs, work, gradient_costs(model, (q.ids for q in queries))))
        )
    }


def resampling_estimates(model: Model, queries: Sequence[Query]) -> Arrays:
    """For every neuron and head, the first-order effect of taking its donor's values, as the sum over
    queries and the sum of squares."""
    kinds: tuple[Kind, ...] = ("neuron", "head")
    places = everywhere(model, *kinds)

    def work(batch: Sequence[Query]) -> Arrays:
        donors = [query.donor for query in batch if query.donor is not None]
        source = record(model, [donor.ids for donor in donors], [0] * len(donors), places)
        tree, values, gradients = _differentiate(model, batch, places)
        links = [
            (row, node, source.slot(row, position))
            for row, (path, donor) in enumerate(zip(tree.paths, donors, strict=True))
            for node, position in zip(path, donor.positions, strict=False)
            if position >= 0
        ]
        rows, nodes, slots = torch.tensor(links).T

        def effect(kind: Kind, place: Place) -> Tensor:
            difference = source[place][slots] - values[place][nodes]
            by_token = first_order(model.shape, kind, gradients[place][nodes], difference)
            by_query = torch.zeros(len(batch), by_token.shape[1]).index_add(0, rows, by_token)
            return torch.stack([by_query.sum(0), by_query.square().sum(0)])

        return {
            kind: torch.cat([effect(kind, p) for p in everywhere(model, kind)], dim=1).numpy()
            for kind in kinds
        }

    costs = [(BACKWARD + 1) * len(query.ids) for query in queries]
    parts = list(in_batches(model, queries, costs, work, gradient_costs(model, (q.ids for q in queries))))
    return {kind: np.sum([part[kind] for part in parts], axis=0) for kind in kinds}
