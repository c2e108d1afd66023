"""Attention over a prefix tree, plugged into the user's own model through transformers' interface.

No mask function is registered beside it, so transformers hands it no mask. Causality and the sliding
window come from the positions in the tree.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from lesion.core.engine.packing import Pack

NAME = "lesion_tree"
#: The sites that lie within attention.
SITES = ("q", "k", "v", "attention")
#: If all rows begin with at least so many nodes in common, they read one copy of their keys and values.
_COMMON = 32

#: A site and a layer. The sites, with the shape of what a tap sees for N nodes:
#: `resid` (the layer's input) and `mlp` (its MLP's output), N × hidden; `head` (`z`), N × heads·width;
#: `neuron`, N × neurons; `q`, `k` and `v` after rotary, N × their heads × width; and `attention`,
#: N × heads × positions, which can only be read. `attention_write` and `mlp_write`, N × hidden, are
#: what the two sublayers add to the stream, after any norm, and `recurrent` is a recurrent mixer's output.
Place = tuple[str, int]
#: A tap reads a tensor, and may return another to take its place.
Tap = Callable[[Tensor], Tensor | None]


class Weigh(NamedTuple):
    """How a layer turns the products of queries and keys into attention."""

    scaling: float
    window: int | None
    softcap: float | None
    #: Each head's logit for its sink, which takes attention and gives nothing.
    sinks: Tensor | None

    def __call__(self, scores: Tensor, hidden: Tensor) -> Tensor:
        """Return the weights for scaled scores of rows × heads × queries × keys, of which some are hidden."""
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        scores = scores.masked_fill_(hidden, -torch.inf)
        weights = scores.softmax(-1)
        if self.sinks is None:
            return weights
        return weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - self.sinks.float()[:, None, None])


class Mixing(Protocol):
    """How the N tokens of the pass in progress read the tokens before them."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, weigh: Weigh) -> Tensor:
        """Return the heads' outputs as N × heads × width. Each input is 1 × its heads × N × width."""

    def recur(self, forward: Callable[..., Tensor], layer: int, states: Tensor) -> Tensor:
        """Return a recurrent mixer's output for states of 1 × N × hidden.

        The mixer runs on each whole row, so its inputs are cached, as the layer's keys.
        """


