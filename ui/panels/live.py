"""The live panel: what the active ablations do to one sample at once, and to accuracy soon after."""

from functools import partial

import pandas as pd
import streamlit as st

from lesion.core.inspect.trials import Trial, full_test_tokens
from lesion.core.methods.replacing import where_of, where_words
from lesion.core.model.sizes import Size
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Kind, Unit, format_units
from lesion.core.requests import cost
from lesion.core.runs.run import Run, model_of, shape_of
from lesion.core.stages.tables import live_samples
from lesion.core.stats.contrasts import FULL_DRAWS
from lesion.ui.jobs import work
from lesion.ui.panels import ablations, labels, live_tables
from lesion.ui.panels.results import Results
from lesion.ui.state import resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, text

_WORK = ("preview", "accuracy", "test")


def _how(results: Results, trial: Trial) -> str:
    """Which units, and what they are given."""
    where = where_words(trial.where)
    given = trial.given(results.settings)
    names = text.units_named(trial.units, 4)
    return f"{names} kept; the rest {given} at {where}." if trial.only else f"{names}: {given} at {where}."


def _sample(results: Results, samples: pd.DataFrame) -> tuple[int, str]:
    """The chosen sample's place among the live ones, and which of its inputs."""
    view, typos = session.view(), results.study == "typos"
    names = {n: f"{n + 1}. {name}" for n, name in enumerate(samples["word" if typos else "prompt"])}
    with st.container(horizontal=True, gap="xsmall", wrap=False):
        number = controls.select("Sample", "sample", names, view.sample, label_visibility="collapsed")
        name = "prompt"
        if typos:
            inputs = ("typo", "clean", "split")
            name = controls.select(
                "Input", "input", inputs, view.input, width=95, label_visibility="collapsed"
            )
    row = samples.iloc[number]
    st.html(text.strip("", row[f"{name}_tokens"], row[f"{name}_marked"][:-1] if typos else ()))
    return number, name


def _test_price(results: Results, spec: ModelSpec, samples: pd.DataFrame, trial: Trial) -> str:
    size = resources.size(spec.name)
    if not isinstance(size, Size):
        return ""
    seconds = (
        2
        * size.parameters
        * full_test_tokens(samples, results.settings, trial.where)
        / cost.machine_rate(spec.device)
    )
    return f" ({'under a minute' if seconds < 45 else 'about ' + cost.duration(seconds)})"


def _full_test(
    results: Results, run: Run, spec: ModelSpec, trial: Trial, samples: pd.DataFrame, ready: bool
) -> None:
    tab, models, key = session.session(), resources.models(), (run.id, trial)
    if tab.tested != key:
        work.drop("test")

    def ask(view: View) -> View:
        tab.tested = key
        return view

    label = f"Test against {FULL_DRAWS} draws{_test_price(results, spec, samples, trial)}"
    help = "Rank these units among other sets from the same layers, on the same samples."
    controls.button(
        label, ask, key="full-test", disabled=not ready or tab.tested == key, help=help, width="stretch"
    )
    if not ready or tab.tested != key:
        return
    job = work.run_in_background(
        "test", spec, key, lambda: models.bench(run, spec.device).test(trial), "accuracy"
    )
    if job.error:
        work.failed(job, "test")
    elif isinstance(job.value, str):
        st.html(live_tables.verdict(job.value))
    else:
        st.progress(job.value or 0.0, "Testing…")


def _copy(results: Results, run: Run, trial: Trial) -> None:
    """The stored test that is nearest to this trial: the `set` stage, which neither scales nor holds out."""
    if trial.units and trial.factor is None:
        model = run.record["model"]
        settings = results.settings.changed(units=format_units(trial.units), keep_only=trial.only)
        settings = settings.changed(where="last") if trial.where == "last" else settings
        labels.copy(settings, ModelSpec(model["name"], model["asked_precision"]), ["set"], "copy-live")


def role_buttons(results: Results) -> None:
    """Choose a nominated group, to ask for instance whether stronger compensating neurons help."""
    st.caption("Try a whole group. Scale it by more than 1, in the panel, to strengthen it.")
    with st.container(horizontal=True, gap="xsmall"):
        for (kind, role), rows in results.tables["role_members"].groupby(["kind", "nominated"], sort=False):
            units = [Unit(*row) for row in rows[["kind", "layer", "index"]].itertuples(index=False)]
            controls.button(f"{str(role).capitalize()} {kind}s", partial(ablations.using, units))


def panel(results: Results, *kinds: Kind) -> None:
    """Each of `kinds` gets a top-k slider. Nothing here changes its height when a unit is toggled."""
    run, view, models = results.run, session.view(), resources.models()
    if run is None or "heads" not in run:
        work.drop(*_WORK)
        ablations.panel()
        return
    spec, samples = model_of(run, view.device), live_samples(results.tables["samples"])
    # The top units of a slider were found at the last position. One that was clicked or named may act anywhere.
    given = results.settings.as_json()
    where = where_of(given, named=bool(view.off or (view.neurons and given.get("neurons_at"))))
    trial = Trial(frozenset(filter(shape_of(run).has, session.active())), view.scale, view.only, where)
    ready = bool(trial.units) and work.allowed(spec)

    if ready or not trial.units:
        prompt = (
            "Click a unit in a chart, or move a slider" if results.slots else "Move a slider, or name a unit"
        )
        ablations.header(
            _how(results, trial) if ready else f"{prompt}, to see what the model does without it."
        )
    else:
        ablations.header("")
        with st.container(key="ask"):
            work.may_load(spec, "See the effect")
    sliders = [kind for kind in kinds if f"{kind}s" in run]
    for column, kind in zip(st.columns(len(sliders) or 1), sliders, strict=False):
        with column:
            ablations.top_slider(run, kind)
    ablations.by_name_and_scale()
    numbers = st.container(key="numbers", gap=None)
    shown = _sample(results, samples)

    preview = accuracy = None
    doing = ""
    if ready:
        bench = partial(models.bench, run, spec.device)
        key = (run.id, trial)
        first = work.run_in_background(
            "preview", spec, (key, shown), lambda: bench().preview(*shown, trial), patience=0.3
        )
        second = work.run_in_background("accuracy", spec, key, lambda: bench().accuracy(trial), "preview")
        doing = work.doing(spec, "Measuring") if second.active else ""
        preview, accuracy = first.value, second.value
    else:
        work.drop(*_WORK)
    control = trial.control(shape_of(run), results.settings.seed)[0] if trial.units else "matched"
    columns = ("intact", "kept" if view.only else ablations.verb(view), control)
    with numbers:
        held_out = bool((samples["role"] == "evaluate").all())
        st.html(live_tables.numbers(columns, results.settings, preview, accuracy, doing, held_out))
    if ready and (broken := next((job for job in (first, second) if job.error), None)):
        work.failed(broken, *_WORK)
    st.html(live_tables.tokens(preview))
    _full_test(results, run, spec, trial, samples, ready)
    with st.container(horizontal=True):
        ablations.more()
        _copy(results, run, trial)
