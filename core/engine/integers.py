"""Products with int8 weights, in a processor's integer dot products.

Each row of the input is scaled to ±127 by its own largest value, so no row affects another. Rounded once, it keeps 8
bits, which is enough for a difference from a reference run. Three terms, each of what the one before left over, keep
24 bits, as float32 does. Their products are summed exactly, in int32.
"""

from functools import cache

import torch
from jaxtyping import Float, Int8
from torch import Tensor

from lesion.core.engine import kernels

#: So many terms are as exact as float32.
EXACT = 3
#: What a term leaves over is at most a half, and this brings it to ±127 again.
_BASE = 254
#: The most int32 sums to hold at one time, so that they are still in the processor's cache when they are scaled.
_SUMS = 2**20


def _terms(values: Float[Tensor, "rows inputs"], count: int) -> tuple[Tensor, Tensor]:
    """Return the terms, as count × rows × inputs, and what 1 stands for in the first term of each row."""
    rest = values.abs()
    step = rest.amax(1, keepdim=True).div_(127).clamp_min_(2.0**-100)
    torch.div(values, step, out=rest)
    terms = torch.empty(count, *values.shape, dtype=torch.int8)
    for number in range(count - 1):
        whole = rest.round()
        terms[number] = whole
        rest.sub_(whole).mul_(_BASE)
    terms[-1] = rest.round_()
    return terms, step


def product(
    values: Float[Tensor, "rows inputs"],
    weight: Int8[Tensor, "outputs inputs"],
    scales: Float[Tensor, " outputs"],
    count: int = EXACT,
) -> Float[Tensor, "rows outputs"]:
    """Return `values @ weight.T * scales`, with the values rounded to `count` terms."""
    terms, step = _terms(values, count)
    rows, width = terms.flatten(0, 1), max(256, _SUMS // max(1, count * len(values)) // 64 * 64)
    if count == 1 or width >= len(weight):
        return _summed(rows, weight, count).mul_(scales).mul_(step)
    result = values.new_empty(len(values), len(weight))
    for first in range(0, len(weight), width):
        block = slice(first, first + width)
        torch.mul(_summed(rows, weight[block], count), scales[block], out=result[:, block])
    return result.mul_(step)


def _summed(terms: Tensor, weight: Tensor, count: int) -> Tensor:
    """Return the sum of the terms' products with a weight, in units of the first term."""
    sums = torch._int_mm(terms, weight.T)
    parts = sums.view(torch.float32).copy_(sums).view(count, -1, len(weight))  # converted where they lie
    total = parts[0]
    for number in range(1, count):
        total = torch.add(total, parts[number], alpha=_BASE**-number, out=None if number == 1 else total)
    return total


def _exact() -> bool:
    """Return whether this processor's kernel gives the true sums. Some overflow 16 bits on the way."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-127, 128, (96, 512), generator=generator, dtype=torch.int8)
    weight[0], weight[1] = 127, -127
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
