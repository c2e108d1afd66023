"""Every stage on a model's own device, against the same stage on the CPU.

Both compute each shard from the same arguments, and the study goes on with the CPU's result. So two units that
are nearly tied cannot send the two devices different ways, and every single number can be held to the limit.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lesion.core.data.templates import builtin
from lesion.core.engine.model import Model
from lesion.core.errors import LesionError, first_line
from lesion.core.loading import loading
from lesion.core.requests import inputs
from lesion.core.runs.runner import GPU_SHARDS, LocalPool, Pending, Routine, Runner
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.stages.settings import Settings
from lesion.core.stages.study import Study
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.core.tasks.registry import TASKS, all_stages
from lesion.core.tasks.typos.settings import TypoSettings

#: The largest error of any number, as a share of the largest value in its array.
TOLERANCE = 0.01
#: An array whose values are all below this is judged as if one were this large.
_SMALLEST_SCALE = 1e-3


class Agreement(NamedTuple):
    """`error` is `None` for a stage that has nothing to work on with this model."""

    stage: str
    error: float | None
    #: Which result has that error, or why the stage did not run.
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.error is None or self.error <= TOLERANCE

    def __str__(self) -> str:
        if self.error is None:
            return f"not run {self.stage}: {self.detail}"
        line = f"{self.stage} (largest error {self.error:.1e}, limit {TOLERANCE:g})"
        return f"ok     {line}" if self.passed else f"FAILED {line}: {self.detail}"


def small_studies() -> list[Settings]:
    patching: dict[str, Any] = {
        "draws": 1,
        "top": 3,
        "units": "0.1,m1",
        "receiver_samples": 2,
        "total_samples": 2,
    }
    patching |= {"edge_steps": 4, "edge_samples": 4, "edge_seeds": 1, "drop_unequal": True}
    pairs = builtin.find("capitals").rows(16)  # enough for each half to have a pair of equal lengths
    return [
        inputs.pair_settings(pairs, "quick", None, hold_out=True, **patching),
        ArithmeticSettings(samples=8, side_samples=2, **patching),
        TypoSettings(samples=12, draws=1, curve=(0, 2), many=2, role_units=1, units="0.1,m1"),
    ]


def _error(ours: np.ndarray | None, theirs: np.ndarray) -> float:
    """Return how far a device's array is from the CPU's. It is infinite if that is missing, misshapen or NaN."""
    if ours is None or ours.shape != theirs.shape or not np.isfinite(ours).all():
        return np.inf
    ours, theirs = ours.astype(float), theirs.astype(float)
    return float(np.abs(ours - theirs).max(initial=0) / np.abs(theirs).max(initial=_SMALLEST_SCALE))


class _Both:
    """A pool that computes each shard with both models, notes their difference, and returns the reference's."""

    def __init__(self, model: Model, reference: Model) -> None:
        self.lookahead = 1 if model.info.device == "cpu" else GPU_SHARDS
        self._ours, self._theirs = LocalPool(lambda: model, self.lookahead), LocalPool(lambda: reference)
        #: Each array's error, with words for it.
        self.errors: list[tuple[float, str]] = []

    def submit(self, routine: Routine, arguments: dict[str, Any]) -> Pending:
        ours, theirs = (pool.submit(routine, arguments) for pool in (self._ours, self._theirs))

        def compare() -> tuple[Arrays, int]:
            expected, worker = theirs()
            try:
                found, _ = ours()
            except (LesionError, RuntimeError) as error:
                self.errors.append((np.inf, f"{routine.__name__} failed. {first_line(error)}"))
            else:
                self.errors += [
                    (_error(found.get(name), values), f"the array {name!r} of {routine.__name__} differs")
                    for name, values in expected.items()
                ]
            return expected, worker

        return compare


def compared(model: Model, reference: Model, settings: Settings) -> Iterator[Agreement]:
    """Yield how well each stage agrees with the CPU. A shard that several stages share counts for the first."""
    kind, pool, stages = TASKS[settings.study], _Both(model, reference), all_stages(settings)
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(reference.info, pool, Store(folder), set())
        study = Study(kind, settings, lambda helper: runner, Progress())
        for stage in stages:
            name, refusal = f"{settings.study} {stage}", ""
            pool.errors.clear()
            try:
                kind.stages[stage].check(study)
                kind.stages[stage].compute(study)
            except LesionError as error:
                refusal = str(error)
            found = Agreement(name, *max(pool.errors, default=(0.0, "")))
            yield Agreement(name, None, refusal) if refusal and found.passed else found
            if refusal and stage == stages[0]:
                return


def against_cpu(model: Model) -> Iterator[Agreement]:
    """The model must fit in this machine's RAM as well."""
    reference = loading.load(replace(model.info, device="cpu"))
    for settings in small_studies():
        yield from compared(model, reference, settings)
