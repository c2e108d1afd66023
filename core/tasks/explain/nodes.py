"""The `nodes` stage: which heads and neurons, at which positions, made the token, and through which others."""

from typing import Any

import numpy as np
import pandas as pd

from lesion.core.errors import LesionError
from lesion.core.experiments.unrelated import unrelated_means
from lesion.core.methods import routines
from lesion.core.methods.node_lists import CANDIDATES, LINKS, RIVALS, SHOWN, listed_nodes
from lesion.core.model.nodes import Node
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages.sentences import counted, paragraphs, with_kinds
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.study import once
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.explain.prompt import ExplainStudy, asked
from lesion.core.tasks.explain.settings import ExplainSettings

#: How many nodes a graph has until the user asks for more.
USUAL_NODES = 16
ONE_PROMPT = "This is one prompt, so it says nothing of what these units do on others."
_LINK_COLUMNS = ["sender", "sender_position", "receiver", "receiver_position", "effect"]


@once
def cut_values(study: ExplainStudy) -> Arrays:
    """Return the means that cut nodes take. There are none if they are zeroed."""
    if study.settings.ablation == "zero":
        return {}
    study.advance("Averaging units over unrelated sentences", 0, 0)
    return unrelated_means(study.runner, study.settings.bos)


@once
def estimated(study: ExplainStudy) -> Arrays:
    (ids, answer, versus, _), means = asked(study), cut_values(study)
    study.advance("Estimating every node", 0, 0)
    found = study.runner.call(routines.explaining.estimate_nodes, ids, answer, versus, means)
    if versus is not None and found["answer"][0] == versus:
        raise LesionError(
            f"The model's next token is “{study.tokens.label(versus)}” itself, so there is nothing to contrast. Name "
            "an answer, or contrast it with another token."
        )
    return found


def _answer_table(study: ExplainStudy) -> pd.DataFrame:
    found, label, contrasted = estimated(study), study.tokens.label, asked(study).versus is not None
    own, rival, likeliest = np.exp(found["logprobs"].astype(float))
    row = {
        "token": label(found["answer"][0]),
        "id": found["answer"][0],
        "probability": own,
        "rank": found["rank"][0],
    }
    row |= {
        "versus": label(found["rivals"][0]) * contrasted,
        "versus_probability": rival if contrasted else np.nan,
    }
    row |= {"likeliest": label(found["likeliest"][0]), "likeliest_probability": likeliest}
    return pd.DataFrame([row | {"score": found["score"][0]}])


def _tables(study: ExplainStudy, measured: Arrays | None) -> Tables:
    """Return the stage's tables. Before anything is `measured` they hold estimates, and no links."""
    found, labels = estimated(study), study.tokens.labels(asked(study).ids)
    nodes, estimates = listed_nodes(study.shape, found)
    table = pd.DataFrame(
        {"unit": str(unit), "position": position, "token": labels[position]} for unit, position in nodes
    ).assign(effect=estimates.astype(float), exact=False, estimate=estimates)
    table["share"] = np.abs(estimates) / (found["total"][0] or 1)
    table["shown"] = table.index.isin(measured["shown"] if measured else table["share"].nlargest(SHOWN).index)
    links = []
    if measured:
        table.loc[measured["measured"], "effect"] = measured["effects"]
        table.loc[measured["measured"], "exact"] = True
        ends = [*((str(unit), position) for unit, position in nodes), ("logits", len(labels) - 1)]
        links = [
            (*ends[sender], *ends[receiver], effect)
            for (sender, receiver), effect in zip(measured["links"], measured["link_effects"], strict=True)
        ]
    order = np.lexsort([-table["effect"].abs(), ~table["exact"], ~table["shown"]])
    return {
        "nodes": table.iloc[order].reset_index(drop=True),
        "links": pd.DataFrame(sorted(links, key=lambda link: -abs(link[-1])), columns=_LINK_COLUMNS),
        "answer": _answer_table(study),
    }


@once
def graph_tables(study: ExplainStudy) -> Tables:
    found = estimated(study)
    study.progress.partial(lambda: _tables(study, None))
    study.advance("Measuring the strongest nodes", 0, 0)
    measured = study.runner.call(
        routines.explaining.measure_graph, asked(study).ids, found, cut_values(study)
    )
    return _tables(study, measured)


def _compute(study: ExplainStudy) -> Tables:
    tables = graph_tables(study)
    by_kind = tables["nodes"].groupby([node.unit.kind for node in nodes_of(tables["nodes"])])["exact"].sum()
    if (by_kind == CANDIDATES).any():
        study.note(
            f"At most {CANDIDATES} nodes of a kind are measured, so a node as strong as the weakest may be missing."
        )
    return tables


def nodes_of(table: pd.DataFrame) -> list[Node]:
    return [
        Node(Unit.parse(unit), int(at)) for unit, at in zip(table["unit"], table["position"], strict=True)
    ]


def supporting(nodes: pd.DataFrame) -> pd.DataFrame:
    """Return the measured nodes that support the answer, strongest first."""
    return nodes[nodes["exact"] & (nodes["effect"] < 0)].sort_values("effect", kind="stable")


