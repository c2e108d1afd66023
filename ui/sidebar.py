"""The model, the task and the settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st

from lesion.core.data.reading.decoding import MAX_ROWS
from lesion.core.errors import LesionError
from lesion.core.model.sizes import LISTED, Size
from lesion.core.model.spec import GB, PRECISION_HELP, PRECISIONS, ModelSpec
from lesion.core.requests.matching import matches
from lesion.core.requests.request import Request
from lesion.core.runs.run import model_of
from lesion.core.runs.store import is_example
from lesion.core.stages.settings import PRESETS
from lesion.ui import work
from lesion.ui.state import changing, choices, resources, session, url
from lesion.ui.state.fields import Form
from lesion.ui.state.tasks import TASK_TITLES, app_task
from lesion.ui.state.view import View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import said

_VIEW_FIELDS = ("size", "count", "revision", "device", "workers", "ray")
_ANOTHER = "another"
#: The settings that most users want. The others unfold on request.
_COMMON = ("samples", "seed", "metric", "top", "typos", "kind", "ablation", "chat")


def _label(name: str) -> str:
    return Path(name).name + (" (gated)" if name in LISTED and LISTED[name].gated else "")


def _pick_model(view: View, name: str) -> View:
    tab = session.session()
    tab.typing_model = name == _ANOTHER
    return view if tab.typing_model else view.with_model(ModelSpec(name).name)


def _type_model(view: View, name: str) -> View:
    return view.with_model(ModelSpec(name).name)


def _size_line(name: str, size: Size) -> str:
    count = f"{size.parameters / 1e9:.1f}B" if size.parameters >= 1e9 else f"{size.parameters / 1e6:.3g}M"
    download = work.download(name)
    return f"{count} parameters, {f'{download} to download' if download else 'on disk'}"


def _memory(size: Size, device: str) -> str:
    needs = ", ".join(f"{size.memory(p) / GB:.1f} GB in {p}" for p in ("float32", "bfloat16", "8bit", "4bit"))
    return f"It needs {needs}. This machine has {resources.room(device).words}."


def _model(view: View) -> None:
    names = dict.fromkeys([*list(LISTED)[:1], *resources.models_on_disk(), *LISTED, view.model])
    labels = [_label(name) for name in names]
    options = {name: _label(name) if labels.count(_label(name)) == 1 else name for name in names}
    typing = session.session().typing_model or isinstance(resources.size(view.model), str)
    shown, then = _ANOTHER if typing else view.model, choices.changing(_pick_model)
    controls.select("Model", "model", options | {_ANOTHER: "Another model…"}, shown, then)
    if typing:
        controls.text("Hugging Face id, or a folder", "model-name", view.model, choices.changing(_type_model))
    size = resources.size(view.model)
    if isinstance(size, str):
        st.error(said(size))
    elif size:
        gated = " It is gated: accept its terms on its hub page, then run `hf auth login`."
        st.caption(
            _size_line(view.model, size), help=_memory(size, view.device) + (gated if size.gated else "")
        )


def _task(view: View) -> None:
    tab = session.session()

    def pick(view: View, task: str) -> View:
        opened = resources.run_by_id(view.run)
        view = choices.spelt_out(view).with_task(task)
        if opened is not None and is_example(opened):  # its settings were not the user's choice
            view = view.replace(settings={}, size="quick")
        if sources := app_task(task).sources:
            tab.go_to = "Own_data"
            view = choices.on_own_data(
                view.replace(source=view.source if view.source in sources else sources[0])
            )
        elif (request := choices.request_of(view)) and not resources.examples(request):
            view = _on_model_of_example(view, request)
        return view

    controls.select("Task", "task", TASK_TITLES, view.task, pick)


def _on_model_of_example(view: View, request: Request) -> View:
    """Move to the model of the task's stored example, unless the user has chosen a model or run the task."""
    examples = resources.examples(request, any_model=True)
    own = any(matches(run, request.settings, request.spec, resources.store()) for run in resources.runs())
    came_with_example = view.model in {model_of(run).name for run in resources.runs() if is_example(run)}
    if not examples or own or not came_with_example:
        return view
    name = model_of(examples[0]).name
    session.session().tell(
        f"This task has a stored example on {Path(name).name}, so that model is now chosen."
    )
    return view.with_model(name)


