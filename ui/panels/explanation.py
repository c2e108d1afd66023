"""Why the model said one token: the graph in the Playground, and the panel that answers a cut."""

from functools import partial
from html import escape
from typing import Any

import streamlit as st

from lesion.core.charts.explain_figures import pruned_graph
from lesion.core.data.reading.cells import visible
from lesion.core.model.nodes import Node, format_nodes
from lesion.core.model.units import format_units
from lesion.core.runs.run import Run, model_of, shape_of
from lesion.core.stages.sentences import counted, with_kinds
from lesion.core.tasks.explain.cuts import REPORTED
from lesion.core.tasks.explain.nodes import left_out, nodes_of, percent, supporting
from lesion.ui import navigation, work
from lesion.ui.panels import cards, labels, offers
from lesion.ui.panels.results import Results
from lesion.ui.state import changing, choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, figures, text

STAGES = ("nodes", "cuts", "reply")
_HELP = "Click a node to cut it and see its card. A line is the part of its effect that passes through a later node."


def results_of(view: View) -> Results:
    """Return the explanation that a view asks for. One that was opened is shown even if its model has since changed."""
    request, opened = choices.explanation_of(view), resources.run_by_id(view.explained)
    same = opened is not None and (resources.settings_of(opened).key(), model_of(opened).name) == (
        request.settings.key(),
        request.spec.name,
    )
    return Results(
        request, STAGES, view.explained * same, examples=False, page=navigation.PAGES["Playground"]
    )


def _explaining(view: View) -> View:
    """The event that computes whatever the view's explanation lacks."""
    results = results_of(view)
    if all(map(results.has, STAGES)):
        return view
    return offers.starting(results.request, STAGES, lambda view: view)(view)


def _heading(results: Results) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="small"):
        labels.label(results)
        if not results.running and not all(map(results.has, STAGES)):
            price = offers.price(results.request, STAGES)
            unusable = isinstance(resources.size(results.request.spec.name), str)
            label = "Explain it" + (f" ({price})" if price else "")
            controls.button(label, _explaining, type="primary", key="explain", disabled=unusable)
        labels.actions(results)
    offers.trouble(results)


def _reply(results: Results) -> None:
    """Draw the model's reply, in which any token can be chosen."""
    if "reply" not in results.tables:
        return
    view, reply = session.view(), results.tables["reply"]
    own = reply["id"].tolist()[view.token : view.token + 1] == [results.tables["answer"]["id"][0]]

    def choose(number: int, view: View) -> View:
        return _explaining(view.asking(token=number, answer="", versus=""))

    st.caption("The model's reply. Click any token of it, to have that one explained.")
    with st.container(key="reply", horizontal=True, gap=None):
        for number, token in enumerate(reply["token"]):
            kind = "primary" if own and number == view.token else "secondary"
            controls.button(
                text.plain(visible(token)), partial(choose, number), key=f"reply-{number}", type=kind
            )


def _cut(run: Run) -> frozenset[Node]:
    """Return those of the view's cut nodes that this prompt and this model have."""
    length = len(run["samples"]["prompt_ids"][0])
    return frozenset(n for n in session.view().cuts if n.position < length and shape_of(run).has(n.unit))


def _graph(results: Results) -> None:
    view, nodes = session.view(), results.tables["nodes"]
    most = int(nodes["shown"].sum())
    count = min(view.nodes, most)
    key = results.key, count, format_nodes(view.cuts)
    chart = figures.built_once(partial(pruned_graph, results.tables, count, view.cuts), "graph-0", key)
    with st.container(key="figure-graph", gap="xsmall"):
        figures.panel("graph-0", chart, key, stretch=False)
        tables = {name: partial(results.tables[name].copy) for name in ("nodes", "links")}
        figures.footer("graph", _HELP, partial(pruned_graph, results.tables, count), tables)
    if most > 1:
        controls.slider("Nodes to show", "nodes", count, 1, most)
    st.caption(left_out(nodes, count))


def _card(results: Results) -> None:
    view = session.view()
    if view.unit is None or results.run is None or not shape_of(results.run).has(view.unit):
        work.drop("card")
        return
    with st.container(border=True, key="details"), text.explained():
        with st.container(horizontal=True, vertical_alignment="center"):
            name = with_kinds([view.unit])
            st.subheader(name[0].upper() + name[1:])
            controls.button("Close", lambda view: view.replace(unit=None, chart=""), type="tertiary")
        cards.draw(results.request.spec, view.unit)


