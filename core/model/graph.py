"""The graph of edges between the embedding, heads, MLPs and the logits, as immutable values.

It is the graph of the Mechanistic Interpretability Benchmark (Mueller et al. 2025): every sender has an edge
to every later receiver, at all positions at once. Importing this does not import torch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from lesion.core.errors import LesionError
from lesion.core.model.families import Wiring
from lesion.core.model.units import UNIT_KINDS, Unit

if TYPE_CHECKING:
    from lesion.core.model.info import ModelInfo

INPUT: Literal["input"] = "input"
LOGITS: Literal["logits"] = "logits"
#: A head's three inputs.
PORTS = UNIT_KINDS["head"].ports

#: The embedding, a head, an MLP or the logits.
Node = Unit | Literal["input", "logits"]


def parse_node(text: str) -> Node:
    name = text.strip()
    if name in (INPUT, LOGITS):
        return INPUT if name == INPUT else LOGITS
    unit = Unit.parse(name)
    if not (kind := UNIT_KINDS[unit.kind]).ports:
        raise LesionError(
            f"{name} is a {kind.noun}, and edges join whole heads and MLPs. Write m{unit.layer}."
        )
    return unit


class Edge(NamedTuple):
    """A sender's output as one input of a later node. Written `5.5->8.6:v`, `input->m0` or `9.9->logits`."""

    sender: Node
    target: Node
    port: str = ""  # which input of a head

    @property
    def receiver(self) -> str:
        return f"{self.target}:{self.port}" if self.port else str(self.target)

    def __str__(self) -> str:
        return f"{self.sender}->{self.receiver}"

    @classmethod
    def between(cls, sender: str, receiver: str) -> "Edge":
        """The edge that a table's two columns name."""
        name, _, port = receiver.strip().partition(":")
        target = parse_node(name)
        ports = UNIT_KINDS[target.kind].ports if isinstance(target, Unit) else ("",)
        if port not in ports or target == INPUT:
            raise LesionError(
                f"{receiver!r} is no receiver. Write 8.6:q, 8.6:k or 8.6:v for a head, m8 for an MLP, or logits."
            )
        return cls(parse_node(sender), target, port)

    @classmethod
    def parse(cls, text: str) -> "Edge":
        sender, arrow, receiver = text.partition("->")
        if not arrow:
            raise LesionError(f"{text!r} names no edge. Write 5.5->8.6:v, input->m0 or 9.9->logits.")
        return cls.between(sender, receiver)


