"""Float32 arithmetic on weights that are stored in fewer bits.

A weak head moves a logit by less than 16-bit or 8-bit activations round it. So a precision only says how
weights are stored, and each product is as exact as float32. It is made in the fastest of three ways:

- A processor with integer dot products multiplies an int8 weight as it is, by three integer terms of the input.
- A GPU's tensor cores multiply two 16-bit terms of the input, and sum the products in float32.
- Anywhere else the weight is widened to float32 a block at a time, and dropped again.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lesion.core.engine import integers
from lesion.core.engine.kernels import Linear, linear_call
from lesion.core.engine.stored import Quantised, Stored, quantised_linear

_NARROW = (torch.bfloat16, torch.float16)
#: A product with so few rows waits on the weights, and not on the arithmetic.
_FEW_ROWS = 16
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_NORMS = (functional.layer_norm, functional.rms_norm)
_TAKING_WEIGHTS = {quantised_linear, functional.linear, torch.addmm, functional.embedding, *_MATMULS, *_NORMS}


def _two_terms(values: Tensor, dtype: torch.dtype) -> list[Tensor]:
    high = values.to(dtype)
    return [high, torch.sub(values, high, out=torch.empty_like(high))]


def _summed_in_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:
        return torch.mm(left, right.T, out_dtype=torch.float32)
    return left.float() @ right.float().T  # the same arithmetic, for a test on any other device


def split_product(
    values: Float[Tensor, "rows inputs"], weight: Tensor, split: torch.dtype
) -> Float[Tensor, "rows outputs"]:
    """Return `values @ weight.T` in float32, from products of terms of the 16-bit type `split`."""
    scales = None
    if split == torch.float16:  # whose range is short, so each row is brought near the top of it
        scales = torch.exp2(values.abs().amax(1, keepdim=True).clamp_min(2.0**-100).log2().floor() - 13)
        values = values / scales
    ours = _two_terms(values, split)
    # Either type holds the digits of an int8 or a bfloat16 weight, which then needs no second term.
    whole = weight.dtype in (torch.int8, torch.bfloat16, split)
    theirs = [weight.to(split)] if whole else _two_terms(weight, split)
    result = _summed_in_float32(torch.cat(ours), theirs[0]).unflatten(0, (2, -1)).sum(0)
    for low in theirs[1:]:
        result += _summed_in_float32(ours[0], low)
    return result if scales is None else result.mul_(scales)


def by_blocks(product: Callable[[Tensor], Tensor], blocks: Iterable[Tensor], weight: Stored) -> Tensor:
    """Return the `product` with each block of a weight, side by side in float32, times the weight's scales."""
    result, done = None, 0
    for part in map(product, blocks):
        if part.shape[1] == weight.shape[0]:
            result = part.float()
        else:
            if result is None:
                result = part.new_empty(len(part), weight.shape[0], dtype=torch.float32)
            result[:, done : done + part.shape[1]] = part
        done += part.shape[1]
    assert result is not None
    return result if weight.scales is None else result.mul_(weight.scales)


class NarrowCall(NamedTuple):
    """A linear layer's call on float32 values, with a weight that is stored in fewer bits."""

    values: Tensor
    weight: Stored
    bias: Tensor | None
    parameter: Tensor  # the weight as the module holds it


def narrow_call(func: Callable[..., Any], args: Any) -> NarrowCall | None:
    """Return the operands, if this function and its positional arguments are such a call."""
    if func is quantised_linear:
        values, layer = args
        return NarrowCall(values, layer.stored(), layer.bias, layer.weight)
    if func in _MATMULS and len(args) == 2 and args[1].dim() == 2:  # GPT-OSS's experts
        values, weight, bias, parameter = args[0], args[1].T, None, args[1]
    elif call := linear_call(func, args):
        values, weight, bias, parameter = call
    else:
        return None
    narrow = values.dtype == torch.float32 and weight.dtype in _NARROW
    return NarrowCall(values, Stored(weight.detach()), bias, parameter) if narrow else None


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value


