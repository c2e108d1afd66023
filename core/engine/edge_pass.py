"""The edge-level pass: the model's own layers, in which every receiver reads an input of its own.

A flow is told what each sender gives, and says what each receiver reads. It takes the residual stream's place.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import everywhere
from lesion.core.engine.gradients import Tape
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack
from lesion.core.engine.wiring import Parts
from lesion.core.model.graph import Graph, graph_of

EMBEDDING: Place = ("resid", 0)


def sender_places(model: Model) -> list[Place]:
    """Where the senders' values are tapped, in the order of the graph."""
    return [EMBEDDING, *sorted(everywhere(model, "head", "mlp"), key=lambda place: place[1])]


class Flow:
    """Every edge is in, so every receiver reads the sum of all that came before it."""

    def __init__(self, model: Model) -> None:
        self.model, self.parts, self.graph = model, Parts(model), graph_of(model.info)
        self._sums: list[Tensor] = []  # of each place's senders
        self._total: Any = 0

    def send(self, place: Place, value: Float[Tensor, "nodes columns"]) -> None:
        self._add(self.parts.outputs(place, value).to(self.model.device))

    def _add(self, outputs: Float[Tensor, "senders nodes hidden"]) -> None:
        self._sums.append(outputs.sum(0))
        self._total = self._total + self._sums[-1]

    def read(self, receivers: slice) -> Float[Tensor, "receivers nodes hidden"]:
        """What these receivers get from all the senders so far."""
        return self._total.expand(receivers.stop - receivers.start, -1, -1)

    def read_latest(self, receiver: int) -> Float[Tensor, "nodes hidden"]:
        """What an MLP gets from the latest senders, which are its own layer's heads."""
        return self._sums[-1]

    def run(
        self, pack: Pack, cache: Mapping[Place, Tensor], grad: bool = False
    ) -> Float[Tensor, "nodes hidden"]:
        """The normalised final state. A flow serves one pass."""
        model, graph, parts = self.model, self.graph, self.parts
        current: dict[str, Any] = {}  # the inputs of the layer in progress

        def begin(layer: int, resid: Tensor) -> None:
            if layer == 0:
                self.send(EMBEDDING, resid)
            heads, current["mlp"] = self.read(graph.receivers_of(layer)).split(3 * graph.heads)
            current["qkv"] = parts.projected(layer, heads)

        def feed_mlp(layer: int, _: Any, arguments: tuple) -> tuple:
            inputs = current["mlp"]
            if not graph.parallel:
                inputs = inputs + self.read_latest(graph.receivers_of(layer).stop - 1)
            return parts.normalised(layer, "mlp", inputs), *arguments[1:]

        taps = {place: partial(self.send, place) for place in everywhere(model, "head", "mlp")}
        taps |= {place: partial(begin, place[1]) for place in everywhere(model, "resid")}
        with model.hooked({}, grad) as stack:
            for number, layer in enumerate(model.layers):
                stack.enter_context(parts.ungrouped(number, lambda which: current["qkv"][which]))
                stack.enter_context(layer.mlp.register_forward_pre_hook(partial(feed_mlp, number)))
            own = model.run(pack, taps, cache=cache, grad=grad)
            return model.normalise(self.read(slice(graph.receivers - 1, graph.receivers))[0].to(own))


class Watched(Flow):
    """Every edge is in, the embedding is given, and a tape watches each receiver's input, by its first's number."""

    def __init__(self, model: Model, embedding: Float[Tensor, "nodes hidden"], tape: Tape) -> None:
        super().__init__(model)
        self._embedding, self._tape = embedding, tape

    def send(self, place: Place, value: Float[Tensor, "nodes columns"]) -> None:
        super().send(place, self._embedding if place == EMBEDDING else value)

    def read(self, receivers: slice) -> Float[Tensor, "receivers nodes hidden"]:
        return self._tape.watch(receivers.start, super().read(receivers))


