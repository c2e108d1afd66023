"""Heads, neurons and MLPs, as immutable values."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lesion.core.errors import LesionError

Kind = Literal["head", "neuron", "mlp"]
KINDS: tuple[Kind, ...] = ("head", "neuron", "mlp")
NEEDS_DENSE = (
    "Methods on neurons need a dense MLP, and this model is a mixture of experts. Use heads or whole MLPs."
)


class Unit(NamedTuple):
    """One part of a model, counted from 0. Written `24.2` (head), `n24.700` (neuron) or `m24` (MLP)."""

    kind: Kind
    layer: int
    number: int = 0

    def __str__(self) -> str:
        if self.kind == "mlp":
            return f"m{self.layer}"
        return f"{'n' if self.kind == 'neuron' else ''}{self.layer}.{self.number}"

    @classmethod
    def parse(cls, text: str) -> "Unit":
        if found := re.fullmatch(r"(n?)([0-9]{1,9})\.([0-9]{1,9})", text.strip()):
            return cls("neuron" if found[1] else "head", int(found[2]), int(found[3]))
        if found := re.fullmatch(r"m([0-9]{1,9})", text.strip()):
            return cls("mlp", int(found[1]))
        raise LesionError(
            f"{text!r} names no head, neuron or MLP. Write 24.2 for head 2 of layer 24, "
            "n24.700 for a neuron, or m24 for an MLP."
        )


def parse_units(text: str) -> frozenset[Unit]:
    """Read a comma-separated list of units."""
    return frozenset(Unit.parse(part) for part in text.split(",") if part.strip())


def format_units(units: Iterable[Unit]) -> str:
    return ",".join(str(unit) for unit in sorted(units))


class Receiver(NamedTuple):
    """Where a path ends: a head's `q`, `k` or `v`, written `24.2:q`, or an MLP's input, written `m24`."""

    unit: Unit
    site: str

    def __str__(self) -> str:
        return str(self.unit) if self.site == "mlp" else f"{self.unit}:{self.site}"

    @property
    def depth(self) -> int:
        """How many layers' heads come before it."""
        return self.unit.layer + (self.site == "mlp")

    @classmethod
    def parse(cls, text: str) -> "Receiver":
        name, _, site = text.strip().lower().partition(":")
        unit = Unit.parse(name)
        if (unit.kind, site) not in {("head", "q"), ("head", "k"), ("head", "v"), ("mlp", "")}:
            raise LesionError(
                f"The receiver {text!r} is not a head's input or an MLP. Write it as 24.2:q, 24.2:k, 24.2:v or m24."
            )
        return cls(unit, site or "mlp")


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

    def per_layer(self, kind: Kind) -> int:
        return {"head": self.heads, "neuron": self.neurons, "mlp": 1}[kind]

    def count(self, kind: Kind) -> int:
        return self.layers * self.per_layer(kind)

    def unit(self, kind: Kind, flat: int) -> Unit:
        """The unit at this place of a flattened layer × unit array."""
        return Unit(kind, *divmod(int(flat), self.per_layer(kind)))

    def flat(self, unit: Unit) -> int:
        return unit.layer * self.per_layer(unit.kind) + unit.number

    def units(self, kind: Kind) -> list[Unit]:
        return [self.unit(kind, flat) for flat in range(self.count(kind))]

    def others(self, units: Collection[Unit]) -> frozenset[Unit]:
        """Every other unit of these units' kinds."""
        return frozenset(u for kind in {unit.kind for unit in units} for u in self.units(kind)).difference(
            units
        )

    def columns(self, unit: Unit) -> range:
        """Which columns the unit has in its layer's `z`, MLP activation or MLP output."""
        width = {"head": self.head_width, "neuron": 1, "mlp": self.hidden}[unit.kind]
        return range(unit.number * width, (unit.number + 1) * width)

    def by_place(self, units: Iterable[Unit]) -> dict[tuple[str, int], list[int]]:
        """All these units' columns, by kind and layer."""
        columns: dict[tuple[str, int], list[int]] = {}
        for unit in units:
            columns.setdefault((unit.kind, unit.layer), []).extend(self.columns(unit))
        return columns

    def has(self, unit: Unit) -> bool:
        return 0 <= unit.layer < self.layers and 0 <= unit.number < self.per_layer(unit.kind)

    def require(self, units: Iterable[Unit]) -> None:
        if missing := [unit for unit in units if not self.has(unit)]:
            if not self.neurons and any(unit.kind == "neuron" for unit in missing):
                raise LesionError(NEEDS_DENSE)
            raise LesionError(
                f"This model has no {format_units(missing)}. Its layers are 0 to {self.layers - 1}, each "
                f"with heads 0 to {self.heads - 1} and neurons 0 to {self.neurons - 1}."
            )
