"""The live panel: what the active ablations do to one sample at once, and to accuracy soon after."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import streamlit as st

from lesion.core.experiments.controls import control_read
from lesion.core.experiments.samples import Sample, changeable
from lesion.core.inspect import toggles
from lesion.core.inspect.toggles import Tried
from lesion.core.model.changes import Change
from lesion.core.model.sizes import Size
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import KINDS, Kind, Unit
from lesion.core.requests import cost
from lesion.core.requests.matching import matches
from lesion.core.requests.request import Request
from lesion.core.runs import sets
from lesion.core.runs.run import Run, shape_of
from lesion.core.stages.named_set import set_samples
from lesion.core.stages.sentences import with_kinds
from lesion.core.stages.settings import Settings
from lesion.ui import readying, work
from lesion.ui.panels import ablations, labels, live_tables, verdict
from lesion.ui.panels.results import Results
from lesion.ui.panels.shown import ShownResults
from lesion.ui.state import changing, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, text

_WORK = ("preview", "accuracy", "controls", "test")
#: The control's sets, and then the full test, are run unasked if that takes fewer seconds than this. Otherwise only
#: so many sets are drawn.
_UNASKED_SECONDS, _FEW_DRAWS = 15, 3
#: Seconds between two drawings of unfinished numbers.
_PACE = 2
#: Seconds for which the panel waits for a number before it is drawn without it.
_PATIENCE = 0.3
_OTHER_SETS = {
    "matched": "The other sets have as many units, drawn from the same layers.",
    "random": "The other sets have as many units, drawn from any layer.",
    "shuffled": "The other sets have control directions in the place of yours.",
}


def request_of(results: ShownResults, run: Run, view: View) -> Request:
    """Return the `set` stage that the panel runs: the view's change, on the sidebar's model and the run's samples.

    Copy prints this very value.
    """
    asked, stored = results.request, resources.settings_of(run)
    # The run may be a stored example. How means are taken is still the user's choice.
    chosen = {name: value for name, value in asked.settings if name == "mean_over"}
    settings = stored.changed(
        **chosen, samples_of="", **({"graph": ""} if "graph" in stored.as_json() else {})
    )
    settings = toggles.on_panel_samples(
        settings.testing(changing.current(view)), resources.samples_of(run), stored
    )
    if matches(run, stored, asked.spec, resources.store()) and not stored.samples_of:
        return Request(settings, Request.of_run(run).spec, ("set",))
    # In another precision other samples would pass the screening, so the request names the run that has these.
    lent = settings.changed(samples_of=run.id) if settings.units else settings
    return Request(lent, replace(asked.spec, device="auto"), ("set",))


def get_ready(results: ShownResults, run: Run, view: View, top_first: bool = False) -> None:
    """Have the means and the plain passes computed while the user reads: for a click, and for the top units."""
    spec, models, shape = results.request.spec, resources.models(), shape_of(run)
    last = [shape.unit("head", shape.count("head") - 1)]  # its own passes cost almost nothing
    usual = [changing.usual(view, found) for found in (top_first, not top_first)]
    changes = [change.of(last) for change in dict.fromkeys(usual if view.change is None else [view.change])]

    def passes(tests: list[Settings]) -> Iterator[object]:
        for settings in tests:
            runner = models.runner(run, settings, spec)
            yield toggles.preview(runner, settings, 0, settings.inputs[0])
            yield from toggles.look(runner, settings)

    tests = [request_of(results, run, view.with_change(change)).settings for change in changes]
    readying.expect(spec, run.id, partial(passes, tests[:1]), partial(passes, tests[1:]))


def _sample(results: Results, samples: Sequence[Sample], change: Change) -> tuple[int, str]:
    """The chosen sample's place among the live ones, and which of its inputs."""
    view, inputs = session.view(), results.settings.inputs
    rows = results.tables["samples"].set_index("sample").loc[[sample.number for sample in samples]]
    names = {n: f"{n + 1}. {name}" for n, name in enumerate(rows["word" if "word" in rows else "prompt"])}
    with st.container(horizontal=True, gap="xsmall", wrap=False):
        place = controls.select("Sample", "sample", names, view.sample, label_visibility="collapsed")
        name = inputs[0]
        if len(inputs) > 1:
            name = controls.select(
                "Input", "input", inputs, view.input, width=95, label_visibility="collapsed"
            )
    positions = samples[place].positions
    marked = [
        token for at in change.named_positions or ["changed"] for token in positions.get(at, {}).get(name, ())
    ]
    st.html(text.strip("", rows[f"{name}_tokens"].iloc[place], marked))
    return place, name


