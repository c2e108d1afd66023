"""The details of the unit that was clicked last."""

from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from lesion.core.charts import maps, tokens
from lesion.core.charts.figure import effect_form
from lesion.core.charts.typo_figures import input_labels
from lesion.core.findings import interval
from lesion.core.model.units import Unit
from lesion.core.runs.run import Run, model_of, shape_of
from lesion.ui import ablations, figures, resources, text
from lesion.ui.results import Results


@st.cache_data(show_spinner="Reading the model", max_entries=32)
def _computed(_model: Any, _run: Run, key: object, function: str, *arguments: Any) -> pd.DataFrame:
    from lesion.core.live import details

    return getattr(details, function)(_model, _run, *arguments)


def _summary(results: Results, unit: Unit) -> None:
    if f"{unit.kind}s" not in results.tables:
        return
    table = results.tables[f"{unit.kind}s"]
    rows = table[(table["layer"] == unit.layer) & (unit.kind == "mlp" or table[unit.kind] == unit.number)]
    for _, row in rows.iterrows():
        if results.study == "typos":
            scores = ", ".join(f"{row[name]:.3f} on {name}" for name in ("clean", "typo", "split"))
            text.finding(
                f"Δ = {interval(row, 'delta', '.3f')}, over {row['n']} words. Its score is {scores} inputs."
            )
        else:
            estimated = "" if row["exact"] else " That is only an estimate."
            form = effect_form(results.settings, fine=abs(row["effect"]) < 0.01)
            text.finding(f"Its effect is {interval(row, 'effect', form)}, over {row['n']} pairs.{estimated}")


def _exciting(table: pd.DataFrame) -> None:
    st.caption(
        "The words whose typo input excites it most. Blue is a positive activation, and the outlined "
        "tokens count towards its score."
    )
    limit = max(float(np.abs(values[1:]).max()) for values in table["activations"])
    for _, rows in table.groupby("sample", sort=False):
        records = rows.to_dict("records")
        strips = [
            text.strip(row["input"], row["tokens"], row["marked"], row["activations"], limit)
            for row in records
        ]
        st.html(text.strip("", [f"{records[0]['word']}: {records[0]['score']:.2f}"]) + "".join(strips))


def panel(results: Results) -> None:
    run, unit = results.run, ablations.focus()
    if run is None or unit is None or not shape_of(run).has(unit):
        return
    model = resources.models().held(model_of(run, results.request.spec.device))

    def computed(function: str, *arguments: Any) -> pd.DataFrame:
        return _computed(model, run, resources.version(run), function, unit, *arguments)

    with st.container(border=True, key="details"), text.explained():
        with st.container(horizontal=True, vertical_alignment="center"):
            st.subheader(f"{'MLP' if unit.kind == 'mlp' else unit.kind.capitalize()} {unit}")
            st.button(
                "Switch it on" if unit in ablations.active() else "Switch it off",
                on_click=ablations.toggle,
                args=(unit,),
            )
            st.button("Close", on_click=ablations.FOCUS.set, args=("",))
        _summary(results, unit)
        if model is None:
            st.caption("More appears here once the model is loaded.")
        elif results.study == "typos" and unit.kind == "neuron":
            _exciting(computed("exciting_samples"))
        elif results.study == "typos" and unit.kind == "head":
            words = results.tables["samples"].set_index("sample")["word"][:500]
            sample = st.selectbox(
                "Word", words.index.tolist(), format_func=lambda n: f"{n + 1}. {words[n]}", width=250
            )
            table = computed("head_attention", sample)
            chart = tokens.attention_maps(
                table, input_labels(results.tables["samples"], sample), f"Attention of head {unit}"
            )
            figures.show(
                "head_attention",
                [chart],
                "The same word's clean, typo and split inputs.",
                {"attention": lambda: table},
            )
        elif unit.kind == "head" and "behaviour_sentences" in run:
            table = computed("head_behaviour")
            panels = [
                tokens.last_rows(table, f"Where head {unit} looks from the last position"),
                tokens.attention_scatter(table, f"What head {unit} reads and writes"),
            ]
            figures.show(
                "head_behaviour",
                panels,
                "A head that copies what it looks at has points that rise to the right.",
                {"tokens": lambda: table},
            )
        elif unit.kind == "neuron" and "grid_prompts" in run:
            table = computed("neuron_grid")
            figures.show(
                "grid",
                [maps.neuron_grid(table)],
                "Its activation at the last token.",
                {"grid": lambda: table},
            )
        elif results.study == "arithmetic" and unit.kind != "mlp":
            st.caption(
                f"Run the {'Behaviour' if unit.kind == 'head' else 'Circuit'} page to see what it responds to."
            )
