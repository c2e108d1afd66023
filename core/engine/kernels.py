"""Choosing among PyTorch's kernels for linear layers, by timing a small product with each.

PyTorch ships oneDNN, but does not use it for float32. Its default, MKL, takes twice as long on some processors, such
as AMD's, and there linear layers are sent to oneDNN. The weights stay as they are.
"""

import os
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

PRESENT = hasattr(torch.ops.mkldnn, "_linear_pointwise")
#: A kernel, which returns `values @ weight.T`.
Linear = Callable[[Tensor, Tensor], Tensor]
#: oneDNN compiles a kernel for each shape, which a layer with fewer weights does not repay.
_SMALLEST = 256**2

# Two caches hold those kernels, at half a megabyte each. By default they grow to 1,024.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = values.reshape(-1, values.shape[-1]).contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "").view(*values.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    """`linear`, with a gradient for its input. Lesion never asks for a weight's."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight.detach()
        return linear(values, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.weight.T), None, None


class Call(NamedTuple):
    """A linear layer's call."""

    values: Tensor
    weight: Tensor  # outputs × inputs
    bias: Tensor | None
    stored: Tensor  # the weight as the module holds it


def linear_call(func: Callable[..., Any], args: Any) -> Call | None:
    """Return the operands, if this function and its positional arguments are a linear layer's."""
    if func is functional.linear and len(args) > 1:
        return Call(args[0], args[1], args[2] if len(args) > 2 else None, args[1])
    if func is torch.addmm and len(args) == 3 and args[0].dim() == 1:  # GPT-2's Conv1D
        return Call(args[1], args[2].T, args[0], args[2])
    return None


class _Rerouted(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs or (call := linear_call(func, args)) is None:
            return func(*args, **(kwargs or {}))
        values, weight, bias, _ = call
        if not (values.is_cpu and values.numel() and values.dtype == weight.dtype == torch.float32):
            return func(*args)
        return (
            _Linear.apply(values, weight, bias) if torch.is_grad_enabled() else linear(values, weight, bias)
        )


def _seconds(product: Linear, dtype: torch.dtype) -> float:
    """Return the least time of a small product. It runs on one thread, which other programs disturb less."""
    values, weight = torch.ones(128, 512, dtype=dtype), torch.ones(512, 512, dtype=dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return min(timeit.repeat(lambda: product(values, weight), number=1, repeat=6))
    finally:
        torch.set_num_threads(threads)


@cache
def _onednn_is_faster() -> bool:
    return PRESENT and 1.3 * _seconds(linear, torch.float32) < _seconds(functional.linear, torch.float32)


def float32_linear(device: torch.device, size: int) -> Linear:
    """Return the faster kernel for the float32 products of layers with about so many weights."""
    possible = device.type == "cpu" and size >= _SMALLEST and torch.backends.mkldnn.enabled
    return linear if possible and _onednn_is_faster() else functional.linear


def fastest(device: torch.device, size: int) -> AbstractContextManager[Any]:
    """Within this, and in this thread only, a float32 model's linear layers take the faster kernel."""
    return nullcontext() if float32_linear(device, size) is functional.linear else _Rerouted()


@cache
def speed(dtype: torch.dtype) -> float:
    """Return how many times as fast as in float32 this processor multiplies in int8 or in bfloat16."""
    narrow = (
        (lambda values, weight: torch._int_mm(values, weight.T)) if dtype == torch.int8 else functional.linear
    )
    return _seconds(float32_linear(torch.device("cpu"), _SMALLEST), torch.float32) / _seconds(narrow, dtype)


def matrix(module: Any) -> Tensor:
    """Return a linear layer's weights in float32, as outputs × inputs."""
    if hasattr(module, "stored"):  # quantised
        return module.stored().widened()
    if hasattr(module, "base_layer"):  # an adapter's layer, of which `weight` is only a part
        with torch.no_grad():
            basis = torch.eye(module.in_features + 1, module.in_features, device=module.weight.device)
            images = module.forward(basis)  # past any tap on the module, which may be what is asking
        return (images[:-1] - images[-1]).T  # the last row is of zeros, and gives the bias
    weight = module.weight.T if hasattr(module, "nx") else module.weight  # GPT-2's Conv1D is transposed
    return weight.float()
