"""Texts' states: their mean values at every layer, from which directions are found and by which they are judged."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import edits
from lesion.core.engine.attention import Place
from lesion.core.engine.batches import everywhere, gradient_costs, in_batches, tree_costs
from lesion.core.engine.gradients import BACKWARD, taped
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack, Row, pack
from lesion.core.engine.scoring import answer_logprobs
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind
from lesion.core.stats.intervals import Arrays

#: A text's tokens, and the first of those over which its state is averaged.
Read = tuple[Ids, int]
#: A text, and whether it is in the first set: truly, and then in each shuffle of the labels.
Labelled = tuple[Read, tuple[bool, ...]]


def _kinds(model: Model) -> list[Kind]:
    return ["head", "neuron"] if model.shape.neurons else ["head"]


def _packed(texts: Sequence[Read]) -> tuple[Pack, Tensor]:
    """Return the texts as a tree, and the matrix that makes their states of its nodes' values."""
    tree = pack([Row(ids) for ids, _ in texts])
    return tree, tree.averager([range(start, len(ids)) for ids, start in texts])


def _states(model: Model, rows: Sequence[Labelled]) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield each batch's labels, and for each site its states, as texts × layers × columns."""

    def work(batch: Sequence[Labelled]) -> tuple[Tensor, dict[str, Tensor]]:
        tree, averager = _packed([text for text, _ in batch])
        sites, kept = ["resid", *_kinds(model)], dict[Place, Tensor]()

        def keep(place: Place, values: Tensor) -> None:
            kept[place] = (averager.to(values) @ values).cpu()

        model.run(tree, {place: partial(keep, place) for place in everywhere(model, *sites)})
        states = {
            site: torch.stack([kept[place] for place in everywhere(model, site)], dim=1) for site in sites
        }
        return torch.tensor([labels for _, labels in batch]), states

    return in_batches(model, rows, tree_costs([ids for (ids, _), _ in rows]), work)


def _add_by_set(sums: Arrays, name: str, labels: Tensor, values: Tensor) -> None:
    """Add some texts' values to the running sums of the first set and of the second."""
    weights = torch.stack([labels[:, 0], ~labels[:, 0]]).double()
    sums[name] = sums.get(name, 0) + torch.tensordot(weights, values.double(), 1).numpy()


def state_sums(model: Model, rows: Sequence[Labelled]) -> Arrays:
    """Return sums over texts, each with its axes.

    - `first`: the stream's states of the first set, labellings × layers × hidden. `all` is that of all texts.
    - `head` and `neuron`: sets × layers × columns, and the same of their `_squares`.
    """
    sums: Arrays = {}
    for labels, states in _states(model, rows):
        stream = states["resid"].double()
        sums["first"] = sums.get("first", 0) + torch.tensordot(labels.T.double(), stream, 1).numpy()
        sums["all"] = sums.get("all", 0) + stream.sum(0).numpy()
        for kind in _kinds(model):
            _add_by_set(sums, kind, labels, states[kind])
            _add_by_set(sums, f"{kind}_squares", labels, states[kind].double().square())
    return sums


def projections(model: Model, rows: Sequence[Labelled], differences: Arrays) -> Arrays:
    """Project texts' states on the difference between the sets, which `differences` has for each site.

    The stream's projections are texts × layers. Of each unit's, only the sums and `_squares` by set are kept.
    """
    sums: Arrays = {}
    stream = []
    for labels, states in _states(model, rows):
        products = {site: values * torch.tensor(differences[site]) for site, values in states.items()}
        stream.append(products["resid"].sum(-1).numpy())
        for kind in _kinds(model):
            by_unit = products[kind].unflatten(2, (model.shape.per_layer(kind), -1)).sum(-1).double()
            _add_by_set(sums, kind, labels, by_unit)
            _add_by_set(sums, f"{kind}_squares", labels, by_unit.square())
    return sums | {"resid": np.concatenate(stream)}


def final_states(model: Model, rows: Sequence[Read], changes: Sequence[Change]) -> Arrays:
    """Return the `states` that the unembedding reads, as texts × changes × hidden. The changes are of directions."""

    def work(batch: Sequence[Read]) -> np.ndarray:
        tree, averager = _packed(batch)
        every, states = dict.fromkeys(range(len(tree.tokens)), 0), []
        for change in changes:
            made = edits.of_changes(model.shape, dict.fromkeys(change.parts, every), tree.positions)
            final = model.run(tree, edits.taps(made))
            states.append((averager.to(final) @ final).cpu().numpy())
        return np.stack(states, axis=1)

    costs = [len(changes) * cost for cost in tree_costs([ids for ids, _ in rows])]
    return {"states": np.concatenate(list(in_batches(model, rows, costs, work)))}


def steering_estimates(
    model: Model, rows: Sequence[tuple[Query, float]], directions: Float[np.ndarray, "layers hidden"]
) -> Arrays:
    """Return, to first order, what adding each layer's direction does to a weighted sum of texts' log-probabilities."""

    def work(batch: Sequence[tuple[Query, float]]) -> np.ndarray:
        queries, places = [query for query, _ in batch], everywhere(model, "resid")
        tree = pack([Row(query.ids) for query in queries])
        with taped(model) as tape:
            final = model.run(tree, tape.taps(places), grad=True)
            logprobs = answer_logprobs(
                model, queries, final[tree.nodes([len(q.prompt) - 1 for q in queries])]
            )
            gradients = tape.gradients(logprobs * torch.tensor([weight for _, weight in batch]).to(logprobs))
        summed = torch.stack([gradients[place].cpu()[tree.positions > 0].sum(0) for place in places])
        return np.asarray((summed.numpy() * directions).sum(-1))

    costs = [BACKWARD * len(query.ids) for query, _ in rows]
    kept = gradient_costs(model, (query.ids for query, _ in rows))
    return {"estimates": np.sum(list(in_batches(model, rows, costs, work, kept)), axis=0)}
