"""The button that saves the changed model, and what came of it."""

from pathlib import Path
from typing import Any

import streamlit as st

from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.spec import ModelSpec
from lesion.core.stages.sentences import change_in_words
from lesion.ui import work
from lesion.ui.jobs.job import Job
from lesion.ui.jobs.models import Models
from lesion.ui.state import choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, text


class SavingJob(Job):
    def __init__(self, models: Models, spec: ModelSpec, change: Change, folder: Path) -> None:
        super().__init__()
        self._models, self._spec, self._change, self.folder = models, spec, change, folder
        self.step, self.report = "Starting", ""

    def _tell(self, step: str) -> None:
        self.checkpoint()
        self.step = step

    def work(self) -> None:
        self._models.import_torch()
        from lesion.core.interface.saving import save_change
        from lesion.core.loading import loading

        model = self._models.held(self._spec) or loading.describe(self._spec)
        self.report = save_change(self.folder, model, self._change, tell=self._tell).report


def _outcome(job: SavingJob) -> None:
    if job.active:
        st.caption(text.plain(f"{job.step}…"))
    elif job.error:
        st.error(text.said(job.error))
    elif job.report:
        st.success(text.plain(f"Saved to {job.folder}."))
        st.caption(text.plain(job.report))


def button(change: Change) -> None:
    tab, spec = session.session(), choices.spec_of(session.view())
    job: SavingJob | None = tab.work.get("saving")
    if job and job.active:
        tab.watch_job(job, lambda: job.step)
    with (
        st.popover("Save the model", type="tertiary", icon=":material/save:", key="save-model"),
        st.container(width=400),
    ):
        said = f"This writes a transformers checkpoint. The change is {change_in_words(change)}."
        st.caption(text.plain(said))

        def keep(view: View, name: Any) -> View:
            tab.folder = name
            return view

        folder = tab.folder or str(Path.home() / f"{Path(spec.name).name}-changed")
        controls.text("A new folder, on the machine that runs Lesion", "folder", folder, keep)

        def start() -> None:
            if "saving" in tab.work and tab.work["saving"].active:
                raise LesionError("A model is being saved. Wait until that is done.")
            typed = Path(tab.folder or folder).expanduser()
            tab.work["saving"] = SavingJob(resources.models(), spec, change, typed)
            tab.work["saving"].start()

        controls.button(f"Write it ({work.loading_cost(spec.name)})", session.doing(start), type="primary")
        if job:
            _outcome(job)
