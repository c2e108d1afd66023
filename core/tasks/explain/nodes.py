"""The `nodes` stage: which heads and neurons, at which positions, made the token, and through which others."""

from typing import Any

import numpy as np
import pandas as pd

from lesion.core.errors import LesionError
from lesion.core.experiments.unrelated import unrelated_means
from lesion.core.methods import routines
from lesion.core.methods.node_lists import CANDIDATES, SHOWN, SINK, WRITTEN, Listed
from lesion.core.runs.run import Tables
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.study import once
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.explain.prompt import ExplainStudy, asked, template
from lesion.core.tasks.explain.retelling import finding, rivals_in_words
from lesion.core.tasks.explain.roles import REAL_PART, drawing_order, with_every_column
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.explain.words import Words

#: A node clearly raises a token, or lowers it, if it does so to no more than this share of all tokens.
_CLEAR = 0.01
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
    found = study.runner.call(routines.explaining.estimate_graph, ids, answer, versus, means)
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
        "versus": label(found["rivals"][0]) if contrasted else "",
        "versus_probability": rival if contrasted else np.nan,
    }
    row |= {"likeliest": label(found["likeliest"][0]), "likeliest_probability": likeliest}
    texts = study.tokens.text(found["answer"][0]), study.tokens.text(found["rivals"][0]) if contrasted else ""
    return pd.DataFrame([row | {"score": found["score"][0], "text": texts[0], "versus_text": texts[1]}])


def _clearest(labels: list[str], standing: np.ndarray, supports: bool) -> dict[str, str]:
    """Return the token that a node's writing moves clearly in the way that it acts: the answer, or else a rival."""
    helped = standing if supports else 1 - standing
    if helped[0] >= 1 - _CLEAR:
        return {"raises" if supports else "lowers": labels[0]}
    rival = 1 + int(helped[1:].argmin())
    return {"lowers" if supports else "raises": labels[rival]} if helped[rival] <= _CLEAR else {}


def _writing(study: ExplainStudy, measured: Arrays) -> dict[str, Any]:
    """Return the columns on what nodes write, filled for those whose writing is a real part of their effect."""
    found, label, count = estimated(study), study.tokens.label, len(measured["effects"])
    compared = [label(token) for token in (*found["answer"], *found["rivals"])]
    columns: dict[str, Any] = {"writes": [""] * count, "writes_effect": np.full(count, np.nan)}
    columns |= {"raises": [""] * count, "lowers": [""] * count}
    for place, n in enumerate(measured["writers"]):
        effect = float(measured["write_effects"][place])
        if abs(effect) >= REAL_PART * max(abs(measured["effects"][n]), abs(measured["directs"][n])):
            row = {"writes": " ".join(map(label, measured["written"][place])), "writes_effect": effect}
            for name, value in (row | _clearest(compared, measured["standing"][place], effect < 0)).items():
                columns[name][n] = value
    return columns


def _looks(found: Arrays, listed: Listed, shown: list[int]) -> pd.DataFrame:
    attention, shares = found["head_attention"], found["head_shares"]
    rows = [
        (str(node.unit), node.position, source, attention[n, source], shares[n, source])
        for n in shown
        if (node := listed.nodes[n]).unit.kind == "head"
        for source in range(node.position + 1)
    ]
    return pd.DataFrame(rows, columns=["unit", "position", "source", "attention", "share"])


def _tables(study: ExplainStudy, measured: Arrays | None) -> Tables:
    """Return the stage's tables. Before anything is `measured` they hold estimates, and no links."""
    found, labels = estimated(study), study.tokens.labels(asked(study).ids)
    listed = Listed(study.shape, found, template(study))
    effects, directs = (
        (measured["effects"], measured["directs"]) if measured else (listed.estimates, listed.directs)
    )
    numbers, shown = np.arange(len(effects)), listed.shown(effects, directs)
    units, positions = [str(node.unit) for node in listed.nodes], [node.position for node in listed.nodes]
    table = pd.DataFrame(
        {
            "unit": units,
            "position": positions,
            "token": [labels[position] for position in positions],
            "effect": effects,
            "exact": np.isin(numbers, measured["measured"] if measured else []),
            "estimate": listed.estimates,
            "share": np.abs(listed.estimates) / (found["total"][0] or 1),
            "shown": np.isin(numbers, shown),
            "direct": directs,
            "reads_position": pd.Series(listed.reads, dtype="Int64").mask(listed.reads == SINK),
            "reads_token": ["" if read == SINK else labels[read] for read in listed.reads],
            "reads_share": np.where(numbers < len(found["head_nodes"]), listed.shares, np.nan),
        }
    )
    links = []
    if measured:
        table["reads_effect"] = pd.Series(measured["read_effects"], measured["readers"], float)
        table = table.assign(**_writing(study, measured))
        links = [
            (units[sender], positions[sender], units[receiver], positions[receiver], float(effect))
            for (sender, receiver), effect in zip(measured["links"], measured["link_effects"], strict=True)
        ]
        last = len(labels) - 1
        links += [(units[n], last, "logits", last, directs[n]) for n in shown if positions[n] == last]
    table = with_every_column(table)
    tables = {
        "nodes": table.loc[shown],
        "links": pd.DataFrame(sorted(links, key=lambda link: -abs(link[-1])), columns=_LINK_COLUMNS),
        "answer": _answer_table(study),
    }
    first = drawing_order(tables, Words(labels, template(study)))
    rest = [n for n in np.lexsort([-np.abs(effects), ~table["exact"].to_numpy()]) if n not in shown]
    table = table.loc[first + rest]
    return tables | {"nodes": table.reset_index(drop=True), "looks": _looks(found, listed, shown)}


