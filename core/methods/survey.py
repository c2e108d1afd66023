"""One pass over many texts that keeps, for every unit at once, which texts excite it."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import kernels
from lesion.core.engine.attention import Place
from lesion.core.engine.batches import everywhere, in_batches, tree_costs
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Row, pack
from lesion.core.model.tokens import Ids
from lesion.core.model.units import KINDS, Kind
from lesion.core.seeds import rng
from lesion.core.stats.intervals import Arrays

#: How many texts are kept for each unit. Those that are `drawn` are a sample in which stronger texts are likelier.
KEPT = {"highest": 8, "drawn": 16, "lowest": 3}
#: A text's chance of being drawn is its peak to this power. Most texts leave a neuron near zero.
_POWER = 3
#: The sequences that give heads their scores: how many, and the most tokens in each half.
_SEQUENCES, _HALF = 4, 50


class Activations:
    """A unit's activation on a token: a neuron's own value, or the length of a head's or an MLP's output."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._gram = cache(self._gram_of)

    def _gram_of(self, layer: int) -> Float[Tensor, "heads width width"]:
        weights = kernels.matrix(self._model.projection(layer)).T.unflatten(0, (self._model.shape.heads, -1))
        return weights @ weights.mT

    def __call__(
        self, place: Place, values: Float[Tensor, "tokens columns"]
    ) -> Float[Tensor, "tokens units"]:
        if place[0] == "head":
            z = values.unflatten(1, (self._model.shape.heads, -1)).transpose(0, 1)
            return ((z @ self._gram(place[1])) * z).sum(-1).clamp_min(0).sqrt().T
        return values if place[0] == "neuron" else values.norm(dim=-1, keepdim=True)


def _keys(kind: Kind, highest: Tensor, lowest: Tensor, noise: Tensor) -> dict[str, Tensor]:
    """Return what ranks some texts in each list, as texts × units. Gumbel noise makes a running top a sample."""
    keys = {"highest": highest, "drawn": _POWER * highest.clamp_min(1e-9).log() + noise[:, None]}
    return keys | ({"lowest": -lowest} if kind == "neuron" else {})


def surveyed(model: Model, activations: Activations, state: Arrays, rows: dict[int, Ids]) -> Arrays:
    """Return a survey's state after some more texts, which are given by their numbers. It starts empty.

    For each kind and list, the state has the best `texts` of every unit with their `keys`. It also has the `sums` of
    each kind's values, and the count of `tokens`. First tokens are left out: their values are huge in any text.
    """
    kinds = [kind for kind in KINDS if model.shape.per_layer(kind)]

    def work(numbers: Sequence[int]) -> Arrays:
        tree = pack([Row(rows[number]) for number in numbers])
        nodes = tree.nodes([1] * len(numbers))
        owners = torch.arange(len(numbers)).repeat_interleave(
            torch.tensor([len(rows[n]) - 1 for n in numbers])
        )
        found: dict[Place, list[Tensor]] = {}

        def reduce(place: Place, values: Tensor) -> None:
            values = values[nodes.to(values.device)]
            each = activations(place, values)
            index, blank = (
                owners.to(each.device)[:, None].expand_as(each),
                each.new_zeros(len(numbers), each.shape[1]),
            )
            peaks = [
                blank.scatter_reduce(0, index, each, how, include_self=False) for how in ("amax", "amin")
            ]
            found[place] = [part.cpu() for part in (*peaks, values.sum(0)[None])]

        model.run(tree, {place: partial(reduce, place) for place in everywhere(model, *kinds)})
        noise = -torch.tensor([rng(0, "drawn text", number).expovariate(1) for number in numbers]).log()
        after = {"tokens": state.get("tokens", np.zeros(1)) + len(nodes)}
        for kind in kinds:
            highest, lowest, sums = (
                torch.cat(parts, dim=1)
                for parts in zip(*map(found.__getitem__, everywhere(model, kind)), strict=True)
            )
            after[f"{kind}_sums"] = state.get(f"{kind}_sums", 0) + sums[0].double().numpy()
            for name, keys in _keys(kind, highest, lowest, noise).items():
                texts, prefix = (
                    torch.tensor(numbers, dtype=torch.int32)[:, None].expand_as(keys),
                    f"{kind}_{name}",
                )
                if state:
                    keys = torch.cat([torch.from_numpy(state[f"{prefix}_keys"]), keys])
                    texts = torch.cat([torch.from_numpy(state[f"{prefix}_texts"]), texts])
                keys, best = keys.topk(min(KEPT[name], len(keys)), dim=0)
                after |= {f"{prefix}_keys": keys.numpy(), f"{prefix}_texts": texts.gather(0, best).numpy()}
        return after

    for after in in_batches(model, list(rows), tree_costs(list(rows.values())), work):
        state = after
    return state


def repeated_sequences(model: Model) -> tuple[list[Ids], int]:
    """Return sequences of a first token and then the same random tokens twice, and the length of one half."""
    tokens, half = model.tokens, min(_HALF, (model.shape.context - 1) // 2)
    known = min(tokens.size, len(model.net.get_input_embeddings().weight))
    ordinary = [token for token in range(known) if not tokens.is_added(token)]
    drawn = [rng(0, "repeated tokens", number).sample(ordinary, half + 1) for number in range(_SEQUENCES)]
    return [(*(tokens.bos[:1] or some[:1]), *some[1:], *some[1:]) for some in drawn], half


def head_scores(model: Model) -> Arrays:
    """Return every head's mean attention to three places, as layers × heads, on random tokens that are repeated."""
    sequences, half = repeated_sequences(model)
    later, second = torch.arange(2, 2 * half + 1), torch.arange(half + 1, 2 * half + 1)
    places = {
        "previous_token": (later, later - 1),
        "duplicate_token": (second, second - half),
        "induction": (second, second - half + 1),
    }
    scores = {name: np.zeros((model.shape.layers, model.shape.heads)) for name in places}

    def read(layer: int, weights: Tensor) -> None:
        for name, (queries, keys) in places.items():
            scores[name][layer] += weights.cpu()[queries, :, keys].mean(0).numpy() / len(sequences)

    for ids in sequences:
        model.run(
            pack([Row(ids)]), {place: partial(read, place[1]) for place in everywhere(model, "attention")}
        )
    return scores