def _seconds(
    run: Run, spec: ModelSpec, settings: Settings, samples: Sequence[Sample], full: bool
) -> float | None:
    """About how long the control's draws take, or the `full` test."""
    if not isinstance(size := resources.size(spec.name), Size) or not settings.units:
        return None
    tokens = toggles.control_tokens(settings, samples, shape_of(run), full)
    return 2 * size.parameters * tokens / cost.machine_rate(spec.device)


def _begins_at_once(run: Run, spec: ModelSpec, settings: Settings, samples: Sequence[Sample]) -> bool:
    """Return whether the change's first accuracy, which is of eight samples, should be worth waiting for."""
    if settings.set_change.where == "last":
        return True
    seconds = _seconds(run, spec, settings, samples[:8], full=False)
    return seconds is not None and seconds / settings.test_draws(named=True) < _PATIENCE


def _full_test(
    run: Run, spec: ModelSpec, settings: Settings, seconds: float | None, ready: bool, measured: bool
) -> Tried | None:
    """Draw the verdict on the change, or the button that asks for a slow one. Return its results once it has them.

    The test waits until the change's own accuracy is `measured`.
    """
    tab, models, key = session.session(), resources.models(), (run.id, settings, spec)
    begun = tab.tested == key or (seconds is not None and seconds < _UNASKED_SECONDS)
    if not begun:
        work.drop("test")

    def ask(view: View) -> View:
        tab.tested = key
        return view

    label = "Test against all other sets"
    if seconds is not None:
        label += f" ({'under a minute' if seconds < 45 else 'about ' + cost.duration(seconds)})"
    help = "Rank these units among other sets from the same layers, on the same samples, and give a verdict."
    controls.button(label, ask, key="full-test", disabled=not ready or begun, help=help, width="stretch")
    if not ready or not begun:
        return None
    if not measured:
        st.progress(0.0, "Testing…")
        return None
    job = work.run_in_background(
        "test",
        spec,
        key,
        lambda: toggles.full_test(models.runner(run, settings, spec), settings),
        "controls",
        pace=_PACE,
    )
    tried: Tried | None = job.value
    if job.error:
        work.failed(job, "test")
    elif tried and tried.verdict:
        verdict.in_panel(tried.verdict, run["samples"])
        return tried
    else:
        st.progress(tried.progress if tried else 0.0, "Testing…")
    return None


def role_buttons(results: Results) -> None:
    """Choose a nominated group, to ask for instance whether stronger compensating neurons help."""
    st.caption("Try a whole group in the panel. Scale it by more than 1 to strengthen it.")
    with st.container(horizontal=True, gap="xsmall"):
        for (kind, role), rows in results.tables["role_members"].groupby(["kind", "nominated"], sort=False):
            units = [Unit(*row) for row in rows[["kind", "layer", "index"]].itertuples(index=False)]
            controls.button(f"{str(role).capitalize()} {kind}s", partial(changing.with_only, units=units))


def smallest_set_button(results: Results) -> None:
    heads = [
        Unit("head", *row) for row in results.tables["circuit_heads"][["layer", "head"]].to_numpy().tolist()
    ]
    st.caption(text.plain(f"The set is {with_kinds(heads, 60)}."))
    tested = replace(results.settings.change(heads), keep_only=True)
    controls.button("Try it: leave only these heads on", lambda view: view.with_change(tested))