def _on_more_prompts(nodes: list[Node], view: View) -> View:
    units = {node.unit for node in nodes}
    session.session().tell(
        f"The set to test is now {with_kinds(units, 12)}. Give some prompts like yours here, run them, and Test "
        "compares these units with others."
    )
    return (
        changing.with_only(choices.spelt_out(view).cleared(), units)
        .with_setting("units", format_units(units), "")
        .replace(unit=None)
    )


def draw() -> None:
    results = results_of(session.view())
    _heading(results)
    if not (found := results.finding("nodes")):
        text.method(
            "Lesion estimates what every head and neuron, at every position, does for the next token. It then cuts "
            "the strongest one at a time to measure them, and draws them as a graph."
        )
        return
    answer, *evidence = found.splitlines()
    text.finding(answer if results.has("nodes") else f"So far: {answer}")
    _graph(results)
    _card(results)
    text.evidence(evidence)
    labels.notes(results, "nodes")
    if not results.has("cuts"):
        return
    st.header("What is left of the answer without them?")
    results.answer("cuts")
    results.figure("cuts")
    if top := nodes_of(supporting(results.tables["nodes"])[:REPORTED]):
        event = session.going("Own_data", partial(_on_more_prompts, sorted(session.view().cuts) or top))
        help = (
            "Takes the nodes that you cut, or else the ten that support the answer most, to your own prompts."
        )
        controls.button("Test on more prompts", event, help=help, icon=":material/arrow_forward:")


def _said(run: Run, purpose: str, nodes: frozenset[Node]) -> Any:
    spec, models = choices.spec_of(session.view()), resources.models()

    def compute() -> Any:
        model = models.get(spec)
        from lesion.core.inspect.cut_prompt import after_cutting

        return after_cutting(model, run, nodes, resources.store())

    job = work.run_in_background(purpose, spec, (run.id, nodes), compute, ("cut" if purpose != "cut" else ""))
    if job.error:
        work.failed(job, purpose)
    return job.value


def _outcome(token: str, intact: Any, cut: Any) -> str:
    def cells(said: Any) -> list[str]:
        if said is None:
            return ['<span class="big blank">–</span>', "", ""]
        likeliest = zip(said.tokens["token"], said.tokens["probability"], strict=True)
        return [
            f'<span class="big">{percent(said.probability).replace("under ", "&lt;").replace("over ", "&gt;")}</span>',
            "<br>".join(f"{share:.0%} {text.token(label)}" for label, share in likeliest),
            f'<p class="reply">{escape(visible(said.reply))}</p>',
        ]

    names = {"probability": f"Probability of {text.token(token)}", "tokens": "Next token", "reply": "Reply"}
    rows = "".join(
        f'<tr id="cut-{key}"><th>{name}</th><td>{before}</td><td>{after}</td></tr>'
        for (key, name), before, after in zip(names.items(), cells(intact), cells(cut), strict=True)
    )
    return f'<table class="live" id="cuts"><thead><tr><th></th><th>intact</th><th>cut</th></tr></thead>{rows}</table>'


def panel() -> None:
    results = results_of(session.view())
    run = results.run if results.has("nodes") else None
    cut = frozenset() if run is None else _cut(run)
    _reply(results)
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        headline = counted(len(cut), "node") + " cut" if cut else "Nothing is cut"
        st.html(f'<p class="headline">{headline}</p>')
        controls.button(
            "Clear",
            lambda view: view.replace(cuts=frozenset()),
            type="tertiary",
            disabled=not cut,
            key="clear",
        )
    status = ", ".join(f"{node.unit} at position {node.position}" for node in sorted(cut))
    status = status or "Click a node in the graph, to see what the model says without it."
    st.html(f'<p class="status" title="{escape(status)}">{escape(status)}</p>')
    if run is None:
        work.drop("cut", "intact")
        return
    intact = changed = None
    if cut and work.may_load(spec := results.request.spec, "See the effect"):
        changed, intact = _said(run, "cut", cut), _said(run, "intact", frozenset())
        if changed is None:
            st.caption(work.doing(spec, "Computing"))
    st.html(_outcome(results.tables["answer"]["token"][0], intact, changed))
    if top := nodes_of(supporting(results.tables["nodes"])[:REPORTED]):
        label = f"Cut the top {counted(len(top), 'supporting node')}"
        controls.button(label, lambda view: view.replace(cuts=frozenset(top)), width="stretch")
    if session.active():
        st.caption("The units that are switched off on other pages take no part in an explanation.")