def percent(probability: float) -> str:
    """Return a probability as a percentage, which is never rounded to 0% or to 100%."""
    if probability < 1e-5:
        return "under 0.001%"
    return "over 99.9%" if probability > 0.999 else f"{100 * probability:.{3 if probability > 0.99 else 2}g}%"


def left_out(nodes: pd.DataFrame, count: int) -> str:
    """Return the sentence on what a graph of the strongest `count` nodes does not show."""
    drawn = nodes[nodes["shown"]][:count]
    return (
        f"The graph has the {counted(len(drawn), 'strongest node')}. It leaves out "
        f"{percent(1 - drawn['share'].sum())} of the sum of all nodes' estimated effects, signs aside."
    )


def _named(row: Any) -> str:
    return f"{with_kinds([Unit.parse(row['unit'])])} at “{row['token']}” (position {row['position']})"


def _rivals(answer: Any) -> str:
    return (
        f"that of “{answer['versus']}”"
        if answer["versus"]
        else f"the mean of the {RIVALS} likeliest other tokens"
    )


def _finding(tables: Tables, settings: ExplainSettings) -> str:
    nodes, answer = tables["nodes"], tables["answer"].iloc[0]
    token, measured = f"“{answer['token']}”", bool(nodes["exact"].any())
    nodes = nodes[nodes["exact"] == measured]
    ranked = nodes.sort_values("effect")
    best, worst = ranked.iloc[0], ranked.iloc[-1]
    rivals = f"“{answer['versus']}”" if answer["versus"] else "other likely tokens"
    about = "" if measured else "an estimated "
    said = f"On this prompt, no node that was measured supports {token}."
    if best["effect"] < 0:
        said = (
            f"On this prompt, {_named(best)} does most for {token}: cutting it lowers that token's logit by "
            f"{about}{-best['effect']:.2g}, compared with {rivals}."
        )
    chance = f"The model gives {token} a probability of {percent(answer['probability'])}."
    if answer["rank"] > 1:
        chance += (
            f" It would not say that: it ranks number {answer['rank']:,}, and the model's choice is "
            f"“{answer['likeliest']}” ({percent(answer['likeliest_probability'])})."
        )
    score = f"Effects are on its score: its logit less {_rivals(answer)}."
    score += f" That is {answer['score']:.2f} with nothing cut."
    against = ""
    if worst["effect"] > 0:
        against = f"The node that works against it most is {_named(worst)}: "
        against += f"cutting that adds {about}{worst['effect']:.2g}."
    return paragraphs(said, f"{chance} {score.replace('is -', 'is −')}", f"{against} {ONE_PROMPT}")


def _methods(tables: Tables, settings: ExplainSettings) -> str:
    given = "its mean over model-written, unrelated sentences, with a mean of its own for the first position"
    nodes = tables["nodes"]
    return (
        "A node is a unit at one position, and was cut by giving it "
        f"{'zero' if settings.ablation == 'zero' else given}. "
        f"The score was the answer's logit less {_rivals(tables['answer'].iloc[0])}. Every node's effect on it was "
        f"estimated by one gradient, and {nodes['exact'].sum()} were then measured, with everything after them "
        f"computed again. A link is the change of the score when its receiver alone takes the value that it has "
        f"with the sender cut. Of the links among the {nodes['shown'].sum()} strongest nodes, at most {LINKS} were "
        "measured, by the size of their estimates. A link to the logits is the sender's direct effect."
    )


_POSITION = "From 0, in the tokens that the model reads"
NODES = Stage(
    name="nodes",
    question="Which heads and neurons made this token?",
    compute=_compute,
    tables={
        "nodes": Table(
            f"The {CANDIDATES} nodes of each kind with the largest estimates. Those of the graph come first",
            {
                "unit": "Such as `9.9` or `n11.1660`",
                "position": _POSITION,
                "token": "The token there",
                "effect": "The change of the score when the node is cut. Below 0, it supports the answer",
                "exact": "Whether it was measured. If not, `effect` is the estimate",
                "estimate": "The effect by a gradient",
                "share": "The estimate's magnitude, as a share of the sum over all nodes",
                "shown": f"Whether it is among the {SHOWN} strongest, which the graph can show",
            },
        ),
        "links": Table(
            "The strongest links between those, all measured",
            {
                "sender": "A unit",
                "sender_position": _POSITION,
                "receiver": "A later unit, or `logits`",
                "receiver_position": _POSITION,
                "effect": "The part of the sender's effect that passes through the receiver",
            },
        ),
        "answer": Table(
            "The token that is explained, in the intact model",
            {
                "token": "Its text",
                "id": "Its id",
                "probability": "Its probability",
                "rank": "From 1",
                "versus": "The token that it is contrasted with, if one was named",
                "versus_probability": "That token's probability",
                "likeliest": "The model's own next token",
                "likeliest_probability": "That token's probability",
                "score": "The answer's logit less that of `versus`, or less the mean of the ten likeliest others",
            },
        ),
    },
    cost=lambda settings, sizes: 45 * sizes.length,
    finding=_finding,
    methods=_methods,
)
