"""A change: what is done to which units, and at which tokens."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from lesion.core.errors import LesionError
from lesion.core.model.answers import UNCHANGED, Query
from lesion.core.model.directions import Direction, Strengths
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Shape, Unit

#: The ways to switch a unit off: give it zero, its mean, or its value on another prompt.
Ablation = Literal["mean", "resample", "zero"]
Action = Ablation | Literal["scale"]
#: The two choices of positions that every prompt has.
Where = Literal["last", "all"]


@dataclass(frozen=True)
class Change:
    """What to do to which units. With no units it is the intact model.

    `zero` needs nothing more, and `scale` multiplies by `amount`. `mean` takes each token's value from a table of
    means, and `resample` takes it from the prompt's donor.

    `positions` is `all`, or the names of some positions with commas between them. `last` is every token at which
    an answer token is predicted: the prompt's last and the answer's own, as in each step of generation.

    With `keep_only`, the units are left alone and every other unit of their kinds is changed.

    A direction among the units is added if it has one of the `strengths`. Otherwise zeroing removes it from all that
    writes to the residual stream, and scaling multiplies the part along it.
    """

    units: frozenset[Unit] = frozenset()
    action: Action = "zero"
    positions: str = "all"
    amount: float = 0.0
    keep_only: bool = False
    strengths: Strengths = ()
    #: The vectors of its directions, once `with_directions` has found them.
    directions: tuple[Direction, ...] = ()

    def with_directions(self, find: Callable[[str], Direction]) -> "Change":
        """Return the change, ready to run. `find` gives a direction by its name."""
        names = sorted({unit.name for unit in self.units if unit.is_direction})
        return replace(self, directions=tuple(map(find, names))) if names and not self.directions else self

    @property
    def has_directions(self) -> bool:
        return any(unit.is_direction for unit in self.units)

    @property
    def added(self) -> dict[Unit, float]:
        """The directions that it adds, each with its strength."""
        strengths = dict(self.strengths)
        return {unit: strengths[unit.name] for unit in sorted(self.units) if unit.name in strengths}

    def direction(self, unit: Unit) -> Direction:
        return {direction.name: direction for direction in self.directions}[unit.name]

    def require_consistent(self) -> None:
        if self.has_directions and self.keep_only:
            raise LesionError(
                "A direction has no others of its kind to switch off, so it cannot be kept alone."
            )
        if self.has_directions and self.action in ("mean", "resample"):
            raise LesionError(
                "A direction is removed or added, and has no mean and no counterfactual. Switch units off by zero."
            )

    def of(self, units: Collection[Unit]) -> "Change":
        """Return the same change of other units."""
        return replace(self, units=frozenset(units))

    def changed_units(self, shape: Shape) -> frozenset[Unit]:
        """Return the heads, neurons and MLPs that it changes."""
        parts = frozenset(unit for unit in self.units if not unit.is_direction)
        return shape.others(parts) if self.keep_only else parts

    @property
    def does_nothing(self) -> bool:
        added, unscaled = self.added if self.strengths else {}, self.action == "scale" and self.amount == 1
        return not any(added.values()) and (unscaled or len(added) == len(self.units))

    @property
    def first_layer(self) -> int:
        """The first layer that the change can affect."""
        added = self.added if self.directions else {}
        layers = (self.direction(unit).layer if unit in added else unit.layer for unit in self.units)
        return 0 if self.keep_only else min(layers, default=0)

    @property
    def named_positions(self) -> list[str]:
        """The positions that a prompt must name for this change to act on it."""
        return [name for name in self.positions.split(",") if name not in ("all", "last")]

    @property
    def where(self) -> Where:
        """Which tokens need a mean or a donor: the last alone, or any."""
        return "last" if self.positions == "last" else "all"

    @property
    def expects_gain(self) -> bool:
        """Whether a test asks if these units do more good than their controls, and not more harm."""
        return self.keep_only != (self.action == "scale" and self.amount > 1)

    def at(self) -> str:
        return at_words(self.positions)

    def sources(self, query: Query) -> Ids:
        """Return, for each token of a query, where its new value comes from, or `UNCHANGED` if it keeps its own.

        A source is a row of the table of means, or a position in the donor. Zeroing and scaling need none, and
        have 0 for each token that they change.
        """
        count, last = len(query.ids), len(query.prompt) - 1
        sources = query.means_taken() if self.action == "mean" else (0,) * count
        if self.action == "resample":
            if query.donor is None:
                raise ValueError("resampling needs a donor for every query")
            sources = (query.donor.positions + (UNCHANGED,) * count)[:count]
        if self.positions == "all":
            return sources
        first = last if "last" in self.positions.split(",") else count
        return tuple(
            source if token >= first or token in query.named else UNCHANGED
            for token, source in enumerate(sources)
        )


def at_words(positions: str) -> str:
    """Return a change's positions in words, such as "at the last position"."""
    if positions in ("all", "last"):
        return "at every position" if positions == "all" else "at the last position"
    return "at " + " and ".join(f"“{name}”" for name in positions.split(","))


def parse_positions(text: str) -> str:
    """Return positions that a user typed as a change holds them. The result is empty if none is named."""
    names = sorted({name.strip() for name in text.split(",")} - {""})
    return "all" if "all" in names else ",".join(names)


INTACT = Change()
