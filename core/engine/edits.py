"""The one way to edit a pass: which values, at which tokens, and what they become."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.attention import Place, Tap
from lesion.core.model.answers import BETWEEN, FIRST, UNCHANGED
from lesion.core.model.changes import Change
from lesion.core.model.nodes import Node
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Shape, Unit

EVERY = slice(None)
#: Some nodes or columns: a range of them, or their numbers.
Index = slice | Tensor
#: For each kind of unit, its site's mean values: layers × rows × columns. `Query.means_taken` picks a token's row.
Means = Mapping[str, np.ndarray]


class Edit(NamedTuple):
    """At one place, the values x at these nodes and columns become `keep` × x + `new`.

    So zeroing is the default, scaling sets `keep`, a mean or a patch sets `new`, and a gate sets both.
    Either may be a tensor that broadcasts to nodes × columns, and gradients flow to it.

    If it has a `function`, that is applied to the nodes' whole rows instead, after the edits before it.
    """

    place: Place
    nodes: Index = EVERY
    columns: Index = EVERY
    keep: float | Tensor = 0.0
    new: float | Tensor = 0.0
    function: Callable[[Tensor], Tensor] | None = None


def edited(edits: Sequence[Edit], values: Float[Tensor, "nodes ..."]) -> Float[Tensor, "nodes ..."]:
    """Return a copy of one place's values with the edits made. Where two overlap, the later stands."""
    before = values.flatten(1)
    after = before.clone()
    for _, nodes, columns, keep, new, function in edits:
        if function:
            after[nodes] = function(after[nodes])
            continue
        if isinstance(nodes, Tensor) and isinstance(columns, Tensor):
            nodes = nodes[:, None]
        if isinstance(new, Tensor):
            new = new.to(before)
        if isinstance(keep, Tensor):
            new = new + keep.to(before) * before[nodes, columns]
        elif keep:
            new = new + keep * before[nodes, columns]
        after[nodes, columns] = new
    return after.reshape(values.shape)


def taps(edits: Iterable[Edit]) -> dict[Place, Tap]:
    """Return the taps with which `Model.run` or `Model.hooked` makes these edits."""
    by_place = defaultdict(list)
    for edit in edits:
        by_place[edit.place].append(edit)
    return {place: partial(edited, some) for place, some in by_place.items()}


def of_units(
    shape: Shape,
    units: Iterable[Unit],
    nodes: Index = EVERY,
    keep: float = 0.0,
    source: Callable[[Place, Tensor], Tensor] | None = None,
) -> list[Edit]:
    """Return the edits that change some units. `source` gives a place's new values in some of its columns."""
    by_place: dict[Place, list[int]] = defaultdict(list)
    for unit in units:
        part = shape.columns(unit)
        by_place[unit.kind, unit.layer].extend(range(part.start, part.stop))
    edits = []
    for place, numbers in by_place.items():
        columns = torch.tensor(numbers)
        edits.append(Edit(place, nodes, columns, keep, source(place, columns) if source else 0.0))
    return edits


def cut_value(shape: Shape, node: Node, means: Means | None) -> Tensor:
    """Return what a node becomes when it is cut: its mean, or zero if there are no means."""
    (unit, position), columns = node, shape.columns(node.unit)
    if not means:
        return torch.zeros(columns.stop - columns.start)
    return torch.tensor(means[unit.kind][unit.layer][BETWEEN if position else FIRST, columns])


def _shifted(shift: Tensor, rows: Tensor) -> Tensor:
    return rows + shift.to(rows)


def _set_along(vector: Tensor, lengths: float, rows: Tensor) -> Tensor:
    """Return the rows with their part along a vector set to so many lengths of it."""
    vector = vector.to(rows)
    return rows + (lengths - rows @ vector / (vector @ vector))[:, None] * vector


def _scaled_along(basis: Float[Tensor, "hidden n"], keep: float, rows: Tensor) -> Tensor:
    basis = basis.to(rows)
    return rows - (1 - keep) * (rows @ basis) @ basis.T


