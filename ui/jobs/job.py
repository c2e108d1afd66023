"""Work in background threads, which outlives reruns and changes of page. Nothing here draws."""

import atexit
import logging
import os
import sys
import threading
import time
from weakref import WeakKeyDictionary

from streamlit import runtime

from lesion.core.engine.lock import interruptible
from lesion.core.errors import Cancelled, LesionError, first_line
from lesion.core.stages.progress import Progress

_THREADS: WeakKeyDictionary["Job", threading.Thread] = WeakKeyDictionary()


class Job(Progress):
    """Runs `work` in a thread. A cancelled job stops at its next batch."""

    def __init__(self) -> None:
        self.error: str | None = None
        self.cancelled, self.finished = threading.Event(), threading.Event()

    def work(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        thread = threading.Thread(target=self._run, name="lesion-job", daemon=True)
        _THREADS[self] = thread
        thread.start()

    @property
    def active(self) -> bool:
        return not self.finished.is_set()

    def checkpoint(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def _run(self) -> None:
        try:
            with interruptible(self.checkpoint):
                self.work()
        except Cancelled:
            pass
        except LesionError as error:
            self.error = str(error)
        except Exception as error:
            logging.getLogger(__name__).exception("A job failed")
            self.error = (
                f"Lesion met an error that it did not expect ({first_line(error)}). The terminal has the "
                "details."
            )
        finally:
            self.finished.set()


def stop_all(patience: float) -> bool:
    """Cancel every job, and wait this many seconds for them. True if all have ended."""
    running, deadline = list(_THREADS.items()), time.monotonic() + patience
    for job, _ in running:
        job.cancelled.set()
    for _, thread in running:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for _, thread in running)


@atexit.register
def _leave() -> None:
    """Python aborts if it shuts down around a thread that is inside torch.

    A job that cannot stop soon, such as a download, is left behind by ending the process at once. Every write
    to the store is atomic, so nothing is damaged.
    """
    if not stop_all(5) and runtime.exists():
        sys.stdout.flush()
        os._exit(0)
