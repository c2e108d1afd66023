"""The figures of a habit of replies."""

import altair as alt
import pandas as pd

from lesion.core.charts import plots, style
from lesion.core.charts.figure import Figure, FigureData, collector
from lesion.core.charts.style import Chart
from lesion.core.stages.sentences import counted, unit_names

FIGURES: dict[str, Figure] = {}
figure = collector(FIGURES)
_RATE = "replies with the habit"
_LOSS = "log-probability lost on other text (nats a token)"


def _named(growth: pd.DataFrame) -> list[object]:
    """Return the rows whose labels have room. Of sets that lie close together, the tested or the largest has it."""
    width, kept = 0.09 * (growth["loss"].max() - growth["loss"].min()), growth.iloc[:0]
    for index, row in growth.sort_values(["chosen", "k"], ascending=False).iterrows():
        near = ((kept["rate"] - row["rate"]).abs() < 0.07) & ((kept["loss"] - row["loss"]).abs() <= width)
        kept = kept if near.any() else growth.loc[[*kept.index, index]]
    return list(kept.index)


@figure("growth")
def habit_and_damage(view: FigureData) -> Chart:
    """The habit's rate against the damage to other text, as the set grows. Where there is room, a point has the number
    of units that are switched off. The red one is the set that is tested. The lower left corner is best."""
    columns = ["k", "rate", "low", "high", "loss", "spoilt", "n"]
    growth = view["growth"]
    data = style.with_interval(growth[[*columns, "chosen"]], ".0%")
    data["label"] = growth["k"].map("{:,}".format).where(growth.index.isin(_named(growth)), "")
    x = alt.X("loss:Q", title=_LOSS, axis=alt.Axis(tickCount=5), scale=alt.Scale(padding=24))
    y = alt.Y("rate:Q", title=_RATE, axis=alt.Axis(format=".0%"), scale=alt.Scale(domain=[0, 1]))
    base = alt.Chart(data).encode(
        x=x, tooltip=style.tooltips(data, columns, ".3f", ("rate", "low", "high", "loss"))
    )
    colour = alt.condition("datum.chosen", alt.value(style.RED), alt.value(style.BLUE))
    return alt.layer(
        base.mark_rule(opacity=0.35).encode(y=alt.Y("low:Q", title=_RATE), y2="high:Q", color=colour),
        base.mark_line(color=style.BLUE).encode(y=y, order="k:Q"),
        base.mark_point(filled=True, size=80, opacity=1).encode(y=y, color=colour),
        base.mark_text(align="left", dx=8, dy=-8, color=style.NEUTRAL).encode(y=y, text="label:N"),
    ).properties(
        title=style.counted("The habit against the damage", data["n"], "95% intervals"),
        width=style.WIDTH,
        height=280,
    )


def _first_units(view: FigureData, kind: str) -> Chart:
    rows = view[f"{kind}s"].nsmallest(15, "rank")
    rows = rows.assign(unit=unit_names(rows), n=int((view["samples"]["role"] == "find").sum()))
    title = f"The first {kind}s of the ranking"
    return plots.dots(rows, "score", "unit", title, "effect ÷ cost", ",.0f", off=view.off)


@figure("neurons", "samples", clickable=True)
def habit_neurons(view: FigureData) -> Chart:
    """The neurons that joined the set first. One with a high score raises the habit much, and does little for other
    text. The score is an estimate from gradients in the intact model."""
    return _first_units(view, "neuron")


@figure("heads", "samples", clickable=True)
def habit_heads(view: FigureData) -> Chart:
    """The heads that joined the set first. One with a high score raises the habit much, and does little for other
    text. The score is an estimate from gradients in the intact model."""
    return _first_units(view, "head")


@figure("rates", "rates_test")
def habit_rates(view: FigureData) -> Chart:
    """How many of the replies to held-out prompts have the habit. These prompts took no part in choosing the units."""
    rates, test, settings = view["rates"], view["rates_test"].iloc[0], view.settings
    units = counted(int(rates["k"].max()), settings["unit_kind"])
    names = {
        "intact": "intact model",
        "top": f"{units} off",
        "longer": "the same, replies twice as long",
        test["control"]: "random sets off",
        "instruction": "the instruction alone",
        "strengthened": f"{units} × {settings['strengthen_by']:g}",
    }
    is_control = rates["choice"] == test["control"]
    mean = {"choice": test["control"], "rate": test["control_mean"], "n": test["n"]}
    mean |= {"low": test["control_low"], "high": test["control_high"]}
    rows = pd.DataFrame([*rates[~is_control].to_dict("records"), *([mean] if test["draws"] else [])])
    rows = rows.sort_values("choice", key=lambda choices: choices.map(list(names).index))
    colours = {"longer": "top", "instruction": "clean", "strengthened": "typo"}
    table, draws = (
        some.assign(condition=some["choice"].map(names), colour=some["choice"].replace(colours))
        for some in (rows, rates[is_control])
    )
    return plots.dots(
        table, "rate", "condition", "The habit on held-out prompts", _RATE, meaning="colour", draws=draws
    )
