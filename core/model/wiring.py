"""A layer taken apart by head: what each head and MLP adds to the residual stream, and what each reads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lesion.core.errors import LesionError
from lesion.core.model import kernels
from lesion.core.model.attention import Place
from lesion.core.model.card import Card
from lesion.core.model.families import Wiring
from lesion.core.model.graph import Graph
from lesion.core.model.model import Model, Standin, swapped


def wiring_of(card: Card) -> Wiring:
    if card.family.wiring is None:
        raise LesionError(
            f"{card.identity.name} has no circuit of edges: it normalises queries and keys across all heads "
            "together, so a head has no input of its own. The stages patch and total work on it."
        )
    return card.family.wiring


def graph_of(card: Card) -> Graph:
    """A model's graph, known before its weights are loaded. A family that cannot have one is refused."""
    wiring = wiring_of(card)
    parallel = wiring.mlp_norm == wiring.attention_norm or getattr(
        card.config, "use_parallel_residual", False
    )
    return Graph(card.shape.layers, card.shape.heads, bool(parallel))


class Parts:
    """The parts of one model's layers. What they add to the residual stream is in float32."""

    def __init__(self, model: Model) -> None:
        self._model, self._wiring = model, wiring_of(model.card)
        self._heads, self._width = model.shape.heads, model.shape.head_width
        self._multiplier = getattr(model.card.config, "residual_multiplier", None)
        names = [f"{model.card.family.attention}.{name}" for name in self._wiring.qkv]
        self._qkv = [[layer.get_submodule(name) for name in names] for layer in model.layers]

    def outputs(
        self, place: Place, value: Float[Tensor, "nodes columns"]
    ) -> Float[Tensor, "senders nodes hidden"]:
        """What the senders at a place add, from the value that its tap sees: embeddings, `z` or an MLP's output."""
        site, layer = place
        if site == "resid":
            return value[None].float()
        if site == "head":
            outputs = self._head_outputs(layer, value)
        else:
            after = self._wiring.after_mlp
            outputs = (self._module(layer, after)(value) if after else value)[None].float()
        return outputs if self._multiplier is None else outputs * self._multiplier

    def _module(self, layer: int, name: str) -> Any:
        return self._model.layers[layer].get_submodule(name)

    def _head_outputs(
        self, layer: int, z: Float[Tensor, "nodes columns"]
    ) -> Float[Tensor, "heads nodes hidden"]:
        """Each head takes an equal share of the bias, and the scale of any norm after them, so that they add up."""
        projection: Any = self._model.projection(layer)
        weights = kernels.matrix(projection).T.unflatten(0, (self._heads, -1))
        outputs = (z.unflatten(1, (self._heads, -1)).transpose(0, 1).to(weights) @ weights).float()
        if projection.bias is not None:
            outputs = outputs + projection.bias.float() / self._heads
        if self._wiring.after_attention:
            epsilon = self._model.card.config.rms_norm_eps
            ones = torch.ones_like(outputs[0, 0])
            gain = self._module(layer, self._wiring.after_attention)(ones).detach() * (1 + epsilon) ** 0.5
            outputs = outputs * (gain * torch.rsqrt(outputs.sum(0).square().mean(-1, keepdim=True) + epsilon))
        return outputs

    def normalised(
        self, layer: int, kind: str, inputs: Float[Tensor, "*rows hidden"]
    ) -> Float[Tensor, "*rows hidden"]:
        """Some receivers' inputs after the norm that the layer puts before its heads, or before its MLP."""
        norm = self._module(layer, self._wiring.mlp_norm if kind == "mlp" else self._wiring.attention_norm)
        return norm(inputs.to(norm.weight))

    def _by_port(self, values: list[Tensor]) -> list[Tensor]:
        """The weights or biases of the modules of `Wiring.qkv` as those of q, k and v: heads × width × …."""
        parts = [part.unflatten(0, (-1, self._width)) for part in values]
        if len(parts) == 3:
            return parts
        if self._wiring.by_head:
            return list(parts[0].unflatten(0, (-1, 3)).unbind(1))
        shared = (len(parts[0]) - self._heads) // 2
        return list(parts[0].split([self._heads, shared, shared]))

    def projected(self, layer: int, inputs: Float[Tensor, "receivers nodes hidden"]) -> list[Tensor]:
        """What each module of `Wiring.qkv` returns when every head's q, k and v has an input of its own.

        Under grouped-query attention there are then as many keys and values as queries.
        """
        modules = self._qkv[layer]
        weights = [kernels.matrix(module) for module in modules]
        biases = [
            w.new_zeros(len(w)) if m.bias is None else m.bias for m, w in zip(modules, weights, strict=True)
        ]
        ports = self.normalised(layer, "head", inputs).chunk(3)
        nodes, found = inputs.shape[1], []
        for own, weight, bias in zip(ports, self._by_port(weights), self._by_port(biases), strict=True):
            by_group = own.reshape(len(weight), -1, own.shape[-1]).to(weight) @ weight.mT + bias[:, None]
            found.append(by_group.to(own).view(self._heads, nodes, -1).transpose(0, 1))
        if len(self._wiring.qkv) == 1:
            found = [torch.stack(found, dim=2 if self._wiring.by_head else 1)]
        return [values.reshape(1, nodes, -1) for values in found]

    @contextmanager
    def ungrouped(self, layer: int, projections: Callable[[int], Tensor]) -> Iterator[None]:
        """Within this, the layer's attention takes the results of `projected`, by number, as its own."""
        attention = self._module(layer, self._model.card.family.attention)
        with ExitStack() as stack:
            for number, name in enumerate(self._wiring.qkv):
                stack.enter_context(swapped(attention, name, Standin(partial(projections, number))))
            if hasattr(attention, "num_key_value_heads"):  # by which Phi-3 splits its fused output
                stack.enter_context(swapped(attention, "num_key_value_heads", self._heads))
            norm = getattr(attention, "k_norm", None)
            if norm is not None and norm.weight.dim() == 2:  # Cohere's has a row for each key head
                rows = norm.weight.repeat_interleave(self._heads // len(norm.weight), dim=0)
                stack.enter_context(swapped(norm, "weight", nn.Parameter(rows.detach(), requires_grad=False)))
            yield
