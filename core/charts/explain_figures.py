"""The figures of an explanation."""

from collections.abc import Collection

import altair as alt
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.figure import Figure, FigureData, collector
from lesion.core.charts.node_graph import node_graph
from lesion.core.charts.style import Chart
from lesion.core.model.nodes import Node
from lesion.core.runs.run import Tables
from lesion.core.tasks.explain.nodes import USUAL_NODES, left_out

FIGURES: dict[str, Figure] = {}
figure = collector(FIGURES)
_CHOICES = {"top": "the nodes that support it most", "matched": "random nodes (median)"}


def pruned_graph(tables: Tables, count: int, cut: Collection[Node] | None = None) -> Chart:
    """Return the graph of a run's strongest `count` nodes."""
    nodes, tokens = tables["nodes"], tables["samples"]["prompt_tokens"][0]
    last = len(tokens) - 1, tokens[-1]
    return node_graph(nodes[nodes["shown"]][:count], tables["links"], tables["answer"].iloc[0], last, cut)


@figure("nodes", "links", "answer", "samples")
def graph(view: FigureData) -> Chart:
    """The heads and neurons that made one token, each at the position where it acts. A box's colour is the change of
    the answer's score when that node is cut. A line is the part of that change which passes through a later node."""
    chart = pruned_graph(view.tables, USUAL_NODES)
    chart.title.subtitle = [chart.title.subtitle, left_out(view["nodes"], USUAL_NODES)]
    return chart


@figure("cuts", "answer")
def cuts(view: FigureData) -> Chart:
    """The answer's probability as the nodes that support it most are cut together. Each ring is a set of as many random
    nodes, of the same kinds, layers and positions."""
    answer, table = view["answer"].iloc[0], view["cuts"]
    intact = pd.DataFrame({"k": 0, "choice": table["choice"].unique(), "probability": answer["probability"]})
    lines = pd.concat([intact, table]).groupby(["choice", "k"])["probability"].median().reset_index()
    lines, rings = (
        part.assign(cut=part["choice"].map(_CHOICES)) for part in (lines, table.query("choice != 'top'"))
    )
    place = {
        "x": alt.X(
            "k:Q", title="nodes cut", axis=alt.Axis(values=sorted(map(int, set(lines["k"]))), format="d")
        ),
        "y": alt.Y("probability:Q", title="probability", axis=alt.Axis(format="~p", tickCount=5)),
        "color": style.colours("cut", lines, "choice"),
    }
    about = [alt.Tooltip("k:Q", title="nodes cut"), alt.Tooltip("probability:Q", format=".3p")]
    return alt.layer(
        alt.Chart(rings)
        .mark_point(size=40, strokeWidth=1, opacity=0.45)
        .encode(**place, tooltip=[*about, "nodes:N"]),
        alt.Chart(lines).mark_line(point=True).encode(**place, tooltip=about),
    ).properties(
        title=style.heading(f"The probability of “{answer['token']}” as nodes are cut", "one prompt"),
        width=style.WIDTH,
        height=220,
    )
