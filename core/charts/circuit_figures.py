"""The figures of a circuit of edges, whether it was found or imported."""

import pandas as pd

from lesion.core.charts import plots
from lesion.core.charts.edge_graph import MOST_DRAWN, edge_graph
from lesion.core.charts.figure import Figure, FigureData, collector
from lesion.core.charts.style import Chart
from lesion.core.stages.edges.stored import FOUND, IMPORTED, Stored

FIGURES: dict[str, Figure] = {}
figure = collector(FIGURES)
_ORDERS = {"eap-ig": "EAP-IG", "scores": "by the file's scores", "marked": "as marked in the file"}


def _graph(circuit: Stored) -> Chart:
    edges = circuit.at()
    drawn = f", of which the best {MOST_DRAWN} are drawn" if len(edges) > MOST_DRAWN else ""
    return edge_graph(edges, circuit.graph).properties(title=f"The circuit of {len(edges):,} edges{drawn}")


def _curves(table: pd.DataFrame) -> dict[str, Chart]:
    table, panels = table.assign(order=table["order"].replace(_ORDERS)), {}
    for name, rows, title, axis in (
        ("faithfulness", table, "Faithfulness by size", "faithfulness (1 is the whole model)"),
        ("kl", plots.bounded(table, "kl", "kl_"), "Distance from the whole model, by size", "KL (nats)"),
    ):
        if rows[name].notna().any():
            panels[name] = plots.curves(
                rows, "edges", name, title, ("edges in the circuit", axis), ".2f", "order", log=True
            )
    return panels


@figure(FOUND.edges, FOUND.setup)
def edges(view: FigureData) -> Chart:
    """The circuit's edges, by layer from the input at the bottom to the logits. An edge's colour
    is the input that it feeds, and a wider edge has a better rank. Pale ones lie on no path from input to logits."""
    return _graph(Stored(view.tables, FOUND))


@figure(FOUND.curves)
def faithfulness(view: FigureData) -> dict[str, Chart]:
    """Each line is one way to rank the edges, and shows the model with only its best ones left in, on held-out
    pairs. Faithfulness is 0 with no edges and 1 with all, as in MIB (Mueller et al. 2025). Above 1 a
    circuit overshoots, by leaving out edges that hold the answer back. EAP-IG is from Hanna et al. (2024)."""
    return _curves(view[FOUND.curves])


@figure(FOUND.cuts)
def edge_cuts(view: FigureData) -> Chart:
    """The whole model with only the best edges cut, on held-out pairs, beside one set of random edges as large as
    the circuit. A pair counts if the likeliest next token begins a right answer."""
    table = plots.bounded(view[FOUND.cuts], "accuracy", "accuracy_")
    axes = ("edges cut out", "accuracy")
    return plots.curves(
        table, "edges", "accuracy", "The model without its circuit", axes, colour="order", log=True
    )


@figure(IMPORTED.edges, IMPORTED.setup)
def imported_edges(view: FigureData) -> Chart:
    """The circuit in an imported graph.json, by layer from the input at the bottom to the logits. An edge's colour
    is the input that it feeds. Pale ones lie on no path from input to logits."""
    return _graph(Stored(view.tables, IMPORTED))


@figure(IMPORTED.curves)
def imported_faithfulness(view: FigureData) -> dict[str, Chart]:
    """The model with only the edges of an imported graph.json; every other edge carries its value from the
    counterfactual. Faithfulness is 0 with no edges and 1 with all, as in MIB (Mueller et al. 2025)."""
    return _curves(view[IMPORTED.curves])
