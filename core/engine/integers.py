"""Products with int8 weights, in a processor's integer dot products.

Each row of the input is scaled to ±127 by its own largest value, so no row affects another. Rounded once, it keeps 8
bits, which is enough for a difference from a reference run. Three terms, the bytes of one larger integer, keep 24
bits, as float32 does. Their products are summed exactly, in int32.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int8
from torch import Tensor

from lesion.core.engine import kernels

#: What 1 in a term stands for in the next.
_BASE = 256
# With one row, as in a reply, turning a Python number into a tensor takes longer than the arithmetic.
_MOST, _UNIT = torch.tensor([127, _BASE**2], dtype=torch.float32, device="cpu")
_BYTE, _HALVES = torch.tensor([8, 0x8080], dtype=torch.int32, device="cpu")
_TOP_BIT = torch.tensor(-128, dtype=torch.int8, device="cpu")
#: The most int32 sums to hold at one time, so that they are still in the processor's cache when they are scaled.
_SUMS = 2**20


class Terms(NamedTuple):
    """An input as one or three integer terms."""

    #: All rows of the largest term, and then those of each smaller one.
    digits: Int8[Tensor, "terms*rows inputs"]
    #: What 1 stands for in the first term of each row.
    step: Float[Tensor, "rows 1"]


def _step(values: Float[Tensor, "rows inputs"]) -> Tensor:
    # Reading the values twice is faster than writing their magnitudes.
    largest = torch.maximum(values.amax(1, keepdim=True), values.amin(1, keepdim=True).neg_())
    return largest.div_(_MOST).clamp_min_(2.0**-100)


def one_term(difference: Float[Tensor, "rows inputs"]) -> Terms:
    """Return a difference from a reference run as one term. The difference is overwritten."""
    step = _step(difference)
    return Terms(difference.mul_(step.reciprocal()).round_().to(torch.int8), step)


def exact_terms(values: Float[Tensor, "rows inputs"]) -> Terms:
    """Return three terms, which are as exact as float32."""
    step = _step(values)
    scaled = (values / (step / _UNIT)).round_()
    # The lower bytes must be signed. So 128 is added to each, and flipping its top bit takes that off again.
    whole = scaled.view(torch.int32).copy_(scaled).add_(_HALVES)
    digits = torch.empty(3 * values.shape[0], values.shape[1], dtype=torch.int8)
    high, middle, low = digits.chunk(3)
    low.copy_(whole)
    middle.copy_(whole.bitwise_right_shift_(_BYTE))
    high.copy_(whole.bitwise_right_shift_(_BYTE))
    digits[values.shape[0] :].bitwise_xor_(_TOP_BIT)
    return Terms(digits, step)


class SharedTerms:
    """Calls `make`, but once for layers that read the same input in turn, as queries, keys and values do."""

    def __init__(self, make: Callable[..., Terms]) -> None:
        self._make = make
        self._last: tuple[list[tuple[Tensor, int]], Terms] | None = None

    def __call__(self, *inputs: Tensor) -> Terms:
        if any(own.is_inference() for own in inputs):  # which do not count the writes to them
            return self._make(*inputs)
        if self._last is None or not all(
            own.is_set_to(last) and own._version == version
            for own, (last, version) in zip(inputs, self._last[0], strict=True)
        ):
            self._last = None  # so that its memory is free for the new terms
            self._last = [(own.detach(), own._version) for own in inputs], self._make(*inputs)
        return self._last[1]


def product(
    terms: Terms, weight: Int8[Tensor, "outputs inputs"], scales: Float[Tensor, " outputs"]
) -> Float[Tensor, "rows outputs"]:
    """Return `values @ weight.T * scales`, for the values that these terms stand for."""
    digits, step = terms
    rows, outputs = step.shape[0], weight.shape[0]
    count = digits.shape[0] // rows
    width = max(256, _SUMS // (count * rows) // 64 * 64)
    if count == 1 or width >= outputs:
        return _summed(digits, weight, count).mul_(scales).mul_(step)
    result = scales.new_empty(rows, outputs)
    for first in range(0, outputs, width):
        block = slice(first, first + width)
        torch.mul(_summed(digits, weight[block], count), scales[block], out=result[:, block])
    return result.mul_(step)


def _summed(digits: Tensor, weight: Tensor, count: int) -> Tensor:
    """Return the sum of the terms' products with a weight, in units of the first term."""
    whole = torch._int_mm(digits, weight.T)
    sums = whole.view(torch.float32).copy_(whole)  # converted where they lie
    if count == 1:
        return sums
    high, middle, low = sums.chunk(3)
    return torch.add(high, middle, alpha=1 / _BASE).add_(low, alpha=1 / _BASE**2)


def _exact() -> bool:
    """Return whether this processor's kernel gives the true sums. Some overflow 16 bits on the way."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-127, 128, (96, 512), generator=generator, dtype=torch.int8)
    weight[0], weight[1] = 127, -128
    # A kernel for one row is often another than that for many.
    return all(
        torch.equal(torch._int_mm(rows, weight.T).double(), rows.double() @ weight.double().T)
        for rows in (weight[:1], weight[:3], weight)
    )


@cache
def _passes_probe() -> bool:
    try:
        return _exact() and kernels.speed(torch.int8) >= 2
    except RuntimeError:  # this build of PyTorch has no such kernel
        return False


def worthwhile(device: torch.device) -> bool:
    """Return whether this is a processor whose integer products are exact, and much faster than its float32 ones.

    Without the instructions, or without oneDNN, PyTorch runs a plain loop that is ten times slower than float32.
    """
    return device.type == "cpu" and bool(torch.backends.mkldnn.enabled) and _passes_probe()
