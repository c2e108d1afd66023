"""Activation patching: a value takes the counterfactual's, and everything after it is computed again."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import by_first_layer, everywhere
from lesion.core.engine.edits import EVERY, Edit, taps
from lesion.core.engine.gradients import first_order, taped
from lesion.core.engine.model import Model
from lesion.core.engine.packing import pack
from lesion.core.methods.metrics import Metric
from lesion.core.methods.paired_runs import PairedRuns, in_groups, run_together
from lesion.core.model.answers import Pair, Position
from lesion.core.model.units import Kind, Unit
from lesion.core.stats.intervals import Arrays

#: The units whose total effects are measured, in the order of their columns.
TOTAL_KINDS: tuple[Kind, ...] = ("head", "mlp")


class _Patch(NamedTuple):
    place: Place
    columns: slice
    position: Position


def _each(
    model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool, sites: Sequence[str] = ()
) -> Iterator[PairedRuns]:
    for runs in in_groups(model, pairs, lambda some: run_together(model, some, metric, reverse, sites)):
        yield from runs


def _changes(paired: PairedRuns, patches: Sequence[_Patch]) -> np.ndarray:
    """Return each patch's change of the metric. Its pass starts at its own layer and at its first token."""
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
        final = model.run(tree, taps(edits), cache=trace.cache, resume=(layer, state), read=read.flatten())
        return paired.measure(final.unflatten(0, read.shape))[:, 0].cpu().numpy()

    # A patch before the pair's first difference changes nothing, and is not run.
    order = [n for n, patch in enumerate(patches) if patch.position in first]
    order.sort(key=lambda n: patches[n].place[1])
    costs = [paired.nodes - first[patches[n].position] for n in order]
    layers, changes = [patches[n].place[1] for n in order], np.zeros(len(patches), np.float32)
    if order:
        changes[order] = (
            np.concatenate(list(by_first_layer(model, order, costs, layers, work))) - paired.ends[0]
        )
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
    return _arrays([_by_layer(paired, tokens, only) for paired in _each(model, pairs, metric, reverse)])


def _estimated(
    model: Model,
    pairs: Sequence[Pair],
    metric: str | Metric,
    reverse: bool,
    sites: Sequence[str],
    estimate: Callable[[PairedRuns, dict[Place, Tensor]], np.ndarray],
) -> Arrays:
    """Sum what `estimate` makes of each pair and of its metric's gradient at these sites, at each of its nodes."""

    def work(some: Sequence[Pair]) -> list[np.ndarray]:
        runs = run_together(model, some, metric, reverse, [site for site in sites if site != "resid"])
        copies = [paired.copy(0, tag) for tag, paired in enumerate(runs)]
        tree = pack([row for rows in copies for row in rows], runs[0].trace.cached)
        with taped(model) as tape:
            final = model.run(
                tree, tape.taps(everywhere(model, *sites)), cache=runs[0].trace.cache, grad=True
            )
            read = final[tree.nodes([-1] * len(tree.paths))].split(list(map(len, copies)))
            scores = [paired.measure.differentiable(own) for paired, own in zip(runs, read, strict=True)]
            gradients = tape.gradients(torch.cat(scores))
        ends = accumulate(paired.nodes for paired in runs)
        return [
            estimate(paired, {place: values[end - paired.nodes : end] for place, values in gradients.items()})
            for paired, end in zip(runs, ends, strict=True)
        ]

    estimates = np.array([row for rows in in_groups(model, pairs, work, grad=True) for row in rows])
    return {"estimate": estimates.sum(0), "magnitude": np.abs(estimates).sum(0)}


def estimate_positions(model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool) -> Arrays:
    """Return `patch_positions` to first order, from a backward pass, summed over the pairs."""
    length = len(pairs[0].prompt)

    def estimate(paired: PairedRuns, gradients: dict[Place, Tensor]) -> np.ndarray:
        by_node = torch.stack(
            [
                (gradients[at] * (paired.donor(at) - paired.reference[at])).sum(-1).cpu()
                for at in everywhere(model, "resid")
            ]
        )
        row, own = np.zeros((len(by_node), length)), length - paired.start
        row[:, paired.start :] = by_node[:, :own]
        row[:, -1] += by_node[:, own:].sum(1).numpy()  # the answer's tokens go with the prompt's last
        return row.ravel()

    return _estimated(model, pairs, metric, reverse, ["resid"], estimate)


def patch_named_positions(model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool) -> Arrays:
    """Patch each layer's input at each named position: pairs × (layers × positions). All must have as many."""
    return _arrays(
        [_by_layer(paired, paired.pair.positions) for paired in _each(model, pairs, metric, reverse)]
    )


def _named(paired: PairedRuns, names: Sequence[str]) -> list[Position]:
    """Return the pair's position of each name. One that it lacks has no tokens."""
    known = {position.name: position for position in (paired.everywhere, *paired.pair.positions)}
    return [known.get(name, Position(name, (), ())) for name in names]


def _estimates(
    names: Sequence[str], kinds: Sequence[Kind], paired: PairedRuns, gradients: dict[Place, Tensor]
) -> np.ndarray:
    model, trace, rows = paired.model, paired.trace, []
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
    """Return first-order total effects, as named positions × the units of each kind in turn, summed over the pairs."""
    return _estimated(model, pairs, metric, reverse, kinds, partial(_estimates, names, kinds))


def patch_totals(
    model: Model,
    pairs: Sequence[Pair],
    chosen: Sequence[tuple[Unit, str]],
    metric: str | Metric,
    reverse: bool,
) -> Arrays:
    """Return the exact total effect of each chosen unit at its named position: pairs × chosen."""
    found, kinds = [], sorted({unit.kind for unit, _ in chosen})
    for paired in _each(model, pairs, metric, reverse, kinds):
        patches = []
        for (unit, _), position in zip(chosen, _named(paired, [name for _, name in chosen]), strict=True):
            patches.append(_Patch((unit.kind, unit.layer), model.shape.columns(unit), position))
        found.append((paired.ends, _changes(paired, patches)))
    return _arrays(found)
