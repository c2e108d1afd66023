"""What floats at the foot of every page: the last event's message, and each running study."""

from functools import partial

import streamlit as st

from lesion.ui.jobs.studies import StudyJob
from lesion.ui.state import resources, session
from lesion.ui.widgets import controls
from lesion.ui.widgets.text import plain, said


def _active() -> list[StudyJob]:
    return [job for job in list(resources.jobs().values()) if job.active]


def watch_jobs() -> None:
    """The page is drawn again whenever a running study has more to show."""
    for job in _active():
        session.session().watch_job(job, partial(getattr, job, "version"))


def _bar(job: StudyJob) -> None:
    def words() -> str:
        doing = "Stopping" if job.cancelled.is_set() else job.label
        return " · ".join(filter(None, [str(job.request), job.step, doing]))

    session.session().watch_job(job, words)
    with st.container(key=f"job-{job.number}", border=True, horizontal=True, vertical_alignment="center"):
        st.progress(job.fraction, plain(words()))
        controls.button("Cancel", session.doing(job.cancelled.set), key=f"cancel-{job.number}")


def draw() -> None:
    if message := session.session().message:
        tone, text = message
        with st.container(key="message", horizontal=True, vertical_alignment="center", gap=None):
            getattr(st, tone)(said(text))
            controls.button("Dismiss", lambda view: view, type="tertiary")
    for job in _active():
        _bar(job)
    st.empty()  # a fragment may only fill a container that it has always written to
