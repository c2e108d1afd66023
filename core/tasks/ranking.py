"""A run's heads and neurons, strongest first, by its own study's measure."""

from lesion.core.methods.effects import support
from lesion.core.model.units import Kind, Unit
from lesion.core.runs.run import Run
from lesion.core.stats.intervals import largest


def top_units(run: Run, kind: Kind, count: int) -> list[Unit]:
    if not count or f"{kind}s" not in run:
        return []
    table = run[f"{kind}s"]
    if run.study == "typos":
        strength = table["delta"].abs() if kind == "head" else table["delta"]
    else:
        strength = support(table["effect"], run.record["settings"]["reverse"])
        if kind == "neuron":  # as in the stage, those that were patched and help come before any estimate
            strength = strength + 2 * strength.abs().max() * (table["exact"] & (strength > 0))
    rows = table.iloc[largest(strength.fillna(0).to_numpy(), count)]
    return [
        Unit(kind, int(layer), int(number)) for layer, number in zip(rows["layer"], rows[kind], strict=True)
    ]
