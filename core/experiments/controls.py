"""Random sets of units to compare a chosen set with."""

import itertools
import math
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from lesion.core.model.changes import Change
from lesion.core.model.units import Kind, Shape, Unit
from lesion.core.seeds import rng
from lesion.core.stats.contrasts import FULL_DRAWS

#: `shuffled` is the control of a set that holds a direction: the same, found with its texts' labels shuffled.
Control = Literal["random", "matched", "shuffled"]
CONTROLS: tuple[Control, ...] = ("random", "matched")


def controls_of(change: Change) -> tuple[Control, ...]:
    return ("shuffled",) if change.directions else CONTROLS


def control_read(shape: Shape, change: Change) -> Control:
    """The control that a verdict rests on. Units that fill their layers, as MLPs do, have no layer-matched sets."""
    if change.directions:
        return "shuffled"
    counts = Counter((unit.kind, unit.layer, positions) for unit, positions in change.placed.items())
    full = all(count == shape.per_layer(kind) for (kind, *_), count in counts.items())
    return "random" if full else "matched"


def random_order(shape: Shape, kind: Kind, count: int, seed: int, draw: int) -> list[Unit]:
    """The first units of a uniform shuffle. A longer list extends a shorter one."""
    generator, total = rng(seed, "random", kind, draw), shape.count(kind)
    chosen: dict[int, None] = {}
    while len(chosen) < min(count, total):
        chosen[generator.randrange(total)] = None
    return [shape.unit(kind, flat) for flat in chosen]


#: Units, each with the positions at which it is changed.
_Placed = frozenset[tuple[Unit, str]]


class Controls(NamedTuple):
    """The changes that a chosen one is ranked among. They are `complete` if no other exists."""

    changes: list[Change]
    complete: bool


def _with_control_directions(shape: Shape, change: Change, seed: int, draws: int) -> Controls:
    """Return changes in which each direction is one of its controls, and any units are layer-matched."""
    plain = change.steering(())
    matched = control_changes(shape, plain, "matched", seed, draws).changes or [plain]
    numbered = zip(range(1, 1 + min(draws, FULL_DRAWS)), itertools.cycle(matched))
    return Controls(
        [drawn.steering(replace(one, draw=n) for one in change.directions) for n, drawn in numbered], False
    )


def _placings(units: Sequence[Unit], wanted: Sequence[str]) -> Iterator[tuple[tuple[Unit, str], ...]]:
    """Yield every way to give each of the `wanted` choices of positions to a different unit."""
    if not wanted:
        yield ()
        return
    at, count = wanted[0], wanted.count(wanted[0])
    for some in itertools.combinations(units, count):
        rest = [unit for unit in units if unit not in some] if count < len(wanted) else []
        for others in _placings(rest, wanted[count:]):
            yield *((unit, at) for unit in some), *others


def _ways(units: int, wanted: Sequence[str]) -> int:
    """Return how many `_placings` there are."""
    return math.perm(units, len(wanted)) // math.prod(map(math.factorial, Counter(wanted).values()))


def _drawn_sets(
    shape: Shape, chosen: _Placed, control: Control, seed: int, draws: int
) -> tuple[list[_Placed], bool]:
    # A pool is the units of one kind in a layer, or in the model, as a range of flat indices. It has the positions of
    # each chosen unit in it, and a draw gives those to as many different units.
    pools: dict[tuple[Kind, range], list[str]] = defaultdict(list)
    for unit, positions in sorted(chosen):
        first = shape.flat(unit) - unit.number
        in_layer = range(first, first + shape.per_layer(unit.kind))
        insort(
            pools[unit.kind, in_layer if control == "matched" else range(shape.count(unit.kind))], positions
        )
    others = math.prod(_ways(len(flats), wanted) for (_, flats), wanted in pools.items()) - 1
    if others <= max(draws, FULL_DRAWS - 1):
        choices = [
            _placings([shape.unit(kind, flat) for flat in flats], wanted)
            for (kind, flats), wanted in pools.items()
        ]
        every = (frozenset(itertools.chain(*parts)) for parts in itertools.product(*choices))
        sets = [found for found in every if found != chosen]
        rng(seed, "order of all sets").shuffle(sets)
        return sets, True

    def from_pool(kind: Kind, flats: range, count: int, draw: int) -> list[Unit]:
        if control == "random":
            return random_order(shape, kind, count, seed, draw)
        return [
            shape.unit(kind, flat)
            for flat in rng(seed, "rival", kind, flats.start, draw).sample(flats, count)
        ]

    found, numbers = {chosen: None}, itertools.count()
    while len(found) <= draws:
        draw = next(numbers)
        parts = (
            zip(from_pool(*pool, len(wanted), draw), wanted, strict=True) for pool, wanted in pools.items()
        )
        found[frozenset(itertools.chain(*parts))] = None
    return list(found)[1:], False


def control_changes(shape: Shape, change: Change, control: Control, seed: int, draws: int) -> Controls:
    """Return the same change of distinct other sets that chance could as well have given: what a rank p needs.

    A `random` set has as many units of each kind from anywhere in the model, as in the papers. A layer-matched one is
    drawn from the whole layer, the chosen units included: avoiding those would make any of them look special too
    often. Either has as many units at each choice of positions. Where too few sets exist for a full test, all are
    taken, in a random order. More draws begin with the same sets as fewer.
    """
    if control == "shuffled":
        return _with_control_directions(shape, change, seed, draws)
    sets, complete = _drawn_sets(shape, frozenset(change.placed.items()), control, seed, draws)
    return Controls([change.placing(dict(drawn)) for drawn in sets], complete)
