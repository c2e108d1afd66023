"""`graph.json`, the circuit file of the Mechanistic Interpretability Benchmark and the EAP-IG library."""

import base64
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesion.core.data.reading.decoding import decode
from lesion.core.data.reading.files import read_bytes
from lesion.core.errors import LesionError, first_line, listed
from lesion.core.model.graph import LOGITS, Edge, Graph, Node
from lesion.core.model.units import Unit

#: That of an 8B model, with 1.6 million edges, takes 120 MB, or twice that if it is indented.
MAX_BYTES = 500_000_000
_MOST_VALUES = 30_000_000  # an edge has three
_MOST_LAYERS = _MOST_HEADS = 256
#: The bit of a packed edge's number that says that its score is negative.
_NEGATIVE = 2**31
_NODE = r"input|logits|m\d{1,3}|a\d{1,3}\.h\d{1,3}"
_EDGE = re.compile(rf"({_NODE})->({_NODE})(?:<([qkv])>)?", re.ASCII)
_REMEDY = "Give a graph.json as Lesion exports it, or as Graph.to_json of the EAP-IG library writes it."


class Imported(NamedTuple):
    """What a file says, as numbers of its graph's edges: those marked `in_graph`, and those with a score."""

    graph: Graph
    hidden: int
    circuit: np.ndarray
    order: np.ndarray  # by falling magnitude, as MIB ranks them for CMD
    negative: np.ndarray  # for each edge of `order`, whether its score is below 0

    @property
    def signed_order(self) -> np.ndarray:
        """All of the graph's edges by falling score, as MIB ranks them for CPR. One with no score counts as 0."""
        unscored = np.setdiff1d(np.arange(len(self.graph)), self.order)
        return np.concatenate([self.order[~self.negative], unscored, self.order[self.negative][::-1]])

    def require(self, graph: Graph, hidden: int, model: str) -> None:
        if (self.graph, self.hidden) != (graph, hidden):
            raise LesionError(
                f"The graph is for a model with {self.graph} and a width of {self.hidden:,}, but {model} has "
                f"{graph} and a width of {hidden:,}. Choose the model that the graph was made for."
            )

    def packed(self) -> str:
        """Return the graph as one text, which a run's settings keep in the place of the file."""
        shape = (self.graph.layers, self.graph.heads, int(self.graph.parallel), self.hidden)
        numbers = np.concatenate(
            [shape, [len(self.circuit)], self.circuit, self.order + _NEGATIVE * self.negative]
        )
        return base64.b64encode(numbers.astype("<u4").tobytes()).decode()


def unpack(text: str) -> Imported:
    try:
        numbers = np.frombuffer(base64.b64decode(text, validate=True), "<u4").astype(np.int64)
        layers, heads, parallel, hidden, count = numbers[:5].tolist()
        if not (0 < layers <= _MOST_LAYERS and 0 < heads <= _MOST_HEADS):
            raise ValueError
        graph = Graph(layers, heads, bool(parallel))
        negative, edges = np.divmod(numbers[5:], _NEGATIVE)
        if edges.max() >= len(graph):
            raise ValueError
    except ValueError:
        raise LesionError(f"The setting graph holds no graph. {_REMEDY}") from None
    return Imported(graph, hidden, edges[:count], edges[count:], negative[count:].astype(bool))


def _shape(cfg: dict[str, Any]) -> tuple[Graph, int]:
    for name, most in (("n_layers", _MOST_LAYERS), ("n_heads", _MOST_HEADS), ("d_model", 1_000_000)):
        if type(cfg.get(name)) is not int or not 0 < cfg[name] <= most:
            raise LesionError(f"The graph's cfg needs {name}, a whole number from 1 to {most:,}. {_REMEDY}")
    return Graph(cfg["n_layers"], cfg["n_heads"], bool(cfg.get("parallel_attn_mlp"))), cfg["d_model"]


def _name(node: Node) -> str:
    return f"a{node.layer}.h{node.number}" if isinstance(node, Unit) and node.kind == "head" else str(node)


