"""The start page's cards: a study's answer, and the one click that tests it."""

from functools import partial

import streamlit as st

from lesion.core.model.units import Kind
from lesion.core.requests.request import Request
from lesion.core.runs.run import Run, model_of, shape_of
from lesion.core.runs.store import is_example
from lesion.core.stages.sentences import counted
from lesion.core.tasks.registry import TASKS
from lesion.ui import work
from lesion.ui.panels import labels, live
from lesion.ui.panels.results import Results
from lesion.ui.state import changing, choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, figures, text


def _key_count(run: Run, kind: Kind) -> int:
    """Return how many units the study itself switches off."""
    return min(TASKS[run.study].chosen(run)[1], shape_of(run).count(kind))


def card(task: str, question: str, stage: str, kind: Kind) -> None:
    def on_task(view: View) -> View:
        return view if choices.spelt_out(view).task == task else choices.spelt_out(view).with_task(task)

    st.subheader(question)
    page, results = "Find", Results.of(on_task(session.view()), stage)
    assert results is not None
    run = results.run
    if run is None or not results.has(stage):
        st.caption("This model has no stored run of this study yet.")
        controls.button("Open the study", session.going(page, on_task), key=f"open-{task}", type="primary")
        return
    count, model = _key_count(run, kind), model_of(run).name

    def ablate(view: View) -> View:
        return agree(changing.with_top(on_task(view).cleared(), run.id, kind, count))

    agree = work.agreeing(model)
    if task == choices.shown().task:
        live.get_ready(results, run, session.view().cleared(), top_first=True)
    labels.label(results)
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        label = f"Switch off the top {counted(count, kind)} ({work.loading_cost(model)})"
        controls.button(label, session.going(page, ablate), key=f"ablate-{task}", type="primary")
        controls.button("Only read", session.going(page, on_task), key=f"open-{task}", type="tertiary")
    figure = "heads" if kind == "head" else "strongest_neurons"
    with text.explained():
        for number, chart in enumerate(results.panels(figure)):
            figures.panel(f"{task}-{number}", chart, results.key)
    session.session().after_click[task] = session.going(
        page, lambda view: on_task(view).replace(chart=f"{figure}-0")
    )
    text.finding((results.finding(stage) or "").partition("\n")[0])


def explanation_card() -> None:
    """Draw the stored explanation, which opens in the Playground without a model."""
    examples = [run for run in resources.runs() if is_example(run) and TASKS[run.study].of_one_prompt]
    for run in examples[:1]:
        st.subheader("Why did it say that?")
        results = Results(Request.of_run(run), ["nodes", "cuts"], run.id, examples=False)
        labels.label(results)
        text.finding((results.finding("nodes") or "").partition("\n")[0])
        opening = session.going("Playground", partial(choices.open_run, run))
        controls.button("See the graph, and cut it", opening, key="open-explanation", type="primary")