@dataclass(frozen=True)
class Graph:
    """All the edges of a model. Where attention and MLP are `parallel`, the MLP does not see its layer's heads.

    Senders are numbered in the order in which they are computed: the embedding, then each layer's heads and
    its MLP. Receivers likewise: each layer's q, k and v inputs and its MLP's, then the logits. Edges are
    numbered by receiver and then by sender, so a circuit is an array of numbers.
    """

    layers: int
    heads: int
    parallel: bool = False

    @property
    def senders(self) -> int:
        return 1 + self.layers * (self.heads + 1)

    @property
    def receivers(self) -> int:
        return self.layers * (3 * self.heads + 1) + 1

    def __len__(self) -> int:
        return int(self._first_edge[-1])

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.heads} heads" + (" beside the MLP" if self.parallel else "")

    @cached_property
    def reach(self) -> np.ndarray:
        """How many senders each receiver reads: always the first so many."""
        before = 1 + (self.heads + 1) * np.arange(self.layers)
        reach = np.repeat(before[:, None], 3 * self.heads + 1, axis=1)
        if not self.parallel:
            reach[:, -1] += self.heads
        return np.append(reach, self.senders)

    @cached_property
    def _first_edge(self) -> np.ndarray:
        return np.append(0, np.cumsum(self.reach))

    def receivers_of(self, layer: int) -> slice:
        width = 3 * self.heads + 1
        return slice(layer * width, (layer + 1) * width)

    def ends(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of these edges' senders, and of their receivers."""
        receivers = np.searchsorted(self._first_edge, numbers, side="right") - 1
        return numbers - self._first_edge[receivers], receivers

    def _owners(self, receivers: np.ndarray) -> np.ndarray:
        """The node that each receiver belongs to, numbered as a sender. The logits come after the last."""
        layer, place = np.divmod(receivers, 3 * self.heads + 1)
        return (
            1 + layer * (self.heads + 1) + np.where(place == 3 * self.heads, self.heads, place % self.heads)
        )

    def _node(self, number: int) -> Node:
        if number in (0, self.senders):
            return LOGITS if number else INPUT
        layer, place = divmod(number - 1, self.heads + 1)
        return Unit("mlp", layer) if place == self.heads else Unit("head", layer, place)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, in the order in which they are computed."""
        return [self._node(number) for number in range(self.senders + 1)]

    @cached_property
    def _inputs(self) -> list[tuple[Node, str]]:
        """Each receiver's node and port."""
        ports = [*np.repeat(PORTS, self.heads).tolist(), ""] * self.layers + [""]
        owners = self._owners(np.arange(self.receivers))
        return [(self.nodes[owner], port) for owner, port in zip(owners, ports, strict=True)]

    def edges(self, numbers: np.ndarray) -> list[Edge]:
        senders, receivers = self.ends(numbers)
        return [Edge(self.nodes[s], *self._inputs[r]) for s, r in zip(senders, receivers, strict=True)]

    @cached_property
    def _places(self) -> tuple[dict[Node, int], dict[tuple[Node, str], int]]:
        """The number of each sender, and of each receiver."""
        senders = {node: number for number, node in enumerate(self.nodes)}
        return senders, {pair: number for number, pair in enumerate(self._inputs)}

    def number(self, edge: Edge) -> int | None:
        """An edge's number, or `None` if the graph lacks it."""
        sender, receiver = self._places[0].get(edge.sender), self._places[1].get((edge.target, edge.port))
        if sender is None or receiver is None or sender >= self.reach[receiver]:
            return None
        return int(self._first_edge[receiver]) + sender

    def numbers(self, edges: Iterable[Edge]) -> np.ndarray:
        numbers = []
        for edge in edges:
            if (number := self.number(edge)) is None:
                raise LesionError(
                    f"This model has no edge {edge}. It has {self}, each counted from 0, and an edge goes from "
                    "a sender to a later receiver."
                )
            numbers.append(number)
        return np.array(numbers, dtype=np.int64)

    def units(self, numbers: np.ndarray) -> set[Unit]:
        """The heads and MLPs at either end of these edges."""
        senders, receivers = self.ends(numbers)
        nodes = (self.nodes[number] for number in np.union1d(senders, self._owners(receivers)))
        return {node for node in nodes if isinstance(node, Unit)}

    def connected(self, numbers: np.ndarray) -> np.ndarray:
        """Which of these edges lie on a path from the embedding to the logits.

        The others change nothing: a node that no such edge feeds gives its counterfactual output.
        """
        senders, receivers = self.ends(numbers)
        targets = self._owners(receivers)

        def reached(start: int, tails: np.ndarray, tips: np.ndarray) -> np.ndarray:
            found = np.arange(self.senders + 1) == start
            while (new := found[tails] & ~found[tips]).any():
                found[tips[new]] = True
            return found

        return reached(0, senders, targets)[senders] & reached(self.senders, targets, senders)[targets]


def wiring_of(info: "ModelInfo") -> Wiring:
    if info.family.wiring is None:
        raise LesionError(
            f"{info.identity.name} has no circuit of edges: {info.family.no_edges}. The stages patch and total "
            "work on it."
        )
    return info.family.wiring


def graph_of(info: "ModelInfo") -> Graph:
    """A model's graph, known before its weights are loaded. A family that cannot have one is refused."""
    wiring = wiring_of(info)
    parallel = wiring.mlp_norm == wiring.attention_norm or getattr(
        info.config, "use_parallel_residual", False
    )
    return Graph(info.shape.layers, info.shape.heads, bool(parallel))
