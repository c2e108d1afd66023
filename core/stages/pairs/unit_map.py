"""How the units' effects under patching are compared between two runs."""

import numpy as np
import pandas as pd

from lesion.core.methods.effects import shown_metric
from lesion.core.methods.metrics import Scale
from lesion.core.model.units import Kind
from lesion.core.runs import upgrade
from lesion.core.runs.run import Run, shape_of
from lesion.core.stages.block_sums import block_sums
from lesion.core.stages.task import Statistic, UnitMap
from lesion.core.stats.intervals import numbered


def _from_samples(run: Run) -> pd.DataFrame:
    """Return the sums over blocks of a run that stored none."""
    patched, prompts = upgrade.patched_heads(run, shape_of(run).heads)
    return block_sums("head", patched, numbered(prompts))


def _statistic(run: Run, kind: Kind, scale: Scale) -> tuple[list[int], Statistic] | None:
    name = "head_blocks" if kind == "head" else "neuron_blocks"
    if name not in run and not (kind == "head" and "head_samples" in run):
        return None
    table = run[name][run[name]["kind"] == kind] if name in run else _from_samples(run)
    if table.empty:
        return None
    changes = np.array(list(table["change"]), float)
    divisors = (
        table["reference"] - table["other"]
        if scale == "gap"
        else table["reference" if scale == "mean" else "n"]
    )

    def effect(mask: np.ndarray) -> np.ndarray:
        values = np.full(shape_of(run).count(kind), np.nan)
        values[table["units"].iloc[0]] = changes[mask].sum(axis=0) / abs(divisors[mask].sum())
        return values

    return list(table["n"]), effect


EFFECTS = UnitMap(
    texts=("prompt", "counterfactual", "answer"),
    scale=lambda run: shown_metric(run, run.record["settings"]).scale,
    raw="raw",
    statistic=_statistic,
)
