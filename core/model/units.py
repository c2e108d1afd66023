"""Heads, neurons and MLPs, as immutable values. A new kind of unit is a name in `Kind` and a row in `UNIT_KINDS`."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lesion.core.errors import LesionError
from lesion.core.model.families import Family

Kind = Literal["head", "neuron", "mlp"]
NEEDS_DENSE = (
    "Methods on neurons need a dense MLP of the same width in every layer, and this model is a mixture of experts or "
    "has MLPs of several widths. Use heads or whole MLPs."
)


@dataclass(frozen=True, kw_only=True)
class UnitKind:
    """All that Lesion knows of one kind of unit. A layer's units of one kind are the columns of one tensor."""

    #: What a sentence calls it.
    noun: str
    #: A unit is written as this prefix and its layer. If the kind is `numbered`, a dot and its number follow.
    prefix: str
    numbered: bool = True
    #: How to write one, to follow "Write".
    example: str
    #: How many a layer has, and how many columns each takes.
    per_layer: Callable[["Shape"], int]
    width: Callable[["Shape"], int]
    #: The path, within a layer, of the module at which the tensor is read and edited, and on which side of it.
    module: Callable[[Family], str]
    side: Literal["input", "output"] = "output"
    #: The inputs at which a path or an edge can end. "" is an only input, which needs no name.
    ports: tuple[str, ...] = ()
    #: What to tell the user if a model has none.
    if_absent: str = ""


UNIT_KINDS: dict[Kind, UnitKind] = {
    "head": UnitKind(
        noun="head",
        prefix="",
        example="24.2 for head 2 of layer 24",
        per_layer=lambda shape: shape.heads,
        width=lambda shape: shape.head_width,
        module=lambda family: f"{family.attention}.{family.projection}",
        side="input",
        ports=("q", "k", "v"),
    ),
    "neuron": UnitKind(
        noun="neuron",
        prefix="n",
        example="n24.700 for a neuron",
        per_layer=lambda shape: shape.neurons,
        width=lambda shape: 1,
        module=lambda family: family.activation,
        if_absent=NEEDS_DENSE,
    ),
    "mlp": UnitKind(
        noun="MLP",
        prefix="m",
        numbered=False,
        example="m24 for an MLP",
        per_layer=lambda shape: 1,
        width=lambda shape: shape.hidden,
        module=lambda family: family.mlp,
        ports=("",),
    ),
}
KINDS = tuple(UNIT_KINDS)
_KIND_WRITTEN = {(kind.prefix, kind.numbered): name for name, kind in UNIT_KINDS.items()}


class Unit(NamedTuple):
    """One part of a model, counted from 0, and written `24.2` (head), `n24.700` (neuron) or `m24` (MLP)."""

    kind: Kind
    layer: int
    number: int = 0

    def __str__(self) -> str:
        kind = UNIT_KINDS[self.kind]
        return f"{kind.prefix}{self.layer}.{self.number}" if kind.numbered else f"{kind.prefix}{self.layer}"

    @property
    def noun(self) -> str:
        return UNIT_KINDS[self.kind].noun

    @classmethod
    def parse(cls, text: str) -> "Unit":
        """Read one head, neuron or MLP."""
        found = re.fullmatch(r"([a-z]*)([0-9]{1,9})(?:\.([0-9]{1,9}))?", text.strip())
        if found and (name := _KIND_WRITTEN.get((found[1], bool(found[3])))):
            return cls(name, int(found[2]), int(found[3] or 0))
        *others, last = UNIT_KINDS.values()
        raise LesionError(
            f"{text!r} names no {', '.join(kind.noun for kind in others)} or {last.noun}. "
            f"Write {', '.join(kind.example for kind in others)}, or {last.example}."
        )


def parse_units(text: str) -> frozenset[Unit]:
    """Read a list of units, with commas or spaces between them."""
    return frozenset(map(Unit.parse, text.replace(",", " ").split()))


def format_units(units: Iterable[Unit]) -> str:
    return ",".join(str(unit) for unit in sorted(units))


