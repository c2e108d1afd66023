"""Cutting work into batches that fit the model's budget, and recording what passes compute."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from lesion.core.engine import hardware, uneven
from lesion.core.engine.attention import Place
from lesion.core.engine.model import Model, remember
from lesion.core.engine.packing import Row, pack
from lesion.core.errors import LesionError
from lesion.core.model.answers import shared_length
from lesion.core.model.tokens import Ids

Item = TypeVar("Item")
Result = TypeVar("Result")

#: The normalised final state, as a place in a trace.
FINAL: Place = ("final", 0)
#: A shorter prefix is not worth a pass of its own.
_LONG = 48
#: The last batch may be this much larger than the others, which spares a pass over a few tokens.
_STRETCH = 1.25


def in_batches(
    model: Model,
    items: Sequence[Item],
    costs: Sequence[float],
    work: Callable[[Sequence[Item]], Result],
    kept: Sequence[float] | None = None,
    share: float = 1,
    on_cpu: float = float("inf"),
) -> Iterator[Result]:
    """Apply `work` to runs of items whose costs, in tokens, fit the budget, one turn of the lock each.

    If `work` keeps a pass for its gradient, `kept` has each item's `gradient_cost`. If it runs only a `share` of
    the model, its batches are that much larger. `on_cpu` is a lower budget, for work that a CPU does faster in
    small batches. When memory runs out the batch halves and the same items are tried again, so `work` must not
    keep anything of a batch that it did not finish.
    """
    start, limit = 0, model.batch_limits[kept is not None]
    held = [0, *accumulate(kept or [0] * len(items))]
    left, usual = sum(costs), model.budget / share
    if model.device.type == "cpu":
        usual = min(usual, on_cpu)
    while start < len(items):
        end, spent = start + 1, costs[start]
        most = min(usual * (_STRETCH if left <= usual * _STRETCH else 1), model.memory_budget, limit.tokens)
        while (
            end < len(items)
            and spent + costs[end] <= most
            and held[end + 1] - held[start] <= model.gradient_budget
        ):
            end, spent = end + 1, spent + costs[end]
        try:
            with model.locked():
                result = work(items[start:end])
        except (MemoryError, RuntimeError) as error:
            if not hardware.out_of_memory(error):
                raise
            if end == start + 1:
                raise LesionError(hardware.no_room(model.info.identity.precision)) from None
            limit.ran_out(spent)
        else:
            limit.fitted()
            yield result
            start, left = end, left - spent


def by_first_layer(
    model: Model,
    items: Sequence[Item],
    costs: Sequence[float],
    layers: Sequence[int],
    work: Callable[[Sequence[Item]], Result],
) -> Iterator[Result]:
    """Apply `work` as `in_batches` does, to items that each start at a layer, and come in order of that.

    A batch runs from the layer of its first item on. So the items are first cut into the bands that take least time.
    """
    starts = [n for n, layer in enumerate(layers) if not n or layer != layers[n - 1]]
    before, overhead = [0, *accumulate(costs)], hardware.pass_overhead(model.device)
    #: For the first so many items, the least time and the bands that take it.
    best: dict[int, tuple[float, list[tuple[int, int]]]] = {0: (0, [])}
    for end in [*starts[1:], len(items)] if items else []:
        best[end] = min(
            (
                time + (model.shape.layers - layers[first]) * (before[end] - before[first] + overhead),
                [*bands, (first, end)],
            )
            for first, (time, bands) in best.items()
        )
    for first, end in best[len(items)][1]:
        yield from in_batches(
            model, items[first:end], costs[first:end], work, share=model.share_from(layers[first])
        )


def gradient_costs(model: Model, rows: Iterable[Ids]) -> list[float]:
    """Return what each whole row keeps for a backward pass."""
    return [hardware.gradient_cost(model.shape, len(row), len(row)) for row in rows]


def tree_costs(rows: Sequence[Ids], past: int = 0) -> list[float]:
    """Return how many tokens each row adds to the one before it. It counts at least a few, for its attention."""
    previous = [rows[0][:past] if rows else (), *rows]
    return [max(len(row) - shared_length(row, previous[n]), len(row) / 16) for n, row in enumerate(rows)]


def everywhere(model: Model, *sites: str) -> list[Place]:
    """Return these sites at every layer that has them.

    "recurrent" stands for all that a replay holds still besides the heads, so it brings any layer's own input too.
    """
    if "recurrent" in sites and uneven.has_own_inputs(model.info):
        sites = (*sites, uneven.OWN_INPUT)
    own = {"recurrent": model.shape.recurrent} | dict.fromkeys(
        ("head", "q", "attention"), model.shape.layers_of("head")
    )
    return [(site, layer) for site in sites for layer in own.get(site, range(model.shape.layers))]


@dataclass(frozen=True)
class Trace:
    """What plain passes computed for each row from its start on (its tail), one tail after another.

    `cache` has keys and values for every node, and `paths` each row's nodes in it.
    """

    values: dict[Place, Tensor]
    cache: dict[Place, Tensor]
    paths: list[Ids]
    starts: Sequence[int]
    offsets: list[int]

    def __getitem__(self, place: Place) -> Tensor:
        return self.values[place]

    @property
    def cached(self) -> int:
        return len(next(iter(self.cache.values()))) if self.cache else 0

    def slot(self, row: int, position: int) -> int:
        """Return where a position of a row's tail is in `values`."""
        return self.offsets[row] + position - self.starts[row]

    def take(self, slots: slice) -> dict[Place, Tensor]:
        return {place: values[slots] for place, values in self.values.items()}


