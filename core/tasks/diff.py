"""The paired difference of two runs on the same samples, unit by unit."""

from typing import Any

import numpy as np
import pandas as pd

from lesion.core.errors import LesionError, keyword, listed_in_words
from lesion.core.methods.effects import unit_columns
from lesion.core.methods.metrics import Scale, metric_of
from lesion.core.model.units import Kind, Shape
from lesion.core.runs.run import Run, shape_of
from lesion.core.stages.sentences import counted, unit_names
from lesion.core.stages.task import Statistic, UnitMap
from lesion.core.stats.intervals import Arrays, jackknife
from lesion.core.tasks.registry import TASKS, from_record


def _texts(run: Run, unit_map: UnitMap) -> list[list[str]]:
    return run["samples"].query("role == 'identify'")[list(unit_map.texts)].to_numpy().tolist()


def _map_of(run: Run) -> UnitMap:
    unit_map = TASKS[run.study].unit_map
    if unit_map is None or "heads" not in run or run.record["settings"].get("receiver"):
        raise LesionError(
            f"The run {run.id} has no map of all heads. Run its patch or deltas stage, with no receiver."
        )
    return unit_map


def _require_paired(first: Run, second: Run) -> Shape:
    unit_map, other_map = _map_of(first), _map_of(second)
    shapes = [shape_of(run) for run in (first, second)]
    if len({(shape.layers, shape.heads, shape.neurons) for shape in shapes}) > 1:
        sizes = " and ".join(f"{shape.layers} layers of {shape.heads} heads" for shape in shapes)
        raise LesionError(
            f"The two models have different units: {sizes}. They can only be compared by depth."
        )
    if unit_map is not other_map or _texts(first, unit_map) != _texts(second, unit_map):
        raise LesionError(
            "The two runs measured different samples, so they have no paired difference. Run both on one file, with "
            "one seed and without dropping wrong answers; a run's samples.csv is such a file."
        )
    metrics = [metric_of(run.record["settings"].get("metric", "logit")).words for run in (first, second)]
    if metrics[0] != metrics[1]:
        raise LesionError(
            f"One run measures {metrics[0]}, and the other {metrics[1]}. Run both with one metric."
        )
    return shapes[0]


def _opposed(first: Run, second: Run) -> bool:
    """Whether one run patches in reverse and the other does not, so that their effects have opposite signs."""
    return bool(first.record["settings"].get("reverse")) != bool(second.record["settings"].get("reverse"))


def _shared_scale(first: Run, second: Run) -> Scale:
    """The scale of both runs' effects or, if they are divided by different things, the raw changes."""
    scales = {_map_of(run).scale(run) for run in (first, second)}
    return "raw" if len(scales) > 1 or (scales == {"mean"} and _opposed(first, second)) else scales.pop()


def _value(setting: Any) -> str:
    if isinstance(setting, bool):
        return "on" if setting else "off"
    return "not set" if setting in (None, "") else f"{setting!s:.60}"


def what_differs(first: Run, second: Run) -> str:
    """A sentence that names the model's and the settings' differences between two runs."""

    def choices(run: Run) -> dict[str, Any]:
        settings, model = from_record(run.record), run.record["model"]
        return {
            "model": model["name"],
            "revision": model["revision"][:10],
            "precision": model["precision"],
        } | {name: getattr(settings, name) for name in settings.options()}

    ours, theirs = choices(first), choices(second)
    if ours["model"] != theirs["model"]:  # their revisions then differ as a matter of course
        del ours["revision"]
    apart = [
        f"{keyword(name)} ({_value(ours[name])} and {_value(theirs[name])})"
        for name in ours
        if theirs.get(name, ours[name]) != ours[name]
    ]
    return (
        f"The runs differ in {listed_in_words(apart)}."
        if apart
        else "The runs have the same model and settings."
    )


def diff(first: Run, second: Run) -> pd.DataFrame:
    """`second` less `first`, for every unit that both have, with a jackknife interval where both keep its sums.

    Both are put on one scale, and in the first's direction of patching.
    """
    shape, scale, tables = _require_paired(first, second), _shared_scale(first, second), []
    sign = -1 if _opposed(first, second) else 1
    unit_map = _map_of(first)
    value = unit_map.raw if scale == "raw" else "effect"
    kinds: tuple[Kind, ...] = ("head", "mlp", "neuron")
    for kind in (kind for kind in kinds if f"{kind}s" in first and f"{kind}s" in second):
        one, other = first[f"{kind}s"], second[f"{kind}s"]
        if set(one.get("position", ())) != set(other.get("position", ())):
            continue  # neurons that were ranked at different positions
        table = (
            unit_columns(shape, kind)
            .rename(columns={kind: "index"})
            .reindex(columns=["layer", "index"], fill_value=0)
        )
        table = table.assign(
            first=one[value], second=sign * other[value], difference=sign * other[value] - one[value]
        )
        table = table.assign(
            low=np.nan, high=np.nan, exact=one.get("exact", True) & other.get("exact", True), n=one["n"]
        )
        ours, theirs = unit_map.statistic(first, kind, scale), unit_map.statistic(second, kind, scale)
        if ours and theirs and ours[0] == theirs[0]:
            found = _paired(len(ours[0]), ours[1], theirs[1], sign)
            table = table.assign(low=found["low"], high=found["high"])
        table.insert(0, "kind", kind)
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    table = table.assign(unit=unit_names(table), scale=scale)
    said = [what_differs(first, second)]
    if sign < 0:
        said.append("They patch in opposite directions, so the second's effects are given the opposite sign.")
    if any(unit_map.scale(run) != scale for run in (first, second)):
        said.append("Their effects are shares of different things, so the raw changes are compared.")
    table.attrs["differs"] = " ".join(said)
    return table


def _paired(blocks: int, first: Statistic, second: Statistic, sign: int) -> Arrays:
    return jackknife(blocks, lambda mask: sign * second(mask) - first(mask))


def diff_finding(table: pd.DataFrame) -> str:
    """What differs between the runs of a table that `diff` made, and how many heads differ with it."""
    return f"{table.attrs['differs']} {_heads_apart(table)}"


def _heads_apart(table: pd.DataFrame) -> str:
    heads = table[table["kind"] == "head"]
    tested, on = heads.dropna(subset="low"), counted(heads["n"].iloc[0], "shared sample")
    if tested.empty:
        return (
            f"On their {on}, it cannot be told whether any head differs between the two runs. That takes at least "
            "three independent samples, and runs that an early Lesion made must be made again."
        )
    clear = int(((tested["low"] > 1e-6) | (tested["high"] < -1e-6)).sum())
    untested = (
        f" The other {len(heads) - len(tested):,} have no interval." if len(tested) < len(heads) else ""
    )
    if not clear:
        return f"No head clearly differs between the two runs, on their {on}.{untested}"
    return (
        f"Of {counted(len(tested), 'head')}, {clear:,} {'differs' if clear == 1 else 'differ'} between the two runs by "
        f"more than the 95% interval, on their {on}. Chance alone would give about {len(tested) / 20:.0f}.{untested}"
    )
