"""Every stage on a model's own device, against the same stage on the CPU."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lesion.core.data import builtin
from lesion.core.errors import LesionError
from lesion.core.model import loading
from lesion.core.model.model import Model
from lesion.core.runs.run import stage_tables
from lesion.core.runs.store import Store
from lesion.core.studies import inputs
from lesion.core.studies.execute import run_study
from lesion.core.studies.registry import all_stages
from lesion.core.studies.settings import ArithmeticSettings, Settings, TypoSettings

#: The largest median error of a table's column, as a share of its largest value. The median lets a near tie
#: fall the other way, which changes a few rows by much.
TOLERANCE = 0.01


class Agreement(NamedTuple):
    """`error` is `None` for a stage that has nothing to work on with this model."""

    stage: str
    error: float | None

    @property
    def passed(self) -> bool:
        return self.error is None or self.error <= TOLERANCE

    def __str__(self) -> str:
        if self.error is None:
            return f"not run {self.stage}"
        return f"{'ok    ' if self.passed else 'FAILED'} {self.stage} (error {self.error:.1e}, limit {TOLERANCE:g})"


def small_studies() -> list[Settings]:
    patching: dict[str, Any] = {
        "draws": 1,
        "top": 3,
        "units": "0.1,m1",
        "receiver_samples": 2,
        "total_samples": 2,
    }
    patching |= {"edge_steps": 4, "edge_samples": 4, "edge_seeds": 1, "drop_unequal": True}
    pairs = builtin.find("capitals").rows(8)
    return [
        inputs.pair_settings(pairs, "quick", None, hold_out=True, **patching),
        ArithmeticSettings(samples=8, side_samples=2, **patching),
        TypoSettings(samples=12, draws=1, curve=(0, 2), many=2, role_units=1, units="0.1,m1"),
    ]


def _error(ours: pd.DataFrame, theirs: pd.DataFrame) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    ours, theirs = ours.select_dtypes("number"), theirs.select_dtypes("number")
    return float(((ours - theirs).abs().median() / theirs.abs().max().clip(lower=1e-3)).fillna(0).max())


def compared(model: Model, reference: Model, settings: Settings) -> Iterator[Agreement]:
    """Each has a store of its own, or the second would be served the first's shards."""
    stages = all_stages(settings)
    with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as there:
        for stage in stages:
            name = f"{settings.study} {stage}"
            try:
                theirs = run_study(settings, reference, [stage], store=Store(there))
            except LesionError as error:
                yield Agreement(f"{name}: {error}", None)
                if stage == stages[0]:
                    return
                continue
            ours = run_study(settings, model, [stage], store=Store(here))
            errors = [
                _error(ours[t], theirs[t]) if t in ours else np.inf for t in stage_tables(theirs)[stage]
            ]
            yield Agreement(name, max(errors, default=None))


def against_cpu(model: Model) -> Iterator[Agreement]:
    """The model must fit in this machine's RAM as well."""
    reference = loading.load(replace(model.card, device="cpu"))
    for settings in small_studies():
        yield from compared(model, reference, settings)
