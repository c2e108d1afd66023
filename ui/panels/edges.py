"""A circuit of edges on a page: its graph, which can be cut, and the panel that answers."""

from dataclasses import replace
from functools import partial
from html import escape
from typing import Any

import pandas as pd
import streamlit as st

from lesion.core.charts.edge_graph import MOST_DRAWN, edge_graph
from lesion.core.data.reading import graphs
from lesion.core.requests.request import Request
from lesion.core.runs.run import Run
from lesion.core.stages.edges import words
from lesion.core.stages.edges.stored import CONDITIONS, Stored, is_cut, stored_in
from lesion.core.stages.sentences import counted
from lesion.core.tasks.registry import TASKS
from lesion.ui import work
from lesion.ui.panels import live
from lesion.ui.panels.results import Results, Slot
from lesion.ui.state import choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, figures, text

_NAMES = (
    "whole model",
    "no edges",
    "circuit",
    "circuit without what you cut",
    "circuit without random edges",
    "whole model without what you cut",
)
_HELP = (
    "Information flows upward. An edge's colour is the input that it feeds, and a wider edge has a better rank. "
    "Pale ones lie on no path from input to logits. Click an edge or a node to cut it or to put it back."
)


def with_graph(request: Request) -> Request:
    if not (name := session.view().graph):
        return request
    kept = resources.store().graph(name)
    return replace(request, settings=request.settings.changed(graph=kept["graph"], graph_file=kept["file"]))


def _size(circuit: Stored) -> int | None:
    """How many edges the user asked for, of those that are stored; `None` for the run's own circuit."""
    asked = session.view().edges
    return None if asked is None else max(1, min(asked, len(circuit.edges)))


def finding(results: Results, stored: str) -> str:
    """Return a circuit's finding, which opens with the size that is drawn."""
    if (circuit := stored_in(results.tables)) is None or (size := _size(circuit)) in (
        None,
        circuit.setup["circuit"],
    ):
        return stored
    row, best = circuit.measured(size), f"the best {words.size(circuit, size)}"
    if row is None:
        answer = f"These are {best}. The run did not measure this size, so the panel does."
    elif pd.isna(row["faithfulness"]):
        answer = f"These are {best}. {words.kl(circuit, row)}"
    else:
        answer = f"Alone, {best} {words.recovered(row)} on {counted(row['n'], 'pair')}."
    own = counted(circuit.setup["circuit"], "edge")
    return f"{answer}\nThe rest is about the run's own circuit, of {own}. {stored}"


def graph(results: Results) -> None:
    if (circuit := stored_in(results.tables)) is None:
        return
    size, cut = _size(circuit), session.view().cut
    shown = circuit.at(size)
    key = results.key, size, cut
    chart = figures.built_once(partial(edge_graph, shown, circuit.graph, cut, 520), "edges-0", key)
    with st.container(key="figure-edges", gap="xsmall"):
        figures.panel("edges-0", chart, key, stretch=False)
        more = (
            f" Only the best {MOST_DRAWN} of its {len(shown):,} edges are drawn."
            if len(shown) > MOST_DRAWN
            else ""
        )
        left = shown[~is_cut(shown, cut)]
        title = f"A circuit of {counted(len(left), 'edge')}, of the model's {circuit.setup['edges']:,}"
        figures.footer(
            "edges",
            _HELP + more,
            lambda: (edge_graph(left, circuit.graph) if len(left) else chart).properties(title=title),
            {"edges": partial(circuit.marked, size, cut)},
            {"graph.json": partial(circuit.file, size, cut)},
        )
        place = st.container(key="slot-edges-0")
        results.slots["edges-0"] = Slot(chart, place)


def _cell(row: Any, value: str, form: str, prefix: str) -> str:
    if row is None or pd.isna(row[value]):
        return '<span class="big blank">–</span><br><small>&nbsp;</small>'
    bounds = (
        "&nbsp;"
        if pd.isna(row[f"{prefix}low"])
        else f"{row[f'{prefix}low']:{form}} to {row[f'{prefix}high']:{form}}"
    )
    return f'<span class="big">{row[value]:{form}}</span><br><small>{bounds}</small>'.replace("-", "−")


