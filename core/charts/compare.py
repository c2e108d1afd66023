"""Several runs side by side on relative depth, with the papers' values as a labelled reference."""

from collections.abc import Mapping

import altair as alt
import pandas as pd
from scipy.stats import hypergeom

from lesion.core.charts import plots, published, style
from lesion.core.charts.style import WIDTH, Chart
from lesion.core.charts.typo_figures import conditions
from lesion.core.methods.metrics import Metric
from lesion.core.runs.run import Run, shape_of
from lesion.core.stages.sentences import largest_rows, unit_names
from lesion.core.stages.tables import labelled
from lesion.core.tasks.ranking import top_units

Runs = Mapping[str, Run]
#: A chart, and the table that it shows.
Drawn = tuple[Chart, pd.DataFrame]
_PAPER = " (published)"


def _gathered(runs: Runs, table: str) -> pd.DataFrame:
    return labelled("run", {name: run[table] for name, run in runs.items() if table in run})


def _in_colours(table: pd.DataFrame, runs: Runs) -> pd.DataFrame:
    """Fix each run's colour, so that it stays the same in a chart from which other runs are missing."""
    return table.assign(run=pd.Categorical(table["run"], list(dict.fromkeys([*runs, *table["run"]]))))


def neuron_depths(runs: Runs) -> Drawn:
    table = _in_colours(_gathered(runs, "neuron_layers"), runs)
    return plots.curves(
        table,
        "depth",
        "share",
        "Typo neurons by relative depth",
        ("relative depth", "share in the layer"),
        colour="run",
    ), table


def head_deltas(runs: Runs, references: list[str]) -> Drawn:
    ours = _gathered(runs, "delta_summary").query("kind == 'head'")
    ours = ours.assign(statistic=ours["statistic"].map({"mean": "mean Δ of heads", "sd": "SD of Δ of heads"}))
    table = pd.concat(
        [ours, _typo_paper(references, ["mean Δ of heads", "SD of Δ of heads"], "statistic", "value")]
    )
    return plots.dots(table, "value", "run", "Δ of heads", "Δ", ".3f", "statistic"), table


def typo_ablations(runs: Runs, references: list[str]) -> Drawn:
    ours = conditions(_gathered(runs, "ablation").query("input == 'typo' and choice != 'matched'"))
    table = pd.concat(
        [ours, _typo_paper(references, list(published.TYPOS.columns[1:6]), "condition", "accuracy")]
    )
    return plots.dots(
        _in_colours(table, runs),
        "accuracy",
        "condition",
        "Accuracy with typos, under ablation",
        "accuracy",
        colour="run",
    ), table


def _typo_paper(models: list[str], columns: list[str], name: str, value: str) -> pd.DataFrame:
    rows = published.TYPOS[published.TYPOS["model"].isin(models)]
    return rows.assign(run=rows["model"] + _PAPER).melt("run", columns, name, value)


def head_depths(runs: Runs, metric: Metric, reference: bool) -> Drawn:
    """Each run's ten strongest heads. All of the runs must give their effects by this metric and on its scale."""
    tables = {
        name: (largest_rows(run["heads"], "effect", 10), shape_of(run).layers) for name, run in runs.items()
    }
    if reference:
        paper = largest_rows(published.ADDITION_HEADS, "effect", 2)
        tables[published.ADDITION_MODEL + _PAPER] = paper, published.ADDITION_LAYERS
    table = labelled(
        "run",
        {name: rows.assign(depth=(rows["layer"] + 0.5) / layers) for name, (rows, layers) in tables.items()},
    )
    numbers = ["effect", "low", "high"]
    data = style.with_interval(table[["run", "unit", "depth", *numbers]], metric.form())
    height = alt.Y("effect:Q", title=metric.axis, axis=alt.Axis(format=metric.form()))
    base = alt.Chart(data).encode(
        x=alt.X("depth:Q", title="relative depth", scale=alt.Scale(domain=[0, 1])),
        color=style.colours("run", table),
        tooltip=style.tooltips(data, ["run", "unit", *numbers], metric.form(), numbers),
    )
    points = base.mark_point(filled=True, size=80, opacity=0.9).encode(y=height)
    chart = base.mark_rule().encode(y=alt.Y("low:Q", title=metric.axis), y2="high:Q") + points
    return chart.properties(
        title=style.counted("The strongest heads by relative depth", table["n"]), width=WIDTH, height=280
    ), table


def knockouts(runs: Runs, reference: bool) -> Drawn:
    table = _gathered(runs, "knockout")
    table = table[table["k"] == table.groupby("run")["k"].transform("max")]
    if reference:
        table = pd.concat([table, published.ADDITION_KNOCKOUT.assign(run=published.ADDITION_MODEL + _PAPER)])
    names = table["order"].map(
        {"effect": "top {} out", "random": "{} random out", "keep": "only top {} kept"}
    )
    table = table.assign(condition=[name.format(k) for name, k in zip(names, table["k"], strict=True)])
    return plots.dots(
        _in_colours(table, runs), "accuracy", "condition", "Knockout", "accuracy", colour="run"
    ), table


def tests(runs: Runs, stage: str) -> Drawn:
    """Each run's chosen sets, less its layer-matched controls."""
    table = _gathered(runs, f"{stage}_tests").query(
        "control == 'matched' and measure == 'accuracy' and draws > 0"
    )
    table = table.assign(ablated=table.get("units", "key heads"))
    axis = "accuracy compared with other sets (lower means more harm)"
    return plots.dots(
        table, "difference", "run", "Against layer-matched sets", axis, "+.0%", "ablated"
    ), table


def differences(table: pd.DataFrame) -> Drawn:
    """The heads that differ most between two runs."""
    rows = largest_rows(table[table["kind"] == "head"], "difference", 14)
    return plots.dots(
        rows, "difference", "unit", "The heads that differ most", "second run less first", ".3f"
    ), table


def shared_heads(typos: Run, patching: Run, count: int) -> tuple[str, Drawn]:
    """Draw whether one model's typo heads are the heads that patching finds."""
    first, second = (set(top_units(run, "head", count)) for run in (typos, patching))
    shared, total = sorted(first & second), shape_of(typos).count("head")
    chance = hypergeom.sf(len(shared) - 1, total, len(first), len(second))
    names = f" ({', '.join(map(str, shared))})" if shared else ""
    sentence = (
        f"The top {len(first)} typo heads and the top {len(second)} {patching.study} heads have {len(shared)} in "
        f"common{names}. Random sets would share {len(first) * len(second) / total:.1f} on average, and at least "
        f"this many with probability {chance:.2g}."
    )
    table = typos["heads"][["layer", "head", "delta", "n"]].merge(
        patching["heads"], on=["layer", "head"], suffixes=("_typos", "")
    )
    table = table.assign(unit=unit_names(table))
    title = style.counted(
        "Every head, in both studies", [table["n_typos"].iloc[0], table["n"].iloc[0]], "one point a head"
    )
    chart = (
        alt.Chart(table[["unit", "delta", "effect"]], title=title, width=WIDTH, height=300)
        .mark_circle(color=style.PALETTE[0], opacity=0.6)
        .encode(
            x=alt.X("delta:Q", title="Δ with typos"),
            y=alt.Y("effect:Q", title="path-patching effect"),
            tooltip=style.tooltips(table, ["unit", "delta", "effect"], ".4f", ("delta", "effect")),
        )
    )
    return sentence, (chart, table)
