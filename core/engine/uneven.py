"""What makes Gemma 4 and LFM2 look like any other model to a pass.

Gemma 4's heads are wider in some layers than in others, so a tap sees each head padded with zeros to the widest. Its
smaller models also give each layer an input of its own, which depends on the token alone, and let later layers use
the keys and values of earlier ones. LFM2 has no module whose outputs are its neurons.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from lesion.core.engine import kernels
from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.stored import Stored
from lesion.core.model.info import ModelInfo

#: The site of a layer's own input, N × its width.
OWN_INPUT = "own_input"


def has_own_inputs(info: ModelInfo) -> bool:
    return bool(getattr(info.config, "hidden_size_per_layer_input", 0))


def shares_keys(info: ModelInfo) -> bool:
    """Return whether a layer needs more of earlier layers than the stream, so that a pass cannot skip them."""
    return bool(getattr(info.config, "num_kv_shared_layers", 0))


def own_inputs(info: ModelInfo, base: Any, tokens: Tensor) -> dict[str, Tensor]:
    """Return what the base model must be given with the embeddings of these tokens."""
    return {"per_layer_inputs": base.get_per_layer_inputs(tokens[None], None)} if has_own_inputs(info) else {}


def replayed_input(values: Mapping[Place, Tensor], layer: int, rows: int) -> dict[str, Tensor]:
    """Return a layer's recorded own input as its argument, for whole copies of the recorded tokens."""
    own = values.get((OWN_INPUT, layer))
    return {} if own is None else {"per_layer_input": own.repeat(rows // len(own), 1)[None]}


def _resized(z: Float[Tensor, "*rows columns"], heads: int, width: int) -> Tensor:
    """Return `z` with each head padded with zeros, or cut, to this width."""
    by_head = z.unflatten(-1, (heads, -1))
    return nn.functional.pad(by_head, (0, width - by_head.shape[-1])).flatten(-2)


class _PaddedProjection(nn.Module):
    """An output projection that takes padded heads."""

    def __init__(self, info: ModelInfo, projection: Any) -> None:
        super().__init__()
        self._own, self._heads, self._width = projection, info.shape.heads, info.shape.head_width

    def stored(self) -> Stored:
        return Stored(_resized(kernels.matrix(self._own), self._heads, self._width))

    def forward(self, z: Tensor) -> Tensor:
        return self._own(_resized(z, self._heads, self._own.in_features // self._heads))


def padded_projection(info: ModelInfo, projection: Any) -> nn.Module:
    """Return a layer's output projection as a module that takes `z` as taps see it."""
    narrow = info.family.uneven_heads and projection.in_features < info.shape.columns_of("head")
    return _PaddedProjection(info, projection) if narrow else projection


def _on_padded(info: ModelInfo, tap: Tap, z: Tensor) -> Tensor | None:
    changed = tap(_resized(z, info.shape.heads, info.shape.head_width))
    return None if changed is None else _resized(changed, info.shape.heads, z.shape[1] // info.shape.heads)


def _expose_neurons(mlp: Any, stack: ExitStack) -> None:
    """Give LFM2's MLP a module for its activation, until the stack is closed."""
    if hasattr(mlp, "act_fn"):  # by an outer pass
        return
    if own := vars(mlp).get("forward"):  # accelerate's, on several GPUs
        stack.callback(setattr, mlp, "forward", own)
    for name in ("act_fn", "forward"):
        stack.callback(delattr, mlp, name)
    mlp.act_fn = nn.SiLU()
    mlp.forward = lambda values: mlp.w2(mlp.act_fn(mlp.w1(values)) * mlp.w3(values))


def _tap_own_input(tap: Tap, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    changed = tap(arguments[1][0])
    return None if changed is None else (arguments[0], changed[None], *arguments[2:])


def _tap_output(tap: Tap, _: nn.Module, arguments: Any, output: Tensor) -> Tensor | None:
    changed = tap(output[0])
    return None if changed is None else changed[None]


def prepared(info: ModelInfo, layers: Any, taps: Mapping[Place, Tap], stack: ExitStack) -> dict[Place, Tap]:
    """Attach what these taps need beyond the usual hooks, until the stack is closed, and return the usual ones."""
    usual = dict(taps)
    for (site, layer), tap in taps.items():
        if site == "head" and info.family.uneven_heads:
            usual[site, layer] = partial(_on_padded, info, tap)
        elif site == "neuron" and info.family.bare_activation and info.shape.neurons:
            _expose_neurons(layers[layer].get_submodule(info.family.mlp), stack)
        elif site == OWN_INPUT:
            stack.enter_context(
                layers[layer].register_forward_pre_hook(partial(_tap_own_input, usual.pop((site, layer))))
            )
        elif site == "mlp_write" and has_own_inputs(
            info
        ):  # a direction is removed from this third writer too
            writer = layers[layer].post_per_layer_input_norm
            stack.enter_context(writer.register_forward_hook(partial(_tap_output, tap)))
    return usual
