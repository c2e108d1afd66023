"""The details of the unit that was clicked last, under the chart in which it was clicked."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import altair as alt
import numpy as np
import pandas as pd
import streamlit as st

from lesion.core.charts import maps, tokens
from lesion.core.charts.style import Chart
from lesion.core.charts.typo_figures import input_labels
from lesion.core.inspect import details
from lesion.core.methods.effects import shown_metric
from lesion.core.model.units import Unit
from lesion.core.runs.run import Run, shape_of
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.pairs.wording import Wording
from lesion.core.stages.sentences import counted, interval, with_kinds
from lesion.core.tasks.typos.blocks import split_words
from lesion.ui import work
from lesion.ui.panels import cards
from lesion.ui.panels.results import Results, Slot
from lesion.ui.state import changing, choices, resources, session
from lesion.ui.state.tasks import app_task
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, figures, text

#: The columns that a chart of units may plot, and what each is called.
_PLOTTED = {
    "delta": "Δ",
    "effect": "effect",
    "typo_effect": "effect",
    "numbers": "share of attention on numbers",
}


def _ranks_by(results: Results) -> str:
    return app_task(results.study).ranks_by


def _data_of(chart: Chart) -> list[pd.DataFrame]:
    """The tables of a chart and of its layers."""
    layers = chart.layer if isinstance(chart, alt.LayerChart) else ()
    found = [table for layer in layers for table in _data_of(layer)]
    return [chart.data, *found] if isinstance(chart.data, pd.DataFrame) else found


def _as_charted(results: Results, chart: Chart, unit: Unit) -> str | None:
    """The unit's value in this very chart, which may be one of several that differ in their inputs."""
    for table in _data_of(chart):
        value = next((name for name in _PLOTTED if name in table), None)
        if value is None or not {"unit", "low", "high"} <= set(table):
            continue
        rows = table[table["unit"] == str(unit)]
        if len(rows) != 1:
            continue
        row, form = rows.iloc[0], ".1%" if value == "numbers" else ".3f"
        if value == "effect" and _ranks_by(results) == "patching":
            form = shown_metric(results.tables, results.settings.as_json()).form(fine=abs(row[value]) < 0.01)
        title = chart.title.text if isinstance(chart.title, alt.Title) else chart.title
        title = " ".join(title) if isinstance(title, list) else title
        estimated = " That is only an estimate." if "estimate" in str(row.get("basis", "")) else ""
        return f"In “{title}”, its {_PLOTTED[value]} is {interval(row, value, form)}.{estimated}"
    return None


def _as_stored(results: Results, unit: Unit) -> str | None:
    """The unit's row in the run's main table of its kind."""
    if f"{unit.kind}s" not in results.tables:
        return None
    table = results.tables[f"{unit.kind}s"]
    rows = table[(table["layer"] == unit.layer) & (unit.kind == "mlp" or table[unit.kind] == unit.number)]
    if rows.empty:
        return None
    row = rows.iloc[0]
    if _ranks_by(results) == "separation":
        apart = interval(row, "effect", ".1f")
        return f"On {row['n']:,.0f} held-out texts, the two sets differ in it by {apart} standard deviations."
    if _ranks_by(results) == "habit":
        return (
            f"It is number {row['rank']:,.0f} in the ranking. By a gradient's estimate, zeroing it "
            f"{'lowers' if row['effect'] > 0 else 'raises'} the log-odds of the habit's tokens by "
            f"{abs(row['effect']):.3f}, and costs other text {row['cost']:.5f} nats a token."
        )
    if _ranks_by(results) == "delta":
        scores = ", ".join(f"{row[name]:.3f} on {name}" for name in ("clean", "typo", "split"))
        delta = f"Δ = {interval(row, 'delta', '.3f')}, over {row['n']} samples."
        return f"{delta} Its score is {scores} inputs. {split_words(rows).iloc[0]}"
    estimated = "" if row["exact"] else " That is only an estimate."
    wording = Wording(results.tables, cast(PatchSettings, results.settings))
    effect = f"total effect at “{row['position']}”" if "position" in row else "direct effect"
    patching = wording.patching(row, fine=abs(row["effect"]) < 0.01)
    return f"Its {effect} was measured on {counted(row['n'], 'pair')}: {patching}.{estimated}"


def _computed(run: Run, function: Callable[..., pd.DataFrame], *arguments: Any) -> Any:
    """A function of the model and the run, computed behind the live numbers; `None` until it is done."""
    spec, key = choices.live_spec(session.view()), (run.id, function, arguments)
    return work.result("details", spec, key, lambda model: function(model, run, *arguments))


def _figure(
    name: str, build: Callable[[], list[Chart]], help: str, tables: figures.Sources, *key: object
) -> None:
    """Draw a unit's figure. The details are drawn again with each new number of the panel, so it is built once."""
    key = *key, choices.live_spec(session.view())
    figures.show(name, figures.built_once(build, name, key), help, tables, key)


def _exciting(results: Results, run: Run, unit: Unit) -> None:
    if (table := _computed(run, details.exciting_samples, unit)) is None:
        return
    st.caption(
        "The words whose typo input excites it most. Blue is a positive activation, and the outlined "
        "tokens count towards its score."
    )
    limit = max(float(np.abs(values[1:]).max()) for values in table["activations"])
    for _, rows in table.groupby("sample", sort=False):
        records = rows.to_dict("records")
        strips = [text.strip(r["input"], r["tokens"], r["marked"], r["activations"], limit) for r in records]
        st.html(text.strip("", [f"{records[0]['word']}: {records[0]['score']:.2f}"]) + "".join(strips))