def _entry(graph: Graph, nodes: dict[str, Node], name: str, entry: Any) -> tuple[int, bool, float]:
    """One edge's number, whether it is in the circuit, and its score, or 0 if it has none."""
    found = _EDGE.fullmatch(name)
    if not found:
        raise ValueError("an edge is written as a5.h5->a8.h6<v>, input->m0 or a9.h9->logits")
    sender, target = nodes.get(found[1]), nodes.get(found[2])
    number = graph.number(Edge(sender, target, found[3] or "")) if sender and target else None
    if number is None:
        raise ValueError(f"a model with {graph} has no such edge")
    if not isinstance(entry, dict) or entry.get("in_graph", False) not in (True, False):
        raise ValueError('it must be like {"score": 0.5, "in_graph": true}')
    score = entry.get("score")
    if not isinstance(score, int | float | None):
        raise ValueError("its score must be a number or null")
    return (
        number,
        bool(entry.get("in_graph")),
        0.0 if score is None or math.isnan(score) else float(score),
    )


def parse(data: bytes) -> Imported:
    if len(data) > MAX_BYTES or sum(map(data.count, b",{[")) > _MOST_VALUES:
        raise LesionError(
            f"The graph is over {MAX_BYTES // 10**6} MB or {_MOST_VALUES:,} values. Leave out its weakest edges: "
            "one that is not listed is out of every circuit."
        )
    try:
        file = json.loads(decode(data)[0])
    except (LesionError, ValueError, RecursionError) as error:
        reason = "it is not text" if isinstance(error, LesionError) else first_line(error)
        raise LesionError(f"The graph is not JSON ({reason}). {_REMEDY}") from error
    if not isinstance(file, dict) or not all(isinstance(file.get(key), dict) for key in ("cfg", "edges")):
        raise LesionError(f"The file has no cfg and edges, so it is no graph. {_REMEDY}")
    for name, node in file["nodes"].items() if isinstance(file.get("nodes"), dict) else ():
        if (
            isinstance(node, dict)
            and isinstance(kept := node.get("neurons"), list)
            and any(kept) != all(kept)
        ):
            raise LesionError(
                f"The graph keeps only some dimensions of {name[:40]!r}, and Lesion measures whole edges. Give a "
                "graph of edges or of nodes."
            )
    graph, hidden = _shape(file["cfg"])
    nodes = {_name(node): node for node in graph.nodes}
    rows, problems = [], []
    for name, entry in file["edges"].items():
        try:
            rows.append(_entry(graph, nodes, name, entry))
        except (ValueError, OverflowError) as error:
            problems.append(f"{name[:60]!r}: {error}")
    if problems:
        raise LesionError(
            listed("Some of the graph's edges cannot be read. Mend or remove them.", problems, 10)
        )
    circuit = [number for number, marked, _ in rows if marked]
    if len(circuit) == len(graph):  # as in a graph that was scored and never cut down
        circuit = []
    scored = sorted((row for row in rows if row[2]), key=lambda row: -abs(row[2]))
    order, negative = (
        [number for number, _, _ in scored],
        np.array([score < 0 for _, _, score in scored], bool),
    )
    if not circuit and not order:
        raise LesionError(
            "The graph holds no circuit: no edge has a score, and either none or all are marked in_graph. Score "
            "the edges, or mark those of the circuit."
        )
    return Imported(graph, hidden, np.array(sorted(circuit), np.int64), np.array(order, np.int64), negative)


def read(source: Path | str | bytes) -> str:
    """A graph file, or its bytes, as the setting `graph`."""
    return parse(source if isinstance(source, bytes) else read_bytes(source, MAX_BYTES)).packed()


def as_file(
    graph: Graph, hidden: int, edges: Sequence[Edge], scores: Sequence[float], marked: Sequence[bool]
) -> bytes:
    """The file for some edges. MIB's reader gives each of the others a score of 0."""
    used = {LOGITS, *(node for edge, kept in zip(edges, marked, strict=True) if kept for node in edge[:2])}
    file = {
        "cfg": {
            "n_layers": graph.layers,
            "n_heads": graph.heads,
            "parallel_attn_mlp": graph.parallel,
            "d_model": hidden,
        },
        "nodes": {_name(node): {"in_graph": node in used} for node in graph.nodes},
        "edges": {
            f"{_name(edge.sender)}->{_name(edge.target)}" + (f"<{edge.port}>" if edge.port else ""): {
                "score": score,
                "in_graph": kept,
            }
            for edge, score, kept in zip(edges, scores, marked, strict=True)
        },
    }
    return json.dumps(file).encode()
