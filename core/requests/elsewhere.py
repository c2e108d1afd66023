"""Running a request in a process of its own, which Ray needs because it takes over its process's signals.

The child reports each call of its `Progress`, and then how it ended, as a pickled value on a pipe.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from lesion.core.errors import LesionError
from lesion.core.requests.request import Request
from lesion.core.stages.progress import Progress

_DIED = (
    "The workers stopped unexpectedly, and the terminal has the details. Run again: finished work is kept."
)


def _receive(pipe: IO[bytes], reports: "queue.SimpleQueue[tuple[Any, ...]]") -> None:
    with suppress(EOFError, pickle.UnpicklingError, ValueError):  # the child has gone
        while True:
            reports.put(pickle.load(pipe))
    reports.put(("ended", _DIED))


def run_elsewhere(request: Request, progress: Progress, workers: int | None, ray: str | None) -> None:
    """Return when the request's run is in the store. If `progress` raises, the child is stopped."""
    reports: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    with subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdin and child.stdout
        threading.Thread(target=_receive, args=(child.stdout, reports), daemon=True).start()
        try:
            pickle.dump((request, workers, ray), child.stdin)
            child.stdin.close()
            while True:
                progress.checkpoint()
                with suppress(queue.Empty):
                    match reports.get(timeout=0.3):
                        case "stage", name, number, total:
                            progress.stage(name, number, total)
                        case "advance", label, done, total:
                            progress.advance(label, done, total)
                        case "ended", None:
                            return
                        case "ended", message:
                            raise LesionError(message)
        finally:
            child.terminate()


class _Reporting(Progress):
    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not get into the pipe

    def report(self, *values: Any) -> None:
        pickle.dump(values, self._pipe)
        self._pipe.flush()

    def stage(self, name: str, number: int, total: int) -> None:
        self.report("stage", name, number, total)

    def advance(self, label: str, done: int, total: int) -> None:
        self.report("advance", label, done, total)


def _serve() -> None:
    progress, (request, workers, ray) = _Reporting(), pickle.load(sys.stdin.buffer)
    from lesion.core.requests.execute import run_study

    try:
        run_study(request.settings, request.spec, request.stages, progress=progress, workers=workers, ray=ray)
    except LesionError as error:
        progress.report("ended", str(error))
    else:
        progress.report("ended", None)


if __name__ == "__main__":
    _serve()
