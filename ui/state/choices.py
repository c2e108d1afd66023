"""What a view asks to be computed, and the events that change that.

A view with a `run` shows that stored run, whose model and settings then stand in the place of its own.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from lesion.core.data.templates import builtin
from lesion.core.errors import LesionError
from lesion.core.model.names import same_model
from lesion.core.model.spec import ModelSpec
from lesion.core.requests.matching import matches
from lesion.core.requests.request import Request
from lesion.core.runs.run import Run, model_of
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.pairs.reading import pair_data
from lesion.core.tasks.registry import TASKS
from lesion.ui.state import fields, resources, session
from lesion.ui.state.fields import Form
from lesion.ui.state.tasks import app_task, holds_out
from lesion.ui.state.view import View


def form_for(study: str, size: str, data: Mapping[str, Any]) -> Form:
    return Form(study, size, data, app_task(study).suited(data))


@lru_cache(maxsize=8)
def _task_data(task: str, count: int, seed: int, hold_out: bool) -> dict[str, Any]:
    return pair_data(builtin.TEMPLATES[task].rows(count, seed, hold_out)) | {"task": task}


def adopting(view: View, run: Run) -> View:
    """Return the view with the model, task and settings that made this run."""
    settings, model = resources.settings_of(run), run.record["model"]
    data, size = fields.data_of(settings), settings.differences()[0]
    view = view.replace(run="", model=model["name"], precision=model["asked_precision"], size=size)
    view = view.replace(revision=model.get("asked_revision") or "")
    if data.get("task") in builtin.TEMPLATES:
        view = view.replace(task=data["task"], count=len(data["rows"]), data="")
    else:
        view = view.replace(task=run.study, data=run.id if data else "")
    usual = form_for(run.study, size, data).usual
    chosen = {name: getattr(settings, name) for name in settings.options()}
    return view.replace(settings={name: value for name, value in chosen.items() if value != usual(name)})


def spelt_out(view: View) -> View:
    """Return the view with the open run, if there is one, replaced by the choices that made that run."""
    run = resources.run_by_id(view.run)
    return view if run is None else adopting(view, run)


def shown() -> View:
    """What the sidebar shows."""
    return spelt_out(session.view())


def study() -> str:
    return shown().study


def spec_of(view: View) -> ModelSpec:
    view = spelt_out(view)
    return ModelSpec(view.model, view.precision, view.device, view.revision or None)


def live_spec(view: View) -> ModelSpec:
    """Return the model on which everything live is computed: the sidebar's, at the very revision of an open run."""
    run = resources.run_by_id(view.run)
    return spec_of(view) if run is None else model_of(run, view.device)


def form_of(view: View) -> Form:
    """The view's study, on a built-in task's rows, a stored run's, or its own."""
    view = spelt_out(view)
    source, data = resources.run_by_id(view.data), {}
    if view.task in builtin.TEMPLATES:
        data = _task_data(
            view.task, view.count, view.settings.get("seed", 0), holds_out(view.count, view.settings)
        )
    elif source is not None and source.study == view.study:
        data = fields.data_of(resources.settings_of(source))
    return form_for(view.study, view.size, data)


def request_of(view: View) -> Request | None:
    """Return what a view asks to be computed, or `None` if it needs the user's pairs and has none."""
    if (run := resources.run_by_id(view.run)) is not None:
        return Request(resources.settings_of(run), model_of(run, view.device))
    form = form_of(view)
    if app_task(form.study).sources and not form.data:
        return None
    return Request(form.settings(view.settings), spec_of(view))


def changing(change: Callable[[View, Any], View]) -> Callable[[View, Any], View]:
    """An event that changes one choice. Of an open run, all the other choices are kept."""
    return lambda view, value: change(spelt_out(view), value)


def set_setting(form: Form, name: str, view: View, value: Any) -> View:
    """Change one setting. Raise, with the reason, if the task cannot have that value beside its other settings."""
    view = spelt_out(view)
    form.check(form.accepted(view.settings) | {name: value})
    return view.with_setting(name, value, form.usual(name))


