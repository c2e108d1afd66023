"""The playground's views of one prompt. Each is computed on demand, and cached."""

from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from lesion.core.charts import maps, tokens
from lesion.core.charts.style import unit_names
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Unit
from lesion.ui import ablations, figures, resources, sidebar, text


def loaded(spec: ModelSpec) -> Any:
    """The model. Until it is loaded, a button that loads it, and the page ends there."""
    if model := resources.models().held(spec):
        return model
    if st.button(f"Load the model{sidebar.download_note(spec.name)}", type="primary"):
        with text.explained(stop=True), st.spinner("Loading and checking the model"):
            resources.models().get(spec)
        st.rerun()
    st.stop()


@st.cache_data(show_spinner="Running the model", max_entries=64)
def _computed(_model: Any, key: object, function: str, *arguments: Any) -> Any:
    from lesion.core.live import playground

    return getattr(playground, function)(_model, *arguments)


def computed(model: Any, function: str, *arguments: Any) -> Any:
    return _computed(model, str(model.card.identity), function, *arguments)


def _ablation() -> tuple[tuple[Unit, ...], float]:
    return tuple(sorted(ablations.active())), ablations.SCALE.get() or 0.0


def next_tokens(model: Any, prompt: str, answer: str) -> None:
    units, factor = _ablation()
    conditions = {"Intact": ()} | (
        {f"{len(units):,} units {f'scaled by {factor:g}' if factor else 'zeroed'} at every position": units}
        if units
        else {}
    )
    for column, (name, chosen) in zip(st.columns(2), conditions.items(), strict=False):
        with column:
            st.markdown(f"**{name}**")
            table, probability = computed(model, "next_tokens", prompt, answer, chosen, factor)
            if probability is not None:
                text.finding(f"The answer's probability is {probability:.1%}.")
            bar = st.column_config.ProgressColumn(format="percent", min_value=0, max_value=1)
            st.dataframe(table, hide_index=True, column_config={"probability": bar})
            st.html(text.strip("Greedy", computed(model, "continuation", prompt, chosen, factor)))


def lens(model: Any, prompt: str) -> None:
    table = computed(model, "lens", prompt, *_ablation())
    help = "Each layer's output, read through the final norm and the unembedding, under the active ablations."
    figures.show("logit_lens", [tokens.logit_lens(table)], help, {"logit_lens": lambda: table})


def _unit(model: Any, kind: str) -> Unit:
    shape, likely = model.shape, [ablations.focus(), *sorted(ablations.active())]
    middle = shape.unit(kind, shape.count(kind) // 2)
    start = next((unit for unit in likely if unit and unit.kind == kind and shape.has(unit)), middle)
    with st.container(horizontal=True):
        layer = st.number_input("Layer", 0, shape.layers - 1, start.layer, width=160)
        number = st.number_input(kind.capitalize(), 0, shape.per_layer(kind) - 1, start.number, width=160)
    return Unit(start.kind, layer, number)


def attention(model: Any, prompts: dict[str, str]) -> None:
    head = _unit(model, "head")
    table, labels = computed(model, "attention", prompts, head)
    chart = tokens.attention_maps(table, labels, f"Attention of head {head}")
    figures.show("attention", [chart], "In the intact model.", {"attention": lambda: table})


def activations(model: Any, prompts: dict[str, str]) -> None:
    found = computed(model, "activations", prompts, _unit(model, "neuron"))
    limit = max(float(np.abs(values).max()) for _, values in found.values())
    st.html("".join(text.strip(name, labels, (), values, limit) for name, (labels, values) in found.items()))
    st.caption(
        f"In the intact model. Blue is positive and red negative, up to {limit:.2f}; hover for a value."
    )


def patching(model: Any, prompt: str, counterfactual: str, answer: str) -> None:
    if not counterfactual or not answer:
        st.info("Type a counterfactual and an answer to see which heads carry the difference.")
        return
    table: pd.DataFrame = computed(model, "patching", prompt, counterfactual, answer)
    chart = maps.head_map(
        table, "effect", "Path patching on this one pair", "effect", ".1%", set(map(str, ablations.active()))
    )
    help = "The change of the answer's logit when one head takes its value from the counterfactual."
    figures.show("pair_heads", [chart], help, {"heads": lambda: table})


def changes(model: Any, prompt: str, other: str) -> None:
    if not other:
        st.info("Copy the prompt into the second box, with a typo in it, to see what moves.")
        return
    predictions, heads, neurons = computed(model, "changes", prompt, other)
    figures.show(
        "moved_tokens",
        [tokens.top_tokens(predictions, "The next token")],
        "In the intact model.",
        {"tokens": lambda: predictions},
    )
    chart = maps.head_map(
        heads, "change", "How each head's focus changes", "change", ".3f", set(map(str, ablations.active()))
    )
    help = "The second prompt's score less the first's, as in the typo study but with no split input to compare with."
    figures.show("moved_heads", [chart], help, {"heads": lambda: heads})
    st.markdown("**The neurons that rise most**, over the changed tokens and the last")
    st.dataframe(neurons.assign(neuron=unit_names(neurons)).drop(columns="layer"), hide_index=True)
