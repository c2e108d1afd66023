"""A run's heads and neurons, strongest first, by its own study's measure."""

from lesion.core.model.units import Kind, Unit
from lesion.core.runs.run import Run
from lesion.core.stats.intervals import largest
from lesion.core.tasks.registry import TASKS


def top_units(run: Run, kind: Kind, count: int) -> list[Unit]:
    if not count or f"{kind}s" not in run:
        return []
    table = run[f"{kind}s"]
    rows = table.iloc[largest(TASKS[run.study].strength(run, kind).fillna(0).to_numpy(), count)]
    return [
        Unit(kind, int(layer), int(number)) for layer, number in zip(rows["layer"], rows[kind], strict=True)
    ]
