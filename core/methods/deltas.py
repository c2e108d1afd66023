"""The typo paper's scores of neurons and heads (its Equations 1 to 4)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.core.data.papers.typos import INPUTS, TypoInputs
from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import in_batches, tree_costs
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Row, pack
from lesion.core.model.units import Kind
from lesion.core.stats.intervals import Arrays

_KINDS: tuple[Kind, ...] = ("neuron", "head")


def activation_score(activations: Tensor, marked: Tensor) -> Tensor:
    """Equation 1 for each input: a neuron's mean over the marked positions."""
    return marked.to(activations.device) @ activations.float()


def focus(attention: Tensor, positions: Tensor) -> Tensor:
    """Equation 3's term, KL(row ‖ uniform over m) / log m, for rows with m ≥ 2; it is 1 − entropy / log m."""
    log_m = (positions.to(attention.device) + 1).clamp(min=2).log()
    return 1 - torch.special.entr(attention).sum(-1) / log_m[:, None]


def _moments(scores: Tensor) -> Tensor:
    """Sums over samples of the three scores, and of the squares of typo − clean and typo − split."""
    clean, typo, split = scores.unflatten(0, (-1, 3)).unbind(1)
    return torch.stack([clean, typo, split, (typo - clean) ** 2, (typo - split) ** 2]).sum(1)


def delta_sums(model: Model, samples: Sequence[TypoInputs], head_score: str = "mean") -> Arrays:
    """For `neuron` and `head`, five running sums × units. Each layer is reduced as the pass leaves it."""
    layers = {kind: model.shape.layers_of(kind) for kind in _KINDS}

    def work(batch: Sequence[TypoInputs]) -> Arrays:
        rows = [sample.ids(name) for sample in batch for name in INPUTS]
        tree = pack([Row(row) for row in rows])
        marked = tree.averager([sample.marked(name) for sample in batch for name in INPUTS])
        rows_from_two = tree.averager([range(1, len(row)) for row in rows])
        if head_score == "sum":
            rows_from_two = (rows_from_two > 0).float()
        sums: dict[Place, Tensor] = {}

        def neurons(layer: int, activations: Tensor) -> None:
            sums["neuron", layer] = _moments(activation_score(activations, marked))

        def heads(layer: int, attention: Tensor) -> None:
            sums["head", layer] = _moments(
                rows_from_two.to(attention.device) @ focus(attention, tree.positions)
            )

        taps: dict[Place, Tap] = {("neuron", layer): partial(neurons, layer) for layer in layers["neuron"]}
        model.run(tree, taps | {("attention", layer): partial(heads, layer) for layer in layers["head"]})
        return {
            kind: torch.cat([sums[kind, n].cpu() for n in layers[kind]], dim=1).numpy() for kind in _KINDS
        }

    costs = [sum(tree_costs([sample.ids(name) for name in INPUTS])) for sample in samples]
    totals = {kind: np.zeros((5, model.shape.count(kind))) for kind in _KINDS}
    for part in in_batches(model, samples, costs, work):
        for kind, total in totals.items():
            total += part[kind]
    return {kind: total.astype(np.float32) for kind, total in totals.items()} | {"n": np.array(len(samples))}
