"""A circuit of edges, drawn by layer from the embedding up to the logits."""

from collections.abc import Collection
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.edge_layout import NODE_HEIGHT, NODE_WIDTH, depth, laid_out
from lesion.core.charts.style import Chart
from lesion.core.model.graph import Graph
from lesion.core.model.units import Unit
from lesion.core.stages.edges.stored import edges_of, is_cut

#: More edges than this are a tangle, so only the best are drawn.
MOST_DRAWN = 400
_INPUTS = {"q": "query", "k": "key", "v": "value", "": "MLP or logits"}
_COLOURS = [style.PALETTE[0], style.PALETTE[1], style.PALETTE[2], style.NEUTRAL]
#: A head takes its query on the left, its key in the middle and its value on the right, in pixels.
_PORT_SHIFT = {"q": -11, "k": 0, "v": 11, "": 0}
_INK = "#222222"


def _box(corner: float) -> str:
    """A node's outline, in pixels. Vega scales a symbol of size 4 by 1."""
    x, y, r = NODE_WIDTH / 2, NODE_HEIGHT / 2, corner
    return (
        f"M{r - x},{-y}H{x - r}Q{x},{-y} {x},{r - y}V{y - r}Q{x},{y} {x - r},{y}"
        f"H{r - x}Q{-x},{y} {-x},{y - r}V{r - y}Q{-x},{-y} {r - x},{-y}Z"
    )


def _tables(
    circuit: pd.DataFrame, graph: Graph, cut: Collection[str], height: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The nodes and the drawn edges, with their places. An edge is idle if it is on no path that is left."""
    edges, gone = edges_of(circuit), is_cut(circuit, cut)
    state = np.where(gone, "cut", "idle")
    state[np.flatnonzero(~gone)[graph.connected(graph.numbers(edges)[~gone])]] = "in"
    edges = edges[:MOST_DRAWN]
    weights = 1 - np.log(np.arange(1, len(edges) + 1)) / np.log(len(edges) + 1)
    places = laid_out(tuple(edges), height)
    lines = pd.DataFrame(
        {
            "part": str(edge),
            "input": _INPUTS[edge.port],
            "x": places[edge.sender][0],
            "y": places[edge.sender][1],
            "x2": places[edge.target][0],
            "y2": places[edge.target][1],
            "shift": _PORT_SHIFT[edge.port],
            "sender": str(edge.sender),
            "target": str(edge.target),
        }
        for edge in edges
    ).assign(
        rank=circuit["rank"].to_numpy()[: len(edges)],
        state=state[: len(edges)],
        width=(0.5 + 3.5 * weights).round(2),
    )
    active = lines[lines["state"] == "in"]
    nodes = pd.DataFrame(
        {
            "part": str(node),
            "unit": str(node) if isinstance(node, Unit) else None,
            "kind": node.kind if isinstance(node, Unit) else "end",
            "x": x,
            "y": y,
            "depth": depth(node),
            "edges in": int((lines["target"] == str(node)).sum()),
            "edges out": int((lines["sender"] == str(node)).sum()),
        }
        for node, (x, y) in places.items()
    )
    busy = nodes["part"].isin({*active["sender"], *active["target"]})
    return nodes.assign(state=np.select([nodes["part"].isin(cut), busy], ["cut", "in"], "idle")), lines[::-1]


def _height(circuit: pd.DataFrame, most: int) -> int:
    depths = {depth(node) for edge in edges_of(circuit[:MOST_DRAWN]) for node in edge[:2]}
    return int(np.clip(30 * len(depths), 200, most))


def edge_graph(
    circuit: pd.DataFrame, graph: Graph, cut: Collection[str] | None = None, most_height: int = 760
) -> Chart:
    """`circuit` has its best edges first. With `cut`, each edge and node can be clicked, and names its `part`."""
    height = _height(circuit, most_height)
    nodes, lines = _tables(circuit, graph, cut or (), height)
    at: dict[str, Any] = {
        "x": alt.X("x:Q", axis=None, scale=alt.Scale(domain=[0, 1], nice=False)),
        "y": alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[0, 1], nice=False, padding=NODE_HEIGHT)),
    }
    pointer: dict[str, Any] = {} if cut is None else {"cursor": "pointer"}
    ends: dict[str, Any] = {
        "yOffset": -NODE_HEIGHT / 2,
        "y2Offset": NODE_HEIGHT / 2,
        "x2Offset": alt.ExprRef("datum.shift"),
    }
    strength = "1"
    if cut is not None:  # under the pointer, an edge or a node's edges stand out
        touched = "indexof([datum.part, datum.sender, datum.target], hover.part[0]) >= 0"
        strength = f"(hover.part && hover.part[0] ? ({touched} ? 1.5 : 0.2) : 1)"
    solid = 0.8 if len(lines) <= 130 else 0.6
    edge = alt.Chart(lines).encode(**at, x2="x2:Q", y2="y2:Q")
    about = [alt.Tooltip("part:N", title="edge"), "input:N", "rank:Q", "state:N"]
    drawn = edge.mark_rule(
        **ends,
        **pointer,
        strokeWidth=alt.ExprRef("datum.width"),
        opacity=alt.ExprRef(f"min(1, (datum.state == 'idle' ? 0.25 : {solid}) * {strength})"),
        strokeDash=alt.ExprRef("datum.state == 'cut' ? [2, 5] : [1, 0]"),
    ).encode(
        color=alt.Color(
            "input:N",
            scale=alt.Scale(domain=list(_INPUTS.values()), range=_COLOURS),
            legend=alt.Legend(title=None, orient="top", symbolType="stroke", symbolStrokeWidth=3),
        ),
        tooltip=about,
    )
    node = alt.Chart(nodes).encode(
        **at, tooltip=[alt.Tooltip("part:N", title="node"), "edges in:Q", "edges out:Q", "state:N"]
    )
    boxes = node.mark_point(
        **pointer,
        size=4,
        opacity=1,
        shape=alt.ExprRef(f"datum.kind == 'head' ? '{_box(NODE_HEIGHT / 2)}' : '{_box(1)}'"),
        fill=alt.ExprRef(f"datum.state == 'cut' ? '{_INK}' : datum.kind == 'head' ? 'white' : '#DDDDDD'"),
        stroke=alt.ExprRef(f"datum.state == 'idle' ? '#BBBBBB' : '{style.NEUTRAL}'"),
        strokeWidth=1,
    )
    names = node.mark_text(
        **pointer,
        fontSize=10,
        baseline="middle",
        color=alt.ExprRef(f"datum.state == 'cut' ? 'white' : datum.state == 'idle' ? '#888888' : '{_INK}'"),
    ).encode(text="part:N")
    layers = [drawn, boxes, names]
    if cut is not None:
        hover = alt.selection_point(name="hover", fields=["part"], on="pointerover", clear="pointerout")
        wide = edge.mark_rule(**ends, **pointer, strokeWidth=8, opacity=0.001).encode(tooltip=about)
        layers = [wide, drawn, boxes.add_params(hover), names]
    # A crowded layer has more columns, and each must be as wide as a node.
    nearest = np.diff(np.unique(nodes["x"])).min(initial=1)
    return alt.layer(*layers).properties(
        width=max(style.WIDTH, round((NODE_WIDTH + 2) / nearest)), height=height
    )