@dataclass
class Tree:
    """The `Mixing` of a pass over a prefix tree."""

    pack: Pack
    taps: Mapping[Place, Tap]
    cache: Mapping[Place, Tensor]
    #: The most float32 values to gather at one time.
    room: int
    #: The type in which attention is computed.
    dtype: torch.dtype = torch.float32
    _layouts: dict[Any, tuple[Tensor, ...]] = field(default_factory=dict)

    def layout(self, device: torch.device, window: int | None) -> tuple[Tensor, ...]:
        """Return the pack's indices and its mask on a device, made once a pass."""
        if (device, window) not in self._layouts:
            pack = self.pack
            distance = pack.positions[pack.queries][:, None, :, None] - torch.arange(pack.keys.shape[1])
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            parts = (pack.queries, pack.keys, pack.real, hidden)
            self._layouts[device, window] = tuple(part.to(device) for part in parts)
        return self._layouts[device, window]

    @cached_property
    def common(self) -> int:
        """How many of their first keys all rows have in common, or 0 if those are few."""
        keys = self.pack.keys
        count = int((keys[:, :-1] == keys[0, :-1]).all(0).cumprod(0).sum())
        return count if count >= _COMMON and len(keys) > 1 else 0

    def steps(self, values_a_row: int) -> list[slice]:
        """Return groups of rows that fit the room."""
        rows, step = len(self.pack.keys), max(1, 4 * self.room // self.dtype.itemsize // values_a_row)
        return [slice(first, first + step) for first in range(0, rows, step)]

    def inputs(self, site: str, layer: int, states: Tensor) -> Tensor:
        """Return queries, keys or values as nodes × heads × width: tapped, and after any cached ones."""
        nodes = states[0].transpose(0, 1)
        if (tap := self.taps.get((site, layer))) and (changed := tap(nodes)) is not None:
            nodes = changed
        if site != "q" and (site, layer) in self.cache:
            nodes = torch.cat([spread(self.cache[site, layer], nodes.shape[1]), nodes])
        return nodes.contiguous()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, weigh: Weigh) -> Tensor:
        queries, keys, real, hidden = self.layout(query.device, weigh.window)
        q, k, v = (
            self.inputs(site, layer, states).to(self.dtype)
            for site, states in zip("qkv", (query, key, value), strict=True)
        )
        tap, outputs, maps = self.taps.get(("attention", layer)), [], []
        common, own = keys[:1, : self.common], keys[:, self.common :]
        for rows in self.steps(
            3 * k[0].numel() * own.shape[1] + 3 * q.shape[1] * queries.shape[1] * keys.shape[1]
        ):
            asking = gathered(q, queries[rows]) * weigh.scaling
            scores = grouped_product(asking, gathered(k, own[rows]).mT)
            if self.common:
                scores = torch.cat([_common_product(asking, gathered(k, common).mT), scores], dim=-1)
            weights = weigh(scores, hidden[rows])
            output = grouped_product(weights[..., self.common :], gathered(v, own[rows]))
            if self.common:
                output = output + _common_product(weights[..., : self.common], gathered(v, common))
            outputs.append(output)
            maps += [weights] if tap else []
        if tap:
            tap(_by_node(maps, real).float())
        return _by_node(outputs, real).to(query.dtype)

    def recur(self, forward: Callable[..., Tensor], layer: int, states: Tensor) -> Tensor:
        queries, keys, real, _mask = self.layout(states.device, None)
        nodes = self.inputs("k", layer, states[None])
        self.inputs("v", layer, states[None, ..., :0])
        places, outputs = self.pack.positions.to(keys.device)[queries], []
        for rows in self.steps(64 * nodes.shape[-1] * keys.shape[1]):
            mixed = forward(hidden_states=gathered(nodes, keys[rows])[:, 0])
            outputs.append(mixed.take_along_dim(places[rows, :, None], dim=1)[:, None])
        return _by_node(outputs, real).transpose(0, 1)


CURRENT: ContextVar[Mixing] = ContextVar("mixing")


def spread(states: Tensor, heads: int) -> Tensor:
    """Give each of `heads` query heads its own copy of its group's keys or values."""
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], dim=1)


def grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, where several heads of `left` share one of `right`."""
    rows, heads, length, _ = left.shape
    return (left.reshape(rows, right.shape[1], -1, left.shape[3]) @ right).view(rows, heads, length, -1)


def _common_product(left: Tensor, right: Tensor) -> Tensor:
    """Return the `grouped_product`, where all rows share the one row of `right`."""
    rows, heads, length, _ = left.shape
    product = left.transpose(0, 1).reshape(right.shape[1], -1, left.shape[3]) @ right[0]
    return product.view(heads, rows, length, -1).transpose(0, 1)


def gathered(nodes: Tensor, index: Tensor) -> Tensor:
    """Return the nodes of each row, as rows × heads × nodes × width."""
    heads = nodes.shape[1]
    by_head = index[:, None] * heads + torch.arange(heads, device=index.device)[:, None]
    # In this order a product can read them as they lie. Transposing afterwards would copy them again.
    return nodes.flatten(0, 1).index_select(0, by_head.flatten()).unflatten(0, by_head.shape)


def _by_node(parts: list[Tensor], real: Tensor) -> Tensor:
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    return rows.transpose(1, 2).flatten(0, 1).index_select(0, real)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    weigh = Weigh(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    return CURRENT.get().attend(module.layer_idx, query, key, value, weigh)[None], None


def attend_in_gpt_neo(
    block: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, None]:
    """GPT-Neo does not use transformers' interface, and does not scale its scores."""
    window = block.attention.config.window_size if block.attention_type == "local" else None
    output, _ = attend(SimpleNamespace(layer_idx=block.layer_id), query, key, value, None, 1.0, None, window)
    return output.transpose(1, 2), None


def recur(forward: Callable[..., Tensor], layer: int, hidden_states: Tensor, **_: Any) -> Tensor:
    return CURRENT.get().recur(forward, layer, hidden_states)


AttentionInterface.register(NAME, attend)
