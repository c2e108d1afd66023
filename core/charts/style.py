"""What all charts share. Colours are Okabe and Ito's, which colour-blind readers can tell apart."""

import textwrap
from collections.abc import Collection, Sequence
from itertools import cycle
from typing import Any

import altair as alt
import pandas as pd

#: Any of Altair's top-level charts.
Chart = Any

BLUE, RED, GREEN, PINK, ORANGE, SKY, GREY = PALETTE = [
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7"),
    *("#E69F00", "#56B4E9", "#999999"),
]
#: What has the same colour in every chart.
COLOURS = {
    **{
        "none": GREY,
        "intact": GREY,
        "top": RED,
        "set": RED,
        "random": SKY,
        "matched": BLUE,
        "shuffled": BLUE,
        "keep": GREEN,
    },
    **{"clean": GREEN, "typo": ORANGE, "split": PINK},
    **{"compensation": RED, "damage": BLUE, "undecided": GREY},
    **{"before": GREY, "after": RED, "prompt": GREY, "counterfactual": PINK},
    **{"number": RED, "other token": BLUE},
}
NEUTRAL = "#888888"  # legible on both themes
OFF = "#00A878"  # marks a unit that is switched off
WIDTH = 620
#: Marks a chart that is laid out in pixels, so that for print it is shrunk and not narrowed.
FIXED_LAYOUT = {"layout": "fixed"}
#: The name of the selection that a click on a unit makes.
PICK = "pick"
#: What a tooltip calls the columns whose own names would not be understood.
_TITLES = {
    "interval": "95% interval",
    "n": "samples",
    "delta": "Δ",
    "text": "note",
    "at": "position",
    "basis": "measured as",
}
_TITLES |= {"draw_min": "lowest set", "draw_max": "highest set", "row": "set"}


def colours(field: str, table: pd.DataFrame, meaning: str | None = None, legend: bool = True) -> alt.Color:
    """A colour for each label: its own in `COLOURS`, or that of its row's `meaning`, or else the next unused.

    A categorical column is coloured by all of its categories, so a label keeps its colour where others are absent.
    """
    keys = dict(zip(table[field], table[meaning or field], strict=True))
    fixed = isinstance(table[field].dtype, pd.CategoricalDtype)
    known = {label: COLOURS[key] for label, key in keys.items() if key in COLOURS}
    spare = cycle([colour for colour in PALETTE if colour not in known.values()] or PALETTE)
    every = {
        label: known.get(label) or next(spare) for label in (table[field].cat.categories if fixed else keys)
    }
    shown = {label: colour for label, colour in every.items() if label in keys}
    across = 3 if max(map(len, map(str, shown)), default=0) < 20 else 2  # or a narrow window cuts it off
    key = alt.Legend(title=None, orient="top", labelLimit=320, symbolOpacity=1, columns=across)
    return alt.Color(
        f"{field}:N",
        scale=alt.Scale(domain=list(shown), range=list(shown.values())),
        legend=key if legend else None,
    )


def diverging(field: str, limit: float, title: str, form: str) -> alt.Color:
    """Red below zero and blue above, with zero in the middle."""
    scale = alt.Scale(scheme="redblue", domain=[-limit, limit] if limit else [-1, 1], clamp=True)
    return alt.Color(
        f"{field}:Q", scale=scale, legend=alt.Legend(title=title, format=form, gradientLength=130)
    )


def counted(title: str, n: Any, interval: str = "95% intervals") -> alt.Title:
    """A title whose second line gives the number of samples."""
    counts = pd.Series(n).dropna().astype(int)
    size = f"{counts.min():,}" if counts.min() == counts.max() else f"{counts.min():,} to {counts.max():,}"
    return heading(
        title, "; ".join(filter(None, ["1 sample" if size == "1" else f"{size} samples", interval]))
    )


def heading(title: str, subtitle: str) -> alt.Title:
    return alt.Title(title, subtitle=subtitle, anchor="start", subtitleColor=NEUTRAL, fontSize=14, offset=8)


def wrapped(text: str, characters: int) -> list[str]:
    """A text as lines, with its own line breaks kept."""
    return [part for line in text.split("\n") for part in textwrap.wrap(line, characters) or [""]]


def with_interval(table: pd.DataFrame, form: str) -> pd.DataFrame:
    """Return the table with its bounds as one text for a tooltip, since a row may have none."""
    if "low" not in table:
        return table
    texts = [
        "none" if pd.isna(low) else f"{low:z{form}} to {high:z{form}}".replace("-", "−")
        for low, high in zip(table["low"], table["high"], strict=True)
    ]
    return table.assign(interval=texts)


def tooltips(
    table: pd.DataFrame, names: Sequence[str], form: str, numbers: Collection[str]
) -> list[alt.Tooltip]:
    """Return the tooltip of these columns. One that `with_interval` made takes the place of the two bounds."""
    if "interval" in table:
        names = ["interval" if name in ("low", "high") else name for name in names]
    return [
        alt.Tooltip(
            f"{name}:{'Q' if name in numbers else 'N'}",
            format=form if name in numbers else alt.Undefined,
            title=_TITLES.get(name, name),
        )
        for name in dict.fromkeys(names)
        if name in table and table[name].notna().any()
    ]


def picker() -> alt.Parameter:
    return alt.selection_point(name=PICK, fields=["unit"], toggle=False)


def positioned(positions: pd.Series, tokens: pd.Series) -> pd.Series:
    """Axis labels that keep repeated tokens apart."""
    return positions.astype(str) + " " + tokens
