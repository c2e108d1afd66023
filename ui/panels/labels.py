"""A result's label: whose it is, what made it, and how to make it again."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import streamlit as st

from lesion.core.errors import keywords
from lesion.core.model.names import same_model
from lesion.core.model.spec import ModelSpec
from lesion.core.requests.matching import outdated
from lesion.core.requests.request import Request, task_title
from lesion.core.runs import sets
from lesion.core.runs.run import Run, model_of
from lesion.core.runs.store import is_example
from lesion.core.stages.sentences import change_in_words, counted
from lesion.core.stages.settings import Settings
from lesion.core.tasks.registry import TASKS
from lesion.ui.panels.shown import ShownResults
from lesion.ui.state import choices, fields, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import said


def set_name(settings: Settings, model: str) -> str:
    """Return the change that a run tests in words, with its name if this very change was saved."""
    change = settings.set_change
    names = [
        named.name
        for named in sets.saved(resources.store())
        if same_model(named.model, model) and named.change.parts == change.parts
    ]
    done = change_in_words(change)
    return f"the set “{names[0]}” ({done})" if names else done


def _in_words(settings: Settings, chosen: dict[str, Any], model: str) -> list[str]:
    tested = [f"a test of {set_name(settings, model)}"] if settings.units else []
    return [*fields.described(fields.without_set(settings, chosen)), *tested]


def settings_words(settings: Settings, model: str) -> str:
    """The preset, and each setting that differs from it."""
    size, changed = settings.differences()
    return ", ".join([f"{size} preset", *_in_words(settings, changed, model)])


def _chosen_words(settings: Settings, spec: ModelSpec) -> list[str]:
    """Only what the user chose: what differs from the app's own defaults for these rows."""
    size = settings.differences()[0]
    form = choices.form_for(settings.study, size, fields.data_of(settings))
    chosen = {name: value for name, value in settings if name in form.options and value != form.usual(name)}
    others = [] if size == "quick" else [f"{size} size"]
    if spec.precision not in ("auto", "float32"):
        others.append(spec.precision)
    return [*others, *_in_words(settings, chosen, spec.name)]


def run_name(run: Run) -> str:
    """Return a run's title with the settings that tell it from similar runs."""
    model = run.record["model"]
    words = settings_words(resources.settings_of(run), model["name"])
    return f"{run.title} ({model['precision']}, {words}; {run.id[-4:]})"


def _badge(results: ShownResults) -> tuple[str, str]:
    """Return the words and the style of the badge that says whose result this is."""
    if results.partial or (results.running and results.run is results.own):
        return "Running", "own"
    if results.run is None:
        return "Not run yet", "none"
    if is_example(results.run):
        return "Stored example", "example"
    return ("Your run, unfinished" if results.unfinished else "Your run"), "own"


def _asked_revision(results: ShownResults) -> str | None:
    return (
        results.request.spec.revision
        if results.run is None
        else results.record["model"].get("asked_revision")
    )


def label(results: ShownResults) -> None:
    spec = results.request.spec if results.run is None else model_of(results.run)
    name = Path(spec.name).name
    if revision := _asked_revision(results):
        name += f" at {revision[:7] if re.fullmatch('[0-9a-f]{40}', revision) else revision}"
    facts = [task_title(results.settings), name]
    if "samples" in results.tables and not TASKS[results.study].of_one_prompt:
        facts.append(counted(len(results.tables["samples"]), "sample"))
    everything = f"{spec.precision}, {settings_words(results.settings, spec.name)}"
    if results.run is None or not is_example(results.run):  # an example's settings were not the user's choice
        facts += _chosen_words(results.settings, results.request.spec)
    words, style = _badge(results)
    line = escape(" · ".join(facts))
    yours = _chosen_words(results.request.settings, results.request.spec)
    if not results.asked_for and (yours or results.job):
        state = (
            "is running" if results.running else "is not finished" if results.job else "has not been made yet"
        )
        chosen = escape(f" ({', '.join(yours)})") if yours else ""
        line += f". <i>Your own run{chosen} {state}.</i>"
    st.html(f'<p class="label" title="{escape(everything)}"><b class="{style}">{words}</b>{line}</p>')


def copy(request: Callable[[], Request], key: str, run: Run | None = None) -> None:
    """A button that gives the command, and the Python, for a result."""
    popover = st.popover("Copy as code", type="tertiary", icon=":material/code:", key=key, on_change="rerun")
    if not popover.open:
        return
    with popover, st.container(width=520, gap="xsmall"):
        st.caption("As a command")
        st.code(request().command(), "bash", wrap_lines=True)
        st.caption("As Python")
        st.code(request().python(), "python", wrap_lines=True)
        if file := request().file():
            st.download_button(f"Download {file.name}", file.data, file.name, on_click="ignore")
        if run is not None:
            st.download_button("run.json", json.dumps(run.record, indent=1), "run.json", on_click="ignore")


def actions(results: ShownResults) -> None:
    if (run := results.run) is not None:
        stages = tuple(filter(results.has, results.stages)) or tuple(results.stages)
        copy(
            lambda: replace(Request.of_run(run), stages=stages),
            f"copy-{results.page.name}-{results.main}",
            run,
        )
    if not results.page.sections:  # a result within another page
        return
    if session.view().run:
        help = "Close this run, and go back to the model and settings that you had chosen."
        controls.button("Close this run", lambda view: view.replace(run=""), type="tertiary", help=help)
    elif results.run is None:
        _other_example(results)


def _other_example(results: ShownResults) -> None:
    if examples := resources.examples(results.request, any_model=True):
        run = examples[0]
        name = Path(model_of(run).name).name
        controls.button(
            f"See the stored example on {name}", lambda view: choices.open_run(run, view), type="tertiary"
        )


def _use_more(run: Run, name: str, view: View) -> View:
    """Ask for this run again, with four times as many pairs."""
    view = choices.adopting(view, run)
    return choices.set_setting(choices.form_of(view), name, view, 4 * dict(resources.settings_of(run))[name])


def notes(results: ShownResults, stage: str) -> None:
    """What was dropped, capped or guessed. The page's first stage also shows the samples' and the run's notes."""
    found = list(results.record["notes"].get(stage, []))
    if results.run is not None and stage == next(filter(results.has, results.stages), None):
        found += [*results.record["notes"].get("samples", []), *outdated(results.run)]
    found = list(dict.fromkeys(found))
    for note in found:
        st.caption(said(note))
        # A note on a cap names the setting that lifts it.
        caps = [name for name in keywords(note) if name in results.settings.options()]
        if caps and "To use more, raise" in note and results.run is not None:
            more = partial(_use_more, results.run, caps[0])
            controls.button("Use more pairs", more, key=f"more-{stage}-{found.index(note)}", type="tertiary")
