"""Weights as they are stored, in 16, 8 or 4 bits, and the layer that holds a quantised one."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, lcm
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

#: Weights in a block: few enough for a processor's cache, and on a GPU for little free memory.
_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**26
#: A block has a multiple of so many rows. With fewer, a product would wait on reading its input.
_ROWS = 128


@dataclass(frozen=True)
class Stored:
    """A weight of outputs × inputs. If it is in int8, `scales` has what 1 stands for in each row."""

    data: Tensor
    scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def _block_rows(self) -> int:
        return max(1, (_CPU_BLOCK if self.data.is_cpu else _GPU_BLOCK) // self.shape[1] // _ROWS) * _ROWS

    def blocks(self, unpacked: torch.dtype = torch.float32) -> Iterator[Tensor]:
        """Yield the rows a block at a time, without their scales. Only a packed weight takes the type `unpacked`."""
        yield from self.data.split(self._block_rows())

    def widened(self) -> Tensor:
        """Return the whole weight in float32."""
        weight = torch.cat(list(self.blocks())).float()
        return weight if self.scales is None else weight.mul_(self.scales[:, None])


@dataclass(frozen=True, kw_only=True)
class _Packed(Stored):
    """A weight in one of bitsandbytes' 4-bit codes, two to a byte, with a scale for every 64 or so."""

    size: tuple[int, int]
    state: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    def blocks(self, unpacked: torch.dtype = torch.float32) -> Iterator[Tensor]:
        from bitsandbytes.functional import dequantize_blockwise

        state, (outputs, inputs), group = self.state, self.size, self.state.blocksize
        scales = (
            dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        )
        rows = lcm(self._block_rows(), group // gcd(inputs, group))  # so that a block ends where a scale does
        codes = self.data.view(torch.uint8).split(rows * inputs // 2)
        for first, own, own_scales in zip(
            range(0, outputs, rows), codes, scales.float().split(rows * inputs // group), strict=True
        ):
            # Unpacked as one row: bitsandbytes' AVX-512 kernel takes wrong scales if one spans two rows.
            shape = (1, min(rows, outputs - first) * inputs)
            block = torch.ops.bitsandbytes.dequantize_4bit(
                own, own_scales, group, state.quant_type, shape, unpacked
            )
            yield block.view(-1, inputs)


@wrap_torch_function(lambda values, layer: (values,))
def quantised_linear(values: Tensor, layer: "Quantised") -> Tensor:
    """Apply a quantised layer. Within a pass, `upcast.Widened` takes this call and gives the same result faster."""
    return nn.functional.linear(values, layer.stored().widened()) + (0 if layer.bias is None else layer.bias)


class Quantised(nn.Module):
    """Takes the place of one of bitsandbytes' linear layers, and keeps its stored weights.

    That layer's own 8-bit product rounds the activations too, and its 4-bit one on a CPU rounds them to bfloat16.
    """

    scales: Tensor | None

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias
        self._state = getattr(self.weight, "quant_state", None)
        self.register_buffer("scales", None if self._state else self.weight.SCB / 127, persistent=False)

    def stored(self) -> Stored:
        if self._state:
            return _Packed(self.weight.data, size=(self.out_features, self.in_features), state=self._state)
        return Stored(self.weight.data, self.scales)

    def forward(self, values: Tensor) -> Tensor:
        return quantised_linear(values.to(self.weight.device), self)