@once
def graph_tables(study: ExplainStudy) -> Tables:
    found = estimated(study)
    study.progress.partial(lambda: _tables(study, None))
    study.advance("Measuring the strongest nodes", 0, 0)
    measured = study.runner.call(
        routines.explaining.measure_graph, asked(study).ids, found, cut_values(study), template(study)
    )
    return _tables(study, measured)


def supporting(nodes: pd.DataFrame) -> pd.DataFrame:
    """Return the measured nodes that support the answer, strongest first."""
    return nodes[nodes["exact"] & (nodes["effect"] < 0)].sort_values("effect", kind="stable")


def _methods(tables: Tables, settings: ExplainSettings) -> str:
    given = "its mean over model-written, unrelated sentences, with a mean of its own for the first position"
    nodes, reading = tables["nodes"], ""
    if "looks" in tables:
        reading = (
            " A head's effect was split over the tokens that it attends to, by attention × (mean − value) · gradient. "
            "It was said to read the token with the largest share, and that link was measured by cutting that one "
            "value. What a node writes is its output less its cut output, through the final norm and the unembedding."
        )
    return (
        "A node is a unit at one position, and was cut by giving it "
        f"{'zero' if settings.ablation == 'zero' else given}. "
        f"The score was the answer's logit less {rivals_in_words(tables['answer'].iloc[0])}. Every node's effect on it "
        f"was estimated by one gradient, and {nodes['exact'].sum()} were then measured, with everything after them "
        f"computed again. A link is the change of the score when its receiver alone takes the value that it has "
        f"with the sender cut. Of the links among the {nodes['shown'].sum()} nodes that a graph can show, "
        f"{(tables['links']['receiver'] != 'logits').sum()} were measured, by the size of their estimates. A link to "
        f"the logits is the sender's direct effect, with all other heads held fixed.{reading}"
    )


_POSITION = "From 0, in the tokens that the model reads"
NODES = Stage(
    name="nodes",
    question="Which heads and neurons made this token?",
    compute=graph_tables,
    tables={
        "nodes": Table(
            f"The {CANDIDATES} nodes of each kind that may be strongest. Those of the graph come first, in its order",
            {
                "unit": "Such as `9.9` or `n11.1660`",
                "position": _POSITION,
                "token": "The token there",
                "effect": "The change of the score when the node is cut. Below 0, it supports the answer",
                "exact": "Whether it was measured. If not, `effect` is the estimate",
                "estimate": "The effect by a gradient",
                "share": "The estimate's magnitude, as a share of the sum over all nodes",
                "shown": f"Whether it is among the {SHOWN} that the graph can show",
                "direct": "Its effect with all other heads held fixed, which is 0 before the last position",
                "reads_position": "For a head, where the token with the largest share of its effect is. It is empty "
                "if the attention sink has that share",
                "reads_token": "That token",
                "reads_share": "That share, as estimated",
                "reads_effect": "The change of the score when that token's value alone is cut, for this node alone",
                "writes": f"The {WRITTEN} tokens that its output raises most, with spaces between them. It is empty "
                "unless `writes_effect` is at least a third of the larger of `effect` and `direct`",
                "writes_effect": "The change of the score when its output is taken straight out of the logits",
                "raises": "The answer or a rival, if it is in the hundredth of all tokens that the output raises most",
                "lowers": "The same, for those that it lowers most. Only one of the two is given",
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
        "looks": Table(
            "Where each head of the graph looks",
            {
                "unit": "A head",
                "position": _POSITION,
                "source": "The position that it looks at",
                "attention": "Its attention to that position",
                "share": "That token's share of the head's effect, as estimated. Below 0, it pulls the other way",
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
                "text": "The token as it is typed, where `token` makes white space visible",
                "versus_text": "The same for `versus`",
            },
        ),
    },
    cost=lambda settings, sizes: 45 * sizes.length,
    finding=lambda tables, settings: finding(tables),
    changes=(
        "An earlier Lesion made this explanation. It does not say what its nodes read and write, and it misses those "
        "that others make up for. Explain the prompt again for both.",
    ),
    methods=_methods,
)
