"""Every node's total and direct effect on one token, and the token that each head reads, from one backward pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import uneven
from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import everywhere, gradient_costs
from lesion.core.engine.edits import Means
from lesion.core.engine.gradients import Tape, first_order, taped
from lesion.core.engine.model import Model, remember
from lesion.core.engine.packing import Row, pack
from lesion.core.methods.node_lists import CANDIDATES, RIVALS, SINK
from lesion.core.model.answers import BETWEEN, FIRST
from lesion.core.model.nodes import node_kinds
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind
from lesion.core.stats.intervals import Arrays, largest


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


def _held(values: Tensor) -> Tensor:
    """A tap through which the copy of the last token passes no gradient."""
    return torch.cat([values[:-1], values[-1:].detach()])


def _watch_held(tape: Tape, place: Place, values: Tensor) -> Tensor:
    return tape.watch(place, _held(values))


def _backward(
    model: Model, ids: Ids, answer: int | None, versus: int | None, said: Arrays, seen: dict[Place, Tensor]
) -> Iterator[tuple[Kind, int, Tensor, Tensor]]:
    """Yield each layer's values of each kind with the score's gradient.

    The last token runs twice. No gradient passes through the heads of its copy, so the last row is that of the direct
    effects. The prediction goes into `said`, and attention's weights and values into `seen`. A long prompt goes back
    through a few layers at a time, so that no pass keeps all of them.
    """
    shape, tree = model.shape, pack([Row(ids + ids[-1:])])
    tree = replace(tree, positions=tree.positions.clamp(max=len(ids) - 1))
    step = max(
        1, int(shape.layers * min(model.budget, model.gradient_budget) / gradient_costs(model, [ids])[0])
    )
    if uneven.shares_keys(model.info):  # a gradient then also goes back by another way than the stream
        step = shape.layers
    inputs: dict[Place, Tensor] = {}
    if step < shape.layers:
        model.run(
            tree, {place: partial(remember, inputs, place) for place in everywhere(model, "resid")[::step]}
        )
    above = torch.empty(0)  # the gradient at the output of the layers in hand
    for first in reversed(range(0, shape.layers, step)):
        end, kept = min(first + step, shape.layers), dict[Place, Tensor]()
        heads = [layer for layer in shape.layers_of("head") if first <= layer < end]
        places = [(kind, n) for kind in node_kinds(shape) for n in shape.layers_of(kind) if first <= n < end]
        with taped(model) as tape:
            taps: dict[Place, Tap] = tape.taps(places) | dict.fromkeys(everywhere(model, "recurrent"), _held)
            for layer in heads:
                taps["head", layer] = partial(_watch_held, tape, ("head", layer))
                taps |= {(site, layer): partial(remember, kept, (site, layer)) for site in ("attention", "v")}
            resume = (first, tape.watch("input", inputs["resid", first])) if inputs else None
            if end < shape.layers:
                taps["resid", end] = partial(remember, kept, ("resid", end))
                model.run(tree, taps, resume=resume, through=end, grad=True)
                score = kept.pop(("resid", end)) * above
            else:
                final = model.run(tree, taps, resume=resume, grad=True)[-2:]
                said |= _prediction(model, final[0], answer, versus)
                score = Score.of(said)(model, final)
                said["score"] = score[:1].detach().cpu().numpy()
            gradients = tape.gradients(score)
        above = gradients.get("input", above)
        seen |= {place: kept.pop(place).detach().cpu() for place in list(kept)}
        for kind, layer in places:
            yield kind, layer, tape.values.pop((kind, layer)).detach(), gradients.pop((kind, layer))


def _candidates(
    model: Model, kind: Kind, layer: int, values: Tensor, gradients: Tensor, change: Tensor
) -> Arrays:
    """Return those of a layer's nodes whose effects may be largest. `change` is what cutting does to `values`."""
    rows = first_order(model.shape, kind, gradients, change).numpy()
    estimates, directs = rows[:-1], np.zeros_like(rows[:-1])
    directs[-1] = rows[-1]
    by_unit = [part.unflatten(1, (rows.shape[1], -1)).cpu().numpy() for part in (values, gradients, change)]
    # A large change can have a small estimate by chance. This is the size that one in a random direction would have.
    squares = [np.einsum("tuw,tuw->tu", part[:-1], part[:-1]) for part in by_unit[1:]]
    doubt = np.sqrt(squares[0].sum(1, keepdims=True) / gradients.shape[1] * squares[1])
    priority = np.maximum(np.abs(estimates), np.abs(directs)) + doubt
    positions, numbers = at = np.unravel_index(largest(priority, CANDIDATES), priority.shape)
    stronger = np.where(np.abs(directs[at]) > np.abs(estimates[at]), -1, positions)
    return {
        "nodes": np.stack([np.full_like(numbers, layer), numbers, positions], axis=1),
        "estimates": estimates[at],
        "directs": directs[at],
        "priority": priority[at],
        "values": by_unit[0][at],
        "gradients": by_unit[1][at],
        "stronger_gradients": by_unit[1][stronger, numbers],
        "total": np.abs(estimates).sum(dtype=float)[None],
    }


