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
from lesion.core.requests.request import Request
from lesion.core.runs.run import Run, model_of
from lesion.core.stages.settings import FRAMING
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.pairs.reading import pair_data
from lesion.core.tasks.registry import TASKS
from lesion.ui.state import fields, own_rows, resources, session
from lesion.ui.state.fields import Form
from lesion.ui.state.tasks import app_task, holds_out
from lesion.ui.state.view import OWN, View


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
    chosen = fields.without_set(settings, {name: getattr(settings, name) for name in settings.options()})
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
    """The view's study, on a built-in task's rows, the user's, a stored run's, or its own."""
    view = spelt_out(view)
    source, data = resources.run_by_id(view.data), {}
    if view.task in builtin.TEMPLATES:
        data = _task_data(
            view.task, view.count, view.settings.get("seed", 0), holds_out(view.count, view.settings)
        )
    elif view.data == OWN and own_rows.SOURCES[view.source].study == view.study:
        data = own_rows.read(view).data
    elif source is not None and source.study == view.study:
        data = fields.data_of(resources.settings_of(source))
    return form_for(view.study, view.size, data)


def request_of(view: View) -> Request | None:
    """Return what a view asks to be computed, or `None` if it needs the user's pairs and has none."""
    if (run := resources.run_by_id(view.run)) is not None:
        return Request(resources.settings_of(run), model_of(run, view.device))
    form = form_of(view)
    if (app_task(form.study).sources or view.data == OWN) and not form.data:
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


def framing_of(view: View) -> dict[str, Any]:
    """Return how the Playground makes a prompt of a text, as the arguments of `Tokens.framed`."""
    form, chosen = Form("explain"), spelt_out(view).settings
    framing = {name: form.value(chosen, name) for name in FRAMING}
    return framing | {"prefill": view.prefill if framing["chat"] else ""}


def following(before: View, view: View) -> View:
    """Return the view without the token and the cuts of the view `before`, if the model now reads other tokens."""

    def reading(view: View) -> object:
        spec = spec_of(view)  # a later token is one of the reply, which the precision can change
        return spec.name, spec.revision, framing_of(view), view.token and spec.precision

    left = (view.token or view.cuts) and (view.token, view.cuts) == (before.token, before.cuts)
    return (
        view.asking()
        if left and view.explained == before.explained and reading(view) != reading(before)
        else view
    )


def page_of(run: Run) -> str:
    """Return the page that shows what a run was made for."""
    if TASKS[run.study].of_one_prompt:
        return "Playground"
    stages = set(run.record["stages"]) - {"samples"}
    if "graph" in stages or stages == {"edges"}:
        return "Circuit"
    return "Test" if "set" in stages else "Find"


def open_run(run: Run, view: View) -> View:
    """Show a stored run. Its set becomes the change. If it has none, the change stays on the same model."""
    if TASKS[run.study].of_one_prompt:
        return _open_explanation(run, view)
    name = run.record["model"]["name"]
    if not same_model(spec_of(view).name, name):
        view = view.without_units()
    view = view.with_task(view.task).replace(run=run.id, data=view.data)
    tested = resources.settings_of(run).set_change
    return view if tested.is_empty else view.with_change(tested)


def mended(view: View) -> tuple[View, list[str]]:
    """The view without what this store or its model lacks, and a sentence on each thing left out."""
    said = []
    named = {key: getattr(view, key) for key in ("run", "data", "ranking", "explained")}
    for run_id in dict.fromkeys(named.values()):
        if run_id not in ("", OWN) and not _usable(run_id):
            said.append(f"This store has no run {run_id[:60]} that can be read, so the page does without it.")
            view = view.replace(**{key: "" for key, name in named.items() if name == run_id})
    if (run := resources.run_by_id(view.run)) is not None and TASKS[run.study].of_one_prompt:
        view = _open_explanation(run, view.replace(run="")).replace(cuts=view.cuts, node=view.node)
    try:
        if view.graph:
            resources.store().graph(view.graph)
    except LesionError:
        said.append("This store does not have the link's imported circuit. Import its file again.")
        view = view.replace(graph="", cut=frozenset(), edges=None)
    if not view.ranking and (view.heads or view.neurons):
        view = view.replace(heads=0, neurons=0)
        said.append("The link asks for the top units of a run that is not here, so those are left on.")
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


def on_own_data(view: View) -> View:
    """Put every page on the file that Own data shows. If it shows none, no page goes on with an earlier one."""
    view = spelt_out(view)
    if own_rows.upload_of(view):
        return view.with_task(own_rows.SOURCES[view.source].study).replace(data=OWN)
    return view.with_task(view.task) if view.data == OWN else view


def other_rows(view: View) -> Run | None:
    """Return the stored run whose rows the pages show, if those are the user's and are not the file on Own data."""
    if (run := resources.run_by_id(view.run or view.data)) is None:
        return None
    settings, own = resources.settings_of(run), own_rows.read(spelt_out(view)).data
    same = own and fields.data_of(settings).items() >= own.items()
    return run if settings.holds_data and not settings.template and not same else None
