"""A page's sections. Each says what was done and what was found, shows a chart, and then gives the evidence."""

from collections.abc import Callable, Mapping

import streamlit as st

from lesion.core.tasks.registry import TASKS
from lesion.ui.navigation import Section
from lesion.ui.panels import edges, examples, labels, offers, verdict
from lesion.ui.panels.results import Results
from lesion.ui.widgets import text

Extras = Mapping[str, Callable[[Results], None]]
_PATCHING = ("patch", "total", "neurons", "positions", "receivers")
_NOTHING = {
    "Circuit": "A circuit is found by comparing a prompt with its counterfactual, and this task has none. Choose "
    "another task in the sidebar to see one.",
    "Transfer": "This task has no other wordings or kinds of its own. You can test a saved set on another task below.",
    "Test": "This task chooses no units of its own. Name some in the panel, and it tests them against others.",
    "Find": "This task has no method of its own to find units. You can name some in the panel, and test them.",
}


def _section(results: Results, section: Section, first: bool, before: Extras, after: Extras) -> None:
    stage, said = section.stage, results.finding(section.stage)
    if said and stage in ("edges", "graph"):
        said = edges.finding(results, said)
    if said and results.repeats(said):  # why nothing was found is said once
        return
    if not first:
        st.header(TASKS[results.study].stages[stage].question)
    backwards = results.settings.as_json().get("reverse") and stage in _PATCHING
    text.method(
        section.method
        + (" This run patches in reverse, from the prompt into the counterfactual." if backwards else "")
    )
    if not said and not results.partial_has(stage):
        for note in results.record["notes"].get(stage, []):
            st.info(text.said(note))
        if first:
            examples.first(results)
        elif not results.has(stage):
            offers.section(results, stage)
        return
    answer, *evidence = (said or "").splitlines() or [""]
    text.finding(answer if results.has(stage) or not answer else f"So far: {answer}")
    figures = list(section.figures)
    if stage in before:
        before[stage](results)
    else:
        results.figure(figures.pop(0))
    text.evidence(evidence)
    verdict.of_stage(results.tables, stage)
    labels.notes(results, stage)
    if first:
        examples.first(results)
    if stage in after and results.has(stage):
        after[stage](results)
    results.figures(*figures)
    for words, name in section.folded:
        results.folded(words, name)


def draw(
    results: Results, before: Extras | None = None, after: Extras | None = None, first: bool = True
) -> None:
    """Draw the page's sections that the task has. `before` replaces a stage's first chart, and `after` adds to it.

    Unless `first` is false, the first section answers the page's own question, and so has no heading.
    """
    shown = [section for section in results.page.sections if section.stage in results.stages]
    if not shown and first:
        st.info(_NOTHING[results.page.name])
    for number, section in enumerate(shown):
        with text.explained():
            _section(results, section, first and not number, before or {}, after or {})
