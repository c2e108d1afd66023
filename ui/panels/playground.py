"""The playground's views of one prompt. Each is computed behind the page."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import streamlit as st

from lesion.core.charts import maps, tokens
from lesion.core.data.reading.cells import visible
from lesion.core.errors import LesionError
from lesion.core.model.changes import INTACT
from lesion.core.model.units import NEEDS_DENSE, Kind, Shape, Unit
from lesion.core.requests.asked_change import Asked, with_source
from lesion.core.runs import directions, sets
from lesion.core.runs.run import Run
from lesion.core.stages.sentences import SUGGEST_CHAT, unit_names
from lesion.core.tasks.registry import TASKS
from lesion.ui import sidebar, work
from lesion.ui.panels import ablations, direction_controls, explanation
from lesion.ui.panels.shown import ShownResults
from lesion.ui.state import choices, resources, session
from lesion.ui.state.fields import Form
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, figures, text

if TYPE_CHECKING:
    from lesion.core.inspect.live_runner import LiveRunner
    from lesion.core.inspect.playground import Playground


def _source(view: View) -> tuple[Run, sets.Source] | None:
    """Return the run of the sidebar's task, whose samples give the change any means and named positions."""
    results = ShownResults.of(view, "samples")
    if (
        results is None
        or results.run is None
        or not TASKS[results.study].tests_sets
        or "samples" not in results.run
    ):
        return None
    return results.run, sets.Source(results.run.id, dict(results.request.settings).get("mean_over"))


def _asked(view: View) -> Asked:
    change = view.change or INTACT
    if not (change.takes_values or change.named_positions):
        return Asked(change)
    if change.action == "resample" and change.units:
        raise LesionError(
            "Resampling gives units their values on a counterfactual, and one prompt has none. Choose the mean or zero "
            "in the panel."
        )
    if (source := _source(view)) is None:
        raise LesionError(
            "This change takes means or positions from a task's samples, and the sidebar's task has no run on this "
            "model. Run it on Find, or choose zero and every position in the panel."
        )
    return with_source(change, source[0], source[1].mean_over)


def _computed(ask: Callable[["Playground"], Any], *key: object, ablated: bool = False) -> Any:
    """What `ask` gets of the playground; `None` until it has something to show. `key` is all that it depends on."""
    view = session.view()
    framing = choices.framing_of(view)
    asked, spec, store = _asked(view) if ablated else Asked(INTACT), choices.spec_of(view), resources.store()
    models = resources.models()

    def runner_of(asked: Asked) -> "LiveRunner":
        assert asked.run is not None and asked.settings
        return models.runner(asked.run, asked.settings, spec)

    def compute(model: Any) -> Any:
        from lesion.core.inspect.one_prompt import applied_to
        from lesion.core.inspect.playground import Playground

        change = asked.change.with_directions(partial(directions.find, store, model.info.identity))
        ready = partial(applied_to, asked=asked._replace(change=change), runner_of=runner_of)
        return ask(Playground(model, framing, None if change.is_empty else ready))

    means = None if asked.run is None else asked.run.id, asked.settings
    return work.result("playground", spec, (view.show, key, framing, asked.change, means), compute)


def _conditions() -> list[str]:
    change = session.view().change or INTACT
    return ["Intact"] if change.is_empty else ["Intact", ablations.headline(change)]


def _prompts(view: View) -> dict[str, str]:
    return {"prompt": view.text} | ({"second prompt": view.other} if view.other else {})


def _next_tokens(view: View, shape: Shape) -> None:
    if (
        found := _computed(
            lambda made: made.next_tokens(view.text, view.answer), view.text, view.answer, ablated=True
        )
    ) is None:
        return
    st.html(text.strip("prompt", found.prompt) + (text.strip("answer", found.answer) if found.answer else ""))
    if found.note:
        st.caption(found.note)
    for number, (column, name) in enumerate(zip(st.columns(2), _conditions(), strict=False)):
        with column:
            chance = f": the answer has {found.probabilities[number]:.1%}" if found.probabilities else ""
            text.finding(name + chance)
            bar = st.column_config.ProgressColumn(format="percent", min_value=0, max_value=1)
            st.dataframe(
                found.tables[number], hide_index=True, column_config={"probability": bar}, row_height=26
            )


