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


def _changes(paired: PairedRuns, patches: Sequence[_Patch]) -> np.ndarray:
    """Each patch's change of the metric. Its pass starts at its own layer and at its first token."""
    model, trace = paired.model, paired.trace
    links = {patch.position: paired.links(patch.position) for patch in patches}
    first = {position: int(nodes.min()) for position, (nodes, _) in links.items() if len(nodes)}

    def work(numbers: Sequence[int]) -> np.ndarray:
        batch = [patches[n] for n in numbers]
        firsts, layer = [first[patch.position] for patch in batch], batch[0].place[1]
        tree, read = paired.copies(firsts)
        ends = accumulate(paired.nodes - start for start in firsts)
        edits = []
        for (place, columns, position), end in zip(batch, ends, strict=True):
            nodes, slots = links[position]
            edits.append(
                Edit(place, nodes + end - paired.nodes, columns, new=trace[place][slots][:, columns])
            )
        state = torch.cat([paired.reference["resid", layer][start:] for start in firsts])
        final = model.run(tree, taps(edits), cache=trace.cache, resume=(layer, state))
        return paired.measure(final[read])[:, 0].cpu().numpy()

    # A patch before the pair's first difference changes nothing, and is not run.
    order = [n for n, patch in enumerate(patches) if patch.position in first]
    order.sort(key=lambda n: patches[n].place[1])
    costs = [paired.nodes - first[patches[n].position] for n in order]
    changes = np.zeros(len(patches), np.float32)
    if order:
        changes[order] = np.concatenate(list(in_batches(model, order, costs, work))) - paired.ends[0]
    return changes


def _arrays(found: Sequence[tuple[np.ndarray, np.ndarray]]) -> Arrays:
    ends, changes = zip(*found, strict=True)
    reference, other = np.array(ends).T
    return {"reference": reference, "other": other, "change": np.array(changes)}


def _by_layer(
    paired: PairedRuns, positions: Sequence[Position], only: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    patches = [_Patch(place, EVERY, at) for place in everywhere(paired.model, "resid") for at in positions]
    return paired.ends, _changes(paired, patches if only is None else [patches[n] for n in only])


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


def _gradients(paired: PairedRuns, places: Sequence[Place]) -> dict[Place, Tensor]:
    """The metric's gradient at these places, at every node."""
    tree, read = paired.copies([0])
    with taped(paired.model) as tape:
        final = paired.model.run(tree, tape.taps(places), cache=paired.trace.cache, grad=True)
        return tape.gradients(paired.measure.differentiable(final[read]))


def estimate_positions(model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool) -> Arrays:
    """`patch_positions` to first order, from one backward pass a pair, summed over the pairs."""
    length, places = len(pairs[0].prompt), everywhere(model, "resid")
    estimates = np.zeros((len(pairs), len(places), length))
    for row, pair in zip(estimates, pairs, strict=True):
        paired = PairedRuns(model, pair, metric, reverse, [])
        gradients = _gradients(paired, places)
        by_node = torch.stack(
            [(gradients[at] * (paired.donor(at) - paired.reference[at])).sum(-1).cpu() for at in places]
        )
        own = length - paired.start
        row[:, paired.start :] = by_node[:, :own]
        row[:, -1] += by_node[:, own:].sum(1).numpy()  # the answer's tokens go with the prompt's last
    return {"estimate": estimates.sum(0).ravel(), "magnitude": np.abs(estimates).sum(0).ravel()}


def patch_named_positions(model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool) -> Arrays:
    """Patch each layer's input at each named position: pairs × (layers × positions). All must have as many."""
    return _arrays(
        [_by_layer(PairedRuns(model, pair, metric, reverse, []), pair.positions) for pair in pairs]
    )


def _named(paired: PairedRuns, names: Sequence[str]) -> list[Position]:
    """The pair's position of each name. One that it lacks has no tokens."""
    known = {position.name: position for position in (paired.everywhere, *paired.pair.positions)}
    return [known.get(name, Position(name, (), ())) for name in names]


def _estimates(paired: PairedRuns, names: Sequence[str], kinds: Sequence[Kind]) -> np.ndarray:
    model, trace = paired.model, paired.trace
    gradients = _gradients(paired, everywhere(model, *kinds))
    rows = []
    for nodes, slots in map(paired.links, _named(paired, names)):
        layers = [
            first_order(
                model.shape, kind, gradients[at][nodes], trace[at][slots] - paired.reference[at][nodes]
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
        paired = PairedRuns(model, pair, metric, reverse, kinds)
        patches = []
        for (unit, _), position in zip(chosen, _named(paired, [name for _, name in chosen]), strict=True):
            patches.append(_Patch((unit.kind, unit.layer), model.shape.columns(unit), position))
        found.append((paired.ends, _changes(paired, patches)))
    return _arrays(found)
