"""Why one token follows one prompt: the effects of nodes, and the links between them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import uneven
from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import everywhere, gradient_costs, record
from lesion.core.engine.edits import Means, cut_value
from lesion.core.engine.gradients import first_order, taped
from lesion.core.engine.model import Model, remember
from lesion.core.engine.node_passes import NodePasses
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.replay import Replay
from lesion.core.methods import prompting
from lesion.core.methods.node_lists import (
    CANDIDATES,
    FIRST_MEASURED,
    LINKS,
    RIVALS,
    SHOWN,
    listed_nodes,
)
from lesion.core.model.answers import BETWEEN, FIRST
from lesion.core.model.nodes import Node, node_kinds
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind
from lesion.core.stats.intervals import Arrays, largest

#: A link whose estimate is smaller than this, in logits, is rounding.
_NO_LINK = 1e-5


class Score(NamedTuple):
    """The answer's logit, less the mean logit of its rivals."""

    answer: int
    rivals: Ids

    @classmethod
    def of(cls, estimated: Arrays) -> "Score":
        return cls(int(estimated["answer"][0]), tuple(estimated["rivals"].tolist()))

    def __call__(self, model: Model, finals: Float[Tensor, "n hidden"]) -> Float[Tensor, " n"]:
        tokens = (self.answer, *self.rivals)
        logits = model.logit(finals[:, None].expand(-1, len(tokens), -1), tokens)
        return logits[:, 0] - logits[:, 1:].mean(1)


def _prediction(model: Model, final: Tensor, answer: int | None, versus: int | None) -> Arrays:
    """Return what the intact model says, with the answer and the rivals that the score compares."""
    with torch.no_grad():
        logprobs = model.logits(final).log_softmax(-1).cpu()
    likeliest = logprobs.topk(RIVALS + 1).indices.tolist()
    answer = likeliest[0] if answer is None else answer
    rivals = [token for token in likeliest if token != answer][:RIVALS] if versus is None else [versus]
    return {
        "answer": np.array([answer]),
        "rivals": np.array(rivals),
        "likeliest": np.array(likeliest[:1]),
        "logprobs": logprobs[[answer, rivals[0], likeliest[0]]].numpy(),
        "rank": np.array([int((logprobs > logprobs[answer]).sum()) + 1]),
    }


def _backward(
    model: Model, ids: Ids, answer: int | None, versus: int | None, said: Arrays
) -> Iterator[tuple[Kind, int, Tensor, Tensor]]:
    """Yield each layer's values of each kind with the score's gradient, and put the prediction into `said`.

    A long prompt goes back through a few layers at a time, so that no pass keeps all of them.
    """
    layers, tree = model.shape.layers, pack([Row(ids)])
    step = max(1, int(layers * min(model.budget, model.gradient_budget) / gradient_costs(model, [ids])[0]))
    if uneven.shares_keys(model.info):  # a gradient then also goes back by another way than the stream
        step = layers
    inputs = record(model, [ids], [0], everywhere(model, "resid")[::step]) if step < layers else None
    above = torch.empty(0)  # the gradient at the output of the layers in hand
    for first in reversed(range(0, layers, step)):
        end, kept = min(first + step, layers), dict[Place, Tensor]()
        places = [
            (kind, layer)
            for kind in node_kinds(model.shape)
            for layer in range(first, end)
            if layer in model.shape.layers_of(kind)
        ]
        with taped(model) as tape:
            taps: dict[Place, Tap] = tape.taps(places)
            resume = (first, tape.watch("input", inputs["resid", first])) if inputs else None
            if end < layers:
                taps["resid", end] = partial(remember, kept, ("resid", end))
                model.run(tree, taps, resume=resume, through=end, grad=True)
                score = kept.pop(("resid", end)) * above
            else:
                final = model.run(tree, taps, resume=resume, grad=True)[-1:]
                said |= _prediction(model, final[0], answer, versus)
                score = Score.of(said)(model, final)
                said["score"] = score.detach().cpu().numpy()
            gradients = tape.gradients(score)
        above = gradients.get("input", above)
        for kind, layer in places:
            yield kind, layer, tape.values.pop((kind, layer)).detach(), gradients.pop((kind, layer))


