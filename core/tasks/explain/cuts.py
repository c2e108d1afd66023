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
from lesion.core.tasks.explain.nodes import graph_tables, nodes_of, percent, supporting
from lesion.core.tasks.explain.prompt import ExplainStudy, asked
from lesion.core.tasks.explain.settings import ExplainSettings

SIZES = (1, 3, 5, 10, 20)
#: The size that the finding reports. It is fixed, since the best of several would be picked for its result.
REPORTED = 10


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
        "cuts": table.sort_values(["k", "choice", "draw"], ascending=[True, False, True], ignore_index=True)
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
            f"Cutting {which} “{answer['token']}” most takes its probability from {percent(answer['probability'])} to "
            f"{percent(own.item())}."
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
        )
    },
    cost=lambda settings, sizes: 60 * sizes.length,
    finding=_finding,
    methods=lambda tables, settings: (
        f"The nodes that support the answer most were also cut together, beside up to {FULL_DRAWS} random sets of "
        "nodes of the same kinds, layers and positions."
    ),
)
