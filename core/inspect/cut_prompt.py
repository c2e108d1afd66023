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
from lesion.core.model.tokens import Ids
from lesion.core.requests.execute import runner_for
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store

_LIKELIEST, _REPLY = 3, 12


class Said(NamedTuple):
    """The likeliest next tokens, the probability of the token that is explained, and the reply so far."""

    tokens: pd.DataFrame
    probability: float
    reply: str


def _cutting(model: Model, run: Run, nodes: frozenset[Node], store: Store) -> prompting.Applied:
    settings = run.record["settings"]
    model.shape.require(node.unit for node in nodes)
    needs_means = nodes and settings["ablation"] == "mean"
    means = unrelated_means(runner_for(model, store), settings["bos"]) if needs_means else None
    return prompting.Applied(Change.of_nodes(nodes, settings["ablation"]), means)


def _text(model: Model, reply: Ids) -> str:
    return model.tokens.decode(tuple(token for token in reply if token not in model.tokens.endings))


def after_cutting(model: Model, run: Run, nodes: frozenset[Node], store: Store) -> Iterator[Said]:
    """Yield what the model says with these nodes cut, with one more token of its reply each time."""
    ids, applied = ids_of(run["samples"]["prompt_ids"][0]), _cutting(model, run, nodes, store)
    probabilities = prompting.next_probabilities(model, ids, applied)
    table = prompting.likeliest(model, probabilities, _LIKELIEST)
    said = Said(
        table.assign(token=table["id"].map(model.tokens.label)),
        float(probabilities[run["answer"]["id"][0]]),
        "",
    )
    yield said
    for (reply,) in prompting.replies(model, ids, _REPLY, [applied]):
        yield said._replace(reply=_text(model, reply))


def both_replies(
    model: Model, run: Run, nodes: frozenset[Node], store: Store, length: int
) -> Iterator[list[tuple[str, bool]]]:
    """Yield the intact reply and that with these nodes cut, each with whether it has ended, a token further each time.

    Both begin with the tokens of the reply that come before the one that is explained.
    """
    ids = ids_of(run["samples"]["prompt_ids"][0])
    begun = ids[len(ids) - run.record["settings"]["token"] :]
    conditions = [prompting.Applied(), _cutting(model, run, nodes, store)]
    for replies in prompting.replies(model, ids, length, conditions):
        yield [(_text(model, begun + own), not model.tokens.endings.isdisjoint(own)) for own in replies]
