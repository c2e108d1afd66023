"""The figures of an explanation."""

import altair as alt
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.figure import Figure, FigureData, collector
from lesion.core.charts.node_graph import node_graph
from lesion.core.charts.style import Chart
from lesion.core.runs.run import Tables
from lesion.core.tasks.explain.retelling import retold
from lesion.core.tasks.explain.roles import USUAL_NODES
from lesion.core.tasks.explain.words import quoted

FIGURES: dict[str, Figure] = {}
figure = collector(FIGURES)
#: How many characters a line of the sentences has.
_CHARACTERS = 92
_CHOICES = {"top": "the nodes that support it most", "matched": "random nodes (median)"}


def told_graph(tables: Tables, count: int) -> Chart:
    """Return the graph of a run's first `count` nodes under its sentences, to stand by itself."""
    title = style.heading(f"Why {quoted(tables['answer']['token'][0])}?", "")
    title.subtitle = style.wrapped(" ".join(retold(tables, count)[0]), _CHARACTERS)
    return node_graph(tables, count).properties(title=title)


@figure("nodes", "links", "answer", "samples")
def graph(view: FigureData) -> Chart:
    """How one token follows from the prompt's words. Nodes that do the same thing share a box, and 9.6 is head 6 of
    layer 9. Orange supports the answer and blue opposes it. A node's own shade is the effect of cutting it alone. Only
    the strongest links are drawn. A dashed line shows where a node acts, or a path through nodes not drawn."""
    return told_graph(view.tables, USUAL_NODES)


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
        title=style.heading(f"The probability of {quoted(answer['token'])} as nodes are cut", "one prompt"),
        width=style.WIDTH,
        height=220,
    )
