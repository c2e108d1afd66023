"""The buttons that start a study, each with its time and its download, and how the last one ended."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from lesion.core.model.sizes import Size
from lesion.core.requests import cost
from lesion.core.requests.request import Request
from lesion.core.tasks.registry import all_stages, chosen_stages, default_stages, finding_stages
from lesion.ui import work
from lesion.ui.jobs.studies import StudyJob
from lesion.ui.panels.shown import ShownResults
from lesion.ui.state import resources, session
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import said

_LOADING = 15  # seconds


def starting(request: Request, stages: Sequence[str], then: session.Event) -> session.Event:
    """The event that runs these stages, unless the request is running already."""
    view, models, jobs = session.view(), resources.models(), resources.jobs()

    def start() -> None:
        earlier = jobs.get(request)
        if earlier is None or not earlier.active:
            job = StudyJob(
                request,
                list(stages),
                models,
                resources.store(),
                view.workers or None,
                view.ray.strip() or None,
            )
            jobs[request] = job
            job.start()

    agree = work.agreeing(request.spec.name)
    return session.doing(start, lambda view: then(agree(view)))


def price(request: Request, stages: Sequence[str], done: Sequence[str] = ()) -> str:
    """Return what running these stages costs, such as "about 2 minutes, downloads 0.7 GB"."""
    spec, size, parts = request.spec, resources.size(request.spec.name), []
    if isinstance(size, Size):
        todo = [stage for stage in chosen_stages(request.settings, stages) if stage not in done]
        operations = cost.operations(request.settings, todo, size.parameters)
        parts.append(f"about {cost.duration(_LOADING + operations / cost.machine_rate(spec.device))}")
    if download := work.download(spec.name, spec.revision):
        parts.append(f"downloads {download}")
    return ", ".join(parts)


def _done(results: ShownResults) -> list[str]:
    return [] if results.own is None else results.own.record["stages"]


def _button(results: ShownResults, label: str, stages: Sequence[str], kind: Any, key: str = "") -> None:
    request = results.request
    if cost_words := price(request, stages, _done(results)):
        label += f" ({cost_words})"
    unusable = isinstance(resources.size(request.spec.name), str)
    event = starting(request, stages, results.on_start)
    controls.button(
        label,
        event,
        key=f"run-{results.page.name}-{results.main}-{key or kind}",
        type=kind,
        disabled=unusable,
    )


def _wanted(results: ShownResults, stage: str) -> list[str]:
    """Return the stages to run for this one: first the map of heads, which the sliders need. It may be empty."""
    settings = results.request.settings
    if stage not in all_stages(settings):
        return []
    first = finding_stages(settings)
    return (
        [stage]
        if stage in ("set", "graph")
        else list(dict.fromkeys([*first[: None if stage in first[:1] else 1], stage]))
    )


def _going_on(results: ShownResults) -> bool:
    """Draw the button that finishes a cancelled job, if there is one, and return whether there is."""
    if cancelled := bool(results.job and results.job.cancelled.is_set() and results.unfinished):
        _button(results, "Go on with the run", results.unfinished, "primary", "go-on")
    return cancelled


def offer(results: ShownResults, label: str) -> None:
    """A button for the stage that opens this page, if the user's own run lacks it, and one for the whole study."""
    settings, wanted, done = results.request.settings, _wanted(results, results.main), _done(results)
    if _going_on(results) or results.running or not results.stages or not wanted:
        return
    lacking = set(wanted) - set(done)
    if lacking and all(map(results.has, wanted)):
        _button(results, "Run it yourself", wanted, "secondary")
        return
    if lacking:
        _button(results, label, wanted, "primary")
    everything = list(dict.fromkeys([*default_stages(settings), *wanted]))
    if not settings.units and wanted != ["graph"] and set(everything) - {*wanted, *done}:
        _button(
            results, "Run the rest of the study" if done else "Run the whole study", everything, "tertiary"
        )


def whole(results: ShownResults, label: str) -> None:
    """Draw a button for all of the results' stages, if the user's own run lacks any."""
    if not _going_on(results) and not results.running and set(results.stages) - set(_done(results)):
        _button(results, label, results.stages, "primary")
    trouble(results)


def section(results: ShownResults, stage: str) -> None:
    """A button for one of the page's later sections, which has not been run."""
    if results.running:
        st.caption("This can be run when the present run has finished.")
    elif wanted := _wanted(results, stage):
        _button(results, "Run this", wanted, "secondary", stage)


def trouble(results: ShownResults) -> None:
    """Why the last job did not finish, or why none can start."""
    if results.job and results.unfinished:
        if results.job.error:
            st.error(said(results.job.error))
        else:
            st.caption("The run was cancelled. Its finished work is kept.")
    if not _wanted(results, results.main):
        st.info("A run whose paths end at receivers has no effects on the answer for this page to build on.")
