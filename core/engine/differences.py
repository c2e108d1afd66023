"""Faster products where there is a reference run: only an input's difference from that run is rounded.

A layer's output is the reference's output + W × (input − the reference's input). That product is made in int8 or in
bfloat16, so its error is a small share of an effect, however small the effect is.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lesion.core.engine import integers
from lesion.core.engine.stored import Stored
from lesion.core.engine.upcast import by_blocks, narrow_call


def _difference(values: Tensor, reference: Float[Tensor, "n inputs"]) -> Float[Tensor, "rows inputs"]:
    """Return `values`, which are whole copies of the reference's rows, less the reference."""
    return (values.reshape(-1, *reference.shape) - reference).flatten(0, 1)


class Differences(TorchFunctionMode):
    """Within this, a layer's first call is its reference, and is exact. Later calls bring whole copies of its rows.

    `rounding` is the type in which their differences are multiplied.
    """

    def __init__(self, rounding: torch.dtype) -> None:
        super().__init__()
        self._rounding = rounding
        self._references: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._terms = integers.SharedTerms(lambda *inputs: integers.one_term(_difference(*inputs)))

    def _change(
        self, values: Tensor, reference: Float[Tensor, "n inputs"], weight: Stored
    ) -> Float[Tensor, "rows outputs"]:
        """Return the product of the weight with the values' rounded difference from the reference."""
        if self._rounding == torch.int8 and weight.scales is not None:
            return integers.product(self._terms(values, reference), weight.data, weight.scales)
        rounded = _difference(values, reference).bfloat16()
        blocks = [weight.data] if weight.data.dtype == torch.bfloat16 else weight.blocks(torch.bfloat16)
        return by_blocks(lambda block: functional.linear(rounded, block.bfloat16()), blocks, weight)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = None if kwargs else narrow_call(func, args)
        # An expert's weight is a slice of a parameter, and its rows change with the routing.
        if call is None or not isinstance(call.parameter, nn.Parameter):
            return func(*args, **(kwargs or {}))
        if call.parameter not in self._references:
            output = func(*args)
            self._references[call.parameter] = call.values.flatten(0, -2), output.flatten(0, -2).clone()
            return output
        inputs, outputs = self._references[call.parameter]
        change = self._change(call.values, inputs, call.weight)
        return change.view(-1, *outputs.shape).add_(outputs).view(*call.values.shape[:-1], -1)
