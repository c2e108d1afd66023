"""Random sets of units to compare a chosen set with."""

import itertools
import math
from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from lesion.core.model.units import Kind, Shape, Unit
from lesion.core.seeds import rng
from lesion.core.stats.contrasts import FULL_DRAWS

Control = Literal["random", "matched"]
CONTROLS: tuple[Control, ...] = ("random", "matched")


def control_read(shape: Shape, units: Collection[Unit]) -> Control:
    """The control that a verdict rests on. Units that fill their layers, as MLPs do, have no layer-matched sets."""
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


def matched(shape: Shape, units: Collection[Unit], seed: int, draw: int) -> frozenset[Unit]:
    """As many units in each layer, drawn from those not chosen for as long as the layer has any."""
    control: list[Unit] = []
    for (kind, layer), count in Counter((unit.kind, unit.layer) for unit in units).items():
        size = shape.per_layer(kind)
        numbers = rng(seed, "matched", kind, layer, draw).sample(range(size), min(size, 2 * count))
        control += sorted((Unit(kind, layer, n) for n in numbers), key=units.__contains__)[:count]
    return frozenset(control)


def with_controls(
    shape: Shape, units: Collection[Unit], seed: int, draws: int
) -> list[tuple[str, int, frozenset[Unit]]]:
    """The chosen set, then its random and layer-matched controls, as (choice, draw, units)."""
    chosen = frozenset(units)
    return [
        ("top", 0, chosen),
        *(("random", draw, random_like(shape, chosen, seed, draw)) for draw in range(draws)),
        *(("matched", draw, matched(shape, chosen, seed, draw)) for draw in range(draws)),
    ]


class Rivals(NamedTuple):
    """The sets that a chosen one is ranked among. They are `complete` if no other exists."""

    sets: list[frozenset[Unit]]
    complete: bool


def rivals(shape: Shape, units: Collection[Unit], control: Control, seed: int, draws: int) -> Rivals:
    """Distinct sets, other than the chosen one, that chance could as well have given: what a rank p needs.

    Unlike `matched`, these draw from the whole layer. Avoiding the chosen units would make any of them look
    special too often. Where too few sets exist for a full test, all are taken.
    """
    chosen = frozenset(units)
    # A pool is the units of one kind in a layer, or in the model, as a range of flat indices.
    pools: Counter[tuple[Kind, range]] = Counter()
    for unit in sorted(chosen):
        size = shape.per_layer(unit.kind)
        in_layer = range(unit.layer * size, (unit.layer + 1) * size)
        pools[unit.kind, in_layer if control == "matched" else range(shape.count(unit.kind))] += 1
    others = math.prod(math.comb(len(flats), count) for (_, flats), count in pools.items()) - 1
    if others <= max(draws, FULL_DRAWS - 1):
        choices = [
            itertools.combinations([shape.unit(kind, flat) for flat in flats], count)
            for (kind, flats), count in pools.items()
        ]
        every = (frozenset(itertools.chain(*parts)) for parts in itertools.product(*choices))
        return Rivals([found for found in every if found != chosen], complete=True)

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
    return Rivals(list(found)[1:], complete=False)