def _padded(values: Tensor, width: int) -> np.ndarray:
    """Return a layer's values as wide as the widest head, as taps see `z`."""
    return torch.nn.functional.pad(values, (0, width - values.shape[-1])).float().numpy()


def _reads(model: Model, heads: Arrays, seen: dict[Place, Tensor], means: Means) -> Arrays:
    """Split each head's effect over the tokens that it looks at, and find the one with the largest share.

    A token's part is the attention to it × (its mean − its value) · the gradient. The first token has a mean of its
    own, so what is left over is the part of the attention sink, which does not depend on any word. With no means to
    tell the two apart, all of the first token's part counts as the sink's.
    """
    (layers, numbers, positions), attention, z = heads["nodes"].T, heads["attention"], heads["values"]
    gradient, every, count = heads["stronger_gradients"], np.arange(len(z)), model.shape.heads
    by_layer = {layer: _padded(seen["v", layer][:-1], z.shape[1]) for layer in set(layers.tolist())}
    values = np.stack(
        [
            by_layer[n][:, head * by_layer[n].shape[1] // count]
            for n, head in zip(layers, numbers, strict=True)
        ]
    )
    mixed = (attention[:, None] @ values)[:, 0]
    if not np.allclose(mixed, z, atol=1e-3 * np.abs(z).max()):  # some families multiply by a gate afterwards
        values = values * np.divide(z, mixed, out=np.zeros_like(z), where=mixed != 0).clip(0, 1)[:, None]
    first = later = np.zeros_like(z)
    if means:
        table = means["head"].reshape(*means["head"].shape[:2], count, -1)
        first, later = table[layers, FIRST, numbers], table[layers, BETWEEN, numbers]
    losses = later[:, None] - values
    losses[:, 0] = first - values[:, 0] if means else 0
    parts = attention * (losses @ gradient[..., None])[..., 0]
    whole = ((np.where(positions[:, None], later, first) - z) * gradient).sum(1)
    shares = np.column_stack([parts, whole - parts.sum(1)]) * np.where(whole < 0, -1, 1)[:, None]
    shares /= np.abs(shares).sum(1, keepdims=True).clip(1e-30)
    read = shares.argmax(1)
    read = np.where((read < parts.shape[1]) & (shares[every, read] > 0), read, SINK)
    return {"shares": shares, "reads": read, "unread": z + attention[every, read, None] * losses[every, read]}


def estimate_graph(model: Model, ids: Ids, answer: int | None, versus: int | None, means: Means) -> Arrays:
    """Estimate the effect of cutting every node, and keep those of each kind that may be strongest, in that order.

    With no `answer` it is the model's own next token. With no `means`, a cut gives zero. For each kind the arrays are
    its `nodes` (layer, number and position), and their `estimates`, `directs`, `values` and `gradients`. Heads also
    have their `attention`, each token's `shares` with the sink's last, the position that each `reads`, and its value
    with that token `unread`. `total` is the sum of all nodes' estimated magnitudes.
    """
    said: Arrays = {}
    seen: dict[Place, Tensor] = {}
    parts: dict[Kind, list[Arrays]] = {kind: [] for kind in node_kinds(model.shape)}
    total, rows = 0.0, [BETWEEN if position else FIRST for position in (*range(len(ids)), len(ids) - 1)]
    for kind, layer, values, gradients in _backward(model, ids, answer, versus, said, seen):
        cut = torch.from_numpy(means[kind][layer][rows]).to(values) if means else 0.0
        part = _candidates(model, kind, layer, values, gradients, cut - values)
        total += part.pop("total")[0]
        if kind == "head":
            part["attention"] = seen.pop(("attention", layer)).numpy()[*part["nodes"].T[[2, 1]], :-1]
        parts[kind].append(part)
    for kind, layers in parts.items():
        joined = {name: np.concatenate([part[name] for part in layers]) for name in layers[0]}
        strongest = largest(joined.pop("priority"), CANDIDATES)
        kept = {name: array[strongest] for name, array in joined.items()}
        kept |= _reads(model, kept, seen, means) if kind == "head" else {}
        said |= {f"{kind}_{name}": array for name, array in kept.items() if name != "stronger_gradients"}
    return said | {"total": np.array([total])}
