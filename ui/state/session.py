"""One browser tab's session: its view, and the one way to change it."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import streamlit as st

from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Unit
from lesion.ui.jobs.job import Job
from lesion.ui.state.view import View

Event = Callable[[View], View]
Tone = Literal["success", "warning", "error"]


class Probe:
    """Something that was drawn while it could still change."""

    def __init__(self, read: Callable[[], object]) -> None:
        self._read, self._drawn = read, read()

    @property
    def stale(self) -> bool:
        return self._read() != self._drawn


#: Computes, step by step, what an act of the user's would wait for.
Passes = Callable[[], Iterable[object]]


@dataclass(frozen=True)
class Expected:
    """The model that a click on the page would use, and the passes that it would wait for, which `key` names."""

    spec: ModelSpec
    key: object
    passes: Passes = field(compare=False)
    #: Those of a less likely act, such as moving a slider.
    spare: Passes = field(compare=False)


@dataclass
class Session:
    """Besides the view, only what concerns the tab itself: nothing here decides what a result is."""

    view: View = field(default_factory=View)
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    settled: View | None = None  # the view that the whole page showed last
    page: str = ""  # the one that was drawn last
    message: tuple[Tone, str] | None = None  # of the last event
    one_prompt: bool = False  # as the page that is open says
    go_to: str | None = None  # a page
    redraw: bool = False  # whether the last event changed something other than the view
    probes: list[Probe] = field(default_factory=list)  # of the unfinished work that is on the screen
    acted: bool = False  # whether the user has ablated something here, as against opening a link
    agreed: set[str] = field(default_factory=set)  # the models that a button was pressed for
    asks_to_load: bool = False  # whether the page has a button that loads the model
    expected: Expected | None = None  # by the page that is open
    readied: Expected | None = None
    readying: Job | None = None
    tested: object = None  # the request whose full test was asked for
    clicks: int = 0  # the number of the last click on a chart that was handled
    answered: int = 0  # the number of the browser's last request
    mounts: int = 0  # of the bridge, so that each one is news to the browser
    pages: int = 0  # how often the whole page was drawn
    #: The view after the last click on a unit, the position that was clicked, and the change before that click.
    last_click: tuple[View, str, Change | None] | None = None
    after_click: dict[str, Event] = field(default_factory=dict)  # by figure, on this page
    glossed: set[str] = field(default_factory=set)  # the terms that this page has explained
    surveyed: set[object] = field(default_factory=set)  # the models and texts that were asked for, for cards
    typing_model: bool = False  # whether the sidebar offers a box for any model's name
    unfolded: set[str] = field(default_factory=set)  # the parts of the sidebar that are open
    folder: str = ""  # where the user wants a changed model saved
    refused: tuple[str, Any] | None = None  # the widget and the text that the message is about
    generations: dict[str, int] = field(default_factory=dict)  # by widget
    sent: dict[str, tuple[str, Any]] = field(
        default_factory=dict
    )  # the key and the value last drawn or sent, by widget
    labels: dict[str, Any] = field(default_factory=dict)  # of the choices, by widget
    work: dict[str, Any] = field(default_factory=dict)  # the latest job, by what it is for

    def send(self, event: Event) -> None:
        """Apply an event to the view. If it fails, its message is shown and the view stays as it was."""
        before, self.message, self.refused = self.view, None, None
        try:
            self.view = event(before)
        except LesionError as error:
            self.message = "error", str(error)
        self.acted |= self.view.change not in (None, before.change)
        self.acted |= bool(
            self.view.cut - before.cut or self.view.cuts - before.cuts
        ) or self.view.edges not in (None, before.edges)

    @property
    def stale(self) -> bool:
        """Whether something has changed since the page was drawn."""
        return self.redraw or any(probe.stale for probe in self.probes)

    def tell(self, sentence: str) -> None:
        """Say what an event did to the store."""
        self.message, self.redraw = ("success", sentence), True

    def watch_job(self, job: Job, read: Callable[[], object]) -> None:
        """Draw again when `read` gives something else, or the job ends. Call this before reading what is to be drawn.

        The job was seen to be active. If it has ended since, the page is drawn once more.
        """
        probe = Probe(lambda: (read(), job.active))
        self.probes.append(probe if job.active else Probe(object))  # which never equals what was drawn


def session() -> Session:
    if "lesion" not in st.session_state:
        st.session_state["lesion"] = Session()
    found: Session = st.session_state["lesion"]
    return found


def view() -> View:
    return session().view


def active() -> frozenset[Unit]:
    return view().active


def going(page: str, event: Event = lambda view: view) -> Event:
    """An event that also opens a page."""
    tab = session()

    def go(view: View) -> View:
        view = event(view)
        tab.go_to = page
        return view

    return go


def doing(action: Callable[[], object], event: Event = lambda view: view) -> Event:
    """An event that also acts on the store or the jobs."""
    tab = session()

    def do(view: View) -> View:
        view = event(view)
        action()
        tab.redraw = True
        return view

    return do
