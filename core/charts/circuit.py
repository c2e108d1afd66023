"""A drawing of the strongest heads, MLPs and paths between them."""

from collections.abc import Collection
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.style import Chart
from lesion.core.runs.run import Tables
from lesion.core.stages.sentences import largest_rows, unit_names

_HEADS, _MLPS, _PATHS = 6, 4, 8
#: Where each column of boxes starts and ends, as shares of the width.
_FEEDERS, _DIRECT, _LOGITS = (0.0, 0.32), (0.47, 0.75), (0.88, 1.0)


def _direct(tables: Tables, receivers: Collection[str]) -> pd.DataFrame:
    """The strongest heads and MLPs, and every head that a drawn path ends in, by depth."""
    heads = tables["heads"].assign(unit=unit_names(tables["heads"]))
    shown = heads["unit"].isin({*largest_rows(heads, "effect", _HEADS)["unit"], *receivers})
    units = pd.concat([heads[shown], largest_rows(tables["mlps"], "effect", _MLPS)], ignore_index=True)
    return units.sort_values("layer", kind="stable")  # a layer's MLP follows its heads


def _column(units: pd.DataFrame, names: Any, span: tuple[float, float], rows: int, form: str) -> pd.DataFrame:
    """Boxes in the order given, centred on the drawing's rows."""
    effects = units["effect"].map(lambda effect: f"{effect:+z{form}}".replace("-", "−"))
    return units.assign(
        label=names + "  " + effects,
        left=span[0],
        right=span[1],
        y=np.arange(len(units)) + (rows - len(units) + 1) / 2,
    )


def _lines(edges: pd.DataFrame) -> pd.DataFrame:
    """Four points for each edge, through which it curves from its box to its receiver's."""
    points = [
        edges.assign(step=step, x=edges["right"] + along * (edges["to_x"] - edges["right"]), y=edges[height])
        for step, (along, height) in enumerate([(0, "y"), (0.5, "y"), (0.5, "to_y"), (1, "to_y")])
    ]
    lines = pd.concat(points).rename_axis("edge").reset_index()
    decided = (lines["low"] > 0) | (lines["high"] < 0)
    lines = lines.assign(strength=lines["effect"].abs(), decided=decided)
    return lines[["edge", "step", "x", "y", "strength", "decided"]]


def circuit(tables: Tables, form: str, off: Collection[str] | None = None) -> Chart:
    """Paths into key heads on the left, and direct paths to the logits in the middle, with depth downward."""
    fine = ".2%" if form.endswith("%") else ".4f"
    paths = largest_rows(tables["receivers"], "effect", _PATHS) if "receivers" in tables else None
    direct = _direct(tables, () if paths is None else set(paths["receiver"]))
    rows = max(len(direct), 0 if paths is None else len(paths))
    span = (0.0, 0.5) if paths is None else _DIRECT
    boxes = _column(direct, direct["unit"], span, rows, form).assign(to_x=_LOGITS[0], to_y=rows / 2)
    if paths is not None:
        paths = paths.assign(to_x=span[0], to_y=paths["receiver"].map(boxes.set_index("unit")["y"]))
        paths = paths.sort_values(["to_y", "layer"])
        feeders = _column(paths, paths["unit"] + " → " + paths["input"].str.upper(), _FEEDERS, rows, fine)
        boxes = pd.concat([feeders, boxes])
    boxes, limit = boxes.reset_index(drop=True), float(boxes["effect"].abs().max())

    across, down = alt.Scale(domain=[0, 1]), alt.Scale(domain=[0, rows], reverse=True, nice=False)
    curves = alt.Chart(_lines(boxes)).mark_line(interpolate="basis", color=style.NEUTRAL, opacity=0.8)
    curves = curves.encode(
        x=alt.X("x:Q", axis=None, scale=across),
        y=alt.Y("y:Q", axis=None, scale=down),
        detail="edge:N",
        order="step:Q",
        strokeWidth=alt.StrokeWidth(
            "strength:Q", scale=alt.Scale(domain=[0, limit], range=[0.7, 7]), legend=None
        ),
        strokeDash=alt.StrokeDash(
            "decided:N", scale=alt.Scale(domain=[True, False], range=[[1, 0], [3, 3]]), legend=None
        ),
    )
    numbers = ("effect", "low", "high")
    data = style.with_interval(boxes[["unit", "label", "left", "right", "y", *numbers]], fine)
    data = data.assign(top=data["y"] - 0.38, bottom=data["y"] + 0.38, x=(data["left"] + data["right"]) / 2)
    base = alt.Chart(data.assign(off=data["unit"].isin(off or ())))
    base = base.encode(tooltip=style.tooltips(data, ["unit", *numbers], fine, numbers))
    corners: dict[str, Any] = {"x": "left:Q", "x2": "right:Q", "y": "top:Q", "y2": "bottom:Q"}
    cells = base.mark_rect(cornerRadius=4, stroke=style.NEUTRAL, strokeWidth=0.7, cursor="pointer")
    cells = cells.encode(**corners, color=style.diverging("effect", limit, "effect", form).legend(None))
    ink = (
        alt.when(f"abs(datum.effect) > {0.55 * limit}")
        .then(alt.value("white"))
        .otherwise(alt.value("#111111"))
    )
    end = alt.Chart(pd.DataFrame({"x": [_LOGITS[0]], "y": rows / 2, "label": "logits"}))
    layers = [
        curves,
        cells if off is None else cells.add_params(style.picker()),
        base.mark_rect(filled=False, cornerRadius=4, stroke=style.OFF, strokeWidth=3)
        .encode(**corners)
        .transform_filter("datum.off"),
        base.mark_text(cursor="pointer").encode(x="x:Q", y="y:Q", text="label:N", color=ink),
        end.mark_text(align="left", dx=3, color=style.NEUTRAL, fontWeight="bold").encode(
            x="x:Q", y="y:Q", text="label:N"
        ),
    ]
    title = style.counted(
        "The strongest heads, MLPs and paths", boxes["n"], "a dashed path's 95% interval includes 0"
    )
    return alt.layer(*layers, view={"stroke": None}).properties(
        title=title, width=style.WIDTH, height=26 * rows
    )
