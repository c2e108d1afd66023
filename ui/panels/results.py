"""A study's results on a page: its label, its sentences and its figures."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lesion.core.charts.catalogue import catalogue, draw, whole
from lesion.core.charts.style import Chart
from lesion.core.runs.run import Tables
from lesion.core.tasks.registry import TASKS, finding
from lesion.ui.panels import labels, offers, verdict
from lesion.ui.panels.shown import ShownResults
from lesion.ui.state.session import Event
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


class Results(ShownResults):
    """A request's results, with the methods that draw them."""

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """The charts that were drawn and can be clicked, by name."""
        return {}

    @cached_property
    def _said(self) -> set[str]:
        return set()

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
            verdict.of_stage(self.tables, stage)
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
