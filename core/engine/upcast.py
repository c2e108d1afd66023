"""Float32 arithmetic on weights that are stored in fewer bits.

A weak head moves a logit by less than 16-bit or 8-bit activations round it. So a precision only says how
weights are stored: each is widened to float32 for its own product, a block at a time, and dropped again.

On a GPU that would leave the tensor cores idle. There each input is split into two 16-bit terms, whose products are
exact and are summed in float32.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lesion.core.engine.kernels import Call, linear_call

#: Gives a weight's rows, in 16 bits or in float32, one block after another.
Blocks = Callable[[], Iterator[Tensor]]
#: Weights in a block: few enough for a processor's cache, and on a GPU for little free memory.
_CPU_BLOCK, _GPU_BLOCK = 2**22, 2**26
_NARROW = (torch.bfloat16, torch.float16)
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
#: The type of the terms into which this thread's products are split, if they are.
SPLIT: ContextVar[torch.dtype | None] = ContextVar("split", default=None)


def _block_rows(weight: Tensor) -> int:
    return max(1, (_CPU_BLOCK if weight.is_cpu else _GPU_BLOCK) // weight.shape[1])


def _terms(values: Float[Tensor, "rows inputs"], dtype: torch.dtype) -> tuple[list[Tensor], Tensor | None]:
    """Return 16-bit terms that add up to these values, and any scales by which their rows must be multiplied."""
    if values.dtype == dtype:
        return [values], None
    values, scales = values.float(), None
    if dtype == torch.float16:  # whose range is short, so each row is brought near the top of it
        largest = values.abs().amax(1, keepdim=True).clamp_min(2.0**-100)
        scales = torch.exp2(largest.log2().floor() - 13)
        values = values / scales
    high = values.to(dtype)
    return [high, (values - high).to(dtype)], scales


def _summed_in_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:
        return torch.mm(left, right.T, out_dtype=torch.float32)
    return left.float() @ right.float().T  # the same arithmetic, for a test on any other device


def product(values: Tensor, weight: Float[Tensor, "outputs inputs"], split: torch.dtype | None) -> Tensor:
    """Return `values @ weight.T` in float32. A weight that is not stored in the type `split` is split as well."""
    if split is None:
        return functional.linear(values, weight.float())
    (ours, our_scales), (theirs, their_scales) = (
        _terms(values.flatten(0, -2) if values.dim() > 1 else values[None], split),
        _terms(weight, split),
    )
    result = _summed_in_float32(torch.cat(ours), theirs[0]).unflatten(0, (len(ours), -1)).sum(0)
    for low in theirs[1:]:
        result += _summed_in_float32(ours[0], low)
    if our_scales is not None:
        result *= our_scales
    if their_scales is not None:
        result *= their_scales.T
    return result.view(*values.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """Autograd would keep every widened weight for the backward pass. This widens them again there."""

    @staticmethod
    def forward(context: Any, values: Tensor, blocks: Blocks) -> Tensor:
        context.blocks, context.split = blocks, SPLIT.get()  # a GPU's backward pass has a thread of its own
        return torch.cat([product(values, block, context.split) for block in blocks()], dim=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, None]:
        total: Tensor | int = 0
        start = 0
        for block in context.blocks():
            part = gradient[..., start : start + len(block)]
            total = total + (product(part, block.T, context.split) if context.split else part @ block.float())
            start += len(block)
        return total, None


def _linear(values: Tensor, blocks: Blocks, bias: Tensor | None) -> Tensor:
    product = _Product.apply(values, blocks)
    return product if bias is None else product + bias


def _narrow_call(func: Callable[..., Any], args: Any) -> Call | None:
    """Return the operands of a linear layer's call on float32 values and a 16-bit weight, if this is one."""
    call = linear_call(func, args)
    if func in _MATMULS and len(args) == 2 and args[1].dim() == 2:  # GPT-OSS's experts
        call = Call(args[0], args[1].T, None, args[1])
    return call if call and call.values.dtype == torch.float32 and call.weight.dtype in _NARROW else None


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value


class Widened(TorchFunctionMode):
    """Within this, and in this thread only, a model with 16-bit weights computes in float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and kwargs:  # as PEFT calls it for tokens that an adapter trains
            args, kwargs = (
                (*args, *(kwargs.get(name) for name in ("input", "weight", "bias")[len(args) :])),
                {},
            )
        if call := _narrow_call(func, args):
            weight = call.weight.detach()
            return _linear(call.values, lambda: iter(weight.split(_block_rows(weight))), call.bias)
        if func is functional.embedding:
            return _wide(func(*args, **kwargs))
        if func is functional.layer_norm or func is functional.rms_norm:
            return func(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})
        return func(*args, **kwargs)


class Differences(TorchFunctionMode):
    """Linear layers in bfloat16 that round a difference from a reference run, and not the value itself.

    A layer's first call is its reference, and is exact. Later calls bring whole copies of those rows, and
    get the reference's output + W × (input − the reference's input). Only that product is in bfloat16, so
    the error is a small share of an effect, however small the effect is.
    """

    def __init__(self) -> None:
        super().__init__()
        self._references: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = _narrow_call(func, args)
        # An expert's weight is a slice of a parameter, and its rows change with the routing.
        if call is None or kwargs or not isinstance(call.stored, nn.Parameter):
            return func(*args, **(kwargs or {}))
        if call.stored not in self._references:
            output = func(*args)
            self._references[call.stored] = call.values.flatten(0, -2), output.flatten(0, -2).clone()
            return output
        inputs, outputs = self._references[call.stored]
        copies = call.values.reshape(-1, *inputs.shape)
        difference = torch.sub(copies, inputs, out=torch.empty_like(copies, dtype=call.weight.dtype))
        change = functional.linear(difference, call.weight).float()
        return change.add_(outputs).view(*call.values.shape[:-1], -1)


class Quantised(nn.Module):
    """Takes the place of one of bitsandbytes' linear layers: its stored weights, multiplied in float32.

    Its own 8-bit product rounds the activations too, and its 4-bit one on a CPU rounds them to bfloat16.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias
        if self.weight.dtype != torch.int8:
            # Unpacked as one row: bitsandbytes' AVX-512 kernel takes wrong scales if a block spans two.
            self.weight.quant_state.shape = torch.Size((1, self.out_features * self.in_features))
            self.weight.quant_state.dtype = torch.float32

    def blocks(self) -> Iterator[Tensor]:
        from bitsandbytes.functional import dequantize_4bit

        stored = self.weight.data
        if stored.dtype == torch.int8:
            rows = _block_rows(stored)
            for block, largest in zip(stored.split(rows), self.weight.SCB.split(rows), strict=True):
                yield block.float().mul_(largest[:, None] / 127)
        else:
            yield dequantize_4bit(stored, self.weight.quant_state).view(self.out_features, -1)

    def forward(self, values: Tensor) -> Tensor:
        return _linear(values.to(self.weight.device), self.blocks, self.bias)


def multiply_in_float(net: nn.Module) -> None:
    """Replace all of bitsandbytes' layers in a model."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for name, module in list(net.named_modules()):
        if isinstance(module, Linear4bit | Linear8bitLt):
            net.set_submodule(name, Quantised(module))
