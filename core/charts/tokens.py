"""Charts whose axes are tokens. A token is keyed by its position, so that repeats stay apart."""

from collections.abc import Mapping, Sequence

import altair as alt
import pandas as pd

from lesion.core.charts import style
from lesion.core.charts.style import NEUTRAL, WIDTH, Chart

_MOST_POINTS = 5000  # Altair's limit
#: A line of tokens, and one of their characters, in pixels.
_LINE, _CHARACTER = 200, 6


def attention_maps(table: pd.DataFrame, labels: Mapping[str, Sequence[str]], title: str) -> Chart:
    """One head's map on each input, side by side. The colour scale is a square root, to show small weights."""
    cell = min(max(WIDTH // sum(map(len, labels.values())), 10), 26)
    axis = alt.Axis(
        labelFontSize=min(cell - 1, 10),
        labelPadding=2,
        labelFlush=False,
        labelOverlap=False,
        labelLimit=70,
        ticks=False,
    )
    panels = []
    for name, rows in table.groupby("input", sort=False):
        names = [f"{n} {token}" for n, token in enumerate(labels[str(name)])]
        rows = rows.nlargest(_MOST_POINTS, "attention")
        data = pd.DataFrame(
            {"from": [names[n] for n in rows["query"]], "to": [names[n] for n in rows["key"]]}
        )
        scale = alt.Scale(domain=names)
        panels.append(
            alt.Chart(
                data.assign(attention=rows["attention"].to_numpy()),
                title=str(name),
                width=alt.Step(cell),
                height=alt.Step(cell),
            )
            .mark_rect()
            .encode(
                x=alt.X("to:N", title=None, axis=axis, scale=scale),
                y=alt.Y("from:N", title=None, axis=axis, scale=scale),
                color=alt.Color("attention:Q")
                .scale(scheme="blues", domain=[0, 1], type="sqrt")
                .legend(orient="bottom"),
                tooltip=["from:N", "to:N", alt.Tooltip("attention:Q", format=".3f")],
            )
        )
    return alt.hconcat(
        *panels, title=style.heading(title, "one prompt; each row is a token, and shows where it looks")
    )


def _flowed(sentences: pd.DataFrame) -> pd.DataFrame:
    """Where each token goes when sentences are set in lines, with half a line between sentences."""
    places, line = [], -1.5
    for _, sentence in sentences.groupby("sentence", sort=False):
        line, end = line + 1.5, 0
        for token in sentence["token"]:
            width = min(len(token) * _CHARACTER + 4, _LINE)
            if end + width > _LINE:
                line, end = line + 1, 0
            places.append({"start": end, "middle": end + width / 2, "end": end + width, "top": line})
            end += width
    flowed = pd.DataFrame(places).join(sentences[["position", "token", "attention"]].reset_index(drop=True))
    return flowed.assign(centre=flowed["top"] + 0.5, bottom=flowed["top"] + 1)


def last_rows(table: pd.DataFrame, title: str, each: int = 3) -> Chart:
    """Where one head looks from the last position, in the first sentences of each set."""
    panels = []
    for name, rows in table[table["sentence"] < each].groupby("sentences", sort=False):
        data = _flowed(rows)
        lines = float(data["bottom"].max())
        across, down = alt.Scale(domain=[0, _LINE]), alt.Scale(domain=[0, lines], reverse=True, nice=False)
        base = alt.Chart(data).encode(
            tooltip=["position:O", "token:N", alt.Tooltip("attention:Q", format=".3f")]
        )
        cells = base.mark_rect(stroke="white").encode(
            x=alt.X("start:Q", scale=across, axis=None),
            x2="end:Q",
            y=alt.Y("top:Q", scale=down, axis=None),
            y2="bottom:Q",
            color=alt.Color("attention:Q").scale(scheme="blues", domain=[0, 1]).legend(orient="bottom"),
        )
        ink = alt.when("datum.attention > 0.5").then(alt.value("white")).otherwise(alt.value("#111111"))
        text = base.mark_text(font="DejaVu Sans Mono, monospace", fontSize=10).encode(
            x="middle:Q", y="centre:Q", text="token:N", color=ink
        )
        heading = alt.Title(str(name), anchor="start", fontSize=11, color=NEUTRAL, offset=2)
        panels.append(
            alt.layer(cells, text, title=heading, width=_LINE, height=int(17 * lines), view={"stroke": None})
        )
    return alt.hconcat(*panels, spacing=10, title=style.heading(title, "single sentences"))


def attention_scatter(table: pd.DataFrame, title: str) -> Chart:
    """Attention to each token against what the head writes in that token's direction."""
    rows = table[table["sentences"] == "addition"][:_MOST_POINTS]
    data = rows.assign(sort=rows["number"].map({True: "number", False: "other token"})).sort_values("sort")
    heading = style.counted(title, [rows["sentence"].nunique()], "one point a token")
    return (
        alt.Chart(data[["token", "attention", "writes", "sort"]], title=heading, width=WIDTH, height=280)
        .mark_circle(opacity=0.6)
        .encode(
            x=alt.X("attention:Q", title="attention from the last position"),
            y=alt.Y("writes:Q", title="how much the head promotes that token"),
            color=style.colours("sort", data),
            tooltip=style.tooltips(data, ["token", "attention", "writes"], ".3f", ("attention", "writes")),
        )
    )


def top_tokens(table: pd.DataFrame, title: str, prompts: int = 6) -> Chart:
    """The five likeliest tokens before and after, for the first prompts."""
    rows, every = [], list(table.groupby("prompt", sort=False))
    for prompt, tokens in every[:prompts]:
        panels = []
        for spare, (when, top) in zip(
            (style.GREY, style.RED), tokens.groupby("when", sort=False), strict=False
        ):
            data = top.assign(label=style.positioned(top["rank"], "“" + top["token"] + "”"))
            share = alt.Axis(format=".0%", values=[0, 0.5, 1], titlePadding=1)
            panels.append(
                alt.Chart(data[["label", "probability"]], width=WIDTH // 2 - 70, height=60)
                .mark_bar(color=style.COLOURS.get(str(when), spare))
                .encode(
                    x=alt.X("probability:Q", title=str(when), scale=alt.Scale(domain=[0, 1]), axis=share),
                    y=alt.Y(
                        "label:N", title=None, axis=alt.Axis(labelOverlap=False, minExtent=45, labelLimit=90)
                    ),
                    tooltip=["label:N", alt.Tooltip("probability:Q", format=".1%")],
                )
            )
        text = alt.Title(style.wrapped(str(prompt), 110), anchor="start", fontSize=11, fontWeight="normal")
        rows.append(alt.hconcat(*panels, title=text, spacing=8))
    note = (
        "single prompts"
        if len(rows) == len(every)
        else f"single prompts, the first {len(rows)} of {len(every)}"
    )
    return alt.vconcat(*rows, spacing=10, title=style.heading(title, note))


def logit_lens(table: pd.DataFrame) -> Chart:
    """The likeliest tokens if the model stopped after each layer."""
    base = alt.Chart(table).encode(
        x=alt.X("rank:O", axis=alt.Axis(labelAngle=0, orient="top")),
        y=alt.Y("layer:O", title="after layer", axis=alt.Axis(labelOverlap=False)),
        tooltip=["layer:O", "token:N", alt.Tooltip("probability:Q", format=".1%")],
    )
    cells = base.mark_rect().encode(
        color=alt.Color("probability:Q", scale=alt.Scale(scheme="blues", domain=[0, 1]))
    )
    ink = alt.when("datum.probability > 0.5").then(alt.value("white")).otherwise(alt.value("#111111"))
    chart = cells + base.mark_text(font="monospace", limit=110).encode(text="token:N", color=ink)
    return chart.properties(
        title=style.heading("Logit lens at the last position", "one prompt"),
        width=WIDTH,
        height=17 * table["layer"].nunique() + 40,
    )