def panel(results: Results) -> None:
    """Draw the live panel. Nothing in it changes its height when a unit is toggled."""
    run, view, models = results.run, session.view(), resources.models()
    if run is None or "samples" not in run:
        work.drop(*_WORK)
        ablations.panel()
        return
    request, spec = request_of(results, run, view), results.request.spec
    settings, change, everything = request.settings, request.settings.set_change, resources.samples_of(run)
    ready = not change.is_empty and work.allowed(spec)
    if change.is_empty:
        get_ready(results, run, view)
    if ready or change.is_empty:
        prompt = (
            "Click a unit in a chart, or move a slider" if results.slots else "Move a slider, or name a unit"
        )
        ablations.header(
            ablations.in_words(change) if ready else f"{prompt}, to see what the model does without it."
        )
    else:
        ablations.header("")
        with st.container(key="ask"):
            work.may_load(spec, "See the effect")
    sliders: list[Kind] = [kind for kind in KINDS if kind != "mlp" and f"{kind}s" in run]
    for column, kind in zip(st.columns(len(sliders) or 1), sliders, strict=False):
        with column:
            ablations.top_slider(run, kind)
    ablations.by_name_and_scale()
    positions = dict.fromkeys(name for sample in everything[:200] for name in sample.positions)
    ablations.how_and_where(positions)
    samples = changeable(set_samples(settings, everything, lambda note: None), change, lambda note: None)
    numbers = st.container(key="numbers", gap=None)
    shown = _sample(results, samples[: toggles.MOST_SAMPLES], change)

    preview = tried = None
    doing, measured = "", False
    if ready:
        runner, key = partial(models.runner, run, settings, spec), (run.id, settings)
        seconds = _seconds(run, spec, settings, samples, full=False)
        draws = None if seconds is not None and seconds < _UNASKED_SECONDS else _FEW_DRAWS
        first = work.run_in_background(
            "preview",
            spec,
            (key, shown),
            lambda: toggles.preview(runner(), settings, *shown),
            patience=_PATIENCE,
        )
        second = work.run_in_background(
            "accuracy",
            spec,
            key,
            lambda: toggles.look(runner(), settings),
            "preview",
            # A first accuracy that is drawn together with the probability spares the page one drawing.
            patience=_PATIENCE if not first.active and _begins_at_once(run, spec, settings, samples) else 0,
            pace=_PACE,
        )
        jobs = [first, second]
        # The controls begin once the accuracy is being drawn, since they would take the cores from that.
        if measured := not second.active:
            jobs.append(
                work.run_in_background(
                    "controls", spec, key, lambda: [*toggles.look(runner(), settings, draws)][-1]
                )
            )
        else:
            work.drop("controls", "test")
        doing = work.doing(spec, "Measuring") if not measured or jobs[-1].active else ""
        preview, tried = first.value, jobs[-1].value or second.value
        if broken := next((job for job in jobs if job.error), None):
            work.failed(broken, *_WORK)
    else:
        work.drop(*_WORK)
    st.html(live_tables.tokens(preview))
    seconds = _seconds(run, spec, settings, samples, full=True)
    tried = _full_test(run, spec, settings, seconds, ready, measured) or tried
    columns = ("intact", "kept" if change.keep_only else ablations.verb(change), "other sets")
    numbers.html(live_tables.numbers(work.model_words(spec), columns, settings, shown, preview, tried, doing))
    with st.container(horizontal=True, gap="xsmall"):
        ablations.more(sets.Source(run.id, dict(settings).get("mean_over")), sliders=True)
        if not change.is_empty:
            labels.copy(lambda: request, "copy-live")
    if tried:
        others = _OTHER_SETS[control_read(shape_of(run), change)]
        dots = "Each dot is one set's change of the answer's log-probability; hover over it for its units."
        st.caption(text.plain(" ".join([others, dots, "Small numbers are 95% intervals.", *tried.notes])))
