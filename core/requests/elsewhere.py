"""Running a request in a process of its own, which Ray needs because it takes over its process's signals."""

from concurrent.futures import wait
from typing import Any, ClassVar

import loky
from loky.backend import get_context

from lesion.core.errors import LesionError
from lesion.core.requests.request import Request
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress

_DIED = (
    "The workers stopped unexpectedly, and the terminal has the details. Run again: finished work is kept."
)


class _Reporting(Progress):
    """The child's progress. It puts each call's name and arguments on a queue, which the parent reads."""

    queue: ClassVar[Any]

    @classmethod
    def connect(cls, queue: Any) -> None:
        cls.queue = queue

    def stage(self, name: str, number: int, total: int) -> None:
        self.queue.put(("stage", name, number, total))

    def advance(self, label: str, done: int, total: int) -> None:
        self.queue.put(("advance", label, done, total))

    def say(self, text: str) -> None:
        self.queue.put(("say", text))


def _run(request: Request, store: Store, workers: int | None, ray: str | None) -> None:
    from lesion.core.requests.execute import run_study

    run_study(
        request.settings,
        request.spec,
        request.stages,
        store=store,
        progress=_Reporting(),
        workers=workers,
        ray=ray,
    )


def run_elsewhere(
    request: Request, store: Store, progress: Progress, workers: int | None, ray: str | None
) -> None:
    """Return when the request's run is in the store. If `progress` raises, the child is stopped."""
    reports = get_context().SimpleQueue()
    pool = loky.ProcessPoolExecutor(1, initializer=_Reporting.connect, initargs=(reports,))
    try:
        running, ended = pool.submit(_run, request, store, workers, ray), False
        while not ended:
            ended = bool(wait([running], timeout=0.1).done)
            progress.checkpoint()
            while not reports.empty():
                method, *arguments = reports.get()
                getattr(progress, method)(*arguments)
        running.result()
    except loky.BrokenProcessPool as error:
        raise LesionError(_DIED) from error
    finally:
        pool.shutdown(kill_workers=True)
