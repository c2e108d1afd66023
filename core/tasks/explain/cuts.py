"""The `cuts` stage: the answer's probability as its strongest nodes are cut together, beside matched nodes."""

import numpy as np
import pandas as pd

from lesion.core.errors import Unavailable
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.samples import of_queries
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.nodes import format_nodes
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, paragraphs
from lesion.core.stages.stage import Stage, Table
from lesion.core.stats.contrasts import FULL_DRAWS
from lesion.core.tasks.explain.nodes import graph_tables, supporting
from lesion.core.tasks.explain.prompt import ExplainStudy, asked, template
from lesion.core.tasks.explain.roles import nodes_of, roles_of
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.explain.words import Words, percent, quoted

SIZES = (1, 3, 5, 10, 20)
#: The size that the finding reports. It is fixed, since the best of several would be picked for its result.
REPORTED = 10


def _drawn(study: ExplainStudy, graph: Tables, query: Query) -> pd.DataFrame:
    """Return, for a graph of each size, what the model says with those of its nodes cut that support the answer."""
    roles = roles_of(graph, Words(study.tokens.labels(query.prompt), template(study)))
    sets = [
        frozenset(role.node for role in roles[:count] if role.supports) for count in range(1, len(roles) + 1)
    ]
    distinct = list(dict.fromkeys(sets))
    conditions = [Condition(Change.of_nodes(nodes, study.settings.ablation)) for nodes in distinct]
    scores = study.measure("Cutting the graph's nodes", of_queries([query]), conditions).scores
    return pd.DataFrame(
        {
            "drawn": count,
            "k": len(nodes),
            "probability": np.exp(float(scores["logprob"][0, arm])),
            "likeliest": study.tokens.label(int(scores["top"][0, arm, 0])),
            "likeliest_probability": float(scores["top_probability"][0, arm, 0]),
            "nodes": format_nodes(nodes),
        }
        for count, (nodes, arm) in enumerate(zip(sets, map(distinct.index, sets), strict=True), start=1)
    )


def _compute(study: ExplainStudy) -> Tables:
    graph = graph_tables(study)
    if not (top := nodes_of(supporting(graph["nodes"]))):
        raise Unavailable("No measured node supports the answer, so there are none to cut together.")
    if len(top) < SIZES[-1]:
        study.note(
            f"Only {counted(len(top), 'measured node')} support the answer, so no more are cut together."
        )
    conditions = [
        Condition(Change.of_nodes(top[:k], study.settings.ablation), {"k": k}, {"matched": FULL_DRAWS})
        for k in SIZES
        if k <= len(top)
    ]
    query = Query(asked(study).ids, (int(graph["answer"]["id"][0]),))
    measured = study.measure("Cutting sets of nodes", of_queries([query]), conditions)
    table = pd.DataFrame(
        {
            "k": arm.labels["k"],
            "choice": arm.choice,
            "draw": arm.draw,
            "probability": np.exp(float(logprob)),
            "nodes": format_nodes(arm.change.nodes),
        }
        for arm, logprob in zip(measured.arms, measured.scores["logprob"][0], strict=True)
    )
    return {
        "cuts": table.sort_values(["k", "choice", "draw"], ascending=[True, False, True], ignore_index=True),
        "graph_cuts": _drawn(study, graph, query),
    }


def _finding(tables: Tables, settings: ExplainSettings) -> str:
    cuts = tables["cuts"]
    k = cuts["k"][cuts["k"] <= REPORTED].max()
    own, others = (
        cuts[(cuts["k"] == k) & (cuts["choice"] == choice)]["probability"] for choice in ("top", "matched")
    )
    which = "the node that supports" if k == 1 else f"the {k} nodes that support"
    said = f"Cutting {which} the answer most leaves it a probability of {percent(own.item())}."
    if "answer" in tables:
        answer = tables["answer"].iloc[0]
        said = (
            f"Cutting {which} {quoted(answer['token'])} most takes its probability from "
            f"{percent(answer['probability'])} to {percent(own.item())}."
        )
    if others.empty:
        return paragraphs(
            said, "No other nodes of the same kinds, layers and positions exist to compare them with."
        )
    return paragraphs(
        f"{said} As many random nodes leave {percent(others.median())}.",
        f"That is the median of {counted(len(others), 'set')} of nodes of the same kinds, layers and positions, which "
        f"leave from {percent(others.min())} to {percent(others.max())}. The top nodes were chosen on this same "
        "prompt, so this is no test of them.",
    )


CUTS = Stage(
    name="cuts",
    question="What is left of the answer without them?",
    compute=_compute,
    tables={
        "cuts": Table(
            "The answer's probability with several nodes cut together",
            {
                "k": "How many nodes are cut",
                "choice": "Those that support the answer most (`top`), or `matched` ones",
            }
            | c.DRAW
            | {
                "probability": "The answer's",
                "nodes": "Which they are, as `9.9@13` for head 9.9 at position 13",
            },
        ),
        "graph_cuts": Table(
            "For a graph of each size, what the model says when its nodes that support the answer are cut together",
            {
                "drawn": "How many nodes the graph has",
                "k": "How many of them are cut",
                "probability": "The answer's",
                "likeliest": "The model's next token then",
                "likeliest_probability": "That token's probability",
                "nodes": "Which are cut",
            },
        ),
    },
    changes=("It does not say what cutting the graph's nodes does.",),
    cost=lambda settings, sizes: 75 * sizes.length,
    finding=_finding,
    methods=lambda tables, settings: (
        f"The nodes that support the answer most were also cut together, beside up to {FULL_DRAWS} random sets of "
        "nodes of the same kinds, layers and positions."
    ),
)
