"""An explanation as a graph, with tokens across and layers up."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate
from math import ceil
from typing import Any

import altair as alt
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.style import NEUTRAL, Chart
from lesion.core.model.nodes import Node
from lesion.core.tasks.explain.nodes import nodes_of

#: The room for one node, and for the layers' names on the left and the tokens below, in pixels.
_SLOT, _ROW, _LEFT, _BELOW = 58, 23, 44, 34
_BOX = (52, 16)
#: So many nodes fit side by side, unless more positions than that have one.
_ACROSS = 9


def _rows_needed(crowds: Counter[tuple[float, int]], slots: dict[int, int]) -> dict[float, int]:
    rows: dict[float, int] = {}
    for (depth, position), count in sorted(crowds.items()):
        rows[depth] = max(rows.get(depth, 0), ceil(count / slots[position]))
    return rows


def _laid_out(
    nodes: Sequence[Node], last: int
) -> tuple[dict[Node, tuple[float, float]], dict[int, tuple[float, float]], dict[float, float], float]:
    """Return each node's centre, each position's left and right edge, each depth's height, and that of the logits.

    Only positions and depths with a node get room. The most crowded positions get several nodes side by side.
    """
    crowds = Counter((node.depth, node.position) for node in nodes)
    slots = dict.fromkeys(sorted({node.position for node in nodes} | {last}), 1)
    totals = Counter(node.position for node in nodes)
    while sum(slots.values()) < _ACROSS:
        slots[max(slots, key=lambda position: totals[position] / slots[position] ** 2)] += 1
    rows = _rows_needed(crowds, slots)
    edges = [_LEFT + _SLOT * taken for taken in accumulate(slots.values(), initial=0)]
    columns = {position: (float(edges[n]), float(edges[n + 1])) for n, position in enumerate(slots)}
    floors = [_BELOW + _ROW * (taken + 0.5) for taken in accumulate(rows.values(), initial=0)]
    heights = dict(zip(rows, floors, strict=False))
    places, placed, turns = {}, Counter[tuple[float, int]](), Counter[int]()
    for node in sorted(nodes, key=lambda node: (node.depth, node)):
        cell, across = (node.depth, node.position), slots[node.position]
        # Each node takes the next slot of its position, so that links do not all run along one line.
        x = columns[node.position][0] + _SLOT * (turns[node.position] % across + 0.5)
        places[node] = x, heights[node.depth] + _ROW * (placed[cell] // across)
        placed[cell] += 1
        turns[node.position] += 1
    return places, columns, heights, floors[-1] + _ROW / 2


def node_graph(
    nodes: pd.DataFrame,
    links: pd.DataFrame,
    answer: Any,
    last: tuple[int, str],
    cut: Collection[Node] | None = None,
) -> Chart:
    """Draw these rows of a `nodes` table. `last` is the prompt's last position and token.

    With `cut`, each node can be clicked and names its `part`, and those that are cut are outlined.
    """
    listed = nodes_of(nodes)
    places, columns, heights, top = _laid_out(listed, last[0])
    width, height = max(right for _, right in columns.values()), top + _ROW
    centres: dict[Any, tuple[float, float]] = {
        (str(node.unit), node.position): place for node, place in places.items()
    }
    centres["logits", last[0]] = sum(columns[last[0]]) / 2, top
    limit = float(nodes["effect"].abs().max()) or 1.0
    boxes = nodes[["unit", "position", "token", "effect"]].assign(
        part=list(map(str, listed)),
        x=[places[node][0] for node in listed],
        y=[places[node][1] for node in listed],
        basis=nodes["exact"].map({True: "exact", False: "estimate"}),
        cut=[node in (cut or ()) for node in listed],
    )
    ends = [
        (
            row,
            centres.get((row.sender, row.sender_position)),
            centres.get((row.receiver, row.receiver_position)),
        )
        for row in links[::-1].itertuples()
    ]
    lines = pd.DataFrame(
        [
            (f"{row.sender} → {row.receiver}", row.effect, *start, *end)
            for row, start, end in ends
            if start and end
        ],
        columns=["link", "effect", "x", "y", "x2", "y2"],
    )
    at: dict[str, Any] = {
        "x": alt.X("x:Q", axis=None, scale=alt.Scale(domain=[0, width], nice=False)),
        "y": alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[0, height], nice=False)),
    }

    def labels(rows: list[tuple[float, float, str]], size: int = 10, **look: Any) -> Chart:
        table = pd.DataFrame(rows, columns=["x", "y", "text"])
        return alt.Chart(table).mark_text(color=NEUTRAL, fontSize=size, **look).encode(**at, text="text:N")

    tokens = dict(zip(nodes["position"], nodes["token"], strict=True)) | dict([last])
    layers = {int(depth): y for depth, y in reversed(heights.items())}
    bands = pd.DataFrame(
        [(left + 1, right - 1, 0, height) for left, right in columns.values()], columns=["x", "x2", "y", "y2"]
    )
    strength = f"min(1, abs(datum.effect) / {limit})"
    effect = alt.Tooltip("effect:Q", format="+.3f", title="effect on the score")
    pointer: dict[str, Any] = {} if cut is None else {"cursor": "pointer"}
    node = alt.Chart(boxes).encode(
        **at, tooltip=["unit:N", "position:Q", "token:N", effect, alt.Tooltip("basis:N", title="measured as")]
    )
    half_width, half_height = _BOX[0] / 2, _BOX[1] / 2
    drawn = [
        alt.Chart(bands).mark_rect(color=NEUTRAL, opacity=0.08).encode(**at, x2="x2:Q", y2="y2:Q"),
        labels([(sum(columns[n]) / 2, 23, token) for n, token in tokens.items()], size=12, limit=_SLOT - 2),
        labels([(sum(columns[n]) / 2, 8, str(n)) for n in tokens]),
        labels([(0, 8, "position"), *((0, y, f"layer {n}") for n, y in layers.items())], align="left"),
        alt.Chart(lines)
        .mark_rule(
            color=alt.ExprRef(f"datum.effect < 0 ? '{style.RED}' : '{style.BLUE}'"),
            strokeWidth=alt.ExprRef(f"0.6 + 4 * {strength}"),
            opacity=alt.ExprRef(f"0.3 + 0.5 * {strength}"),
        )
        .encode(**at, x2="x2:Q", y2="y2:Q", tooltip=["link:N", effect]),
        node.mark_point(
            **pointer,
            size=4,  # at which Vega draws a shape in pixels
            shape=f"M{-half_width},{-half_height}H{half_width}V{half_height}H{-half_width}Z",
            filled=True,
            opacity=1,
            stroke=alt.ExprRef(f"datum.cut ? '{style.OFF}' : '{NEUTRAL}'"),
            strokeWidth=alt.ExprRef("datum.cut ? 4 : 0.8"),
            strokeDash=alt.ExprRef("datum.basis == 'exact' ? [1, 0] : [3, 2]"),
        ).encode(color=style.diverging("effect", limit, "", ".1f").legend(None)),
        node.mark_text(
            **pointer,
            fontSize=10,
            baseline="middle",
            color=alt.ExprRef(f"{strength} > 0.6 ? 'white' : '#222222'"),
        ).encode(text="unit:N"),
        labels([(*centres["logits", last[0]], f"“{answer['token']}”")], size=13, fontWeight="bold", dy=-10),
    ]
    basis = "Every effect is measured." if nodes["exact"].all() else "These are estimates."
    title = style.heading(
        f"Why “{answer['token']}”?",
        f"Red supports it, blue works against it, and darker is stronger. {basis}",
    )
    return alt.layer(*drawn).properties(
        title=title,
        width=width,
        height=height,
        autosize=alt.AutoSizeParams(type="pad"),
        usermeta=style.FIXED_LAYOUT,
        view=alt.ViewBackground(stroke=None),
    )
