"""What a model says after an explanation's prompt when some of its nodes are cut."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from lesion.core.engine.model import Model
from lesion.core.experiments.samples import ids_of
from lesion.core.experiments.unrelated import unrelated_means
from lesion.core.methods import prompting
from lesion.core.model.changes import Change
from lesion.core.model.nodes import Node
from lesion.core.requests.execute import runner_for
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store

_LIKELIEST, _REPLY = 5, 12


class Said(NamedTuple):
    """The likeliest next tokens, the probability of the token that is explained, and the reply so far."""

    tokens: pd.DataFrame
    probability: float
    reply: str


def after_cutting(model: Model, run: Run, nodes: frozenset[Node], store: Store) -> Iterator[Said]:
    """Yield what the model says with these nodes cut, with one more token of its reply each time."""
    settings, ids = run.record["settings"], ids_of(run["samples"]["prompt_ids"][0])
    model.shape.require(node.unit for node in nodes)
    needs_means = nodes and settings["ablation"] == "mean"
    means = unrelated_means(runner_for(model, store), settings["bos"]) if needs_means else None
    applied = prompting.Applied(Change.of_nodes(nodes, settings["ablation"]), means)
    probabilities = prompting.next_probabilities(model, ids, applied)
    table = prompting.likeliest(model, probabilities, _LIKELIEST)
    said = Said(
        table.assign(token=table["id"].map(model.tokens.label)),
        float(probabilities[run["answer"]["id"][0]]),
        "",
    )
    yield said
    reply: tuple[int, ...] = ()
    for token in prompting.continuation(model, ids, _REPLY, applied):
        reply += () if token in model.tokens.endings else (token,)
        yield said._replace(reply=model.tokens.decode(reply))