class _Product(torch.autograd.Function):
    """Autograd would keep every widened weight for the backward pass. This widens them again there."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Stored, arithmetic: "Widened") -> Tensor:
        context.weight, context.arithmetic = weight, arithmetic
        return arithmetic.product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, None, None]:
        if context.weight.scales is not None:
            gradient = gradient * context.weight.scales
        total: Tensor | int = 0
        done = 0
        for block in context.weight.blocks():
            total = total + context.arithmetic.block_product(gradient[:, done : done + len(block)], block.T)
            done += len(block)
        return total, None, None


class Widened(TorchFunctionMode):
    """Within this, and in this thread only, a model with narrow weights computes in float32.

    `linear` is the kernel for float32 products. `split` is the 16-bit type of a GPU's tensor cores, if it has them.
    """

    def __init__(self, linear: Linear = functional.linear, split: torch.dtype | None = None) -> None:
        super().__init__()
        self._linear, self._split = linear, split
        self._scratch = torch.empty(0)
        self._terms = integers.SharedTerms(integers.exact_terms)

    @cached_property
    def _in_integers(self) -> bool:
        return not self._split and integers.worthwhile(torch.device("cpu"))

    def _widened(self, block: Tensor) -> Tensor:
        """Return a block in float32. On a CPU all blocks share one buffer, since fresh memory is slow to touch."""
        if not block.is_cpu or block.dtype == torch.float32:
            return block.float()
        if block.stride(0) < block.stride(1):
            return self._widened(block.T).T
        if len(self._scratch) < block.numel():
            self._scratch = torch.empty(block.numel(), dtype=torch.float32)
        return self._scratch[: block.numel()].view(block.shape).copy_(block)

    def block_product(self, rows: Tensor, block: Tensor) -> Tensor:
        if self._split:
            return split_product(rows, block, self._split)
        wide, threads = self._widened(block), torch.get_num_threads()
        if wide.is_cpu and len(rows) <= _FEW_ROWS and wide.is_contiguous() and not len(wide) % threads:
            # Each thread multiplies the part that it has just widened, which is still in its own core's cache.
            parts = torch.bmm(rows.expand(threads, -1, -1), wide.unflatten(0, (threads, -1)).mT)
            return parts.transpose(0, 1).flatten(1)
        return self._linear(rows, wide)

    def product(self, rows: Float[Tensor, "rows inputs"], weight: Stored) -> Float[Tensor, "rows outputs"]:
        if not rows.shape[0]:  # an expert that no token chose
            return rows.new_zeros(0, weight.shape[0])
        if weight.scales is not None and rows.is_cpu and self._in_integers:
            return integers.product(self._terms(rows), weight.data, weight.scales)
        return by_blocks(lambda block: self.block_product(rows, block), weight.blocks(), weight)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _TAKING_WEIGHTS:  # nearly every call, and a reply makes thousands for each token
            return func(*args, **kwargs)
        if func is functional.linear and kwargs:  # as PEFT calls it for tokens that an adapter trains
            args, kwargs = (
                (*args, *(kwargs.get(name) for name in ("input", "weight", "bias")[len(args) :])),
                {},
            )
        if call := narrow_call(func, args):
            rows = call.values.reshape(-1, call.values.shape[-1]).float()
            tracked = rows.requires_grad and torch.is_grad_enabled()
            result = _Product.apply(rows, call.weight, self) if tracked else self.product(rows, call.weight)
            result = result.view(*call.values.shape[:-1], call.weight.shape[0])
            return result if call.bias is None else result + call.bias
        if func is functional.embedding:
            return _wide(func(*args, **kwargs))
        if func in _NORMS:
            return func(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})
        return func(*args, **kwargs)


def multiply_in_float(net: nn.Module) -> None:
    """Replace all of bitsandbytes' layers in a model."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for name, module in list(net.named_modules()):
        if isinstance(module, Linear4bit | Linear8bitLt):
            net.set_submodule(name, Quantised(module))
