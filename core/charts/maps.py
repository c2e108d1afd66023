"""Heat maps: of heads, of a neuron over A × B, and of patching by layer and position."""

from collections.abc import Collection

import altair as alt
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.style import WIDTH, Chart
from lesion.core.stages.sentences import unit_names


def _layers() -> alt.X:
    return alt.X("layer:O", axis=_numbers())


def _numbers() -> alt.Axis:
    return alt.Axis(labelAngle=0, labelOverlap="parity", labelSeparation=3, labelFlush=False)


def _exact(base: Chart) -> Chart:
    """A dot on each cell that is not an estimate, light and dark so that it shows on any colour."""
    dots = base.mark_circle(size=12, color="#222222", stroke="white", strokeWidth=0.5, opacity=1)
    return dots.transform_filter("datum.basis == 'exact'")


def _basis(table: pd.DataFrame) -> pd.Series:
    return table["exact"].map({True: "exact", False: "estimate, no interval"})


def head_map(
    table: pd.DataFrame,
    value: str,
    title: str,
    legend: str,
    form: str,
    off: Collection[str] | None = None,
    limit: float | None = None,
    height: int = 300,
    shares: bool = False,
) -> Chart:
    """Layers × heads, on a scale centred on 0. With `off`, heads can be clicked, and those are outlined.

    With `shares` the values run from 0 to 1, on a scale of one colour.
    """
    data = table.assign(unit=unit_names(table))
    estimated = "exact" in data and not data["exact"].all()
    if estimated:
        data["basis"] = _basis(data)
    columns = [
        "unit",
        value,
        "low",
        "high",
        *(["basis"] if estimated else []),
        *(["text"] if "text" in data else []),
    ]
    fine = ".2%" if form.endswith("%") else ".4f"
    data = style.with_interval(data[["layer", "head", *columns]], fine).assign(
        off=data["unit"].isin(off or ())
    )
    base = alt.Chart(data).encode(x=_layers(), y=alt.Y("head:O", axis=_numbers()))
    colour = style.diverging(value, limit or float(data[value].abs().max()), legend, form)
    cells = base.mark_rect(
        stroke="#80808030", strokeWidth=0.5, cursor="pointer" if off is not None else "default"
    ).encode(
        color=colour.scale(scheme="blues", domain=[0, 1]) if shares else colour,
        tooltip=style.tooltips(data, columns, fine, (value, "low", "high")),
    )
    layers = [cells if off is None else cells.add_params(style.picker())]
    if estimated:
        layers.append(_exact(base))
    if off:
        layers.append(
            base.mark_rect(filled=False, stroke=style.OFF, strokeWidth=3).transform_filter("datum.off")
        )
    note = "dotted cells are exact, the rest estimates" if estimated else ""
    return alt.layer(*layers).properties(
        title=style.counted(title, table["n"], note), width=WIDTH, height=height
    )


def head_maps(
    table: pd.DataFrame,
    by: str,
    value: str,
    title: str,
    legend: str,
    form: str,
    off: Collection[str] | None = None,
    shares: bool = False,
) -> dict[str, Chart]:
    """A map for each value of a column, all on one scale. `title` has a place for that value."""
    limit = float(table[value].abs().max())
    groups = table.groupby(by, sort=False)
    return {
        str(name): head_map(rows, value, title.format(name), legend, form, off, limit, 220, shares)
        for name, rows in groups
    }


def neuron_grid(table: pd.DataFrame) -> Chart:
    """One neuron's activation at the last token, for every A and B."""
    example = f"one prompt a cell, such as “{table['prompt'].iloc[0]}”"
    title = style.heading(f"{unit_names(table).iloc[0]} over A × B", example)
    return (
        alt.Chart(
            table[["a", "b", "prompt", "activation"]], title=title, width=alt.Step(23), height=alt.Step(23)
        )
        .mark_rect()
        .encode(
            x=alt.X("a:O", title="A", axis=alt.Axis(labelAngle=0)),
            y=alt.Y("b:O", title="B", sort="descending"),
            color=style.diverging("activation", float(table["activation"].abs().max()), "activation", ".2f"),
            tooltip=style.tooltips(table, ["prompt", "activation"], ".3f", ["activation"]),
        )
    )


def position_map(
    table: pd.DataFrame, title: str, form: str, off: Collection[str] | None = None, limit: float | None = None
) -> Chart:
    """Layers × positions: named ones in their order, or numbered ones with one example's tokens as labels.

    With `off`, the rows have a `unit`, which can be clicked.
    """
    data = table.assign(
        at=style.positioned(table["position"], table["token"]) if "token" in table else table["position"]
    )
    estimated = "exact" in data and not data["exact"].all()
    if estimated:
        data["basis"] = _basis(data)
    columns = [
        name for name in ("unit", "at", "layer", "effect", "low", "high", "basis", "n") if name in data
    ]
    order = list(dict.fromkeys(data["at"]))
    fine = ".2%" if form.endswith("%") else ".4f"
    data = style.with_interval(data[columns], fine)
    base = alt.Chart(data.assign(off=data["unit"].isin(off) if off else False)).encode(
        x=_layers(),
        y=alt.Y("at:N", scale=alt.Scale(domain=order), title=None, axis=alt.Axis(labelOverlap=False)),
    )
    cells = base.mark_rect(
        stroke="#80808030", strokeWidth=0.5, cursor="default" if off is None else "pointer"
    ).encode(
        color=style.diverging("effect", limit or float(data["effect"].abs().max()), "effect", form),
        tooltip=style.tooltips(data, columns, fine, ("effect", "low", "high")),
    )
    layers = [
        cells if off is None else cells.add_params(style.picker()),
        *([_exact(base)] if estimated else []),
    ]
    if off:
        layers.append(
            base.mark_rect(filled=False, stroke=style.OFF, strokeWidth=3).transform_filter("datum.off")
        )
    heading = style.counted(
        title, table["n"], "dotted cells are exact, the rest estimates" if estimated else ""
    )
    return alt.layer(*layers).properties(title=heading, width=WIDTH, height=23 * len(order))
