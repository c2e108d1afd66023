"""A chart laid out for print, one column or two wide, with text that is readable at that size.

Charts are drawn for a screen. Here one is laid out again, not shrunk: its plots narrow and its text wraps.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from lesion.core.charts.style import FIXED_LAYOUT, WIDTH, wrapped
from lesion.core.errors import LesionError

Spec = dict[str, Any]

#: A figure's width by its columns, as in ACL's and ICML's pages.
INCHES = {1: 3.25, 2: 6.75}
#: At this many pixels an inch, text of 10 pixels is 7.5 points.
PIXELS = 96
#: The renderer has the first. The next two have the same widths, for whoever opens an SVG.
_FONT = "Liberation Sans, Helvetica, Arial, DejaVu Sans, sans-serif"
#: A generous mean width of a character, as a share of its size.
_CHARACTER = 0.56
_CONFIG = {
    "font": _FONT,
    "axis": {"labelFontSize": 10, "titleFontSize": 10, "titleFontWeight": "normal", "gridColor": "#e8e8e8"},
    "legend": {"labelFontSize": 10, "titleFontSize": 10, "titleFontWeight": "normal", "offset": 8},
    "text": {"fontSize": 10},
    "title": {"fontSize": 11, "subtitleFontSize": 10},
}
_PARTS = ("layer", "hconcat", "vconcat", "concat")


def _views(spec: Spec) -> Iterator[Spec]:
    yield spec
    for part in _PARTS:
        for inner in spec.get(part, []):
            yield from _views(inner)


def _channels(spec: Spec, name: str) -> list[Spec]:
    return [
        view["encoding"][name] for view in _views(spec) if "field" in view.get("encoding", {}).get(name, {})
    ]


def _lines(text: str | list[str], width: float, size: float) -> list[str]:
    whole = text if isinstance(text, str) else "\n".join(text)
    return wrapped(whole, int(width / (size * _CHARACTER)))


def _wrap_title(view: Spec, width: float) -> None:
    title = view["title"] = {"text": view["title"]} if isinstance(view["title"], str) else view["title"]
    plain = title.get("fontWeight") == "normal"
    title |= {"fontSize": 10 if plain else 11, "subtitleColor": "#555555", "offset": 4}
    title["text"] = _lines(title["text"], width, 10 if plain else 12)
    if "subtitle" in title:
        title["subtitle"] = _lines(title["subtitle"], width, 10)


def _wrap_labels(view: Spec, characters: int) -> None:
    """Set each row's label in as many lines as it needs, centred on its tick."""
    lines = f"split(trim(replace(datum.label, regexp('(.{{1,{characters}}})( +|$)', 'g'), '$1\\n')), '\\n')"
    for rows in _channels(view, "y"):
        if rows["type"] == "nominal" and rows.get("axis", {}).get("labelLimit", 0) > 100:
            rows["axis"] |= {
                "labelExpr": lines,
                "labelLineHeight": 10,
                "labelOffset": {"expr": f"-5 * (length({lines}) - 1)"},
            }


def _fit_legends(view: Spec, width: float) -> None:
    for colour in _channels(view, "color"):
        if not (legend := colour.get("legend")):
            continue
        if colour["type"] == "nominal":
            labels = [str(label) for label in colour.get("scale", {}).get("domain", [""])]
            legend["columns"] = max(1, int(0.7 * width / (25 + 10 * _CHARACTER * max(map(len, labels)))))
        else:
            legend |= {
                "gradientThickness": 8,
                "gradientLength": 130 if legend.get("orient") == "bottom" else 70,
            }


def _arrange(spec: Spec, page: float) -> int:
    """Put panels in as many columns as suit the page, and return that number."""
    panels = spec.get("vconcat", spec.get("hconcat", []))
    if not panels or any("concat" in "".join(panel) for panel in panels):
        return 1
    colours = {json.dumps(_channels(panel, "color")[:1]) for panel in panels}
    if "vconcat" in spec and len(colours) == 1:
        spec["resolve"] = {"scale": {"color": "shared"}}
    across = max(1, int(page // max(map(_needs, panels))))
    across = min(across, 2 if "vconcat" in spec else len(panels))
    del spec["vconcat" if "vconcat" in spec else "hconcat"]
    spec |= {"concat": panels, "columns": across, "spacing": 12}
    return across


def _needs(panel: Spec) -> float:
    """The least width of a panel, with its labels."""
    if isinstance(panel["width"], dict):
        return float(panel["width"]["step"] * len(_channels(panel, "x")[0]["scale"]["domain"]) + 60)
    return min(float(panel["width"]) + 10, 300)


def _lay_out(spec: Spec, page: float) -> list[Spec]:
    """Wrap the text and set the heights. Returns the plots whose widths can change."""
    room = page / _arrange(spec, page) - 12
    plots = [view for view in _views(spec) if isinstance(view.get("width"), int | float)]
    if spec.get("usermeta") == FIXED_LAYOUT:
        plots, page = [], spec["width"]
    for view in _views(spec):
        view.pop("params", None)
        if isinstance(view.get("mark"), dict):
            view["mark"].pop("font", None)  # the renderer has no other fonts
        if "title" in view:
            _wrap_title(view, page - 12 if view is spec else room)
    _wrap_labels(spec, 22 if room < 400 else 40)
    _fit_legends(spec, room)
    for plot in plots:
        heights = _channels(plot, "y")
        if heights and heights[0]["type"] != "nominal" and heights[0].get("axis", {}) is not None:
            plot["height"] = min(plot["height"], 130 if room < 400 else 190)
        for axis in _channels(plot, "x"):
            if isinstance(axis.get("title"), str):
                axis["title"] = _lines(axis["title"], room * 0.6, 10)
        plot["width"] *= min(1, (room - 140) / WIDTH) if plot["width"] > 200 else 1
    return plots


def fitted(spec: Spec, columns: int, draw: Callable[[Spec], bytes]) -> float:
    """Change a Vega-Lite specification to fit that many columns, and return its image's width in inches.

    `draw` makes an SVG, to see what room the labels take. What cannot narrow, such as a map of many tokens, is shrunk.
    """
    if columns not in INCHES:
        raise LesionError(f"A figure is 1 or 2 columns wide, not {columns!r}.")
    page = INCHES[columns] * PIXELS
    spec |= {"config": _CONFIG, "padding": 3, "background": "white"}
    spec.pop("autosize", None)
    plots = _lay_out(spec, page)
    across = spec.get("columns", 1) * max(len(view.get("hconcat", [0])) for view in _views(spec))

    def measured() -> float:
        return float(re.findall(rb'viewBox="0 0 ([\d.]+)', draw(spec))[0])

    width = measured()
    for _ in range(4):
        if not plots or page - 8 <= width <= page:
            break
        for plot in plots:
            plot["width"] = max(40, plot["width"] + (page - 3 - width) / across)
        width = measured()
    return min(width, page) / PIXELS
