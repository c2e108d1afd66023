"""The button that saves the changed model. It writes only the change that is on screen, or offers the nearest."""

from collections.abc import Mapping
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import streamlit as st

from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.directions import Steering
from lesion.core.model.spec import ModelSpec
from lesion.core.runs import directions
from lesion.core.runs.store import Store
from lesion.core.stages.sentences import change_in_words
from lesion.core.stages.settings import FRAMING
from lesion.core.tasks.registry import TASKS
from lesion.ui import work
from lesion.ui.jobs.job import Job
from lesion.ui.jobs.models import Models
from lesion.ui.state import choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, text

if TYPE_CHECKING:
    from lesion.core.export.holding import Holding
    from lesion.core.interface.saving import SavedModel
    from lesion.core.model.info import ModelInfo

_VECTOR = "direction.gguf"


class _Plan(NamedTuple):
    info: "ModelInfo"
    #: The change that is on screen, with the vectors of its directions.
    change: Change
    held: "Holding"


def _plan(models: Models, store: Store, spec: ModelSpec, change: Change) -> _Plan:
    """Find out what this model's weights hold of a change. That needs its configuration, and none of its weights."""
    models.import_torch()
    from lesion.core.export import checkpoint, holding, weights
    from lesion.core.loading import loading

    info = model.info if (model := models.held(spec)) else loading.describe(spec)
    checkpoint.source_of(info)
    found = change.with_directions(partial(directions.find, store, info.identity))
    found.require_in(info.shape)
    found.require_consistent()
    return _Plan(info, found, holding.holding(weights.Layout(info), found))


class SavingJob(Job):
    def __init__(self, spec: ModelSpec, change: Change, folder: Path, settings: Mapping[str, Any]) -> None:
        """Of the sidebar's `settings`, it uses those of a chat, and the texts for side effects."""
        super().__init__()
        self.spec, self.change, self.folder, self._settings = spec, change, folder, settings
        self._models, self._store = resources.models(), resources.store()
        #: The run that is shown. The card quotes it if it tested this very change.
        self._shown_run = resources.run_by_id(session.view().run or session.view().data)
        self.step = "Starting"
        self.saved: SavedModel | None = None

    def _tell(self, step: str) -> None:
        self.checkpoint()
        self.step = step

    def _load(self) -> Any:
        self._tell("Loading the model")
        return self._models.get(self.spec)

    def work(self) -> None:
        # The plan is made again, since the model's files or a direction may have changed while it was on screen.
        plan = _plan(self._models, self._store, self.spec, self.change)
        from lesion.core.interface.saving import save_change

        self.saved = save_change(
            self.folder,
            plan.info,
            self._load,
            plan.change,
            self._store,
            run=self._shown_run,
            framing={name: value for name, value in self._settings.items() if name in FRAMING},
            side_text=self._settings.get("side_text", ""),
            related=self._settings.get("related", ""),
            tell=self._tell,
        )


def _outcome(job: SavingJob) -> None:
    if job.active:
        st.caption(text.plain(f"{job.step.rstrip('.')}…"))
    elif job.error:
        st.error(text.said(job.error))
    elif job.saved:
        st.success(text.plain(f"Saved to {job.folder}."))
        st.caption("This code loads it with plain transformers:")
        st.code(job.saved.code, language=None, height=160)
        st.caption(text.said(job.saved.report))


def _control_vector(plan: _Plan, steering: Steering) -> None:
    run = directions.run_of(resources.store(), steering.name, plan.info.identity, steering.digest)
    make = next(stage.files[_VECTOR] for stage in TASKS[run.study].steps if _VECTOR in stage.files)
    st.caption(
        text.plain(
            f"llama.cpp can add {steering} to the unchanged model. Give it this control vector, with a scale of "
            f"{steering.strength:g}."
        )
    )
    label, key = f"Download {_VECTOR}", f"vector-{steering.name}"
    st.download_button(
        label, partial(make, run), _VECTOR, key=key, on_click="ignore", icon=":material/download:"
    )


def _offer_nearest(held: "Holding") -> None:
    st.warning(text.plain(held.refusal))
    if not held.nearest.does_nothing:
        st.caption(
            text.plain(
                f"The nearest change that they can hold is {change_in_words(held.nearest)}. Switch to it, see in the "
                "panel whether it does what you want, and then save it here."
            )
        )
        controls.button("Switch to that change", lambda view: view.with_change(held.nearest), type="primary")


def _free_folder(name: str) -> str:
    first = Path.home() / f"{Path(name).name}-changed"
    return str(
        next(path for path in chain([first], (Path(f"{first}-{n}") for n in count(2))) if not path.exists())
    )


def _offer_writing(plan: _Plan, spec: ModelSpec, change: Change, job: SavingJob | None) -> None:
    tab, identity = session.session(), plan.info.identity
    said = (
        f"This writes {Path(identity.name).name} as a transformers checkpoint. The change is "
        f"{change_in_words(plan.change)}."
    )
    if identity.precision != "float32":
        said += (
            f" It goes into the original weights, and not into the {identity.precision} copy that the panel measures, "
            "so a reply can differ from the one that you see here."
        )
    st.caption(text.plain(said))

    def keep(view: View, name: Any) -> View:
        tab.folder = name
        return view

    folder = tab.folder or (str(job.folder) if job else _free_folder(identity.name))
    controls.text("A new folder, on the machine that runs Lesion", "folder", folder, keep)
    form = choices.form_of(session.view())
    settings = {name: form.value(choices.shown().settings, name) for name in form.options}

    def start() -> None:
        if "saving" in tab.work and tab.work["saving"].active:
            raise LesionError("A model is being saved. Wait until that is done.")
        tab.work["saving"] = SavingJob(spec, change, Path(tab.folder or folder).expanduser(), settings)
        tab.work["saving"].start()

    label, busy = f"Write it ({work.loading_cost(identity.name)})", bool(job and job.active)
    controls.button(label, session.doing(start), type="primary", disabled=busy)
    if job:
        _outcome(job)


def button(change: Change) -> None:
    tab, spec = session.session(), choices.live_spec(session.view())
    last: SavingJob | None = tab.work.get("saving")
    if last and last.active:
        tab.watch_job(last, lambda: last.step)
    popover = st.popover(
        "Save the model", type="tertiary", icon=":material/save:", key="save-model", on_change="rerun"
    )
    if not popover.open:  # so that a click on a unit does not pay for the plan
        return
    with popover, st.container(width=420):
        planning = work.run_in_background(
            "holding",
            spec,
            change,
            partial(_plan, resources.models(), resources.store(), spec, change),
            patience=0.5,
        )
        job = last if last and (last.spec, last.change) == (spec, change) else None
        if last and last.active and not job:
            st.caption(text.plain(f"An earlier change is still being written to {last.folder}."))
        if planning.error:
            work.failed(planning, "holding")
        elif (plan := planning.value) is None:
            st.caption("Finding out whether weights can hold this change…")
        elif change.does_nothing:
            st.caption("This changes nothing, so there is nothing to save.")
        else:
            if plan.held.obstacles:
                _offer_nearest(plan.held)
            else:
                _offer_writing(plan, spec, change, job)
            for steering in plan.change.added:
                if not steering.direction.imported:
                    with text.explained():
                        _control_vector(plan, steering)
