"""Drawing a figure with its help and its downloads. `bridge.js` hears the clicks on it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

from lesion.core.charts.catalogue import whole
from lesion.core.charts.style import Chart
from lesion.core.export import formats
from lesion.ui.widgets.text import plain

Sources = Mapping[str, Callable[[], pd.DataFrame]]
Files = dict[str, Callable[[], bytes]]
_NARROW = 300  # a chart that asks for no more is square, and is not stretched


def _draw(chart: Chart, stretch: bool) -> None:
    if not stretch or isinstance(chart, alt.HConcatChart | alt.VConcatChart | alt.FacetChart):
        st.altair_chart(chart, width="content")
        return
    fitted = chart.properties(autosize=alt.AutoSizeParams(type="fit-x", contains="padding"))
    narrow = isinstance(chart.width, int) and chart.width <= _NARROW
    st.altair_chart(fitted, width=460 if narrow else "stretch")


@st.cache_resource(show_spinner=False, max_entries=256)
def _draw_once(_chart: Chart, key: object, stretch: bool) -> None:
    """Streamlit replays what this drew, which saves turning the chart into JSON again."""
    _draw(_chart, stretch)


@st.cache_resource(show_spinner=False, max_entries=128)
def built_once(_build: Callable[[], Any], *key: object) -> Any:
    """Return the charts that `_build` makes, which can take half a second. `key` says all that they are made from."""
    return _build()


def panel(name: str, chart: Chart, key: object = None, stretch: bool = True) -> None:
    """One chart. A click on it is reported under `name`. `key` says all that it was drawn from.

    Without `stretch` it keeps its own proportions, and shrinks as a whole if it must.
    """
    with st.container(key=f"chart-{name}"):
        if key is None:
            _draw(chart, stretch)
        else:
            _draw_once(chart, (name, key), stretch)


def _csv(read: Callable[[], pd.DataFrame]) -> bytes:
    return formats.as_csv(read())


def footer(
    name: str, help: str, printed: Callable[[], Chart], tables: Sources, more: Files | None = None
) -> None:
    """A figure's help, and the button that saves it and its tables."""

    def image(kind: str, columns: int = 2) -> bytes:
        return formats.as_image(printed(), kind, columns)

    files: Files = {f"{name}.{kind}": partial(image, kind) for kind in formats.IMAGES}
    files |= {f"{name}.one-column.pdf": partial(image, "pdf", 1), **(more or {})}
    files |= {f"{table}.csv": partial(_csv, read) for table, read in tables.items()}
    with st.container(horizontal=True, wrap=False):
        st.caption(help)
        with st.popover("Save", type="tertiary", icon=":material/download:"):
            for file, make in files.items():
                key = f"save-{name}-{file}"
                st.download_button(plain(file), make, file, key=key, on_click="ignore", width="stretch")


def show(name: str, panels: list[Chart], help: str, tables: Sources, key: object = None) -> None:
    with st.container(key=f"figure-{name}", gap="xsmall"):
        for number, chart in enumerate(panels):
            panel(f"{name}-{number}", chart, key)
        footer(name, help, lambda: whole(panels), tables)
