"""Many passes over one prompt, each with other values at a few nodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import FINAL, by_first_layer, everywhere, record
from lesion.core.engine.edits import Edit, edited
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack, Row, pack
from lesion.core.model.nodes import Node
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind

#: New values for some nodes. Passes that give the same tensors to the same nodes share their work.
Values = Mapping[Node, Tensor]


def _first_layer(values: Values) -> int:
    return min(node.unit.layer for node in values)


def _start(values: Values) -> int:
    return min(node.position for node in values)


class Watched(NamedTuple):
    """Some nodes of one kind, each as its layer, number and position, and their values in the plain pass."""

    nodes: Int[Tensor, "nodes 3"]
    values: Float[Tensor, "nodes width"]


class Outcome(NamedTuple):
    """What one pass gave."""

    #: The final state at the last position.
    final: Float[Tensor, " hidden"]
    #: How much less its lowest node adds to the final stream at the last position than in the plain pass.
    unwritten: Float[Tensor, " hidden"]
    #: The values of the watched nodes of each kind.
    seen: dict[Kind, Tensor]


def _write(values: Values) -> Place:
    """Return the first place that shows all that a pass's lowest node writes, and no other change."""
    unit = min(values, key=lambda node: node.depth).unit
    return ("attention_write", unit.layer) if unit.kind == "head" else ("resid", unit.layer + 1)


class NodePasses:
    """One plain pass is kept, and each changed pass starts at its own first layer and position."""

    def __init__(self, model: Model, ids: Ids) -> None:
        self.model, self.ids = model, ids
        places = everywhere(model, "resid", "head", "recurrent", "attention_write")
        self.trace = record(model, [ids], [0], [*places, ("resid", model.shape.layers)], cache=True)

    @property
    def intact(self) -> Float[Tensor, "1 hidden"]:
        """The final state at the last position."""
        return self.trace[FINAL][-1:]

    @property
    def stream(self) -> Float[Tensor, " hidden"]:
        """The residual stream at the last position, before the final norm."""
        return self.trace["resid", self.model.shape.layers][-1]

    def _scale(self, place: Place) -> float:
        """Return what Granite and Gemma 4 multiply a value by, on its way from this place to the final norm."""
        multiplier = (
            getattr(self.model.info.config, "residual_multiplier", None) if place[0] != "resid" else None
        )
        scalars = (float(getattr(layer, "layer_scalar", 1)) for layer in self.model.layers[place[1] :])
        return (multiplier or 1) * prod(scalars)

    def run(self, passes: Sequence[Values], watched: Mapping[Kind, Watched] | None = None) -> list[Outcome]:
        def work(numbers: Sequence[int]) -> list[tuple[int, Outcome]]:
            return list(zip(numbers, self._batch([passes[n] for n in numbers], watched or {}), strict=True))

        length, order = len(self.ids), sorted(range(len(passes)), key=lambda n: _first_layer(passes[n]))
        costs = [max(length - _start(passes[n]), length / 16) for n in order]
        batches = by_first_layer(self.model, order, costs, [_first_layer(passes[n]) for n in order], work)
        found = dict(chain.from_iterable(batches))
        return [found[number] for number in range(len(passes))]

    def _packed(self, passes: Sequence[Values]) -> Pack:
        """Return the passes as a tree, in which they share tokens until their changes differ."""
        marks: dict[frozenset[tuple[Node, int]], int] = {}
        rows = []
        for values in passes:
            start, changes = _start(values), defaultdict(set)
            for node, value in values.items():
                changes[node.position].add((node, id(value)))
            own = [marks.setdefault(frozenset(changes[at]), len(marks)) for at in range(start, len(self.ids))]
            rows.append(Row(self.ids[start:], self.trace.paths[0][:start], marks=tuple(own)))
        return pack(rows, self.trace.cached)

    def _batch(self, passes: Sequence[Values], watched: Mapping[Kind, Watched]) -> list[Outcome]:
        shape, tree, starts = self.model.shape, self._packed(passes), list(map(_start, passes))
        edits: dict[Place, dict[tuple[int, Node], Edit]] = defaultdict(dict)
        for values, start, path in zip(passes, starts, tree.paths, strict=True):
            for node, value in values.items():
                place, at = (node.unit.kind, node.unit.layer), path[node.position - start]
                edits[place][at, node] = Edit(place, slice(at, at + 1), shape.columns(node.unit), new=value)
        # For each pass and position, its token in the tree, or -1 before the pass starts.
        tokens = torch.tensor([[-1] * start + path for start, path in zip(starts, tree.paths, strict=True)])
        seen = {kind: own.values.repeat(len(passes), 1, 1) for kind, own in watched.items()}
        unwritten: dict[Place, Tensor] = {}

        def watch(kind: Kind, layer: int, values: Tensor) -> Tensor:
            values = edit((kind, layer), values)
            layers, numbers, positions = watched[kind].nodes.T
            here = layers == layer
            at = tokens[:, positions[here]]
            read = values.unflatten(1, (shape.per_layer(kind), -1))[at, numbers[here]].cpu()
            seen[kind][:, here] = read.where(at[..., None] >= 0, watched[kind].values[here])
            return values

        def edit(place: Place, values: Tensor) -> Tensor:
            return edited(list(edits[place].values()), values) if place in edits else values

        def compare(place: Place, values: Tensor) -> None:
            unwritten[place] = self._scale(place) * (self.trace[place][-1] - values[tokens[:, -1]]).cpu()

        taps: dict[Place, Tap] = {place: partial(edit, place) for place in edits}
        for kind, own in watched.items():
            taps |= {
                (kind, layer): partial(watch, kind, layer) for layer in own.nodes[:, 0].unique().tolist()
            }
        writes = list(map(_write, passes))
        taps |= {place: partial(compare, place) for place in writes}
        layer = min(map(_first_layer, passes))
        state = self.trace["resid", layer][tree.positions]
        finals = self.model.run(tree, taps, cache=self.trace.cache, resume=(layer, state))[tokens[:, -1]]
        return [
            Outcome(finals[n], unwritten[place][n].clone(), {kind: rows[n] for kind, rows in seen.items()})
            for n, place in enumerate(writes)
        ]
