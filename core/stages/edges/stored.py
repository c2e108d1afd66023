"""A circuit as a run stores it: the names of its tables, their columns, and reading them back."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lesion.core.data.reading import graphs
from lesion.core.errors import LesionError
from lesion.core.experiments.samples import read_targets
from lesion.core.methods.faithfulness import NEAR
from lesion.core.model.answers import Pair
from lesion.core.model.graph import Edge, Graph
from lesion.core.runs.run import Tables
from lesion.core.runs.upgrade import with_target_columns
from lesion.core.stages.columns import N, bounded
from lesion.core.stages.stage import Table


class Names(NamedTuple):
    """The tables that a found and an imported circuit both have."""

    edges: str
    curves: str
    summary: str
    cuts: str
    setup: str
    pairs: str


FOUND = Names("edges", "faithfulness", "edge_summary", "edge_cuts", "edge_setup", "edge_pairs")
IMPORTED = Names(
    "graph_edges", "graph_faithfulness", "graph_summary", "graph_cuts", "graph_setup", "graph_pairs"
)

#: What the live panel compares. The last three apply once something is cut.
CONDITIONS = (
    "whole model",
    "no edges",
    "circuit",
    "circuit, cut",
    "circuit, random cuts",
    "whole model, cut",
)

EDGE = {
    "sender": "`input`, a head such as `9.9`, or an MLP such as `m8`",
    "receiver": "A head's input such as `9.9:q`, an MLP, or `logits`",
}
MEASURED = (
    bounded(
        "faithfulness",
        "The share of the metric's gap from counterfactual to prompt that is kept. Empty if there is no gap",
        "",
    )
    | bounded("kl", "KL(model ‖ circuit) of the next token, in nats")
    | bounded("accuracy", "The share of pairs whose likeliest next token begins a right answer")
    | bounded("metric", "The metric's mean")
    | N
)
AREAS = (
    bounded("cpr", "The area under faithfulness over MIB's ten shares of the edges. It rewards overshoot")
    | bounded("cmd", "The area between faithfulness and 1. Lower is better")
    | {"near_from": f"The smallest size from which faithfulness stays within {NEAR} of 1"}
    | N
)
SETUP = Table(
    "One row: the graph, the circuit's size, and the two plain runs that faithfulness lies between",
    {
        "layers": "Of the model",
        "heads": "In a layer",
        "parallel": "Whether an MLP runs beside its layer's heads, and so does not read them",
        "hidden": "The width of the residual stream",
        "edges": "In the whole graph",
        "circuit": "The edges that are `in_graph`",
        "identify": "Pairs that the search used",
        "metric_all": "The metric's mean with all edges: on the prompts",
        "metric_none": "With no edges: on the counterfactuals",
    }
    | bounded("gap", "The first less the second")
    | {
        "kl_none": "KL with no edges, in nats",
        "accuracy_all": "`accuracy` with all edges",
        "accuracy_none": "With no edges",
    }
    | N,
)


def edge_table(graph: Graph, numbers: np.ndarray) -> pd.DataFrame:
    edges = graph.edges(numbers)
    return pd.DataFrame(
        {"sender": [str(edge.sender) for edge in edges], "receiver": [edge.receiver for edge in edges]}
    )


def edges_of(table: pd.DataFrame) -> list[Edge]:
    return list(map(Edge.between, table["sender"], table["receiver"]))


def is_cut(table: pd.DataFrame, cut: Collection[str]) -> np.ndarray:
    """Which edges are named in `cut`, or begin or end at a node that is."""
    names = table["sender"] + "->" + table["receiver"]
    targets = table["receiver"].str.replace(":.", "", regex=True)
    return (names.isin(cut) | table["sender"].isin(cut) | targets.isin(cut)).to_numpy()


def cut_from(graph: Graph, cut: Collection[str]) -> np.ndarray:
    """Return the numbers of all the model's edges that `cut` names, or that begin or end at a node that it names."""
    senders, receivers = graph.ends(np.arange(len(graph)))
    first_edges = graph.edges(np.cumsum(graph.reach) - graph.reach)  # one for each receiver
    gone = np.array([str(node) in cut for node in graph.nodes])[senders]
    gone |= np.array([str(edge.target) in cut for edge in first_edges])[receivers]
    for name in cut:
        with suppress(LesionError):  # a node, or a link's edge that this model lacks
            gone[graph.numbers([Edge.parse(name)])] = True
    return np.flatnonzero(gone)


class Stored:
    """The circuit in a run's tables. It needs no model."""

    def __init__(self, tables: Tables, names: Names) -> None:
        self._tables, self.names = tables, names
        self.setup = tables[names.setup].astype(object).iloc[0]
        self.graph = Graph(self.setup["layers"], self.setup["heads"], self.setup["parallel"])
        #: The order whose beginnings are this circuit at other sizes.
        self.order = "learned" if names == FOUND else "scores"

    @cached_property
    def edges(self) -> pd.DataFrame:
        return self._tables[self.names.edges]

    @cached_property
    def curves(self) -> pd.DataFrame:
        return self._tables[self.names.curves]

    def at(self, size: int | None = None) -> pd.DataFrame:
        """The best `size` edges. At the circuit's own size, which is the default, it is the circuit itself."""
        return (
            self.edges[self.edges["in_graph"]] if size in (None, self.setup["circuit"]) else self.edges[:size]
        )

    def marked(self, size: int | None = None, cut: Collection[str] = ()) -> pd.DataFrame:
        """All the edges, with `in_graph` true for those of `at(size)` that are not `cut`."""
        return self.edges.assign(
            in_graph=self.edges.index.isin(self.at(size).index) & ~is_cut(self.edges, cut)
        )

    def measured(self, size: int | None = None) -> pd.Series | None:
        """What the run measured of `at(size)`, if it did."""
        order = "marked" if size in (None, self.setup["circuit"]) and self.has_marks else self.order
        rows = self.curves[(self.curves["order"] == order) & (self.curves["edges"] == len(self.at(size)))]
        return rows.iloc[0] if len(rows) else None

    @property
    def has_marks(self) -> bool:
        """Whether the circuit is the one that an imported file marked."""
        return bool((self.curves["order"] == "marked").any())

    def tested(self) -> tuple[pd.DataFrame, list[Pair]]:
        """The rows of the pairs that the circuit was measured on, and those pairs."""
        rows = self._tables[self.names.pairs][-self.setup["n"] :]
        return rows, [sample.pair for sample in read_targets(with_target_columns(rows))]

    def file(self, size: int | None = None, cut: Collection[str] = ()) -> bytes:
        """`graph.json`, in which `at(size)` is marked, less what is `cut`."""
        table = self.marked(size, cut)
        scores = table.get("score", table.get("sign", 1) / table["rank"])
        return graphs.as_file(
            self.graph, self.setup["hidden"], edges_of(table), scores.tolist(), table["in_graph"].tolist()
        )


def stored_in(tables: Tables) -> Stored | None:
    """A run's imported circuit if it has one, or else the one that it found."""
    return next((Stored(tables, names) for names in (IMPORTED, FOUND) if names.setup in tables), None)
