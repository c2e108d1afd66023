"""Every figure that a run can have. The app, the exports and Python all draw from this one list."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import altair as alt

from lesion.core.charts import (
    circuit_figures,
    contrasts,
    direction_figures,
    explain_figures,
    pair_figures,
    plots,
    reply_figures,
    typo_figures,
)
from lesion.core.charts.figure import Figure, FigureData, collector
from lesion.core.charts.style import Chart
from lesion.core.methods.effects import shown_metric
from lesion.core.runs.run import Run, Tables
from lesion.core.stages.pairs.baseline import shows_nothing
from lesion.core.stages.sentences import change_in_words
from lesion.core.stats.claims import CONTROL_NAMES
from lesion.core.tasks.registry import from_record

_COMMON: dict[str, Figure] = {}


@collector(_COMMON)("set", ablates=True)
def named_set(view: FigureData) -> Chart | dict[str, Chart]:
    """A set of units that the user chose, beside random sets and sets with as many units in each layer."""
    only = view.settings.get("keep_only")
    title = "Keeping only a chosen set" if only else "Ablating a chosen set"
    if (factor := view.settings.get("scale_by")) is not None:
        title = f"Multiplying {'all but ' if only else ''}a chosen set by {factor:g}"
    if "d:" in view.settings["units"]:
        title = f"Adding {view.settings['add']}" if view.settings["add"] else "Removing a direction"
    panels = {}
    if "set_tests" in view.tables:
        panels = contrasts.against_draws(view.tables, "set", title, _set_name(view.settings["units"]))
    inputs = view["set"]["input"].nunique() > 1
    if inputs or not panels:
        names = {"none": "nothing out", "top": "the set"} | CONTROL_NAMES
        table = view["set"].assign(condition=view["set"]["choice"].map(names))
        tint: dict[str, Any] = {"colour": "input"} if inputs else {"meaning": "choice"}
        panels["inputs"] = plots.dots(table, "accuracy", "condition", title, "accuracy", **tint)
    return panels


def _set_name(units: str) -> str:
    names = units.split(",")
    return ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"


#: The figures of the stages that tasks share. Outside the paper's own task they follow no paper.
_SHARED = (
    {name: replace(figure, after="", paper=None) for name, figure in pair_figures.FIGURES.items()}
    | circuit_figures.FIGURES
    | _COMMON
)
#: The tasks that have figures of their own.
_OWN = {
    "arithmetic": _SHARED | pair_figures.FIGURES,
    "typos": typo_figures.FIGURES | _COMMON,
    "explain": explain_figures.FIGURES,
    "direction": direction_figures.FIGURES,
    "replies": reply_figures.FIGURES,
}


def catalogue(study: str) -> dict[str, Figure]:
    """Return a task's figures by name."""
    return _OWN.get(study, _SHARED)


def draw(
    figure: Figure, tables: Tables, settings: dict[str, Any], off: Collection[str] | None = None
) -> list[Chart]:
    """A figure's panels, or none if the run lacks its tables."""
    if not all(name in tables for name in figure.tables):
        return []
    drawn = figure.draw(FigureData(tables, settings, off))
    return list(drawn.values()) if isinstance(drawn, dict) else [drawn]


def whole(panels: list[Chart]) -> Chart:
    return panels[0] if len(panels) == 1 else alt.vconcat(*panels).resolve_scale(color="independent")


def figures(run: Run) -> dict[str, Chart]:
    """All of a run's figures, as Altair charts by name."""
    settings = run.record["settings"]
    drawn = {name: draw(figure, run, settings) for name, figure in catalogue(run.study).items()}
    return {name: whole(panels) for name, panels in drawn.items() if panels}


def captions(run: Run) -> dict[str, str]:
    """For each of a run's figures, a caption that needs no page around it."""
    record, made = run.record, {}
    chosen, model = from_record(record), record["model"]
    settings = chosen.as_json()
    for name, figure in catalogue(run.study).items():
        if not all(table in run for table in figure.tables):
            continue
        parts = [figure.about]
        if shows_nothing(run, settings) and name != "named_set":
            parts.append(
                "These pairs do not contrast for this model, so no unit here is shown to do the task."
            )
        if figure.ablates:
            named = name.startswith("neuron") and bool(settings.get("neurons_at"))
            change = chosen.set_change if name == "named_set" else chosen.change(named=named)
            unit = "A scaled unit" if change.action == "scale" else "An ablated unit"
            done = f"The change is {change_in_words(change)}."
            parts.append(
                done if change.directions or change.elsewhere else f"{unit} is {chosen.change_words(change)}."
            )
        elif chosen.metric_name and "effect" in run[figure.tables[0]]:
            parts.append(_metric_words(run, settings))
        parts.append(f"The model is {model['name']}, in {model['precision']}.")
        if figure.paper:
            parts.append(f"After {figure.after} of {figure.paper.full}")
        made[name] = " ".join(parts)
    return made


def _metric_words(run: Run, settings: dict[str, Any]) -> str:
    metric = shown_metric(run, settings)
    patched = (
        "the prompt's value goes into the counterfactual"
        if settings["reverse"]
        else "the counterfactual's value goes into the prompt"
    )
    offset = " A raw logit has an arbitrary offset, so its percentages do not compare across models."
    return (
        f"Here {patched}, and an effect is {metric.effect_words}.{offset if metric.name == 'logit' else ''}"
    )
