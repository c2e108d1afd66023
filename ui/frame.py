"""What every page is drawn in: the sidebar, the title, the panel beside the charts, and the next step.

A click on a unit redraws only what it can change: the panel, the details, the links and the URL.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator
from streamlit.runtime.scriptrunner import get_script_run_ctx

from lesion.core.errors import LesionError
from lesion.core.requests.request import Request
from lesion.ui import dock, navigation, readying, sidebar
from lesion.ui.panels import ablations, details, habits_live, live, steering
from lesion.ui.panels.results import Results
from lesion.ui.state import changing, choices, resources, session, url
from lesion.ui.state.fields import Form
from lesion.ui.state.tasks import app_task
from lesion.ui.state.view import View
from lesion.ui.widgets import bridge
from lesion.ui.widgets.text import explained

_STYLE = Path(__file__).with_name("style.css").read_text(encoding="utf-8")


@dataclass
class Frame:
    """A page may set `panel`, `details` and `last`, which are drawn after it and again on each click."""

    page: navigation.Page
    #: Whether the page itself shows the ablations, so that a click redraws all of it.
    whole: bool
    panel: Callable[[], None] | None = None
    details: Callable[[], None] | None = None
    last: Callable[[], object] | None = None
    _places: dict[str, DeltaGenerator] = field(default_factory=dict)
    _drawn: View | None = None  # the view that the whole page showed, once it has been drawn
    _probes: list[session.Probe] = field(default_factory=list)

    def _basis(self, view: View) -> View:
        return view if self.whole else view.without_live()

    def _keep(self, name: str, place: DeltaGenerator) -> None:
        self._places[name] = place

    def _redraw(self) -> None:
        tab = session.session()
        if self._drawn is None:
            self._drawn, self._probes = self._basis(tab.view), list(tab.probes)
        elif tab.redraw or tab.go_to or self._basis(tab.view) != self._drawn or _stale(self._probes):
            st.rerun()
        tab.probes = list(self._probes)
        try:
            url.keep(tab.view)
        except LesionError as error:
            tab.message = "error", f"A reload would lose your file or your long text. {error}"
        if st.query_params.to_dict() != (query := url.write(tab.view)):
            st.query_params.from_dict(query)
        if "panel" in self._places:
            with self._places["panel"], explained():
                (self.panel or ablations.panel)()
        if self.details:
            self.details()
        if self.last:
            with self._places["last"], explained():
                st.empty()  # a fragment may only fill a container that it has always written to
                self.last()
        with self._places["links"]:
            navigation.links()
            if "panel" not in self._places:
                ablations.reminder()
        with self._places["home"]:
            navigation.home()
        with self._places["next"]:
            navigation.next_step(self.page)
        with self._places["dock"]:
            dock.draw()
        bridge.connect()


def _stale(probes: list[session.Probe]) -> bool:
    return any(probe.stale for probe in probes)


def _settle(tab: session.Session) -> None:
    """Make the view one that this store can show. The URL is read when the tab opens, and after Back or Forward."""
    context, said = get_script_run_ctx(), list[str]()
    if tab.settled is None or (context and context.is_history_navigation):
        view, said = url.read(st.query_params.to_dict())
        tab.view, tab.message = view.replace(ray=tab.view.ray), None
    else:
        tab.view = choices.following(tab.settled, tab.view)
    for mend in (choices.mended, changing.mended):
        tab.view, lacking = mend(tab.view)
        said += lacking
    tab.settled = tab.view
    if said:
        tab.message = "warning", " ".join(said)


def _begin(page: navigation.Page) -> None:
    st.set_page_config(page_title=f"{page.title} · Lesion", page_icon="🧠", layout="wide")
    st.html(f"<style>{_STYLE}</style>")
    tab = session.session()
    if tab.go_to:
        going, tab.go_to = navigation.PAGES[tab.go_to], None
        tab.page = going.name
        if going != page:
            st.switch_page(going.path, query_params=url.write(tab.view))
    elif tab.page != page.name:  # a link was followed, and the last message was about another page
        tab.page, tab.message = page.name, None
    tab.redraw, tab.probes, tab.after_click, tab.glossed = False, [], {}, set()
    tab.pages, tab.one_prompt = tab.pages + 1, page.one_prompt
    usable = False
    with explained():
        usable = bool(resources.store())
    if not usable:
        st.stop()
    _settle(tab)
    tab.asks_to_load = False
    readying.expect(choices.live_spec(tab.view))
    dock.watch_jobs()


@contextmanager
def page(
    name: str, panel: bool = False, whole: bool = False, form: Callable[[View], Form] = choices.form_of
) -> Iterator[Frame]:
    """Draw the page of this name around the block. A `LesionError` ends the block, and is shown in its place.

    `form` gives the settings that the sidebar offers.
    """
    frame = Frame(navigation.PAGES[name], whole)
    _begin(frame.page)
    bridges = st.container(key="bridges")
    with bridges:
        bridge.listen()
    with st.sidebar:
        frame._keep("home", st.container(key="home"))
        sidebar.model_and_task()
        frame._keep("links", st.container(key="links", gap=None))
        sidebar.settings(form)
    with st.container(key="beside", horizontal=True, gap="medium"):
        body = st.container(key="charts")
        if panel:
            frame._keep("panel", st.container(key="live", border=True, gap="xsmall"))
    frame._keep("dock", st.container(key="dock", gap="xsmall"))
    with body:
        with st.container(key="heading", gap="xxsmall"):
            st.title(frame.page.title)
            if frame.page.about:
                st.caption(frame.page.about)
        with explained():
            yield frame
        frame._keep("next", st.container(key="next"))
    with bridges:
        st.fragment(frame._redraw)()


def _usual_panel(results: Results) -> None:
    task = app_task(results.study)
    (steering if task.two_sets else habits_live if task.writes_replies else live).panel(results)


@contextmanager
def study(
    name: str,
    also: Sequence[str] = (),
    panel: Callable[[Results], None] | None = None,
    whole: bool = False,
    request: Callable[[Request], Request] = lambda request: request,
    last: Callable[[Request], object] | None = None,
) -> Iterator[Results]:
    """A page of a run's results, beside the live panel or `panel`.

    The page needs the stages `also`, besides those of its sections. `request` can add to what the view asks for.
    `last` draws a last section, which follows the change.
    """
    with page(name, True, whole) as frame:
        if (asked := choices.request_of(view := session.view())) is not None:
            changed = request(asked)
            results = Results(
                changed, [*also, *frame.page.stages], view.run if changed == asked else "", page=frame.page
            )
            frame.panel = lambda: panel(results) if panel else _usual_panel(results)
            frame.details = lambda: details.panel(results)
            results.heading()
            yield results
            if last:
                frame._keep("last", st.container(key="last"))
                frame.last = lambda: last(changed)
            return
        st.info("This page shows a run on your own data, and none is open.")
        navigation.link(navigation.PAGES["Own_data"], "Bring them on **Own data**", ":material/upload:")
        navigation.link(
            navigation.PAGES["Runs"], "Or open a stored run on **Runs**", ":material/folder_open:"
        )
    st.stop()
