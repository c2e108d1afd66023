"""Taking turns on one model."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CHECKPOINT: ContextVar[Callable[[], None]] = ContextVar("checkpoint", default=lambda: None)


@contextmanager
def interruptible(checkpoint: Callable[[], None]) -> Iterator[None]:
    """Call `checkpoint` before each of this thread's turns, so that it can stop the work by raising."""
    token = _CHECKPOINT.set(checkpoint)
    try:
        yield
    finally:
        _CHECKPOINT.reset(token)


class TurnLock:
    """A re-entrant lock that serves urgent callers first, and the others in order of arrival.

    With a plain lock, a job that releases and at once acquires again can starve a waiting toggle.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[tuple[bool, int]] = []
        self._tickets = itertools.count()
        self._owner: int | None = None

    @contextmanager
    def locked(self, urgent: bool = False) -> Iterator[None]:
        if self._owner == threading.get_ident():
            yield
            return
        _CHECKPOINT.get()()
        self._acquire(urgent)
        try:
            yield
        finally:
            with self._changed:
                self._owner = None
                self._changed.notify_all()

    def _acquire(self, urgent: bool) -> None:
        with self._changed:
            ticket = (not urgent, next(self._tickets))
            heapq.heappush(self._waiting, ticket)
            try:
                self._changed.wait_for(lambda: self._owner is None and self._waiting[0] == ticket)
                self._owner = threading.get_ident()
            finally:
                self._waiting.remove(ticket)
                heapq.heapify(self._waiting)
                self._changed.notify_all()
