"""Values with intervals: as dots, as curves, and as a histogram."""

from collections.abc import Collection
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.style import NEUTRAL, PALETTE, WIDTH, Chart


def bounded(table: pd.DataFrame, value: str, prefix: str) -> pd.DataFrame:
    """Return a table with another of its intervals in the columns `low` and `high`."""
    return table.assign(value=table[value], low=table[f"{prefix}low"], high=table[f"{prefix}high"])


def _rows(data: pd.DataFrame, by: str, grouped: bool) -> alt.Y:
    return alt.Y(
        f"{by}:N",
        sort=list(dict.fromkeys(data[by].tolist())),
        title=None,
        axis=alt.Axis(labelLimit=300, labelOverlap=False, labelFlush=False),
        scale=alt.Scale(type="band", paddingInner=0.45 if grouped else 0, paddingOuter=0.2),
    )


def _note(data: pd.DataFrame, draws: pd.DataFrame | None, more: str = "") -> str:
    intervals = "95% intervals" if "low" in data and data["low"].notna().any() else "no intervals"
    return intervals if draws is None or draws.empty else f"{intervals}; each ring is one random set{more}"


def _tint(data: pd.DataFrame, colour: str | None, meaning: str | None) -> Any:
    """Return the marks' colour: by a column, with a legend; by each row's meaning, with none; or one for all."""
    if colour or meaning:
        return style.colours(colour or str(meaning), data, meaning, legend=bool(colour))
    return alt.value(style.BLUE)


def dots(
    table: pd.DataFrame,
    value: str,
    by: str,
    title: str,
    axis: str,
    form: str = ".0%",
    colour: str | None = None,
    off: Collection[str] | None = None,
    *,
    meaning: str | None = None,
    draws: pd.DataFrame | None = None,
) -> Chart:
    """A dot and its interval for each row. With `off`, each row has a `unit`, which can be clicked.

    `meaning` names a column of keys of `style.COLOURS`. `draws` has the same labels, and a row for each draw.
    """
    labels = list(dict.fromkeys(name for name in (by, colour, meaning) if name))
    bounded = "low" in table
    numbers = (value, "low", "high", "draw_min", "draw_max")
    columns = [
        name for name in dict.fromkeys([*labels, *numbers, "n", "text", "unit", "at"]) if name in table
    ]
    fine = ".2%" if form.endswith("%") else ".4f"
    data = style.with_interval(table[columns], fine)
    share = (
        form.endswith("%")
        and off is None
        and data[value].between(0, 1).all()
        and not (bounded and data["low"].min() < 0)
    )
    groups = data[colour].nunique() if colour and data[by].duplicated().any() else 1
    place = {"y": _rows(data, by, groups > 1), "color": _tint(data, colour, meaning)}
    if groups > 1:
        place["yOffset"] = alt.YOffset(f"{colour}:N", sort=list(dict.fromkeys(data[str(colour)].tolist())))
    base = alt.Chart(data.assign(off=data["unit"].isin(off) if off else False)).encode(
        **place, tooltip=style.tooltips(data, columns, fine, numbers)
    )
    x = alt.X(
        f"{value}:Q",
        title=axis,
        axis=alt.Axis(format=form, tickCount=5, labelSeparation=6),
        scale=alt.Scale(domain=[0, 1]) if share else alt.Undefined,
    )
    zero = (
        alt.Chart(pd.DataFrame({"zero": [0]})).mark_rule(color=NEUTRAL).encode(x=alt.X("zero:Q", title=axis))
    )
    layers = [] if share else [zero]
    if draws is not None and len(draws):
        named = [name for name in (value, "units") if name in draws]
        rings = alt.Chart(draws[[*labels, *named]]).mark_point(size=130, strokeWidth=1, opacity=0.45)
        layers.append(rings.encode(x=x, **place, tooltip=style.tooltips(draws, named, ".4f", (value,))))
        medians = draws.groupby(labels, sort=False)[value].median().reset_index()
        layers.append(alt.Chart(medians).mark_tick(thickness=2, size=18).encode(x=x, **place))
    if bounded:
        layers.append(base.mark_rule(strokeWidth=2).encode(x=alt.X("low:Q", title=axis), x2="high:Q"))
    points = base.mark_point(filled=True, size=60 if off is None else 110, opacity=1).encode(x=x)
    if off is not None:
        ring = base.mark_point(size=300, strokeWidth=2.5, opacity=1).encode(x=x, color=alt.value(style.OFF))
        layers.append(ring.transform_filter("datum.off"))
        points = points.mark_point(filled=True, size=110, opacity=1, cursor="pointer").add_params(
            style.picker()
        )
    height = data[by].nunique() * (11 + 12 * groups) + 10
    return alt.layer(*layers, points).properties(
        title=style.counted(title, data["n"], _note(data, draws, ", and the bar is their median")),
        width=WIDTH,
        height=height,
    )