def _replies(view: View, shape: Shape) -> None:
    controls.number("Longest reply, in tokens", "length", view.length, 1, 1000, width=200)
    if cut := explanation.cut_nodes():
        found, names = explanation.replies(view.length), ["Intact", explanation.headline(cut)]
    else:
        key, names = (view.text, view.length), _conditions()
        found = _computed(lambda made: made.replies(*key), *key, ablated=True)
    writing = session.session().work["playground"].active
    for column, name, (reply, ended) in zip(st.columns(2, border=True), names, found or (), strict=False):
        with column:
            text.finding(name)
            st.html(f'<p class="reply">{escape(visible(reply))}{" ▍" if writing and not ended else ""}</p>')
            if not writing and not ended:
                st.caption("Cut off here. It had not ended.")


def _lens(view: View, shape: Shape) -> None:
    if (table := _computed(lambda made: made.lens(view.text), view.text, ablated=True)) is not None:
        help = "Each layer's output, read through the final norm and the unembedding, under the active ablations."
        figures.show("logit_lens", [tokens.logit_lens(table)], help, {"logit_lens": lambda: table})


def _pick(unit: Unit, part: str, view: View, value: int) -> View:
    return view.replace(**{unit.kind: unit._replace(**{part: value})})  # type: ignore[arg-type]


