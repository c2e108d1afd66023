"""The server's end of `bridge.js`: each click on a chart becomes one event."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.runtime.scriptrunner_utils.script_requests import ScriptRequestType

from lesion.core.model.changes import INTACT
from lesion.core.model.nodes import Node
from lesion.core.model.units import Unit
from lesion.ui import readying
from lesion.ui.state import changing, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls

_SCRIPT = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
#: In seconds. `bridge.js` gives a poll up for lost soon after this.
_LONGEST_POLL = 10


def _clicked(tab: session.Session, click: dict[str, Any], view: View) -> View:
    if "@" in (click["part"] or ""):
        return view.replace(node=Node.parse(click["part"]))
    unit = Unit.parse(click["unit"]) if click["unit"] else None
    if click["part"]:
        view = view.with_cut_toggled(click["part"])
        return view.replace(unit=unit, chart=click["chart"]) if unit else view.replace(unit=None, chart="")
    assert unit is not None
    view = changing.toggled(view, unit, click["chart"], str(click.get("position") or ""))
    after = tab.after_click.get(click["chart"].rpartition("-")[0])
    return after(view) if after else view


def _received(tab: session.Session, got: dict[str, Any]) -> None:
    tab.answered = max(tab.answered, got["news"]["asked"])
    for click in got["news"]["clicks"]:
        if click["number"] > tab.clicks:
            tab.clicks = click["number"]
            tab.send(partial(_clicked, tab, click))
    if not got["news"]["clicks"]:
        readying.begin(tab)


def _mount(role: str, **data: Any) -> None:
    tab = session.session()
    key = f"{role}-{tab.token}"  # a new session must not inherit the old one's clicks
    tab.mounts += 1
    with st.container(key=f"bridge-{role}"):
        st.components.v2.component("lesion_bridge", js=_SCRIPT)(
            key=key,
            data=data | {"role": role, "answered": tab.answered, "mount": tab.mounts},
            on_news_change=controls.reading(key, partial(_received, tab)),
        )


def _only_polling() -> bool:
    """Return whether this run is a poll and nothing more, and the browser has asked for no other since."""
    context = get_script_run_ctx()
    if not (context and context.script_requests and len(context.fragment_ids_this_run or ()) == 1):
        return False
    # Streamlit lets no fragment interrupt another, and has no public way to see that one is waiting.
    return context.script_requests._state is ScriptRequestType.CONTINUE


def _wait_for_news(tab: session.Session) -> None:
    until = time.monotonic() + _LONGEST_POLL
    while tab.probes and not tab.stale and _only_polling() and time.monotonic() < until:
        time.sleep(0.02)


@st.fragment
def listen() -> None:
    """Goes ahead of the charts, to hear a click on the first while the last is being drawn.

    The browser polls by running this alone. Each answer makes it render the whole page, on the cores that the model
    needs. So a poll is answered only when there is news, or when the user does something.
    """
    _wait_for_news(tab := session.session())
    _mount("poll", stale=tab.stale, longest=_LONGEST_POLL)


def connect() -> None:
    """Tell the browser what the page shows and whether it waits for anything. Call this after all else is drawn."""
    tab = session.session()
    _mount(
        "redraw",
        page=tab.pages,
        handled=tab.clicks,
        active={str(unit): at.split(",") for unit, at in (tab.view.change or INTACT).placed.items()},
        waiting=bool(tab.probes),
        cold=readying.is_due(),
    )
