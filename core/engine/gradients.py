"""The one gradient pass: watch some values while a pass runs, then ask how a score depends on them."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.model import Model
from lesion.core.model.units import UNIT_KINDS, Kind, Shape

#: A forward and a backward pass cost about two forward ones, as no weight needs a gradient.
BACKWARD = 2


class Tape:
    """The watched values of one pass, by any key."""

    def __init__(self) -> None:
        self.values: dict[Any, Tensor] = {}

    def watch(self, key: Hashable, value: Tensor) -> Tensor:
        """Record a value, and return the tensor that the pass must use in its place."""
        self.values[key] = value if value.requires_grad else value.detach().requires_grad_()
        return self.values[key]

    def taps(self, places: Iterable[Place]) -> dict[Place, Tap]:
        return {place: partial(self.watch, place) for place in places}

    def gradients(self, score: Tensor, again: bool = False) -> dict[Any, Tensor]:
        """Return the summed score's gradient at each watched value. `again` keeps the pass for another score."""
        found = torch.autograd.grad(
            score.sum(), list(self.values.values()), retain_graph=again, materialize_grads=True
        )
        return dict(zip(self.values, found, strict=True))


@contextmanager
def taped(model: Model) -> Iterator[Tape]:
    """Hold the model with gradients on. Passes inside are run with `grad=True`."""
    with model.hooked({}, grad=True):
        yield Tape()


def first_order(
    shape: Shape, kind: Kind, gradient: Float[Tensor, "nodes columns"], change: Float[Tensor, "nodes columns"]
) -> Float[Tensor, "nodes units"]:
    """Attribution patching: the gradient times the change of value, summed within each unit of a layer."""
    product = gradient.float() * change.detach().to(gradient.device).float()
    return product.unflatten(1, (shape.per_layer(kind), UNIT_KINDS[kind].width(shape))).sum(-1).cpu()