class _Product(torch.autograd.Function):
    """`mask @ stack`, where the stack is a copy of `blocks`, one after another, and gradients go to those.

    Joining the blocks anew for every layer would keep a copy for each, which grows with the depth squared.
    """

    @staticmethod
    def forward(context: Any, mask: Tensor, stack: Tensor, *blocks: Tensor) -> Tensor:
        context.save_for_backward(mask)
        context.stack, context.sizes = stack, [len(block) for block in blocks]
        return mask @ stack

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        by_sender = context.saved_tensors[0].T @ gradient
        return gradient @ context.stack.T, None, *by_sender.split(context.sizes)


class _Changes:
    """How the senders so far differ from the counterfactual's at some nodes, and the mask that those nodes have."""

    def __init__(self, mask: Float[Tensor, "receivers senders"], nodes: int, hidden: int) -> None:
        self._mask, self._size = mask, (nodes, hidden)
        self._stack = torch.empty(mask.shape[1], nodes * hidden, device=mask.device)
        self._blocks: list[Tensor] = []
        self._filled = 0

    def add(self, change: Float[Tensor, "senders nodes hidden"]) -> None:
        change = change.flatten(1)
        first, self._filled = self._filled, self._filled + len(change)
        self._stack[first : self._filled] = change.detach()
        self._blocks.append(change if self._mask.requires_grad else self._stack[first : self._filled])

    def reaching(self, receivers: slice) -> Float[Tensor, "receivers nodes hidden"]:
        mask, stack = self._mask[receivers, : self._filled], self._stack[: self._filled]
        if not mask.requires_grad:  # most senders of a small circuit have no edge to this layer
            used = mask.any(0).nonzero()[:, 0]
            if 2 * len(used) < len(stack):
                mask, stack = mask[:, used], stack[used]
        return _Product.apply(mask, stack, *self._blocks).unflatten(1, self._size)

    def latest_reaching(self, receiver: int) -> Float[Tensor, "nodes hidden"]:
        latest = self._blocks[-1]
        return (self._mask[receiver, self._filled - len(latest) : self._filled] @ latest).view(self._size)


class Masked(Flow):
    """An edge carries its sender's output in this run where the mask is 1, and the counterfactual's where it is 0.

    So a receiver reads the counterfactual's residual stream, plus one product of the mask with the senders'
    changes. `counterfactual` has the values at `sender_places`, for the pack's nodes. Each mask serves so many
    `nodes`, one after another.
    """

    def __init__(
        self,
        model: Model,
        counterfactual: Mapping[Place, Tensor],
        masks: Sequence[Tensor],
        nodes: Sequence[int],
    ) -> None:
        super().__init__(model)
        self._counterfactual, self._nodes, hidden = counterfactual, list(nodes), model.shape.hidden
        self._changes = [_Changes(mask, count, hidden) for mask, count in zip(masks, nodes, strict=True)]

    def send(self, place: Place, value: Float[Tensor, "nodes columns"]) -> None:
        other = self.parts.outputs(place, self._counterfactual[place]).to(self.model.device)
        self._add(other)
        change = self.parts.outputs(place, value).to(other) - other
        for changes, own in zip(self._changes, change.split(self._nodes, dim=1), strict=True):
            changes.add(own)

    def read(self, receivers: slice) -> Float[Tensor, "receivers nodes hidden"]:
        parts = [changes.reaching(receivers) for changes in self._changes]
        return self._total + (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])

    def read_latest(self, receiver: int) -> Float[Tensor, "nodes hidden"]:
        return self._sums[-1] + torch.cat([changes.latest_reaching(receiver) for changes in self._changes])


def as_mask(graph: Graph, weights: Float[Tensor, " edges"]) -> Float[Tensor, "receivers senders"]:
    """A weight for each edge, laid out by receiver and sender. Where there is no edge it is 0."""
    real = is_edge(graph).to(weights.device)
    return weights.new_zeros(real.shape).masked_scatter(real, weights)


def is_edge(graph: Graph) -> Tensor:
    return torch.from_numpy(np.arange(graph.senders) < graph.reach[:, None])
