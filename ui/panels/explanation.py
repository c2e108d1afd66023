"""Why the model said one token: the graph in the Playground, and the panel that answers a cut."""

from contextlib import suppress
from functools import partial
from html import escape
from typing import Any

import streamlit as st

from lesion.core.charts.explain_figures import FIGURES, told_graph
from lesion.core.charts.node_graph import node_graph
from lesion.core.data.reading.cells import visible
from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.nodes import Node, format_nodes
from lesion.core.runs.run import Run, model_of, shape_of, stage_versions
from lesion.core.stages.sentences import counted
from lesion.core.tasks.explain.nodes import NODES
from lesion.core.tasks.explain.retelling import finding
from lesion.core.tasks.explain.roles import roles_of
from lesion.core.tasks.explain.words import Words, percent
from lesion.ui import navigation, work
from lesion.ui.panels import handing, labels, node_card, offers
from lesion.ui.panels.results import Results
from lesion.ui.state import choices, resources, session
from lesion.ui.state.view import View
from lesion.ui.widgets import controls, figures, text

STAGES = ("nodes", "cuts", "reply")
_HELP = f"Click a node to see its card, and to cut it. {FIGURES['graph'].about.partition('. ')[2]}"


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


def _is_whole(results: Results) -> bool:
    """Return whether the explanation has every stage, as this release makes them."""
    versions = {} if results.run is None else stage_versions(results.run)
    return all(map(results.has, STAGES)) and versions.get("nodes") == NODES.version


def _explaining(view: View) -> View:
    """The event that computes whatever the view's explanation lacks."""
    results = results_of(view)
    if _is_whole(results):
        return view
    return offers.starting(results.request, STAGES, lambda view: view.replace(explained=""))(view)


def _heading(results: Results) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="small"):
        labels.label(results)
        if not results.running and not _is_whole(results):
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


def cut_nodes() -> frozenset[Node]:
    """Return the nodes that are cut in the Playground's explanation, if it has one."""
    with suppress(LesionError):  # the explanation's own view says what is wrong with the question
        if session.view().cuts and (results := results_of(session.view())).run and results.has("nodes"):
            return _cut(results.run)
    return frozenset()


def headline(cut: frozenset[Node]) -> str:
    return counted(len(cut), "node") + " cut" if cut else "Nothing is cut"


def replies(length: int) -> Any:
    """Return the intact reply and that with the nodes cut, for the Reply view, once there is something to show."""
    run, cut, store = results_of(session.view()).run, cut_nodes(), resources.store()
    assert run is not None

    def compute(model: Any) -> Any:
        from lesion.core.inspect.cut_prompt import both_replies

        return both_replies(model, run, cut, store, length)

    return work.result("playground", choices.spec_of(session.view()), (run.id, cut, length), compute)


def _count(results: Results) -> int:
    return min(session.view().nodes, int(results.tables["nodes"]["shown"].sum()))


def _supporting(results: Results) -> frozenset[Node]:
    """Return the drawn nodes that support the answer."""
    roles = roles_of(results.tables, Words.of(results.tables), _count(results))
    return frozenset(role.node for role in roles if role.supports)


def _graph(results: Results) -> None:
    view, count = session.view(), _count(results)
    key = results.key, count, format_nodes(view.cuts), str(view.node)
    chart = figures.built_once(
        partial(node_graph, results.tables, count, view.cuts, view.node), "graph-0", key
    )
    with st.container(key="figure-graph", gap="xsmall"):
        figures.panel("graph-0", chart, key, stretch=False)
        if (most := int(results.tables["nodes"]["shown"].sum())) > 1:
            controls.slider("Nodes to show", "nodes", count, 1, most)
        names = [name for name in ("nodes", "links", "looks") if name in results.tables]
        tables = {name: partial(results.tables[name].copy) for name in names}
        figures.footer("graph", _HELP, partial(told_graph, results.tables, count), tables)


def _on_more_prompts(results: Results, nodes: frozenset[Node]) -> session.Event:
    """Return the event that takes these nodes' units to the user's own prompts, with this prompt as the first."""
    settings, sample, answer = (
        dict(results.settings),
        *(results.tables[n].iloc[0] for n in ("samples", "answer")),
    )
    at_the_end = all(node.position == len(sample["prompt_ids"]) - 1 for node in nodes)
    change = Change(
        frozenset(node.unit for node in nodes), settings["ablation"], "last" if at_the_end else "all"
    )
    so_far = sample["continued"]
    prompt, prefill = (settings["prompt"], so_far) if settings["chat"] else (so_far, "")
    answers = {"answer": answer["text"], "wrong_answer": answer["versus_text"]}
    if settings["answer"] and so_far == settings["prefill" if settings["chat"] else "prompt"]:
        answers = {
            "answer": settings["answer"],
            "wrong_answer": settings["versus"],
        }  # whole, as they were typed
    return session.going(
        "Own_data", partial(handing.to_own_prompts, change=change, prompt=prompt, prefill=prefill, **answers)
    )


def draw() -> None:
    results = results_of(session.view())
    if not (results.has("nodes") or results.partial_has("nodes")):
        _heading(results)
        text.method(
            "Lesion finds the heads and neurons that make the next token, and measures which words they read and "
            "which tokens they raise. It tells you why in a few sentences and a graph."
        )
        return
    told, *evidence = finding(results.tables, _count(results)).splitlines()
    with st.container(key="told"):
        text.finding(told if results.has("nodes") else f"So far, by estimates: {told}")
    _graph(results)
    _heading(results)
    text.evidence(evidence)
    labels.notes(results, "nodes")
    if not results.has("cuts"):
        return
    st.header("What is left of the answer without them?")
    results.answer("cuts")
    results.figure("cuts")
    if _is_whole(results) and (nodes := cut_nodes() or _supporting(results)):
        event = _on_more_prompts(results, nodes)
        help = "Takes the nodes that you cut, or else the drawn ones that support the answer, to your own prompts."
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
    view = session.view()
    results, why = results_of(view), view.show != "reply"
    run, cut = results.run if results.has("nodes") else None, cut_nodes()
    carded = why and run is not None and node_card.draw(results)
    if why and not carded:
        _reply(results)
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.html(f'<p class="headline">{headline(cut)}</p>')
        controls.button(
            "Clear",
            lambda view: view.replace(cuts=frozenset()),
            type="tertiary",
            disabled=not cut,
            key="clear",
        )
    status = ", ".join(f"{node.unit} at position {node.position}" for node in sorted(cut))
    status = status or "Cut a node from its card, to see what the model says without it."
    st.html(f'<p class="status" title="{escape(status)}">{escape(status)}</p>')
    if run is None:
        work.drop("cut", "intact", "card")
        return
    intact = changed = None
    spec = results.request.spec
    # The Reply view has a button of its own that loads the model.
    if cut and (work.may_load(spec, "See the effect") if why else work.allowed(spec)):
        changed, intact = _said(run, "cut", cut), _said(run, "intact", frozenset())
        if changed is None:
            st.caption(work.doing(spec, "Computing"))
    if cut:
        st.html(_outcome(results.tables["answer"]["token"][0], intact, changed))
    if why and (nodes := _supporting(results)) and nodes != cut:
        label = f"Cut the {counted(len(nodes), 'supporting node')}"
        controls.button(label, lambda view: view.replace(cuts=nodes), width="stretch", key="cut-drawn")
    if session.active():
        st.caption(
            "The units that are switched off on other pages take no part in an explanation or its cuts."
        )
    if carded:
        node_card.on_other_texts(results)
    else:
        work.drop("card")