def setting(form: Form, name: str, place: str = "setting", **style: Any) -> None:
    """The widget that suits a setting's kind. `place` tells it from another for the same setting."""
    option, field = form.options[name], f"{place}-{name}"
    value = form.value(choices.shown().settings, name)

    def then(view: View, new: Any) -> View:
        return changing.after_setting(choices.set_setting(form, name, view, new), name)

    style["help"] = said(option.help)
    if option.choices:
        offered: dict[Any, str] = {None: "automatic"} if option.optional else {}
        controls.select(option.label, field, offered | {c: c for c in option.choices}, value, then, **style)
    elif option.kind is bool and option.optional:
        controls.select(
            option.label, field, {None: "automatic", True: "yes", False: "no"}, value, then, **style
        )
    elif option.kind is bool:
        controls.check(option.label, field, value, then, **style)
    else:
        widget = controls.area if name in ("prompt", "side_text", "related") else controls.text
        text = "" if value is None else option.text(value)
        empty = "none" if option.optional else None
        widget(
            option.label,
            field,
            text,
            lambda view, new: then(view, option.parse(new)),
            placeholder=empty,
            **style,
        )


def _chosen(field: str) -> controls.Then:
    """Return the event for a field that the user types. Its value is checked as it is in a URL."""

    def choose(view: View, text: str) -> View:
        try:
            return view.replace(**{field: url.value(field, text.strip())})
        except ValueError as error:
            raise LesionError(f"{text!r} is not a {field}. Its help says what it can be.") from error

    return choose


def _pick(field: str) -> controls.Then:
    return choices.changing(lambda view, value: view.replace(**{field: value}))


def _machine(view: View) -> None:
    help = "A branch, tag or commit of the model, such as a training step."
    then = choices.changing(_chosen("revision"))
    controls.text("Revision", "revision", view.revision, then, placeholder="the newest", help=help)
    controls.text("Device", "device", view.device, _chosen("device"), help="auto, cpu, cuda, cuda:N or mps.")
    help = "Processes that each hold the model and share the work. With 0, the app computes by itself."
    controls.number("Ray workers", "workers", view.workers, 0, 1024, help=help)
    controls.text("Ray address", "ray", view.ray, help="That of a running Ray cluster, or auto.")


def _changed(view: View) -> dict[str, Any]:
    """The defaults of those of the view's own fields under Settings that are not at them."""
    usual = dict(View())
    return {name: usual[name] for name in _VIEW_FIELDS if dict(view)[name] != usual[name]}


def _reset(view: View) -> View:
    view = choices.spelt_out(view)
    return view.replace(settings={}, **_changed(view))


def _unfold(name: str, view: View) -> View:
    tab = session.session()
    tab.unfolded ^= {name}
    tab.redraw = True
    return view


def _fold(name: str, words: str) -> bool:
    """A button that folds and unfolds. The session keeps its state, so no change of label or page closes it."""
    unfolded = name in session.session().unfolded
    icon = ":material/expand_less:" if unfolded else ":material/expand_more:"
    controls.button(words, partial(_unfold, name), key=f"unfold-{name}", icon=icon, type="tertiary")
    return unfolded


def settings(form_of: Callable[[View], Form]) -> None:
    view = choices.shown()
    form = form_of(view)
    changed = len(form.accepted(view.settings)) + len(_changed(view))
    with st.container(key="fields", gap="xsmall"):
        if not _fold("settings", "Settings" + (f" ({changed} changed)" if changed else "")):
            return
        help = "quick gives a first answer with wide intervals. paper has the papers' sizes, and wants a GPU."
        controls.select("Size of run", "size", PRESETS, view.size, _pick("size"), help=help)
        if form.data.get("task"):
            controls.number("Pairs to draw", "task-count", view.count, 1, MAX_ROWS, _pick("count"))
        for name in (name for name in _COMMON if name in form.options):
            setting(form, name)
        if _fold("more", "More settings"):
            for name in (name for name in form.options if name not in _COMMON):
                setting(form, name)
            _machine(view)
        controls.button("Back to the defaults", _reset, disabled=not changed)


def model_and_task() -> None:
    view = choices.shown()
    with st.container(key="choices", gap="xsmall"):
        _model(view)
        then = _pick("precision")
        controls.select("Precision", "precision", PRECISIONS, view.precision, then, help=PRECISION_HELP)
        _task(view)