def _bands(axis: str) -> list[Chart]:
    """The marks of the early, middle and late layers, on an axis of relative depth."""
    edges = alt.Chart(pd.DataFrame({"depth": [0.2, 0.8]})).mark_rule(color=NEUTRAL, strokeDash=[4, 4])
    names = alt.Chart(pd.DataFrame({"depth": [0.1, 0.5, 0.9], "band": ["early", "middle", "late"]}))
    place = alt.X("depth:Q", title=axis)
    return [
        edges.encode(x=place),
        names.mark_text(color=NEUTRAL).encode(x=place, y=alt.value(-6), text="band:N"),
    ]


def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    title: str,
    axes: tuple[str, str],
    form: str = ".0%",
    colour: str | None = None,
    *,
    meaning: str | None = None,
    draws: pd.DataFrame | None = None,
    log: bool = False,
) -> Chart:
    """Lines with their intervals as bands. `meaning` and `draws` are as for `dots`."""
    labels = [name for name in (colour, meaning) if name]
    counts = ["layer", "count"] if "count" in table else []
    columns = list(dict.fromkeys([*labels, *counts, x, y, "low", "high", "n"]))
    data = style.with_interval(table[columns], ".3f")
    whole = pd.api.types.is_integer_dtype(data[x])
    axis = alt.Axis(tickMinStep=1, format="d") if whole else alt.Axis(format=".1f", tickCount=6)
    scale = alt.Scale(nice=x == "depth", type="log" if log else "linear")
    if log:
        axis = alt.Axis(format=",d", values=[m * 10**power for power in range(8) for m in (1, 3)])
    place = {
        "x": alt.X(f"{x}:Q", title=axes[0], axis=axis, scale=scale),
        "color": _tint(data, colour, meaning),
    }
    base, height = alt.Chart(data).encode(**place), alt.Y(f"{y}:Q", title=axes[1], axis=alt.Axis(format=form))
    layers = [base.mark_area(opacity=0.15).encode(y=alt.Y("low:Q", title=axes[1]), y2="high:Q")]
    if draws is not None and len(draws):
        rings = alt.Chart(draws[list(dict.fromkeys([*labels, x, y]))]).mark_point(
            size=40, strokeWidth=1, opacity=0.45
        )
        layers.append(rings.encode(y=height, **place))
    tooltip = style.tooltips(data, columns, ".3f", (y, "low", "high", "depth"))
    layers.append(base.mark_line(point=True).encode(y=height, tooltip=tooltip))
    heading = style.counted(title, data["n"], _note(data, draws))
    return alt.layer(*layers, *(_bands(axes[0]) if x == "depth" else [])).properties(
        title=heading, width=WIDTH, height=280
    )


def histogram(neurons: pd.DataFrame, title: str) -> Chart:
    """Δ of all neurons, binned here so that a chart never carries millions of rows."""
    counts, edges = np.histogram(neurons["delta"], bins=90)
    bins = pd.DataFrame({"from": edges[:-1], "to": edges[1:], "neurons": counts, "floor": 0.5})[counts > 0]
    bars = (
        alt.Chart(bins)
        .mark_rect(color=PALETTE[0])
        .encode(
            x=alt.X("from:Q", title="Δ"),
            x2="to:Q",
            y=alt.Y(
                "neurons:Q",
                scale=alt.Scale(type="log", nice=False),
                axis=alt.Axis(format="~s", values=[10**n for n in range(8)]),
                title="neurons (log scale)",
            ),
            y2="floor:Q",
            tooltip=style.tooltips(bins, ["from", "to", "neurons"], ".4f", ("from", "to")),
        )
    )
    cut = pd.DataFrame({"from": [neurons.loc[neurons["top"], "delta"].min()], "label": ["typo neurons →"]})
    edge = alt.Chart(cut).encode(x=alt.X("from:Q", title="Δ"))
    label = edge.mark_text(color=PALETTE[1], align="left", dx=5).encode(y=alt.value(10), text="label:N")
    note = f"mean {neurons['delta'].mean():.4f}, SD {neurons['delta'].std(ddof=0):.4f}"
    chart = bars + edge.mark_rule(color=PALETTE[1], strokeDash=[4, 4]) + label
    return chart.properties(title=style.counted(title, neurons["n"][:1], note), width=WIDTH, height=240)