def _numbers(rows: dict[str, Any], done: bool) -> str:
    """Return the panel's table as HTML. It has the same height before its numbers arrive."""
    body = "".join(
        f"<tr><th>{name}</th><td>{_cell(row, 'faithfulness', '.2f', '')}</td><td>{_cell(row, 'kl', '.2f', 'kl_')}</td>"
        f"<td>{_cell(row, 'accuracy', '.0%', 'accuracy_')}</td></tr>"
        for name, row in zip(_NAMES, map(rows.get, CONDITIONS), strict=True)
        if name != "no edges"
    )
    head = '<tr><th style="width: 27%"></th><th style="width: 27%">faithfulness</th><th>KL</th><th>accuracy</th></tr>'
    marked = ' id="live-circuit"' if done else ""
    return f'<table class="live"{marked}><thead>{head}</thead><tbody>{body}</tbody></table>'


def _slider(circuit: Stored, count: int) -> None:
    measured = circuit.curves.loc[circuit.curves["order"] == circuit.order, "edges"]
    steps = {*(round(2 ** (n / 2)) for n in range(2, 21)), *measured, count, int(circuit.setup["circuit"])}
    sizes = sorted(size for size in steps if size <= min(len(circuit.edges), max(2000, count)))
    if len(sizes) > 1:
        controls.steps("Edges in the circuit", "edges", sizes, count)


def panel(results: Results) -> None:
    run, view, circuit = results.run, session.view(), stored_in(results.tables)
    if view.chart and not view.chart.startswith("edges"):  # a unit was clicked in a chart of paths
        live.panel(results)
        return
    if run is None or circuit is None:
        work.drop("accuracy")
        st.caption("Once there is a circuit, this shows what it does, and what cutting its edges does.")
        return
    size, spec = _size(circuit), choices.live_spec(view)
    shown = circuit.at(size)
    gone = int(is_cut(shown, view.cut).sum())
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.html(f'<p class="headline">{counted(len(shown), "edge")}, {gone or "none"} cut</p>')
        idle = not view.cut and view.edges is None
        controls.button(
            "Reset",
            lambda view: view.replace(cut=frozenset(), edges=None),
            type="tertiary",
            disabled=idle,
            key="clear",
        )
    _slider(circuit, len(shown))

    stored = circuit.measured(size)
    rows, status, done, note = {"circuit": stored}, "", False, ""
    if stored is not None:
        status = f"From the stored run, in {run.record['model']['precision']}."
    if (view.cut or stored is None) and work.may_load(spec, "Measure it"):
        bench = partial(resources.models().circuit_runner, run, circuit, spec)
        job = work.run_in_background(
            "accuracy",
            spec,
            (run.id, circuit.names, size, view.cut),
            lambda: bench().measured(size, view.cut),
        )
        if job.error:
            work.failed(job, "accuracy")
        done, note = not job.active, work.beside(run, spec)
        status = f"Measured on {work.model_words(spec)}." if done else work.doing(spec, "Measuring")
        if (table := job.value) is not None:
            rows = {row["condition"]: row for _, row in table.iterrows()}
    elif not view.cut:
        work.drop("accuracy")
    if "whole model" not in rows:
        whole = {
            "faithfulness": 1.0 if stored is None or pd.notna(stored["faithfulness"]) else None,
            "kl": 0.0,
        }
        rows["whole model"] = pd.Series(whole | {"accuracy": circuit.setup["accuracy_all"]}).reindex(
            circuit.curves.columns
        )
    st.html(_numbers(rows, done))
    pairs = "" if rows["circuit"] is None else f"{counted(rows['circuit']['n'], 'pair')}; 95% intervals. "
    st.html(f'<p class="status">{escape(pairs + status)}</p>')
    if note:
        st.caption(note)
    st.caption(
        "A cut edge carries its value from the counterfactual. A cut node loses all its edges, drawn or not. "
        "The random edges are one set, as many as the circuit lost. Accuracy is that of the first token."
    )


def _import(shown: Run | None, view: View, file: Any) -> View:
    """The circuit is kept in the store, so that a link can name it. It is measured on the shown run's pairs."""
    name = resources.store().keep_graph(file.name, graphs.read(file.getvalue()))
    view = view if shown is None else choices.adopting(view, shown)
    return view.replace(graph=name, cut=frozenset(), edges=None)


def importer(results: Results) -> None:
    if "edges" not in TASKS[results.study].stages:
        return
    st.header("How faithful is another tool's circuit?")
    if name := session.view().graph:
        with st.container(horizontal=True, vertical_alignment="center", border=True):
            st.markdown(
                f":material/description: This page shows **{text.plain(resources.store().graph(name)['file'])}**"
            )
            controls.button(
                "Back to Lesion's circuit",
                lambda view: view.replace(graph="", cut=frozenset(), edges=None),
                type="tertiary",
            )
    else:
        label = "A graph.json in MIB's format, to be measured on these pairs"
        controls.upload(label, "graph-file", partial(_import, results.run), type="json")
