"""A node: one unit at one position of one prompt."""

from collections.abc import Iterable
from typing import NamedTuple

from lesion.core.errors import LesionError
from lesion.core.model.units import Kind, Shape, Unit


class Node(NamedTuple):
    """Written `9.9@13`, for head 9.9 at position 13. Positions count the tokens that the model reads, from 0."""

    unit: Unit
    position: int

    def __str__(self) -> str:
        return f"{self.unit}@{self.position}"

    @classmethod
    def parse(cls, text: str) -> "Node":
        name, _, position = text.strip().partition("@")
        if not (position.isascii() and position.isdigit() and len(position) < 9):
            raise LesionError(f"{text!r} names no node. Write 9.9@13 for head 9.9 at position 13.")
        return cls(Unit.parse(name), int(position))

    @property
    def depth(self) -> float:
        """Its height in the model. A layer's MLP comes half a layer after its heads."""
        return self.unit.layer + 0.5 * (self.unit.kind != "head")

    def can_reach(self, other: "Node") -> bool:
        return self.depth < other.depth and self.position <= other.position


def parse_nodes(text: str) -> frozenset[Node]:
    return frozenset(map(Node.parse, text.replace(",", " ").split()))


def format_nodes(nodes: Iterable[Node]) -> str:
    return ",".join(map(str, sorted(nodes)))


def node_kinds(shape: Shape) -> tuple[Kind, Kind]:
    """Return the kinds of unit that are nodes. A mixture of experts has no neurons, so its MLPs are."""
    return "head", "neuron" if shape.neurons else "mlp"
