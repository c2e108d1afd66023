"""A study that runs in the background, here or on Ray."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from lesion.core.requests.elsewhere import run_elsewhere
from lesion.core.requests.request import Request
from lesion.core.runs.run import Tables
from lesion.core.runs.store import Store
from lesion.ui.jobs.job import Job
from lesion.ui.jobs.models import Models


class StudyJob(Job):
    _one_at_a_time = threading.Lock()
    _numbers = itertools.count()

    def __init__(
        self,
        request: Request,
        stages: list[str],
        models: Models,
        store: Store,
        workers: int | None,
        ray: str | None,
    ) -> None:
        super().__init__()
        self.request, self.stages, self.number = request, stages, next(self._numbers)
        self._models, self._store, self._workers, self._ray = models, store, workers, ray
        self.step, self.label, self.fraction = "", "Starting", 0.0
        self.tables: dict[str, pd.DataFrame] = {}  # of the stage in progress, over its samples so far
        self.version = 0  # rises whenever there is something new to draw
        self._next_partial = 0.0
        self.saw: set[str] = set()  # the ids of the runs that the store had when it ended

    def stage(self, name: str, number: int, total: int) -> None:
        self.step, self._next_partial = f"Step {number + 1} of {total}", 0.0
        if name not in ("patch", "deltas"):  # for those, the first look stays until there is better
            self.tables = {}
        self.version += 1

    def advance(self, label: str, done: int, total: int) -> None:
        self.checkpoint()
        self.label, self.fraction = (
            (f"{label}: {done:,} of {total:,}", done / total) if total else (label, 0.0)
        )

    def partial(self, tables: Callable[[], Tables]) -> None:
        if (began := time.monotonic()) >= self._next_partial:
            self.tables = dict(tables())
            self.version += 1
            self._next_partial = began + max(5, 20 * (time.monotonic() - began))

    def work(self) -> None:
        while not self._one_at_a_time.acquire(timeout=0.2):
            self.advance("Waiting for another run", 0, 0)
        try:
            if self._workers or self._ray:
                run_elsewhere(
                    replace(self.request, stages=tuple(self.stages)),
                    self._store,
                    self,
                    self._workers,
                    self._ray,
                )
            else:
                self.advance("Importing PyTorch", 0, 0)
                self._models.import_torch()
                from lesion.core.requests.execute import run_study

                run_study(
                    self.request.settings,
                    self.request.spec,
                    self.stages,
                    store=self._store,
                    progress=self,
                    load=self._models.load,
                )
        finally:
            self.tables = {}
            self._one_at_a_time.release()
            self.saw = {run.id for run in self._store.runs()}