def _attention(results: Results, run: Run, unit: Unit) -> None:
    samples = results.tables["samples"][:500]
    words = {n: f"{n + 1}. {word}" for n, word in zip(samples["sample"], samples["word"], strict=True)}
    sample = controls.select("Word", "word", words, session.view().word, width=250)
    if (table := _computed(run, details.head_attention, unit, sample)) is None:
        return

    def build() -> list[Chart]:
        return [tokens.attention_maps(table, input_labels(samples, sample), f"Attention of head {unit}")]

    typos = counted(results.settings.as_json()["typos"], "typo")
    help = f"The same word's clean, typo and split inputs, with the run's {typos}."
    _figure("head_attention", build, help, {"attention": lambda: table}, results.key, unit, sample)


def _behaviour(results: Results, run: Run, unit: Unit) -> None:
    if (table := _computed(run, details.head_behaviour, unit)) is None:
        return

    def build() -> list[Chart]:
        return [
            tokens.last_rows(table, f"Where head {unit} looks from the last position"),
            tokens.attention_scatter(table, f"What head {unit} reads and writes"),
        ]

    help = "A head that copies what it looks at has points that rise to the right."
    _figure("head_behaviour", build, help, {"tokens": lambda: table}, results.key, unit)


def _grid(results: Results, run: Run, unit: Unit) -> None:
    if (table := _computed(run, details.neuron_grid, unit)) is not None:
        help = "Its activation at the last token."
        _figure("grid", lambda: [maps.neuron_grid(table)], help, {"grid": lambda: table}, results.key, unit)


def _on_samples(results: Results, run: Run, unit: Unit) -> None:
    if (table := _computed(run, details.on_samples, unit)) is None:
        return
    what = "Its attention from the last position" if unit.kind == "head" else "Its activation"
    st.caption(f"{what}, on the first samples, in the intact model. Blue is positive; hover for a value.")
    limit = 1 if unit.kind == "head" else max(float(np.abs(values).max()) for values in table["values"])
    st.html(
        "".join(text.strip("", row["tokens"], (), row["values"], limit) for row in table.to_dict("records"))
    )


def _closer_look(results: Results, unit: Unit) -> Callable[[Results, Run, Unit], None] | None:
    if unit.kind == "mlp" or _ranks_by(results) in ("separation", "habit"):
        return None
    if _ranks_by(results) == "delta":
        return _attention if unit.kind == "head" else _exciting
    if unit.kind == "head" and "behaviour_sentences" in results.tables:
        return _behaviour
    return _grid if unit.kind == "neuron" and "grid_prompts" in results.tables else _on_samples


def _header(unit: Unit, closes: bool) -> None:
    view = session.view()
    event: session.Event = partial(changing.toggled, unit=unit, chart=view.chart)
    with st.container(horizontal=True, vertical_alignment="center"):
        name = with_kinds([unit])
        st.subheader(name[0].upper() + name[1:])
        if view.chart.startswith("edges") and closes:
            label, event = (
                "Put it back" if str(unit) in view.cut else "Cut it",
                lambda view: view.with_cut_toggled(str(unit)),
            )
        elif view.change and (view.change.keep_only or view.change.amount):
            label = "Take it out of the set" if unit in session.active() else "Add it to the set"
        else:
            label = "Switch it on" if unit in session.active() else "Switch it off"
        controls.button(label, event, key="details-toggle")
        if closes:
            controls.button("Close", lambda view: view.replace(unit=None, chart=""), type="tertiary")


def _shown_unit(results: Results) -> Unit | None:
    """The unit that was chosen last. The Unit page otherwise starts from the run's strongest head."""
    unit, run = session.view().unit, results.run
    if unit is None and "card" in results.slots and run is not None:
        return next(iter(resources.top(run.id, "head", 1)), None)
    return unit


def _choose(run: Run, view: View, name: str) -> View:
    unit = Unit.parse(name)
    shape_of(run).require([unit])
    return view.replace(unit=unit, chart="card")


def chooser(results: Results) -> None:
    """The top of the Unit page: a unit by name, and the place for its details."""
    if (run := results.run) is None:
        st.info("Run this page, and then choose any head, neuron or MLP here.")
        return
    text.method("Name a unit here, or click one in any chart, to see its effect and what it responds to.")
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall"):
        controls.text(
            "Unit", "card-unit", "", partial(_choose, run), placeholder="24.2, n24.700 or m24", width=190
        )
        for unit in [*resources.top(run.id, "head", 3), *resources.top(run.id, "neuron", 2)]:
            controls.button(with_kinds([unit]), partial(_choose, run, name=str(unit)), type="tertiary")
    results.slots["card"] = Slot(None, st.container(key="slot-card"))


def panel(results: Results) -> None:
    run, view = results.run, session.view()
    for slot in results.slots.values():
        slot.place.empty()  # a fragment may only fill a container that it has always written to
    unit = _shown_unit(results)
    if run is None or unit is None or not shape_of(run).has(unit) or not results.slots:
        work.drop("details", "card")
        return
    clicked = results.slots.get(view.chart)
    slot = clicked or next(iter(results.slots.values()))
    with slot.place, st.container(border=True, key="details"), text.explained():
        _header(unit, closes=slot.chart is not None)
        in_main_map = (
            view.chart in ("heads-0", "card") or clicked is None or _ranks_by(results) == "separation"
        )
        if sentence := (None if in_main_map else _as_charted(results, slot.chart, unit)) or _as_stored(
            results, unit
        ):
            text.finding(sentence)
        look, spec = _closer_look(results, unit), results.request.spec
        if look and work.allowed(spec):
            if sentence := work.beside(run, spec):
                st.caption(sentence)
            look(results, run, unit)
        elif look:
            work.may_load(spec, "See what it does on these samples", "load-details")
        cards.draw(spec, unit)
