"""Linear layers through oneDNN, which PyTorch ships but does not use for float32.

Its default, MKL, takes up to twice as long on AMD processors, and is left alone on any other. The weights stay as
they are.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PRESENT = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
#: oneDNN compiles a kernel for each shape, which a narrower model does not repay.
_NARROWEST = 256

if _AMD:  # Two caches hold those kernels, at half a megabyte each. By default they grow to 1,024.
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
    if func is torch.nn.functional.linear and len(args) > 1:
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


def fastest(device: torch.device, hidden: int) -> AbstractContextManager[Any]:
    """Within this, and in this thread only, a model's linear layers take the faster kernel if there is one."""
    wanted = (
        PRESENT and _AMD and torch.backends.mkldnn.enabled and device.type == "cpu" and hidden >= _NARROWEST
    )
    return _Rerouted() if wanted else nullcontext()


def matrix(module: Any) -> Tensor:
    """A linear layer's weights in float32, as outputs × inputs."""
    if hasattr(module, "blocks"):  # quantised
        return torch.cat(list(module.blocks()))
    if hasattr(module, "base_layer"):  # an adapter's layer, of which `weight` is only a part
        with torch.no_grad():
            basis = torch.eye(module.in_features + 1, module.in_features, device=module.weight.device)
            images = module(basis)
        return (images[:-1] - images[-1]).T  # the last row is of zeros, and gives the bias
    weight = module.weight.T if hasattr(module, "nx") else module.weight  # GPT-2's Conv1D is transposed
    return weight.float()