def _prefix(model: Model, rows: Sequence[Ids], starts: Sequence[int]) -> tuple[int, dict[Place, Tensor]]:
    """Return how many tokens all rows begin with that need not run, and their keys and values.

    The model keeps the last long prefix, so that few-shot examples run once for a whole study.
    """
    common = rows[0][: min(*starts, shared_length(min(rows), max(rows)))]
    with model.locked():
        ids, cache = model.prefix
        known = shared_length(ids, common)
        cache = {place: values[:known] for place, values in cache.items()} if known else {}
        if len(common) - known < _LONG:
            return (known, cache) if known >= _LONG else (0, {})

        def extend(tokens: Sequence[int]) -> dict[Place, Tensor]:
            new: dict[Place, Tensor] = {}
            done = len(cache["k", 0]) if cache else 0
            taps = {place: partial(remember, new, place) for place in everywhere(model, "k", "v")}
            model.run(pack([Row(tuple(tokens), tuple(range(done)))], done), taps, cache=cache, reference=True)
            return {place: torch.cat([cache[place], new[place]]) if cache else new[place] for place in new}

        for extended in in_batches(model, common[known:], [1] * (len(common) - known), extend):
            cache = extended
        model.prefix = common, cache
    return len(common), cache


def record(
    model: Model, rows: Sequence[Ids], starts: Sequence[int], places: Iterable[Place], cache: bool = False
) -> Trace:
    """Run rows, sorted so that they share all they can, and keep their tails' values at `places`."""
    places = [place for place in places if place != FINAL]
    cached = everywhere(model, "k", "v") if cache else []
    skipped, prefix = _prefix(model, rows, starts)
    past = tuple(range(skipped))

    def work(batch: Sequence[int]) -> tuple[list[list[int]], int, dict[Place, Tensor]]:
        tree = pack([Row(rows[n][skipped:], past) for n in batch], skipped)
        tails = tree.nodes([starts[n] - skipped for n in batch])
        kept: dict[Place, Tensor] = {}

        def keep(place: Place) -> Callable[[Tensor], None]:
            return lambda x: kept.__setitem__(place, x.clone() if place in cached else x[tails.to(x.device)])

        taps = {place: keep(place) for place in places + cached}
        kept[FINAL] = model.run(tree, taps, cache=prefix, read=tails, reference=True)
        return tree.paths, len(tree.tokens), kept

    order = sorted(range(len(rows)), key=rows.__getitem__)
    paths: list[Ids] = []
    parts, nodes, costs = [], skipped, tree_costs([rows[n] for n in order], past=skipped)
    for batch_paths, size, kept in in_batches(model, order, costs, work):
        paths += [past + tuple(nodes + node for node in path) for path in batch_paths]
        parts.append(kept)
        nodes += size

    lengths = [len(row) - start for row, start in zip(rows, starts, strict=True)]
    rank = sorted(range(len(rows)), key=order.__getitem__)
    sorted_offsets = [0, *accumulate(lengths[n] for n in order)]
    unsort = torch.tensor([slot for r in rank for slot in range(sorted_offsets[r], sorted_offsets[r + 1])])

    def joined(place: Place) -> Tensor:
        whole = torch.cat(
            [
                *([prefix[place]] if place in prefix and place in cached else []),
                *(part.pop(place) for part in parts),
            ]
        )
        return whole if place in cached else whole[unsort.to(whole.device)]

    return Trace(
        {place: joined(place) for place in [*places, FINAL]},
        {place: joined(place) for place in cached},
        [paths[r] for r in rank],
        starts,
        [0, *accumulate(lengths)],
    )
