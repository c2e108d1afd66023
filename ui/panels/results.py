"""A study's results on a page: which run is shown, its sentences and its figures."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lesion.core.charts.catalogue import catalogue, draw, whole
from lesion.core.charts.style import Chart
from lesion.core.requests.matching import matches
from lesion.core.requests.request import Request
from lesion.core.runs.run import Run, Tables
from lesion.core.runs.store import is_example
from lesion.core.tasks.registry import TASKS, finding
from lesion.ui.navigation import START, Page
from lesion.ui.panels import labels, offers
from lesion.ui.state import choices, resources
from lesion.ui.state.session import Event
from lesion.ui.state.view import View
from lesion.ui.widgets import figures, text
from lesion.ui.widgets.text import explained

#: The per-sample rows behind a table.
_ROWS = {
    "heads": "head_samples",
    "knockout": "knockout_samples",
    "ablation": "ablation_samples",
    "specificity": "ablation_samples",
    "curve": "curve_samples",
    "roles": "role_samples",
    "role_groups": "role_samples",
    "set": "set_samples",
}


@st.cache_data(show_spinner=False, max_entries=256)
def _finding(_tables: Tables, _settings: Any, key: object, stage: str) -> str | None:
    return finding(stage, _tables, _settings)


class Slot(NamedTuple):
    """A chart that can be clicked, and the place under it for a unit's details."""

    chart: Chart
    place: DeltaGenerator


class Results:
    """What a page shows for a request: the user's own run if it has any of `stages`, and else the example."""

    def __init__(
        self,
        request: Request,
        stages: Sequence[str],
        pinned: str = "",
        examples: bool = True,
        page: Page = START,
    ) -> None:
        self.page = page
        self.on_start: Event = lambda view: view
        self.request, self.study = request, request.settings.study
        known = TASKS[self.study].stages
        self.stages = [name for name in stages if name in known and known[name].exists_with(request.settings)]
        if "graph" in self.stages:  # an imported circuit takes the place of a search
            self.stages = ["graph"]
        #: The stage whose answer opens the page. A page of which the task has no stage shows its samples.
        self.main = next(iter(self.stages), "samples")
        self.job = resources.jobs().get(request)
        self.running = self.job is not None and self.job.active
        version, partial_tables = (self.job.version, self.job.tables) if self.job else (0, {})

        same = [
            run
            for run in resources.runs()
            if run.id == pinned or matches(run, request.settings, request.spec)
        ]
        same = [run for run in same if run.id == pinned] or same
        #: The run that this request adds to.
        self.own = next((run for run in same if not is_example(run)), None)
        self.run = max(same, key=lambda run: (self._held(run), not is_example(run)), default=None)
        if any(name in known[stage].tables for stage in self.stages for name in partial_tables):
            self.run = self.own
        else:
            partial_tables = {}
            offered = resources.examples(request) if examples and not pinned else []
            example = max(offered, key=self._held, default=None)
            if example is not None and not self._held(self.run) and (self.run is None or self._held(example)):
                self.run = example
        #: Whether the run that is shown is one that the request would make.
        self.asked_for = self.run is None or self.run in same

        self.settings = request.settings if self.run is None else resources.settings_of(self.run)
        self.record = {"stages": [], "notes": {}} if self.run is None else self.run.record
        self.partial = bool(partial_tables)
        self.tables = resources.CachedTables(self.run, partial_tables)
        stored = () if self.run is None else resources.version(self.run)
        self.key = stored, (self.job.number, version) if self.job and self.partial else None
        self.slots: dict[str, Slot] = {}
        self._said: set[str] = set()

    @classmethod
    def of(cls, view: View, *stages: str) -> Self | None:
        request = choices.request_of(view)
        return None if request is None else cls(request, stages, view.run)

    def _held(self, run: Run | None) -> int:
        """How many of the page's stages a run has."""
        return 0 if run is None else len({self.main, *self.stages} & set(run.record["stages"]))

    def has(self, stage: str) -> bool:
        return stage in self.record["stages"]

    def heading(self, button: str = "Run this page", on_start: Event | None = None) -> None:
        """The label of what is shown, and the buttons that compute what is not."""
        self.on_start = on_start or self.on_start
        with st.container(gap="xxsmall"):
            labels.label(self)
            with st.container(horizontal=True, vertical_alignment="center", gap="small"):
                offers.offer(self, button)
                labels.actions(self)
        offers.trouble(self)

    def partial_has(self, stage: str) -> bool:
        """Whether the stage is running, and has a table of its samples so far."""
        return self.partial and TASKS[self.study].stages[stage].made(self.tables)

    def finding(self, stage: str) -> str | None:
        """A stage's finding, if it has one."""
        return _finding(self.tables, self.settings, self.key, stage)

    def repeats(self, finding: str) -> bool:
        """Whether the page has said this already."""
        repeated = finding in self._said
        self._said.add(finding)
        return repeated

    def answer(self, stage: str) -> bool:
        """Draw a stage's whole finding with its notes, for a page that has no section of it. False if it has none."""
        if found := self.finding(stage):
            answer, *evidence = found.splitlines()
            text.finding(answer if self.has(stage) else f"So far: {answer}")
            text.evidence(evidence)
        labels.notes(self, stage)
        return bool(found)

    def panels(self, name: str) -> list[Chart]:
        if name not in catalogue(self.study):
            return []
        build = partial(draw, catalogue(self.study)[name], self.tables, self.settings.as_json(), frozenset())
        return figures.built_once(build, name, self.study, self.key)

    def _sources(self, table: str) -> figures.Sources:
        source = self.tables if self.partial or self.run is None else self.run  # a download has no script
        names = [name for name in (table, _ROWS.get(table, "")) if name in self.tables]
        return {name: partial(source.__getitem__, name) for name in names}

    def figure(self, name: str) -> None:
        """Draw a figure, or nothing if the run lacks its tables."""
        with explained():
            if not (panels := self.panels(name)):
                return
            figure = catalogue(self.study)[name]
            with st.container(key=f"figure-{name}", gap="xsmall"):
                for number, chart in enumerate(panels):
                    figures.panel(f"{name}-{number}", chart, self.key)
                    if number == len(panels) - 1:
                        figures.footer(
                            name, figure.help, lambda: whole(panels), self._sources(figure.tables[0])
                        )
                    if figure.clickable:
                        place = st.container(key=f"slot-{name}-{number}")
                        self.slots[f"{name}-{number}"] = Slot(chart, place)

    def figures(self, *names: str) -> None:
        for name in names:
            self.figure(name)

    def folded(self, title: str, name: str) -> None:
        """A figure that is drawn only when it is asked for."""
        figure = catalogue(self.study).get(name)
        if figure and all(table in self.tables for table in figure.tables):
            fold = st.expander(title, key=f"fold-{name}", on_change="rerun")
            if fold.open:
                with fold:
                    self.figure(name)
