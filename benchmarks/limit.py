"""The machine's limit, and the operations that an exact sweep cannot avoid."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from lesion.core.engine import kernels
from lesion.core.engine.model import Model
from lesion.core.model.units import Shape

from .scores import Job


def _rate(product: Callable[[Tensor, Tensor], Tensor], values: Tensor, weight: Tensor) -> float:
    product(values, weight)
    count, began = 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < 1:
        product(values, weight)
        count += 1
    return 2 * count * len(values) * weight.numel() / spent


def matmul_rate(shape: Shape) -> float:
    """Operations a second at the width of the model's MLPs: the best of two kernels and two batch sizes."""
    products = [torch.nn.functional.linear, *([kernels.linear] if kernels.PRESENT else [])]
    weight = torch.randn(shape.neurons, shape.hidden)
    return max(_rate(p, torch.randn(rows, shape.hidden), weight) for p in products for rows in (384, 1024))


def sweep_operations(model: Model, job: Job) -> float:
    """Each distinct prefix through every layer once, then each head's pairs through the MLPs from its own on."""
    shape, rows = model.shape, job["prompts"] + job["counterfactuals"]
    prefixes = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    replayed = len(job["prompts"]) * shape.heads * shape.layers * (shape.layers + 1) / 2
    in_layers, in_mlp = (
        sum(p.numel() for p in part.parameters()) for part in (model.layers, model.layers[0].mlp)
    )
    return float(2 * (prefixes * in_layers + replayed * in_mlp))
