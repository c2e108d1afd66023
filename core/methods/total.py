"""Activation patching: a value takes the counterfactual's, and everything after it is computed again."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import everywhere, in_batches
from lesion.core.engine.edits import EVERY, Edit, taps
from lesion.core.engine.gradients import first_order, taped
from lesion.core.engine.model import Model
from lesion.core.methods.metrics import Metric
from lesion.core.methods.paired_runs import PairedRuns
from lesion.core.model.answers import Pair, Position
from lesion.core.model.units import Kind, Unit
from lesion.core.stats.intervals import Arrays

#: The units whose total effects are measured, in the order of their columns.
TOTAL_KINDS: tuple[Kind, ...] = ("head", "mlp")


class _Patch(NamedTuple):
    place: Place
    columns: slice
    position: Position


def _changes(twins: PairedRuns, patches: Sequence[_Patch]) -> np.ndarray:
    """Each patch's change of the metric. Its pass starts at its own layer and at its first token."""
    model, trace = twins.model, twins.trace
    links = {patch.position: twins.links(patch.position) for patch in patches}
    first = {position: int(nodes.min()) for position, (nodes, _) in links.items() if len(nodes)}

    def work(numbers: Sequence[int]) -> np.ndarray:
        batch = [patches[n] for n in numbers]
        firsts, layer = [first[patch.position] for patch in batch], batch[0].place[1]
        tree, read = twins.copies(firsts)
        ends = accumulate(twins.nodes - start for start in firsts)
        edits = []
        for (place, columns, position), end in zip(batch, ends, strict=True):
            nodes, slots = links[position]
            edits.append(Edit(place, nodes + end - twins.nodes, columns, new=trace[place][slots][:, columns]))
        state = torch.cat([twins.reference["resid", layer][start:] for start in firsts])
        final = model.run(tree, taps(edits), cache=trace.cache, resume=(layer, state))
        return twins.measure(final[read])[:, 0].cpu().numpy()

    # A patch before the pair's first difference changes nothing, and is not run.
    order = [n for n, patch in enumerate(patches) if patch.position in first]
    order.sort(key=lambda n: patches[n].place[1])
    costs = [twins.nodes - first[patches[n].position] for n in order]
    changes = np.zeros(len(patches), np.float32)
    if order:
        changes[order] = np.concatenate(list(in_batches(model, order, costs, work))) - twins.ends[0]
    return changes


def _arrays(found: Sequence[tuple[np.ndarray, np.ndarray]]) -> Arrays:
    ends, changes = zip(*found, strict=True)
    reference, other = np.array(ends).T
    return {"reference": reference, "other": other, "change": np.array(changes)}


def _by_layer(
    twins: PairedRuns, positions: Sequence[Position], only: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    patches = [_Patch(place, EVERY, at) for place in everywhere(twins.model, "resid") for at in positions]
    return twins.ends, _changes(twins, patches if only is None else [patches[n] for n in only])


def patch_positions(
    model: Model,
    pairs: Sequence[Pair],
    metric: str | Metric,
    reverse: bool,
    *,
    only: Sequence[int] | None = None,
) -> Arrays:
    """Patch each layer's input at each token: pairs × (layers × tokens), or `only` some of those columns.

    All must have one length.
    """
    tokens = [Position("", (n,), (n,)) for n in range(len(pairs[0].prompt))]
    return _arrays([_by_layer(PairedRuns(model, pair, metric, reverse, []), tokens, only) for pair in pairs])


def _gradients(twins: PairedRuns, places: Sequence[Place]) -> dict[Place, Tensor]:
    """The metric's gradient at these places, at every node."""
    tree, read = twins.copies([0])
    with taped(twins.model) as tape:
        final = twins.model.run(tree, tape.taps(places), cache=twins.trace.cache, grad=True)
        return tape.gradients(twins.measure.differentiable(final[read]))


def estimate_positions(model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool) -> Arrays:
    """`patch_positions` to first order, from one backward pass a pair, summed over the pairs."""
    length, places = len(pairs[0].prompt), everywhere(model, "resid")
    estimates = np.zeros((len(pairs), len(places), length))
    for row, pair in zip(estimates, pairs, strict=True):
        twins = PairedRuns(model, pair, metric, reverse, [])
        gradients = _gradients(twins, places)
        by_node = torch.stack(
            [(gradients[at] * (twins.donor(at) - twins.reference[at])).sum(-1).cpu() for at in places]
        )
        own = length - twins.start
        row[:, twins.start :] = by_node[:, :own]
        row[:, -1] += by_node[:, own:].sum(1).numpy()  # the answer's tokens go with the prompt's last
    return {"estimate": estimates.sum(0).ravel(), "magnitude": np.abs(estimates).sum(0).ravel()}


def patch_named_positions(model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool) -> Arrays:
    """Patch each layer's input at each named position: pairs × (layers × positions). All must have as many."""
    return _arrays(
        [_by_layer(PairedRuns(model, pair, metric, reverse, []), pair.positions) for pair in pairs]
    )


def _named(twins: PairedRuns, names: Sequence[str]) -> list[Position]:
    """The pair's position of each name. One that it lacks has no tokens."""
    known = {position.name: position for position in (twins.everywhere, *twins.pair.positions)}
    return [known.get(name, Position(name, (), ())) for name in names]


def _estimates(twins: PairedRuns, names: Sequence[str], kinds: Sequence[Kind]) -> np.ndarray:
    model, trace = twins.model, twins.trace
    gradients = _gradients(twins, everywhere(model, *kinds))
    rows = []
    for nodes, slots in map(twins.links, _named(twins, names)):
        layers = [
            first_order(
                model.shape, kind, gradients[at][nodes], trace[at][slots] - twins.reference[at][nodes]
            )
            for kind in kinds
            for at in everywhere(model, kind)
        ]
        rows.append(torch.cat(layers, dim=1).sum(0).numpy())
    return np.array(rows)


def estimate_totals(
    model: Model,
    pairs: Sequence[Pair],
    names: Sequence[str],
    metric: str | Metric,
    reverse: bool,
    kinds: Sequence[Kind] = TOTAL_KINDS,
) -> Arrays:
    """First-order total effects, as named positions × the units of each kind in turn, summed over the pairs."""
    estimates = np.array(
        [_estimates(PairedRuns(model, pair, metric, reverse, kinds), names, kinds) for pair in pairs]
    )
    return {"estimate": estimates.sum(0), "magnitude": np.abs(estimates).sum(0)}


def patch_totals(
    model: Model,
    pairs: Sequence[Pair],
    chosen: Sequence[tuple[Unit, str]],
    metric: str | Metric,
    reverse: bool,
) -> Arrays:
    """The exact total effect of each chosen unit at its named position: pairs × chosen."""
    found, kinds = [], sorted({unit.kind for unit, _ in chosen})
    for pair in pairs:
        twins = PairedRuns(model, pair, metric, reverse, kinds)
        patches = []
        for (unit, _), position in zip(chosen, _named(twins, [name for _, name in chosen]), strict=True):
            patches.append(_Patch((unit.kind, unit.layer), model.shape.columns(unit), position))
        found.append((twins.ends, _changes(twins, patches)))
    return _arrays(found)
