"""The stored test of a change on some samples, wherever a page offers one."""

from dataclasses import replace

import streamlit as st

from lesion.core.requests.request import Request
from lesion.core.stages.sentences import change_in_words
from lesion.core.tasks.registry import TASKS
from lesion.ui.panels.results import Results
from lesion.ui.state import session
from lesion.ui.widgets import text


def draw(results: Results, button: str, on_start: session.Event | None = None, brief: bool = False) -> None:
    """With `brief`, draw only the answer: the page has another set's figure and prompts under the same names."""
    results.heading(button, on_start)
    if brief:
        text.finding((results.finding("set") or "").partition("\n")[0])
    elif results.answer("set"):
        results.figure("named_set")


def of_view(request: Request, on_start: session.Event | None = None) -> Results | None:
    """Draw the test of the view's change on a request's samples, unless it is that request's own."""
    change, settings = session.view().change, request.settings
    if change is None or change.is_empty or not TASKS[settings.study].tests_sets:
        return None
    if change.parts == settings.set_change.parts:
        return None
    st.header("What does your change do here?")
    text.method(
        f"Your change is {change_in_words(change)}. This tests it against other sets of as many units, measures its "
        "side effects, and stores the result as a run."
    )
    results = Results(replace(request, settings=settings.testing(change)), ["set"], examples=False)
    draw(results, "Test your change", on_start, brief=bool(settings.units))
    return results
