"""Random sets of units to compare a chosen set with."""

import itertools
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Literal, NamedTuple

from lesion.core.model.nodes import Node
from lesion.core.model.units import Kind, Shape, Unit
from lesion.core.seeds import rng
from lesion.core.stats.contrasts import FULL_DRAWS

#: `shuffled` is the control of a set that holds a direction: the same, found with its texts' labels shuffled.
Control = Literal["random", "matched", "shuffled"]
CONTROLS: tuple[Control, ...] = ("random", "matched")


def controls_of(units: Collection[Unit]) -> tuple[Control, ...]:
    return ("shuffled",) if any(unit.is_direction for unit in units) else CONTROLS


def control_read(shape: Shape, units: Collection[Unit]) -> Control:
    """The control that a verdict rests on. Units that fill their layers, as MLPs do, have no layer-matched sets."""
    if any(unit.is_direction for unit in units):
        return "shuffled"
    counts = Counter((unit.kind, unit.layer) for unit in units)
    return (
        "random" if all(count == shape.per_layer(kind) for (kind, _), count in counts.items()) else "matched"
    )


def random_order(shape: Shape, kind: Kind, count: int, seed: int, draw: int) -> list[Unit]:
    """The first units of a uniform shuffle. A longer list extends a shorter one."""
    generator, total = rng(seed, "random", kind, draw), shape.count(kind)
    chosen: dict[int, None] = {}
    while len(chosen) < min(count, total):
        chosen[generator.randrange(total)] = None
    return [shape.unit(kind, flat) for flat in chosen]


def random_like(shape: Shape, units: Collection[Unit], seed: int, draw: int) -> frozenset[Unit]:
    """As many units of each kind, uniform over the model, as in the papers."""
    counts = Counter(unit.kind for unit in units)
    return frozenset(
        u for kind, count in counts.items() for u in random_order(shape, kind, count, seed, draw)
    )


class ControlSets(NamedTuple):
    """The sets that a chosen one is ranked among. They are `complete` if no other exists."""

    sets: list[frozenset[Unit]]
    complete: bool


def _with_control_directions(shape: Shape, chosen: frozenset[Unit], seed: int, draws: int) -> ControlSets:
    """Return sets in which each direction is one of its controls, and any other units are layer-matched."""
    directions = {unit for unit in chosen if unit.is_direction}
    matched = control_sets(shape, chosen - directions, "matched", seed, draws).sets or [chosen - directions]
    numbered = zip(range(1, 1 + min(draws, FULL_DRAWS)), itertools.cycle(matched))
    return ControlSets(
        [parts | {unit._replace(number=n) for unit in directions} for n, parts in numbered], False
    )


def control_sets(
    shape: Shape, units: Collection[Unit], control: Control, seed: int, draws: int
) -> ControlSets:
    """Distinct sets, other than the chosen one, that chance could as well have given: what a rank p needs.

    A layer-matched set is drawn from the whole layer, the chosen units included. Avoiding those would make any
    of them look special too often. Where too few sets exist for a full test, all are taken, in a random order.
    More draws begin with the same sets as fewer.
    """
    chosen = frozenset(units)
    if control == "shuffled":
        return _with_control_directions(shape, chosen, seed, draws)
    # A pool is the units of one kind in a layer, or in the model, as a range of flat indices.
    pools: Counter[tuple[Kind, range]] = Counter()
    for unit in sorted(chosen):
        first = shape.flat(unit) - unit.number
        in_layer = range(first, first + shape.per_layer(unit.kind))
        pools[unit.kind, in_layer if control == "matched" else range(shape.count(unit.kind))] += 1
    others = math.prod(math.comb(len(flats), count) for (_, flats), count in pools.items()) - 1
    if others <= max(draws, FULL_DRAWS - 1):
        choices = [
            itertools.combinations([shape.unit(kind, flat) for flat in flats], count)
            for (kind, flats), count in pools.items()
        ]
        every = (frozenset(itertools.chain(*parts)) for parts in itertools.product(*choices))
        sets = [found for found in every if found != chosen]
        rng(seed, "order of all sets").shuffle(sets)
        return ControlSets(sets, complete=True)

    def drawn(draw: int) -> frozenset[Unit]:
        if control == "random":
            return random_like(shape, chosen, seed, draw)
        return frozenset(
            shape.unit(kind, flat)
            for (kind, flats), count in pools.items()
            for flat in rng(seed, "rival", kind, flats.start, draw).sample(flats, count)
        )

    found, candidates = {chosen: None}, map(drawn, itertools.count())
    while len(found) <= draws:
        found[next(candidates)] = None
    return ControlSets(list(found)[1:], complete=False)


def matched_nodes(shape: Shape, nodes: Collection[Node], seed: int, draws: int) -> list[frozenset[Node]]:
    """Return control sets of nodes, with as many of each kind at each layer and position as these have."""
    # Each position's layers are numbered on from those of the one before, so that matching layers matches both.
    layers = shape.layers
    stacked = replace(shape, layers=layers * (1 + max(position for _, position in nodes)), recurrent=())
    units = [unit._replace(layer=position * layers + unit.layer) for unit, position in nodes]
    return [
        frozenset(Node(unit._replace(layer=unit.layer % layers), unit.layer // layers) for unit in drawn)
        for drawn in control_sets(stacked, units, "matched", seed, draws).sets
    ]