class Receiver(NamedTuple):
    """Where a path ends: a head's `q`, `k` or `v`, written `24.2:q`, or an MLP's input, written `m24`."""

    unit: Unit
    site: str  # a port, or the unit's kind if it has only one input

    def __str__(self) -> str:
        return str(self.unit) if self.site == self.unit.kind else f"{self.unit}:{self.site}"

    @property
    def depth(self) -> int:
        """The number of layers whose heads run before this receiver reads its input."""
        return self.unit.layer + (self.site == "mlp")

    @classmethod
    def parse(cls, text: str) -> "Receiver":
        name, _, site = text.strip().lower().partition(":")
        unit = Unit.parse(name)
        if site not in UNIT_KINDS[unit.kind].ports:
            raise LesionError(
                f"The receiver {text!r} is not a head's input or an MLP. Write it as 24.2:q, 24.2:k, 24.2:v or m24."
            )
        return cls(unit, site or unit.kind)


def parse_receivers(text: str) -> list[Receiver]:
    """Read a comma-separated list of receivers."""
    return sorted({Receiver.parse(part) for part in text.strip(", ").split(",")})


@dataclass(frozen=True)
class Shape:
    """How many parts a model has. `heads` and `neurons` are for one layer; `context` is in tokens."""

    layers: int
    heads: int
    head_width: int
    neurons: int
    hidden: int
    context: int
    #: The layers of a hybrid that mix tokens by recurrence. They have no heads.
    recurrent: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "recurrent", tuple(self.recurrent))  # a run's record has a list

    def layers_of(self, kind: str) -> Sequence[int]:
        """Return the layers that have units of this kind."""
        layers = range(self.layers)
        return [n for n in layers if n not in self.recurrent] if kind == "head" and self.recurrent else layers

    def per_layer(self, kind: Kind) -> int:
        return UNIT_KINDS[kind].per_layer(self)

    def count(self, kind: Kind) -> int:
        return len(self.layers_of(kind)) * self.per_layer(kind)

    def unit(self, kind: Kind, flat: int) -> Unit:
        """Return the unit at this index of a flattened array that has a row for each layer of its kind."""
        row, number = divmod(int(flat), self.per_layer(kind))
        return Unit(kind, self.layers_of(kind)[row], number)

    def flat(self, unit: Unit) -> int:
        return self.layers_of(unit.kind).index(unit.layer) * self.per_layer(unit.kind) + unit.number

    def units(self, kind: Kind) -> list[Unit]:
        return [self.unit(kind, flat) for flat in range(self.count(kind))]

    def others(self, units: Collection[Unit]) -> frozenset[Unit]:
        """Return every other unit of the same kinds as these."""
        kinds = {unit.kind for unit in units}
        return frozenset(unit for kind in kinds for unit in self.units(kind)).difference(units)

    def columns(self, unit: Unit) -> slice:
        """Return the unit's columns in the tensor that holds all of its layer's units of that kind."""
        width = UNIT_KINDS[unit.kind].width(self)
        return slice(unit.number * width, (unit.number + 1) * width)

    def columns_of(self, kind: Kind) -> int:
        """Return how many columns that tensor has."""
        return self.per_layer(kind) * UNIT_KINDS[kind].width(self)

    def has(self, unit: Unit) -> bool:
        return unit.layer in self.layers_of(unit.kind) and 0 <= unit.number < self.per_layer(unit.kind)

    def require_kind(self, kind: Kind) -> None:
        """Raise if the model has no units of this kind."""
        if not self.per_layer(kind):
            raise LesionError(UNIT_KINDS[kind].if_absent)

    def require(self, units: Iterable[Unit]) -> None:
        """Raise if the model lacks any of these units."""
        if missing := [unit for unit in units if not self.has(unit)]:
            for unit in missing:
                self.require_kind(unit.kind)
            ranges = " and ".join(
                f"{kind.noun}s 0 to {kind.per_layer(self) - 1}"
                for kind in UNIT_KINDS.values()
                if kind.numbered and kind.per_layer(self)
            )
            if self.recurrent:
                ranges += (
                    f". Only the layers {', '.join(map(str, self.layers_of('head')))} have heads: the others are "
                    "recurrent"
                )
            raise LesionError(
                f"This model has no {format_units(missing)}. Its layers are 0 to {self.layers - 1}, each "
                f"with {ranges}."
            )
