"""Work for the screen, done behind it: the script never waits for a model, and the page asks again."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import streamlit as st

from lesion.core.model.names import was_replaced
from lesion.core.model.sizes import on_disk
from lesion.core.model.spec import GB, Identity, ModelSpec
from lesion.core.runs.run import Run
from lesion.ui import readying
from lesion.ui.jobs.job import Job
from lesion.ui.state import resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import said


class Work(Job):
    """`value` is the function's result or, if it yields, the latest thing that it gave."""

    def __init__(self, key: object, function: Callable[[], Any], after: "Work | None", pace: float) -> None:
        super().__init__()
        self.key, self._function, self._after, self._pace = key, function, after, pace
        self.value: Any = None
        self.version = 0  # rises when a value is worth drawing
        self.begun = threading.Event()  # set by its first value, or by its end
        self.identity: Identity | None = None  # of the weights that it is computed with, once they are loaded

    def work(self) -> None:
        try:
            while self._after and not self._after.finished.wait(0.02):
                self.checkpoint()
            self._after = None
            result, drawn = self._function(), -math.inf
            for self.value in result if isinstance(result, Iterator) else [result]:
                if time.monotonic() - drawn >= self._pace:
                    self.version, drawn = self.version + 1, time.monotonic()
                self.begun.set()
                self.checkpoint()
        finally:
            self.begun.set()


def run_in_background(
    purpose: str,
    spec: ModelSpec,
    key: object,
    function: Callable[[], Any],
    after: str = "",
    patience: float = 0,
    pace: float = 0,
) -> Work:
    """This tab's work for a purpose. A new key cancels the old work.

    It starts once the work for the purpose `after` has ended. New work gets `patience` seconds for its first value,
    which then needs no drawing of its own. Later ones are drawn at most every `pace` seconds, since that holds it up.
    """
    tab, models = session.session(), resources.models()
    job: Work | None = tab.work.get(purpose)
    if job is None or job.key != (spec, key) or (job.identity and was_replaced(job.identity)):
        drop(purpose)
        readying.give_way(tab)
        job = tab.work[purpose] = Work((spec, key), function, tab.work.get(after), pace)
        job.start()
        if patience and models.held(spec) and job.begun.wait(patience):
            job.finished.wait(0.005)  # work of one value ends at once
    if job.identity is None and (held := models.held(spec)):
        job.identity = held.info.identity
    if job.active:
        tab.watch_job(job, lambda: (job.version, models.held(spec) is None))
    return job


def drop(*purposes: str) -> None:
    for purpose in purposes:
        if job := session.session().work.pop(purpose, None):
            job.cancelled.set()


def doing(spec: ModelSpec, otherwise: str) -> str:
    """Return what unfinished work is waiting for: the download, the loading, or else its own computing."""
    if resources.models().held(spec):
        return f"{otherwise}…"
    return "Downloading the model…" if download(spec.name, spec.revision) else "Loading the model…"


def model_words(spec: ModelSpec) -> str:
    """Return the model that is measured, with the precision that it was loaded in."""
    precision = _precision(spec)
    return Path(spec.name).name + ("" if precision == "auto" else f" in {precision}")


def _precision(spec: ModelSpec) -> str:
    held = resources.models().held(spec)
    return held.info.identity.precision if held else spec.precision


def beside(run: Run, spec: ModelSpec) -> str:
    """Return a sentence for what is computed in another precision than the run beside it, and else nothing."""
    made = run.record["model"]["precision"]
    if _precision(spec) in (made, "auto"):
        return ""
    return f"This is computed in {_precision(spec)}, as the sidebar says. The stored results are in {made}."


def result(purpose: str, spec: ModelSpec, key: object, function: Callable[[Any], Any]) -> Any:
    """`function` of the model, or `None` and a line that says why not yet."""
    models = resources.models()
    job = run_in_background(purpose, spec, key, lambda: function(models.get(spec)), "accuracy", 0.1)
    active = job.active
    if job.error:
        failed(job, purpose)
        return None
    if (value := job.value) is None and active:
        st.caption(doing(spec, "Computing"))
    return value


def failed(job: Work, *purposes: str) -> None:
    """The job's error, and a button that forgets the work for these purposes."""
    st.error(said(job.error or ""))
    controls.button("Try again", session.doing(lambda: drop(*purposes)), key=f"again-{purposes[0]}")


def download(name: str, revision: str | None = None) -> str:
    """What must be downloaded first, such as "0.7 GB"; empty if nothing."""
    size = resources.size(name)
    if isinstance(size, str) or on_disk(name, revision):
        return ""
    return f"{size.download / GB:.1f} GB" if size else "the model"


def loading_cost(name: str, revision: str | None = None) -> str:
    """Return the words that a button which loads this model has in brackets."""
    return f"downloads {size}" if (size := download(name, revision)) else "no download"


def agreeing(name: str) -> session.Event:
    """The event of a button that says that it loads this model."""
    tab = session.session()

    def agree(view: View) -> View:
        tab.agreed.add(name)
        tab.redraw = True
        return view

    return agree


def allowed(spec: ModelSpec) -> bool:
    """Return whether the model may be loaded now.

    One that fits is loaded while the user reads. A click on a unit loads any that is on disk, and a download needs a
    button.
    """
    tab, models = session.session(), resources.models()
    if isinstance(resources.size(spec.name), str):
        return False
    loaded = models.held(spec) is not None or models.coming == spec
    may = loaded or spec.name in tab.agreed or (tab.acted and not download(spec.name, spec.revision))
    tab.asks_to_load |= not may
    return may


def may_load(spec: ModelSpec, label: str = "Load the model", key: str = "load") -> bool:
    """Whether the model may be used. If not, a button that asks, or the reason why it cannot be."""
    if allowed(spec):
        return True
    if isinstance(problem := resources.size(spec.name), str):
        st.error(said(problem))
    else:
        controls.button(
            f"{label} ({loading_cost(spec.name, spec.revision)})",
            agreeing(spec.name),
            type="primary",
            key=key,
        )
    return False