def _unit(view: View, shape: Shape, kind: Kind) -> Unit:
    """The one that the user chose here; at first one that is ablated, or else one in the middle."""
    likely = [getattr(view, kind), view.unit, *sorted(session.active())]
    unit = next(
        (u for u in likely if u and u.kind == kind and shape.has(u)), shape.unit(kind, shape.count(kind) // 2)
    )
    with st.container(horizontal=True):
        for label, part, most in (
            ("Layer", "layer", shape.layers),
            (kind.capitalize(), "number", shape.per_layer(kind)),
        ):
            controls.number(
                label,
                f"{kind}-{part}",
                getattr(unit, part),
                0,
                most - 1,
                partial(_pick, unit, part),
                width=160,
            )
    return unit


def _attention(view: View, shape: Shape) -> None:
    head = _unit(view, shape, "head")
    if (
        found := _computed(lambda made: made.attention(_prompts(view), head), _prompts(view), head)
    ) is not None:
        chart = tokens.attention_maps(found[0], found[1], f"Attention of head {head}")
        figures.show("attention", [chart], "In the intact model.", {"attention": lambda: found[0]})


def _activations(view: View, shape: Shape) -> None:
    if not shape.neurons:
        st.info(NEEDS_DENSE)
        return
    neuron = _unit(view, shape, "neuron")
    if (
        found := _computed(lambda made: made.activations(_prompts(view), neuron), _prompts(view), neuron)
    ) is not None:
        limit = max(float(np.abs(values).max()) for _, values in found.values())
        st.html(
            "".join(text.strip(name, labels, (), values, limit) for name, (labels, values) in found.items())
        )
        st.caption(
            f"In the intact model. Blue is positive and red negative, up to {limit:.2f}; hover for a value."
        )


def _patching(view: View, shape: Shape) -> None:
    if not view.other or not view.answer:
        st.info("Type a second prompt and an answer to see which heads carry the difference.")
    elif (
        table := _computed(
            lambda made: made.patching(view.text, view.other, view.answer), view.text, view.other, view.answer
        )
    ) is not None:
        chart = maps.head_map(table, "effect", "Path patching on this one pair", "nats", ".2f", frozenset())
        help = (
            "The change of the answer's log-probability when one head takes its value from the second prompt."
        )
        figures.show("pair_heads", [chart], help, {"heads": lambda: table})


def _changes(view: View, shape: Shape) -> None:
    if not view.other:
        st.info("Copy the prompt into the second box, with a typo in it, to see what moves.")
    if (
        not view.other
        or (found := _computed(lambda made: made.changes(view.text, view.other), view.text, view.other))
        is None
    ):
        return
    predictions, heads, neurons = found
    chart = tokens.top_tokens(predictions, "The next token")
    figures.show("moved_tokens", [chart], "In the intact model.", {"tokens": lambda: predictions})
    chart = maps.head_map(heads, "change", "How each head's focus changes", "change", ".3f", frozenset())
    help = "The second prompt's score less the first's, as in the typo study but with no split input to compare with."
    figures.show("moved_heads", [chart], help, {"heads": lambda: heads})
    if len(neurons):
        st.markdown("**The neurons that rise most**, over the changed tokens and the last")
        st.dataframe(neurons.assign(neuron=unit_names(neurons)).drop(columns="layer"), hide_index=True)


_VIEWS = {
    "tokens": ("Next token", _next_tokens),
    "reply": ("Reply", _replies),
    "lens": ("By layer", _lens),
    "attention": ("Attention", _attention),
    "neuron": ("Neuron", _activations),
    "patching": ("Patching", _patching),
    "changes": ("Compare", _changes),
}


def _with_prompt(view: View, text: str) -> View:
    """The answers and the reply's start go with their prompt. What was typed beside the opening example stays."""
    usual = View()
    if view.text != usual.text:
        return view.asking(text=text, answer="", versus="", prefill="")
    return view.asking(
        text=text, **{name: "" for name in ("answer", "other") if dict(view)[name] == dict(usual)[name]}
    )


def _asking(field: str) -> controls.Then:
    return lambda view, text: view.asking(**{field: text})


def _with_rival(view: View, text: str) -> View:
    """A token that was chosen in the model's own reply stays the one to explain."""
    return view.asking(versus=text, token=0 if view.answer else view.token)


def prompts() -> None:
    view, form = session.view(), Form("explain")
    why = _shown(view) == "why"
    places = st.columns(1 if why else 2)
    with places[0]:
        controls.area("Prompt", "text", view.text, _with_prompt, height=68)
    if not why:
        with places[1]:
            controls.area(
                "Second prompt", "other", view.other, height=68, help="A counterfactual, or a misspelling."
            )
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall"):
        controls.text(
            "Answer",
            "answer",
            view.answer,
            _asking("answer"),
            width=130,
            placeholder="its own" if why else "",
        )
        if why:
            help = "Explain why the model prefers the answer to this. By default, to its ten likeliest other tokens."
            controls.text("Rather than", "versus", view.versus, _with_rival, width=130, help=help)
        sidebar.setting(form, "bos", "playground", width=150)
        sidebar.setting(form, "chat", "playground")
        if choices.framing_of(view)["chat"]:
            controls.text("The reply begins", "prefill", view.prefill, _asking("prefill"), width=300)


def _shown(view: View) -> str:
    return view.show if view.show in _VIEWS else "why"


def views() -> None:
    view, spec = session.view(), choices.spec_of(session.view())
    shown = controls.segments(
        "What to show",
        "show",
        {"why": "Why"} | {name: label for name, (label, _) in _VIEWS.items()},
        view.show,
    )
    if not view.text:
        st.info("Type a prompt.")
        return
    if shown == "why":
        explanation.draw()
        return
    if not work.may_load(spec):
        return
    # Loading is work of its own, since a view needs the model's shape before it can ask for anything.
    if not (model := resources.models().held(spec)):
        if work.result("playground", spec, "load", lambda model: True):  # it was loaded just now
            st.rerun()
        return
    if model.tokens.has_template and not choices.shown().settings.get("chat"):
        st.caption(text.said(SUGGEST_CHAT))
    _VIEWS[shown][1](view, model.shape)


def panel() -> None:
    shown = _shown(session.view())
    if session.view().text and (shown == "why" or (shown == "reply" and explanation.cut_nodes())):
        with suppress(LesionError):  # the page itself says what is wrong with the question
            explanation.panel()
        return
    view = session.view()
    source = _source(view)
    ablations.header(_status(view, source and source[0]))
    st.html(f'<p class="model" id="live-model">On {escape(work.model_words(choices.spec_of(view)))}</p>')
    ablations.by_name_and_scale()
    if view.active:
        ablations.how_and_where(())
    direction_controls.sliders()
    with st.container(horizontal=True):
        ablations.more(source and source[1])


def _status(view: View, source: Run | None) -> str:
    if (change := view.change or INTACT).is_empty:
        return "Name a unit, or click a head under Patching."
    if source is not None and change.takes_values and change.action == "mean":
        return f"{ablations.in_words(change)} The means are over the samples of “{source.title}”."
    return ablations.in_words(change)
