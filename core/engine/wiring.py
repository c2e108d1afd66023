"""A layer taken apart by head: what each head and MLP adds to the residual stream, and what each reads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lesion.core.engine import kernels
from lesion.core.engine.attention import Place
from lesion.core.engine.model import Model, StubModule, swapped
from lesion.core.model.graph import wiring_of


class _ByHead(torch.autograd.Function):
    """`values @ weights`. The backward pass calls `again` for the weights, so that no float32 copy of them is kept."""

    @staticmethod
    def forward(context: Any, values: Tensor, weights: Tensor, again: Callable[[], Tensor]) -> Tensor:
        context.again = again
        return values @ weights

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.again().mT, None, None


def _by_head(values: Float[Tensor, "heads rows inputs"], weights: Callable[[], Tensor]) -> Tensor:
    first = weights().detach()
    return _ByHead.apply(values.to(first), first, weights)


class Parts:
    """The parts of one model's layers. Use them while holding the model's lock. They take and give float32."""

    def __init__(self, model: Model) -> None:
        self._model, self._wiring = model, wiring_of(model.info)
        self._heads, self._width = model.shape.heads, model.shape.head_width
        self._key_heads = getattr(model.info.config, "num_key_value_heads", None) or self._heads
        self._multiplier = getattr(model.info.config, "residual_multiplier", None)
        names = [f"{model.info.family.attention}.{name}" for name in self._wiring.qkv]
        self._qkv = [[layer.get_submodule(name) for name in names] for layer in model.layers]

    def outputs(
        self, place: Place, value: Float[Tensor, "nodes columns"]
    ) -> Float[Tensor, "senders nodes hidden"]:
        """Return what each sender at a place adds to the stream. `value` is the embeddings, `z` or an MLP's output."""
        site, layer = place
        if site == "resid":
            return value[None].float()
        if site == "head":
            outputs = self._head_outputs(layer, value)
        else:
            after = self._model.info.family.after_mlp
            outputs = (self._module(layer, after)(value) if after else value)[None].float()
        return outputs if self._multiplier is None else outputs * self._multiplier

    def _module(self, layer: int, name: str) -> Any:
        return self._model.layers[layer].get_submodule(name)

    def _head_outputs(
        self, layer: int, z: Float[Tensor, "nodes columns"]
    ) -> Float[Tensor, "heads nodes hidden"]:
        """Return what each head adds to the stream. The heads share the bias and any norm's scale, so they add up."""
        projection: Any = self._model.projection(layer)
        outputs = _by_head(
            z.unflatten(1, (self._heads, -1)).transpose(0, 1),
            lambda: kernels.matrix(projection).T.unflatten(0, (self._heads, -1)),
        )
        if projection.bias is not None:
            outputs = outputs + projection.bias.float() / self._heads
        if after := self._model.info.family.after_attention:
            epsilon = self._model.info.config.rms_norm_eps
            ones = torch.ones_like(outputs[0, 0])
            gain = self._module(layer, after)(ones).detach() * (1 + epsilon) ** 0.5
            outputs = outputs * (gain * torch.rsqrt(outputs.sum(0).square().mean(-1, keepdim=True) + epsilon))
        return outputs

    def normalised(
        self, layer: int, kind: str, inputs: Float[Tensor, "*rows hidden"]
    ) -> Float[Tensor, "*rows hidden"]:
        """Some receivers' inputs after the norm that the layer puts before its heads, or before its MLP."""
        norm = self._module(layer, self._wiring.mlp_norm if kind == "mlp" else self._wiring.attention_norm)
        return norm(inputs.to(norm.weight.device))

    def _of_port(self, layer: int, port: int, read: Callable[[Any], Tensor]) -> Tensor:
        """Return the weights or biases of q, k or v (`port` 0, 1 or 2) by head, even if the three share one module."""
        modules = self._qkv[layer]
        whole = read(modules[port % len(modules)]).unflatten(0, (-1, self._width))
        if len(modules) == 3:
            return whole
        if self._wiring.by_head:
            return whole[port::3]
        shared = (len(whole) - self._heads) // 2
        return whole.split([self._heads, shared, shared])[port]

    def _port_weights(self, layer: int, port: int) -> Float[Tensor, "heads hidden width"]:
        return self._of_port(layer, port, kernels.matrix).mT

    def projected(self, layer: int, inputs: Float[Tensor, "receivers nodes hidden"]) -> list[Tensor]:
        """What each module of `Wiring.qkv` returns when every head's q, k and v has an input of its own.

        Under grouped-query attention there are then as many keys and values as queries.
        """
        nodes, found = inputs.shape[1], []
        for port, own in enumerate(self.normalised(layer, "head", inputs).chunk(3)):
            groups = self._key_heads if port else self._heads
            grouped = own.reshape(groups, -1, own.shape[-1])
            values = _by_head(grouped, partial(self._port_weights, layer, port))
            if self._qkv[layer][0].bias is not None:
                values = values + self._of_port(layer, port, lambda module: module.bias)[:, None]
            found.append(values.view(self._heads, nodes, -1).transpose(0, 1))
        if len(self._wiring.qkv) == 1:
            found = [torch.stack(found, dim=2 if self._wiring.by_head else 1)]
        return [values.reshape(1, nodes, -1) for values in found]

    @contextmanager
    def ungrouped(self, layer: int, projections: Callable[[int], Tensor]) -> Iterator[None]:
        """Within this, the layer's attention takes the results of `projected`, by number, as its own."""
        attention = self._module(layer, self._model.info.family.attention)
        with ExitStack() as stack:
            for number, name in enumerate(self._wiring.qkv):
                stack.enter_context(swapped(attention, name, StubModule(partial(projections, number))))
            if hasattr(attention, "num_key_value_heads"):  # by which Phi-3 splits its fused output
                stack.enter_context(swapped(attention, "num_key_value_heads", self._heads))
            norm = getattr(attention, "k_norm", None)
            if norm is not None and norm.weight.dim() == 2:  # Cohere's has a row for each key head
                rows = norm.weight.repeat_interleave(self._heads // len(norm.weight), dim=0)
                stack.enter_context(swapped(norm, "weight", nn.Parameter(rows.detach(), requires_grad=False)))
            yield