def removed_basis(change: Change) -> Float[Tensor, "hidden n"] | None:
    """Return an orthonormal basis of the directions that a change removes or scales, if it has any."""
    if not change.removed:
        return None
    vectors = np.stack([steering.vector for steering in change.removed], axis=1)
    from scipy.linalg import orth

    return torch.tensor(orth(vectors.astype(float), rcond=1e-6), dtype=torch.float32)


def _of_directions(shape: Shape, part: Change, nodes: Tensor, positions: Tensor) -> list[Edit]:
    if not part.directions:
        return []
    part.require_in(shape)
    edits = []
    if (basis := removed_basis(part)) is not None:
        function = partial(_scaled_along, basis, part.amount)
        writes = [(site, layer) for site in ("attention_write", "mlp_write") for layer in range(shape.layers)]
        edits = [Edit(place, nodes, function=function) for place in [("resid", 0), *writes]]
    for steering in part.at_mean:
        function = partial(_set_along, torch.tensor(steering.vector), steering.second_mean)
        edits.append(
            Edit(("resid", steering.direction.layer), nodes[positions[nodes] > 0], function=function)
        )
    for steering in part.added:
        at = nodes if steering.reaches_first_token else nodes[positions[nodes] > 0]
        for layer, shift in steering.shifts.items():
            edits.append(Edit(("resid", layer), at, function=partial(_shifted, torch.tensor(shift))))
    return edits


class Marker:
    """Gives one number, its mark, to each thing that changes do to a token.

    Rows of a tree share a token if it has the same mark in them, as do all before it, even under different changes.
    """

    def __init__(self) -> None:
        self._parts: dict[Change, int] = {}
        self._marks: dict[tuple[tuple[int, int], ...], int] = {}

    def marks(self, sources: Mapping[Change, Ids], tokens: range) -> Ids:
        """Return the marks of some tokens of a row, from the `Change.sources` of each part of its change."""
        parts = [(self._parts.setdefault(part, len(self._parts)), own) for part, own in sources.items()]
        done = (
            tuple((number, own[token]) for number, own in parts if own[token] != UNCHANGED)
            for token in tokens
        )
        return tuple(self._marks.setdefault(step, len(self._marks)) for step in done)

    def reached(self, marks: Iterable[int]) -> dict[Change, dict[int, int]]:
        """Return what `of_changes` takes as `reached`, for nodes that have these marks."""
        done, reached = list(self._marks), [dict[int, int]() for _ in self._parts]
        for node, mark in enumerate(marks):
            for number, source in done[mark]:
                reached[number][node] = source
        return dict(zip(self._parts, reached, strict=True))


def of_changes(
    shape: Shape,
    reached: Mapping[Change, Mapping[int, int]],
    positions: Tensor,
    means: Means | None = None,
    donors: Callable[[Place], Tensor] | None = None,
) -> list[Edit]:
    """Return the edits that make some changes in one pass. Scoring and generation both get theirs here.

    `reached` has each of the changes' `parts`, with the nodes that it changes and each node's source: a row of `means`,
    or a row of what `donors` gives for a place. `positions` has every node's position in its text.
    """

    def mean(rows: Tensor, place: Place, columns: Tensor) -> Tensor:
        return torch.tensor((means or {})[place[0]][place[1]][:, columns.numpy()])[rows]

    def donated(rows: Tensor, place: Place, columns: Tensor) -> Tensor:
        assert donors
        return donors(place)[rows][:, columns]

    edits = []
    # A direction is added after any removal or setting to a mean, which would otherwise take it out again.
    parts = [part for part in reached if reached[part]]
    for part in sorted(parts, key=lambda part: (bool(part.added), bool(part.at_mean))):
        nodes, rows = torch.tensor(list(reached[part].items())).T
        source = {"mean": partial(mean, rows), "resample": partial(donated, rows)}.get(part.action)
        edits += of_units(shape, part.changed_units(shape), nodes, part.amount, source)
        edits += _of_directions(shape, part, nodes, positions)
    return edits
