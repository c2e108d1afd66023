"""The model, the task and the settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st

from lesion.core.data.decoding import MAX_ROWS
from lesion.core.errors import LesionError
from lesion.core.model.memory import Room, room
from lesion.core.model.sizes import LISTED, Size
from lesion.core.model.spec import GB, PRECISION_HELP, PRECISIONS, ModelSpec
from lesion.core.stages.settings import PRESETS
from lesion.ui import navigation
from lesion.ui.jobs import work
from lesion.ui.state import choices, resources, session, url
from lesion.ui.state.fields import Form
from lesion.ui.state.view import TASK_TITLES, View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import said


def _label(name: str) -> str:
    if name not in LISTED:
        return name
    return Path(name).name + (" (gated)" if LISTED[name].gated else "")


def _pick_model(view: View, name: str | None) -> View:
    return view.with_model(ModelSpec(name or "").name)


def _size_line(name: str, size: Size) -> str:
    count = f"{size.parameters / 1e9:.1f}B" if size.parameters >= 1e9 else f"{size.parameters / 1e6:.3g}M"
    download = work.download(name)
    return f"{count} parameters, {f'{download} to download' if download else 'on disk'}"


@st.cache_data(show_spinner=False, max_entries=8)
def _room(device: str) -> Room:
    return room(device)


def _memory(size: Size, device: str) -> str:
    needs = ", ".join(f"{size.memory(p) / GB:.1f} GB in {p}" for p in ("float32", "bfloat16", "8bit", "4bit"))
    return f"It needs {needs}. This machine has {_room(device).words}."


def _model(view: View) -> None:
    controls.select(
        "Model",
        "model",
        {name: _label(name) for name in (*LISTED, view.model)},
        view.model,
        choices.changing(_pick_model),
        accept_new_options=True,
        help="Pick one, or type any Hugging Face id or the path of a folder.",
    )
    size = resources.size(view.model)
    if isinstance(size, str):
        st.error(said(size))
    elif size:
        gated = " It is gated: accept its terms on its hub page, then run `hf auth login`."
        st.caption(
            _size_line(view.model, size), help=_memory(size, view.device) + (gated if size.gated else "")
        )


def _task(view: View, page: navigation.Page) -> None:
    tab = session.session()

    def pick(view: View, task: str) -> View:
        view = view.with_task(task)
        if task == "pairs":
            tab.go_to = "Own_data"
        elif page.studies and view.study not in page.studies:
            tab.go_to = navigation.first_page(view.study)
        return view

    controls.select("Task", "task", TASK_TITLES, view.task, choices.changing(pick))


def setting(form: Form, name: str, place: str = "setting", **style: Any) -> None:
    """The widget that suits a setting's kind. `place` tells it from another for the same setting."""
    option, field = form.options[name], f"{place}-{name}"
    value, then = form.value(choices.shown().settings, name), partial(choices.set_setting, form, name)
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
    """For a field of the view that the user types, checked as it is in a URL."""

    def choose(view: View, text: str) -> View:
        try:
            return view.replace(**{field: url.value(field, text.strip())})
        except ValueError as error:
            raise LesionError(f"{text!r} is not a {field}. Its help says what it can be.") from error

    return choose


def _machine(view: View) -> None:
    def pick(field: str) -> controls.Then:
        return choices.changing(lambda view, value: view.replace(**{field: value}))

    left, right = st.columns(2)
    with left:
        help = "`paper` has the papers' sizes, and wants a GPU."
        controls.select("Size of run", "size", PRESETS, view.size, pick("size"), help=help)
        help = "A branch, tag or commit of the model, such as a training step."
        then = choices.changing(_chosen("revision"))
        controls.text("Revision", "revision", view.revision, then, placeholder="the newest", help=help)
    with right:
        help = PRECISION_HELP
        controls.select("Precision", "precision", PRECISIONS, view.precision, pick("precision"), help=help)
        controls.text(
            "Device", "device", view.device, _chosen("device"), help="auto, cpu, cuda, cuda:N or mps."
        )


def _cluster(view: View) -> None:
    left, right = st.columns(2)
    with left:
        help = "Actors that each hold the model. 0 computes in the app."
        controls.number("Ray workers", "workers", view.workers, 0, 1024, help=help)
    with right:
        controls.text("Ray address", "ray", view.ray, help="An existing cluster, such as `auto`.")


def _reset(view: View) -> View:
    return choices.spelt_out(view).replace(settings={}, size="quick", precision="auto", revision="")


def _settings(view: View, form: Form) -> None:
    changed = len(form.accepted(view.settings)) + (view.precision != "auto") + bool(view.revision)
    label = f"Settings: {view.size}" + (f", {changed} changed" if changed else "")
    popover = st.popover(label, icon=":material/tune:", width="stretch", key="settings", on_change="rerun")
    if not popover.open:
        return
    with popover, st.container(key="fields", gap="xsmall"):
        _machine(view)
        if form.data.get("task"):
            then = choices.changing(lambda view, count: view.replace(count=count))
            controls.number("Pairs to draw", "task-count", view.count, 1, MAX_ROWS, then)
        names = sorted(form.options, key=lambda name: form.options[name].kind is bool)
        for first in range(0, len(names), 2):
            for column, name in zip(st.columns(2), names[first : first + 2], strict=False):
                with column:
                    setting(form, name)
        _cluster(view)
        controls.button("Back to the defaults", _reset, disabled=not changed and view.size == "quick")


def draw(page: navigation.Page, form: Callable[[View], Form]) -> None:
    view = choices.shown()
    with st.container(key="choices", gap="xsmall"):
        _model(view)
        _task(view, page)
        _settings(view, form(view))
