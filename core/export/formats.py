"""Tables as CSV, and charts as SVG, PDF or PNG."""

import csv
import json
from collections.abc import Collection, Iterator
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from lesion.core.charts import printing
from lesion.core.charts.style import Chart
from lesion.core.data.reading.cells import guarded, visible
from lesion.core.errors import NotDrawn
from lesion.core.export import renderer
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


def _with_marks(value: Any) -> Any:
    """A chart's specification with its control characters made visible: no image format can hold them."""
    if isinstance(value, dict):
        return {visible(key): _with_marks(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_marks(item) for item in value]
    return visible(value) if isinstance(value, str) else value


def as_images(chart: Chart, kinds: Collection[str] = IMAGES.keys(), columns: int = 2) -> dict[str, bytes]:
    """A chart or its specification in several formats, one or two columns wide, or else `NotDrawn`."""
    with alt.data_transformers.enable("default", max_rows=None):
        spec = _with_marks(chart if isinstance(chart, dict) else chart.to_dict(validate=False))
    inches = printing.fitted(spec, columns, lambda trial: renderer.render(json.dumps(trial), ["svg"])["svg"])
    return renderer.render(json.dumps(spec), list(kinds), inches)


def as_image(chart: Chart, kind: str, columns: int = 2) -> bytes:
    return as_images(chart, [kind], columns)[kind]


def svg_or_notice(chart: Chart) -> bytes:
    """Return a chart as SVG, or a notice if it cannot be drawn, so that a report is still written."""
    try:
        return as_image(chart, "svg")
    except NotDrawn:
        return NOT_DRAWN
