"""Tables as CSV, and charts as SVG, PDF or PNG."""

import csv
import json
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from lesion.core.charts import printing
from lesion.core.charts.style import Chart
from lesion.core.data.reading.cells import guarded, visible
from lesion.core.errors import NotDrawn
from lesion.core.export import fonts, renderer
from lesion.core.runs.run import Run
from lesion.core.tasks.registry import TASKS

IMAGES = {"svg": "image/svg+xml", "pdf": "application/pdf", "png": "image/png"}
NOT_DRAWN = (
    b'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="30"><text y="20" font-family="sans-serif">'
    b"This figure could not be drawn. Its numbers are in the run's tables.</text></svg>"
)


def _cell(value: Any) -> Any:
    if isinstance(value, np.ndarray | list):
        return json.dumps(np.asarray(value).tolist(), ensure_ascii=False)
    return guarded(value) if isinstance(value, str) else value


def as_csv(table: pd.DataFrame) -> bytes:
    """Text is quoted, so that its spaces survive, and inert in a spreadsheet. Lists are JSON."""
    texts = {
        str(name): table[name].map(_cell) for name in table if not pd.api.types.is_numeric_dtype(table[name])
    }
    quoting: Any = csv.QUOTE_NONNUMERIC if "prompt" in table else csv.QUOTE_MINIMAL
    return table.assign(**texts).to_csv(index=False, lineterminator="\n", quoting=quoting).encode()


def tables_of(run: Run) -> Iterator[tuple[str, bytes]]:
    """The files that hold a run's numbers, with their names."""
    for name in run:
        yield f"{name}.csv", as_csv(run[name])
    for stage in TASKS[run.study].stages.values():
        yield from ((name, make(run)) for name, make in stage.files.items() if stage.made(run))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a chart's specification, with every text in it changed."""
    if isinstance(value, dict):
        return {change(key): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def as_images(
    chart: Chart, kinds: Collection[str] = IMAGES.keys(), columns: int = 2
) -> dict[str, bytes | NotDrawn]:
    """Return a chart or its specification in each format, one or two columns wide, or the reason why that one failed.

    No format can hold a control character, so those become marks. In a PDF or a PNG, so does a character that Lesion's
    fonts lack. An SVG keeps it, as its viewer has fonts of its own. Raises `NotDrawn` if nothing can be drawn.
    """
    with alt.data_transformers.enable("default", max_rows=None):
        whole = _with_texts(chart if isinstance(chart, dict) else chart.to_dict(validate=False), visible)

    @cache
    def laid_out(text: str) -> tuple[str, float]:
        spec = json.loads(text)
        inches = printing.fitted(spec, columns, lambda trial: renderer.render(json.dumps(trial), "svg"))
        return json.dumps(spec), inches

    images: dict[str, bytes | NotDrawn] = {}
    for kind in kinds:
        spec, inches = laid_out(json.dumps(whole if kind == "svg" else _with_texts(whole, fonts.spelt_out)))
        try:
            images[kind] = renderer.render(spec, kind, inches)
        except NotDrawn as error:
            images[kind] = error
    return images


def as_image(chart: Chart, kind: str, columns: int = 2) -> bytes:
    if isinstance(image := as_images(chart, [kind], columns)[kind], NotDrawn):
        raise image
    return image


def svg_or_notice(chart: Chart) -> bytes:
    """Return a chart as SVG, or a notice if it cannot be drawn, so that a report is still written."""
    try:
        return as_image(chart, "svg")
    except NotDrawn:
        return NOT_DRAWN