def explanation_of(view: View) -> Request:
    """Return the explanation that the Playground shows."""
    chosen = spelt_out(view).settings
    shared = Form("explain").accepted(chosen)
    asked: dict[str, Any] = {"answer": view.answer, "versus": view.versus, "token": view.token}
    asked["prefill"] = view.prefill if shared.get("chat") else ""
    return Request(ExplainSettings(prompt=view.text, **asked, **shared), spec_of(view))


def _open_explanation(run: Run, view: View) -> View:
    """Put a stored explanation's model, prompt and settings into the Playground."""
    settings, spec = resources.settings_of(run), Request.of_run(run).spec
    view = (
        spelt_out(view).with_model(spec.name).replace(precision=spec.precision, revision=spec.revision or "")
    )
    for name, option in settings.options().items():
        view = view.with_setting(name, dict(settings)[name], option.default)
    asked = {name: dict(settings)[name] for name in ("answer", "versus", "token", "prefill")}
    return view.asking(text=dict(settings)["prompt"], **asked, show="why", explained=run.id)


def page_of(run: Run) -> str:
    return "Playground" if TASKS[run.study].of_one_prompt else "Find"


def open_run(run: Run, view: View) -> View:
    """Show a stored run. Ablations stay if it is of the same model."""
    if TASKS[run.study].of_one_prompt:
        return _open_explanation(run, view)
    name = run.record["model"]["name"]
    if not same_model(spec_of(view).name, name):
        view = view.without_units()
    return view.without_named_positions().replace(
        run=run.id, sample=0, example=0, word=0, graph="", cut=frozenset()
    )


def mended(view: View) -> tuple[View, list[str]]:
    """The view without what this store or its model lacks, and a sentence on each thing left out."""
    said = []
    for key in ("run", "data", "ranking", "explained"):
        if (run_id := getattr(view, key)) and not _usable(run_id):
            said.append(f"This store has no run {run_id[:60]} that can be read, so {key}= was ignored.")
            view = view.replace(**{key: ""})
    if (run := resources.run_by_id(view.run)) is not None and TASKS[run.study].of_one_prompt:
        view = _open_explanation(run, view.replace(run="")).replace(cuts=view.cuts, unit=view.unit)
    try:
        if view.graph:
            resources.store().graph(view.graph)
    except LesionError:
        said.append("This store does not have the link's imported circuit, so graph= was ignored.")
        view = view.replace(graph="", cut=frozenset(), edges=None)
    if not view.ranking and (view.heads or view.neurons):
        view = view.replace(heads=0, neurons=0)
        said.append(
            "heads= and neurons= were ignored: they count the strongest units of the run in ranking=."
        )
    if shape := resources.shape(spec_of(view)):
        opened = {key: unit for key in ("unit", "head", "neuron") if (unit := getattr(view, key))}
        if lacking := {key: unit for key, unit in opened.items() if not shape.has(unit)}:
            said.append(
                f"This model has no {', '.join(map(str, sorted(set(lacking.values()))))}, which was ignored."
            )
            view = view.replace(**dict.fromkeys(lacking))
    return view, said


def _usable(run_id: str) -> bool:
    run = resources.run_by_id(run_id)
    try:
        return run is not None and resources.settings_of(run) is not None
    except LesionError:
        return False


def on_rows_of(run: Run, view: View) -> View:
    """The run's rows become the view's data, so that a changed setting asks for a new run on them."""
    return spelt_out(view).with_task(run.study).replace(data=run.id)


def follow_started(tab: session.Session) -> None:
    """Put the view on the rows of the run that this tab started, as soon as the store has it."""
    request, view = tab.started, tab.view
    if request is None or view.run or view.data or view.task != request.settings.study:
        tab.started = None
    elif same := [
        run for run in resources.runs() if matches(run, request.settings, request.spec, resources.store())
    ]:
        tab.view, tab.started = on_rows_of(same[0], view), None
