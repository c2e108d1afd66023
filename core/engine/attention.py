"""Attention over a prefix tree, plugged into the user's own model through transformers' interface.

No mask function is registered beside it, so transformers hands it no mask. Causality and the sliding
window come from the positions in the tree.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from lesion.core.engine.packing import Pack

NAME = "lesion_tree"
#: The sites that lie within attention.
SITES = ("q", "k", "v", "attention")

#: A site and a layer. The sites, with the shape of what a tap sees for N nodes:
#: `resid` (the layer's input) and `mlp` (its MLP's output), N × hidden; `head` (`z`), N × heads·width;
#: `neuron`, N × neurons; `q`, `k` and `v` after rotary, N × their heads × width; and `attention`,
#: N × heads × positions, which can only be read. `attention_write` and `mlp_write`, N × hidden, are
#: what the two sublayers add to the stream, after any norm.
Place = tuple[str, int]
#: A tap reads a tensor, and may return another to take its place.
Tap = Callable[[Tensor], Tensor | None]


@dataclass
class Tree:
    """What attention needs to know of the pass in progress."""

    pack: Pack
    taps: Mapping[Place, Tap]
    cache: Mapping[Place, Tensor]
    _layouts: dict[Any, tuple[Tensor, ...]] = field(default_factory=dict)

    def layout(self, device: torch.device, window: int | None) -> tuple[Tensor, ...]:
        """The pack's indices and its mask on a device, made once a pass."""
        if (device, window) not in self._layouts:
            pack = self.pack
            distance = pack.positions[pack.queries][:, None, :, None] - torch.arange(pack.keys.shape[1])
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            parts = (pack.queries, pack.keys, pack.real, hidden)
            self._layouts[device, window] = tuple(part.to(device) for part in parts)
        return self._layouts[device, window]

    def inputs(self, site: str, layer: int, states: Tensor) -> Tensor:
        """Queries, keys or values as nodes × heads × width: tapped, and after any cached ones."""
        nodes = states[0].transpose(0, 1)
        if (tap := self.taps.get((site, layer))) and (changed := tap(nodes)) is not None:
            nodes = changed
        if site != "q" and (site, layer) in self.cache:
            nodes = torch.cat([spread(self.cache[site, layer], nodes.shape[1]), nodes])
        return nodes


CURRENT: ContextVar[Tree] = ContextVar("tree")


def spread(states: Tensor, heads: int) -> Tensor:
    """Give each of `heads` query heads its own copy of its group's keys or values."""
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], dim=1)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` where several heads of `left` share one of `right`."""
    rows, heads, length, _ = left.shape
    return (left.reshape(rows, right.shape[1], -1, left.shape[3]) @ right).view(rows, heads, length, -1)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    tree, layer = CURRENT.get(), module.layer_idx
    queries, keys, real, hidden = tree.layout(query.device, sliding_window)

    def gather(site: str, states: Tensor, index: Tensor) -> Tensor:
        chosen = tree.inputs(site, layer, states).index_select(0, index.flatten())
        return chosen.unflatten(0, index.shape).transpose(1, 2).float()

    def by_node(rows: Tensor) -> Tensor:
        return rows.transpose(1, 2).flatten(0, 1).index_select(0, real)

    q, k, v = gather("q", query, queries), gather("k", key, keys), gather("v", value, keys)
    scores = _grouped_product(q, k.transpose(2, 3)) * (scaling or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    if tap := tree.taps.get(("attention", layer)):
        tap(by_node(weights).float())
    return by_node(_grouped_product(weights, v)).to(query.dtype)[None], None


AttentionInterface.register(NAME, attend)
