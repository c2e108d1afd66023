"""Runs side by side, on the Runs page."""

import pandas as pd
import streamlit as st

from lesion.core.charts import compare, published
from lesion.core.errors import LesionError
from lesion.core.methods.effects import shown_metric
from lesion.core.runs.run import Run
from lesion.core.tasks.diff import diff, diff_finding
from lesion.core.tasks.registry import TASKS
from lesion.ui.panels import labels
from lesion.ui.state import resources, session
from lesion.ui.state.tasks import app_task
from lesion.ui.widgets import controls, figures, text

Runs = dict[str, Run]


def chosen_runs() -> Runs:
    """Return the runs to compare, each under a name that is short enough for a legend."""
    stored = {
        run_id: run
        for run_id, run in resources.distinct_runs().items()
        if "heads" in run and TASKS[run.study].unit_map
    }
    names = {run_id: labels.run_name(run) for run_id, run in stored.items()}
    compared = session.view().compared
    chosen = controls.several(
        "Runs to compare",
        "compared",
        names,
        compared or (),
        max_selections=6,
        placeholder="Choose two or more",
    )
    return {f"{stored[run_id].title} ({run_id[-4:]})": stored[run_id] for run_id in chosen}


def _show(name: str, drawn: compare.Drawn, help: str) -> None:
    figures.show(name, [drawn[0]], help, {name: lambda: drawn[1]})


def _tests(runs: Runs, stage: str) -> None:
    if any(f"{stage}_tests" in run for run in runs.values()):
        help = (
            "Each dot is a run's accuracy without its chosen units, "
            "less its accuracy without other sets from the same layers."
        )
        _show(f"{stage}_differences", compare.tests(runs, stage), help)


@st.cache_data(show_spinner=False, max_entries=8)
def _diff(_first: Run, _second: Run, key: object) -> pd.DataFrame | str:
    try:
        return diff(_first, _second)
    except LesionError as error:
        return str(error)


def paired(runs: Runs) -> None:
    """The first two of the chosen runs, unit by unit."""
    if len(runs) < 2:
        return
    (first, one), (second, other), *_ = runs.items()
    st.subheader("Which heads differ between the first two runs?")
    table = _diff(one, other, (resources.version(one), resources.version(other)))
    if isinstance(table, str):
        st.caption(text.said(table))
        return
    text.finding(diff_finding(table))
    _show(
        "differences",
        compare.differences(table),
        text.plain(f"{second} less {first}. These were picked as the largest."),
    )


def patching(runs: Runs) -> None:
    st.subheader("Patching")
    reference = session.view().published and any(
        app_task(run.study).follows_addition_paper for run in runs.values()
    )
    if any(app_task(run.study).follows_addition_paper for run in runs.values()):
        label = f"Show the addition paper's values for {published.ADDITION_MODEL}"
        controls.check(label, "published", reference)
    # Effects share an axis only if they have one metric and one scale.
    metrics = {name: shown_metric(run, run.record["settings"]) for name, run in runs.items()}
    for number, (axis, metric) in enumerate({metric.axis: metric for metric in metrics.values()}.items()):
        alike = {name: run for name, run in runs.items() if metrics[name].axis == axis}
        as_paper = (metric.name, metric.scale) == ("logit", "mean") and any(
            app_task(run.study).follows_addition_paper for run in alike.values()
        )
        help = "Each run's ten strongest heads. A depth of 0 is the first layer, and 1 the last."
        if metric.scale == "mean":
            help += " Percentages of a logit do not compare across models, but depths do."
        _show(
            f"head_depths{f'_{number + 1}' if number else ''}",
            compare.head_depths(alike, metric, reference and as_paper),
            help,
        )
    if any("knockout" in run for run in runs.values()):
        _show("knockouts", compare.knockouts(runs, reference), "Published values have no interval.")
    _tests(runs, "knockout")


def typos(runs: Runs) -> None:
    st.subheader("Typos")
    papers, models = session.view().papers, {name: name for name in published.TYPOS["model"]}
    label = "Published values of Tsuji et al."
    references = controls.several(label, "papers", models, ["Llama 3.2 1B"] if papers is None else papers)
    _show("neuron_depths", compare.neuron_depths(runs), "A deeper model spreads its share over more layers.")
    help = "Published values are for one typo, and have no interval."
    _show("head_deltas", compare.head_deltas(runs, references), help)
    if any("ablation" in run for run in runs.values()):
        _show("typo_ablations", compare.typo_ablations(runs, references), help)
    _tests(runs, "ablation")


def shared_heads(typos: Runs, patching: Runs) -> None:
    pairs = [
        (first, second)
        for first, one in typos.items()
        for second, other in patching.items()
        if one.record["model"]["revision"] == other.record["model"]["revision"]
    ]
    if not pairs:
        return
    view = session.view()
    st.subheader("Are a model's typo heads the heads that patching finds?")
    names = {number: " with ".join(pair) for number, pair in enumerate(pairs)}
    first, second = pairs[controls.select("Runs of one model", "shared", names, view.shared)]
    controls.slider("Top heads of each", "shared_top", view.shared_top, 1, 50)
    sentence, drawn = compare.shared_heads(typos[first], patching[second], view.shared_top)
    text.finding(sentence)
    _show("shared_heads", drawn, "Heads that matter to both studies would lie towards the lower left.")


def draw() -> None:
    st.header("How do runs compare?")
    runs = chosen_runs()
    with_typos = {name: run for name, run in runs.items() if app_task(run.study).ranks_by == "delta"}
    with_pairs = {name: run for name, run in runs.items() if name not in with_typos}
    if with_pairs:
        patching(with_pairs)
    if with_typos:
        typos(with_typos)
    shared_heads(with_typos, with_pairs)
    paired(runs)
