"""Many passes over one prompt, each with other values at a few nodes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import FINAL, everywhere, in_batches, record
from lesion.core.engine.edits import Edit, edited
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack, Row, pack
from lesion.core.model.nodes import Node
from lesion.core.model.tokens import Ids

#: New values for some nodes. Passes that give the same tensors to the same nodes share their work.
Values = Mapping[Node, Tensor]
#: A batch starts at the lowest layer that any of its passes changes, so passes are batched in bands of layers.
_BANDS = 4


def _first_layer(values: Values) -> int:
    return min(node.unit.layer for node in values)


def _start(values: Values) -> int:
    return min(node.position for node in values)


class NodePasses:
    """One plain pass is kept, and each changed pass starts at its own first layer and position."""

    def __init__(self, model: Model, ids: Ids) -> None:
        self.model, self.ids = model, ids
        self.trace = record(model, [ids], [0], everywhere(model, "resid", "head", "recurrent"), cache=True)

    @property
    def intact(self) -> Float[Tensor, "1 hidden"]:
        """The final state at the last position."""
        return self.trace[FINAL][-1:]

    def run(
        self, passes: Sequence[Values], watched: Values | None = None
    ) -> tuple[Float[Tensor, "passes hidden"], list[dict[Node, Tensor]]]:
        """Return each pass's final state at the last position, and the values that it gave the watched nodes.

        `watched` has those nodes' values in the plain pass, which stand wherever a pass does not reach.
        """
        layers, length = self.model.shape.layers, len(self.ids)

        def band(number: int) -> int:
            return _first_layer(passes[number]) * _BANDS // layers

        def work(numbers: Sequence[int]) -> list[tuple[int, tuple[Tensor, dict[Node, Tensor]]]]:
            return list(zip(numbers, self._batch([passes[n] for n in numbers], watched or {}), strict=True))

        found: dict[int, tuple[Tensor, dict[Node, Tensor]]] = {}
        for _, group in groupby(sorted(range(len(passes)), key=band), band):
            numbers = list(group)
            costs = [max(length - _start(passes[n]), length / 16) for n in numbers]
            for results in in_batches(self.model, numbers, costs, work):
                found.update(results)
        ordered = [found[number] for number in range(len(passes))]
        finals = torch.stack([final for final, _ in ordered]) if ordered else self.intact[:0]
        return finals, [seen for _, seen in ordered]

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

    def _batch(
        self, passes: Sequence[Values], watched: Values
    ) -> Iterable[tuple[Tensor, dict[Node, Tensor]]]:
        shape, tree, starts = self.model.shape, self._packed(passes), list(map(_start, passes))
        edits: dict[Place, dict[tuple[int, Node], Edit]] = defaultdict(dict)
        for values, start, path in zip(passes, starts, tree.paths, strict=True):
            for node, value in values.items():
                place, at = (node.unit.kind, node.unit.layer), path[node.position - start]
                edits[place][at, node] = Edit(place, slice(at, at + 1), shape.columns(node.unit), new=value)
        watching: dict[Place, list[Node]] = defaultdict(list)
        for node in watched:
            watching[node.unit.kind, node.unit.layer].append(node)
        # For each pass and position, its token in the tree, or -1 before the pass starts.
        tokens = torch.tensor([[-1] * start + path for start, path in zip(starts, tree.paths, strict=True)])
        seen = [dict(watched) for _ in passes]

        def visit(place: Place, values: Tensor) -> Tensor:
            values = edited(list(edits[place].values()), values) if edits[place] else values
            if nodes := watching[place]:
                by_unit = values.unflatten(1, (shape.per_layer(nodes[0].unit.kind), -1))
                read = by_unit[tokens[:, [n.position for n in nodes]], [n.unit.number for n in nodes]].cpu()
                for own, start, row in zip(seen, starts, read, strict=True):
                    own |= {n: value for n, value in zip(nodes, row, strict=True) if n.position >= start}
            return values

        layer = min(map(_first_layer, passes))
        taps: dict[Place, Tap] = {place: partial(visit, place) for place in {*edits, *watching}}
        state = self.trace["resid", layer][tree.positions]
        final = self.model.run(tree, taps, cache=self.trace.cache, resume=(layer, state))
        return zip(final[tokens[:, -1]], seen, strict=True)
