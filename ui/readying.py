"""Getting ready for a click while the user reads: PyTorch, the model, and the passes that every change needs."""

import os
import threading

import psutil

from lesion.core.engine.lock import interruptible
from lesion.core.errors import Cancelled
from lesion.core.model.sizes import Size, on_disk
from lesion.core.model.spec import ModelSpec
from lesion.ui.jobs.job import Job
from lesion.ui.jobs.models import Models
from lesion.ui.state import resources, session
from lesion.ui.state.session import Expected, Passes


class _Readying(Job):
    """Nothing reports its errors. The click that needs the model meets them again, and shows them."""

    def __init__(self, models: Models, expected: Expected | None) -> None:
        super().__init__()
        self._models, self._expected = models, expected
        self.overtaken = threading.Event()

    def work(self) -> None:
        self._models.import_torch()
        if self._expected is None:
            return
        try:
            self._models.get(self._expected.spec)
        finally:
            self._models.coming = None
        # It gives way between two steps, since the step that it is in is one that the user's work needs too.
        for _ in self._expected.passes():
            if self.overtaken.is_set():
                return
        # The user's work seldom needs these, so they give way at their next batch.
        with interruptible(self._stop_if_overtaken):
            for _ in self._expected.spare():
                pass

    def _stop_if_overtaken(self) -> None:
        self.checkpoint()
        if self.overtaken.is_set():
            raise Cancelled


def expect(spec: ModelSpec, key: object = None, passes: Passes = tuple, spare: Passes = tuple) -> None:
    """Say which model a click on this page would use, and what it would then wait for."""
    session.session().expected = Expected(spec, key, passes, spare)


def is_due() -> bool:
    tab = session.session()
    return tab.expected is not None and tab.expected != tab.readied


def fits(spec: ModelSpec) -> bool:
    """Return whether a model is on disk, and would take at most a third of the memory and half of what is free."""
    if not isinstance(size := resources.size(spec.name), Size) or not on_disk(spec.name, spec.revision):
        return False
    needed = size.memory("float32" if spec.precision == "auto" else spec.precision)
    return 3 * needed <= resources.room(spec.device).bytes and 2 * needed <= psutil.virtual_memory().available


def _may_load(tab: session.Session, spec: ModelSpec) -> bool:
    """A model that is loaded makes way only for this tab's next choice, and never while a study runs."""
    models = resources.models()
    if os.environ.get("LESION_PRELOAD") == "0" or any(job.active for job in list(resources.jobs().values())):
        return False
    own = tab.readied is not None and models.held(tab.readied.spec) is not None
    return models.held(spec) is not None or models.coming == spec or ((models.is_empty or own) and fits(spec))


def begin(tab: session.Session) -> None:
    """Start on what the page expects. The browser calls for this once it has drawn the page."""
    if (expected := tab.expected) is None or expected == tab.readied:
        return
    models, loads = resources.models(), _may_load(tab, expected.spec)
    at_work = any(job.active for job in tab.work.values())
    give_way(tab)
    tab.readied, tab.readying = expected, _Readying(models, expected if loads and not at_work else None)
    if loads and not at_work and not models.held(expected.spec):
        models.coming = expected.spec
        tab.redraw |= tab.asks_to_load
    tab.readying.start()


def give_way(tab: session.Session) -> None:
    if isinstance(tab.readying, _Readying):
        tab.readying.overtaken.set()
