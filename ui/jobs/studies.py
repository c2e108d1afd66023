"""A study that runs in the background, here or on Ray."""

import itertools
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.core.data import builtin
from lesion.core.errors import LesionError
from lesion.core.model.spec import ModelSpec
from lesion.core.runs.files import FORMAT, write_json
from lesion.core.runs.run import Tables
from lesion.core.runs.upgrade import RULES
from lesion.core.stages.settings import Settings
from lesion.ui.jobs.job import Job
from lesion.ui.jobs.models import Models


@dataclass(frozen=True)
class Request:
    """A study with given settings on a given model."""

    settings: Settings
    spec: ModelSpec

    def __str__(self) -> str:
        return f"{task_title(self.settings)} on {Path(self.spec.name).name}"


def task_title(settings: Settings) -> str:
    task = builtin.TASKS.get(getattr(settings, "task", ""))
    return task.title if task else settings.study.capitalize()


class StudyJob(Job):
    _one_at_a_time = threading.Lock()
    _numbers = itertools.count()

    def __init__(
        self, request: Request, stages: list[str], models: Models, workers: int | None, ray: str | None
    ) -> None:
        super().__init__()
        self.request, self.stages, self.number = request, stages, next(self._numbers)
        self._models, self._workers, self._ray = models, workers, ray
        self.step, self.label, self.fraction = "", "Starting", 0.0
        self.tables: dict[str, pd.DataFrame] = {}  # of the stage in progress, over its samples so far
        self.version = 0  # rises whenever there is something new to draw
        self._next_partial = 0.0

    def stage(self, name: str, number: int, total: int) -> None:
        self.step, self._next_partial = f"Stage {number + 1} of {total}, {name}", 0.0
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
                self._work_elsewhere()
            else:
                self.advance("Importing PyTorch", 0, 0)
                self._models.import_torch()
                from lesion.core.requests.execute import run_study

                run_study(
                    self.request.settings,
                    self.request.spec,
                    self.stages,
                    progress=self,
                    load=self._models.load,
                )
        finally:
            self.tables = {}
            self._one_at_a_time.release()

    def _work_elsewhere(self) -> None:
        """Ray takes over its process's signals, so the command line runs it, and we follow its progress."""
        settings = self.request.settings
        record: dict[str, Any] = {"format": FORMAT, "study": settings.study, "settings": settings.as_json()}
        options = {"device": self.request.spec.device, "workers": self._workers, "ray": self._ray}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "run.json"
            write_json(
                path,
                record
                | {"model": asdict(self.request.spec), "stages": self.stages, "methods": {"rules": RULES}},
            )
            command = [sys.executable, "-m", "lesion.core.cli", "rerun", str(path)]
            command += [f"--{name}={value}" for name, value in options.items() if value]
            with subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            ) as child:
                threading.Thread(target=self._stop_on_cancel, args=(child,), daemon=True).start()
                printed = [self._follow(line) for line in child.stderr or ()]
        self.checkpoint()
        if child.returncode:
            _, found, message = "".join(printed).rpartition("lesion: ")
            raise LesionError(
                message.strip()
                if found
                else f"The workers stopped: {''.join(printed[-1:]).strip()}. Run again."
            )

    def _stop_on_cancel(self, child: subprocess.Popen[str]) -> None:
        while child.poll() is None:
            if self.cancelled.wait(0.3):
                child.terminate()
                return

    def _follow(self, line: str) -> str:
        if found := re.fullmatch(r"\[(\d+)/(\d+) (\w+)\] (.*): (\d+)/(\d+)\n", line):
            if not self.step.endswith(found[3]):
                self.stage(found[3], int(found[1]) - 1, int(found[2]))
            self.label, self.fraction = f"{found[4]}: {found[5]} of {found[6]}", int(found[5]) / int(found[6])
        return line