def estimate_nodes(model: Model, ids: Ids, answer: int | None, versus: int | None, means: Means) -> Arrays:
    """Estimate the effect of cutting every node, from one backward pass, and keep the strongest of each kind.

    With no `answer` it is the model's own next token. With no `means`, a cut gives zero. For each kind the arrays
    are its `nodes` (layer, number and position), and their `estimates`, `values` and `gradients`. `total` is the
    sum of all nodes' estimated magnitudes.
    """
    said: Arrays = {}
    parts: dict[Kind, list[Arrays]] = {kind: [] for kind in node_kinds(model.shape)}
    total, rows = 0.0, [FIRST] + [BETWEEN] * (len(ids) - 1)
    for kind, layer, values, gradients in _backward(model, ids, answer, versus, said):
        cut = torch.tensor(means[kind][layer])[rows].to(values) if means else 0.0
        estimates = first_order(model.shape, kind, gradients, cut - values).numpy()
        total += float(np.abs(estimates).sum(dtype=float))
        at = np.unravel_index(largest(np.abs(estimates), CANDIDATES), estimates.shape)
        by_unit = (
            part.unflatten(1, (estimates.shape[1], -1))[at].cpu().numpy() for part in (values, gradients)
        )
        nodes = np.stack([np.full_like(at[0], layer), at[1], at[0]], axis=1)
        parts[kind].append(
            {"nodes": nodes, "estimates": estimates[at]}
            | dict(zip(("values", "gradients"), by_unit, strict=True))
        )
    for kind, layers in parts.items():
        joined = {name: np.concatenate([part[name] for part in layers]) for name in layers[0]}
        strongest = largest(np.abs(joined["estimates"]), CANDIDATES)
        said |= {f"{kind}_{name}": array[strongest] for name, array in joined.items()}
    return said | {"total": np.array([total])}


def _direct_effects(passes: NodePasses, score: Score, nodes: Sequence[Node], means: Means) -> np.ndarray:
    """Return the direct effects of some nodes at the last position, which come in order of layer."""
    model, last = passes.model, len(passes.ids) - 1
    donor: dict[Place, Tensor] = {}
    for unit, _ in nodes:
        zeros = np.zeros(model.shape.columns_of(unit.kind), np.float32)
        row = means[unit.kind][unit.layer][BETWEEN if last else FIRST] if means else zeros
        donor[unit.kind, unit.layer] = torch.tensor(row)[None]
    with model.locked():
        replay = Replay(model, passes.trace.take(slice(last, last + 1)))
        finals = model.normalise(replay.patched([node.unit for node in nodes], donor))[:, 0]
        return (score(model, finals) - score(model, passes.intact)).cpu().numpy()


def measure_graph(model: Model, ids: Ids, estimated: Arrays, means: Means) -> Arrays:
    """Measure the strongest nodes of `estimate_nodes`, and the strongest links between those that are shown.

    Nodes are numbered as `listed_nodes` lists them. `links` has a sender and a receiver, which is -1 for the logits.
    """
    kinds, passes, score = node_kinds(model.shape), NodePasses(model, ids), Score.of(estimated)
    nodes, estimates = listed_nodes(model.shape, estimated)
    values, gradients = (
        dict(
            zip(
                nodes,
                (row for kind in kinds for row in torch.tensor(estimated[f"{kind}_{name}"])),
                strict=True,
            )
        )
        for name in ("values", "gradients")
    )

    def changes(finals: Tensor) -> list[float]:
        with model.locked():
            return list((score(model, finals) - score(model, passes.intact)).tolist())

    effects: dict[int, float] = {}
    after_cut: dict[int, dict[Node, Tensor]] = {}
    of_kind = [[n for n, node in enumerate(nodes) if node.unit.kind == kind] for kind in kinds]
    todo = [n for kind, numbers in zip(kinds, of_kind, strict=True) for n in numbers[: FIRST_MEASURED[kind]]]
    while todo:
        finals, seen = passes.run([{nodes[n]: cut_value(model.shape, nodes[n], means)} for n in todo], values)
        effects.update(zip(todo, changes(finals), strict=True))
        after_cut.update(zip(todo, seen, strict=True))
        shown = sorted(effects, key=lambda n: -abs(effects[n]))[:SHOWN]
        weakest = abs(effects[shown[-1]])
        todo = [n for n in range(len(nodes)) if n not in effects and abs(estimates[n]) > weakest]

    guesses = {
        (sender, n): float((after_cut[sender][nodes[n]] - values[nodes[n]]) @ gradients[nodes[n]])
        for sender in shown
        for n in shown
        if nodes[sender].can_reach(nodes[n])
    }
    links = sorted(
        (link for link in guesses if abs(guesses[link]) > _NO_LINK), key=lambda k: -abs(guesses[k])
    )
    links = links[:LINKS]
    through = changes(passes.run([{nodes[n]: after_cut[sender][nodes[n]]} for sender, n in links])[0])
    if last := sorted((n for n in shown if nodes[n].position == len(ids) - 1), key=lambda n: nodes[n].depth):
        links += [(n, -1) for n in last]
        through += _direct_effects(passes, score, [nodes[n] for n in last], means).tolist()
    return {
        "measured": np.array(list(effects)),
        "effects": np.array(list(effects.values())),
        "shown": np.array(shown),
        "links": np.array(links, int).reshape(-1, 2),
        "link_effects": np.array(through, float),
    }


def greedy_reply(model: Model, ids: Ids, length: int) -> Arrays:
    return {"ids": np.array(list(prompting.continuation(model, ids, length)))}
