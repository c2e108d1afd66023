"""Faster quantising on a CPU, to the very bits that bitsandbytes gives.

Its own code makes several float32 copies of each whole weight, and finds each 4-bit code by a binary search.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: So many weights are quantised at a time, which a processor's cache holds.
_BLOCK = 2**16


def _blocks(rows: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Yield some rows at a time in float32, with the largest magnitude in each."""
    for block in map(Tensor.float, rows.split(max(1, _BLOCK // rows.shape[1]))):
        yield block, block.abs().amax(1, keepdim=True)


def _int8(weight: Tensor) -> tuple[Tensor, Tensor, None]:
    parts = [((block * (127 / top)).round_().to(torch.int8), top[:, 0]) for block, top in _blocks(weight)]
    codes, largest = map(torch.cat, zip(*parts, strict=True))
    return codes, largest, None


def _nf4(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    from bitsandbytes.functional import get_4bit_type

    levels, parts = get_4bit_type("nf4", device="cpu"), []
    bounds = ((levels[:-1] + levels[1:]) / 2).tolist()
    for block, top in _blocks(weight.reshape(-1, group)):
        scaled = block * (1 / top.clamp_min(1e-38))
        codes, above = torch.zeros_like(scaled), torch.empty_like(scaled)
        for bound in bounds:  # a value's code is the number of bounds below it
            codes += torch.gt(scaled, bound, out=above)
        parts.append((torch.add(codes[:, 1::2], codes[:, ::2], alpha=16).to(torch.uint8), top[:, 0]))
    packed, largest = map(torch.cat, zip(*parts, strict=True))
    return packed.view(-1, 1), largest


class QuickQuantising(TorchFunctionMode):
    """Within this, and in this thread only, these kernels take the place of bitsandbytes' for Lesion's precisions."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        match str(func), args:
            case "bitsandbytes.int8_vectorwise_quant.default", (weight, 0) if weight.is_cpu:
                return _int8(weight)
            case "bitsandbytes.quantize_4bit.default", (weight, 64, "nf4", torch.uint8) if weight.is_cpu:
                return func(*args) if weight.numel() % 64 else _nf4(weight, 64)
        return func(*args, **(kwargs or {}))
