"""A change: what is done to which units and directions, and at which tokens."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lesion.core.errors import LesionError
from lesion.core.model.answers import UNCHANGED, Query
from lesion.core.model.directions import Direction, Steering
from lesion.core.model.nodes import Node
from lesion.core.model.positions import MIXED, Where, at_words, parse_positions, sample_names, token_number
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Shape, Unit

#: The ways to switch a unit off: give it zero, its mean, or its value on another prompt.
Ablation = Literal["mean", "resample", "zero"]
Action = Ablation | Literal["scale"]
#: From a direction's name, and its digest if that is known, to the direction.
FindDirection = Callable[[str, str], Direction]


@dataclass(frozen=True)
class Change:
    """What to do to which units and directions. With none of either it is the intact model.

    Nothing in a change is left to a default, so it means the same wherever it is taken. `core/model/spelling.py`
    prints and parses one.

    `zero` needs nothing more, and `scale` multiplies by `amount`. `mean` takes each token's value from a table of
    means, and `resample` takes it from the prompt's donor. With `keep_only`, the units are left alone and every other
    unit of their kinds is changed.

    A direction is added with its strength, or else removed from all that writes to the residual stream. If the action
    is `scale`, the part along a removed direction is multiplied by `amount`, and not by zero. A direction's part can
    also be set to the mean of its second set of texts, whatever the action.
    """

    units: frozenset[Unit] = frozenset()
    action: Action = "zero"
    #: Where the units are changed, except for those in `elsewhere`. See `core/model/positions.py`.
    positions: str = "all"
    amount: float = 0.0
    keep_only: bool = False
    #: In order of name.
    directions: tuple[Steering, ...] = ()
    #: Those of the units that have positions of their own, in order, each with its positions.
    elsewhere: tuple[tuple[Unit, str], ...] = ()

    @classmethod
    def of_nodes(cls, nodes: Iterable[Node], action: Action) -> "Change":
        """Return the change that cuts some nodes of one prompt."""
        names: dict[Unit, list[str]] = defaultdict(list)
        for unit, position in nodes:
            names[unit].append(f"token {position}")
        return cls(action=action).placing({unit: ",".join(own) for unit, own in names.items()})

    @property
    def nodes(self) -> frozenset[Node]:
        """Its units at those of their positions that are given by number."""
        return frozenset(
            Node(unit, number)
            for unit, positions in self.placed.items()
            for number in map(token_number, positions.split(","))
            if number is not None
        )

    @cached_property
    def placed(self) -> Mapping[Unit, str]:
        """Each unit's positions."""
        return dict.fromkeys(self.units, self.positions) | dict(self.elsewhere)

    def placing(self, placed: Mapping[Unit, str]) -> "Change":
        """Return the same change of exactly these units, each at the positions given. One with none is left out."""
        tidy = {text: parse_positions(text) for text in set(placed.values())}
        kept = {unit: tidy[text] for unit, text in placed.items() if tidy[text]}
        elsewhere = sorted(item for item in kept.items() if item[1] != self.positions)
        return replace(self, units=frozenset(kept), elsewhere=tuple(elsewhere))

    def of(self, units: Collection[Unit]) -> "Change":
        """Return the same action, at `positions`, on these units and nothing else."""
        return replace(self, units=frozenset(units), directions=(), elsewhere=())

    def moved(self, positions: str) -> "Change":
        """Return the change with all of its units and directions at these positions."""
        directions = tuple(replace(steering, positions=positions) for steering in self.directions)
        return replace(self, positions=positions, directions=directions, elsewhere=())

    def steering(self, directions: Iterable[Steering]) -> "Change":
        """Return the change with exactly these directions."""
        return replace(self, directions=tuple(sorted(directions, key=lambda steering: steering.name)))

    def with_directions(self, find: FindDirection) -> "Change":
        """Return the change with the vectors of its directions, which it needs in order to run."""
        found = [one.with_vectors(one.found or find(one.name, one.digest)) for one in self.directions]
        return self.steering(found) if found else self

    def require_in(self, shape: Shape) -> None:
        """Refuse a unit that a model lacks, or a vector that does not fit it. The vectors must have been found."""
        shape.require(self.units)
        for steering in self.directions:
            if misfit := steering.direction.misfit(shape):
                raise LesionError(misfit)

    @property
    def added(self) -> list[Steering]:
        return [steering for steering in self.directions if steering.is_added]

    @property
    def removed(self) -> list[Steering]:
        return [steering for steering in self.directions if not steering.is_added and not steering.to_mean]

    @property
    def at_mean(self) -> list[Steering]:
        return [steering for steering in self.directions if steering.to_mean]

    @cached_property
    def parts(self) -> tuple["Change", ...]:
        """The changes that together make this one, in the order in which they are applied.

        Each has one choice of positions, and either units, or directions that are all removed, all set to their means
        or all added. Two changes do the same if their parts are equal.
        """
        at: dict[str, set[Unit]] = defaultdict(set)
        for unit, positions in self.placed.items():
            at[positions].add(unit)
        action: Action = "zero" if self.action == "scale" and not self.amount else self.action
        amount = float(self.amount) if action == "scale" else 0.0
        parts = [
            Change(frozenset(at[positions]), action, positions, amount, self.keep_only)
            for positions in sorted(at)
        ]
        for some, kept in ((self.removed, amount), (self.at_mean, 0.0), (self.added, 0.0)):
            for positions in sorted({steering.positions for steering in some}):
                plain = Change(action="scale" if kept else "zero", positions=positions, amount=kept)
                parts.append(plain.steering(steering for steering in some if steering.positions == positions))
        return tuple(parts)

    def require_consistent(self) -> None:
        if self.keep_only and self.directions and not self.units:
            raise LesionError(
                "A direction has no others of its kind to switch off, so it cannot be kept alone."
            )
        if self.keep_only and len(set(self.placed.values())) > 1:
            raise LesionError(
                "Keeping only some units switches all the others off at one choice of positions, and these units have "
                "different ones. Give them all the same positions."
            )

    def changed_units(self, shape: Shape) -> frozenset[Unit]:
        """Return the heads, neurons and MLPs that it changes."""
        return shape.others(self.units) if self.keep_only else self.units

    @property
    def is_empty(self) -> bool:
        return not self.units and not self.directions

    @property
    def does_nothing(self) -> bool:
        unscaled = self.action == "scale" and self.amount == 1
        changes_values = self.at_mean or ((self.units or self.removed) and not unscaled)
        return not changes_values and not any(steering.strength for steering in self.added)

    @property
    def first_layer(self) -> int:
        """The first layer that the change can affect."""
        if self.keep_only or self.removed:
            return 0
        steered = (steering.found.first_layer if steering.found else 0 for steering in self.directions)
        return min([*(unit.layer for unit in self.units), *steered], default=0)

    @cached_property
    def _every_position(self) -> list[str]:
        return sorted({part.positions for part in self.parts}) or [self.positions]

    @property
    def common_positions(self) -> str:
        """The positions that all of its parts have, or `MIXED` if they differ."""
        return self._every_position[0] if len(self._every_position) == 1 else MIXED

    @property
    def named_positions(self) -> list[str]:
        """The positions that a prompt must name for this change to act on it."""
        return sample_names(",".join(dict.fromkeys(",".join(self._every_position).split(","))))

    @property
    def where(self) -> Where:
        """Which tokens need a mean or a donor: the last alone, or any."""
        return "last" if self.common_positions == "last" else "all"

    @property
    def takes_values(self) -> bool:
        """Whether it gives units values that come from a task's samples."""
        return bool(self.units) and self.action in ("mean", "resample")

    @property
    def expects_gain(self) -> bool:
        """Whether a test asks if these units do more good than their controls, and not more harm."""
        return self.keep_only != (self.action == "scale" and self.amount > 1)

    def at(self) -> str:
        return at_words(self.common_positions)

    def sources(self, query: Query) -> Ids:
        """Return, for each token of a query, where its new value comes from, or `UNCHANGED` if it keeps its own.

        This is for one of a change's `parts`. A source is a row of the table of means, or a position in the donor.
        Zeroing, scaling and steering need none, and have 0 for each token that they change.
        """
        count, last = len(query.ids), len(query.prompt) - 1
        sources = query.means_taken() if self.action == "mean" else (0,) * count
        if self.action == "resample":
            if query.donor is None:
                raise ValueError("resampling needs a donor for every query")
            sources = (query.donor.positions + (UNCHANGED,) * count)[:count]
        if self.positions == "all":
            return sources
        names, named = self.positions.split(","), dict(query.named)
        chosen = {token for name in names for token in named.get(name, [token_number(name)])}
        first = last if "last" in names else count
        return tuple(
            source if token >= first or token in chosen else UNCHANGED for token, source in enumerate(sources)
        )


INTACT = Change()
