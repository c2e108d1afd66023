"""How the units' Δ is compared between two runs."""

import numpy as np

from lesion.core.methods.metrics import Scale
from lesion.core.model.units import Kind
from lesion.core.runs.run import Run
from lesion.core.stages.task import Statistic, UnitMap


def _statistic(run: Run, kind: Kind, scale: Scale) -> tuple[list[int], Statistic] | None:
    if kind != "head" or "delta_blocks" not in run:
        return None
    table = run["delta_blocks"]
    sums = np.array([list(table[name]) for name in ("clean", "typo", "split")], float)

    def delta(mask: np.ndarray) -> np.ndarray:
        clean, typo, split = sums[:, mask].sum(axis=1) / table["n"][mask].sum()
        return typo - np.maximum(clean, split)

    return list(table["n"]), delta


DELTAS = UnitMap(texts=("word", "definition"), scale=lambda run: "raw", raw="delta", statistic=_statistic)
