"""What units do on given prompts: where heads look, what they write, and when neurons fire."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import everywhere, in_batches, tree_costs
from lesion.core.engine.model import Model, remember
from lesion.core.engine.packing import Row, pack
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit
from lesion.core.stats.intervals import Arrays


def _written(model: Model, head: Unit, z: Tensor) -> Tensor:
    """A head's own part of its layer's projected output, without the projection's bias."""
    alone, columns = torch.zeros_like(z), model.shape.columns(head)
    alone[:, columns] = z[:, columns]
    projection = model.projection(head.layer)
    return (projection(alone) - projection(torch.zeros_like(z))).float()


class LastPositions:
    """What every head reads and gives at each row's last position. It does not hold the model."""

    def __init__(self, model: Model, rows: Sequence[Ids]) -> None:
        def work(batch: Sequence[Ids]) -> tuple[np.ndarray, list[Tensor]]:
            tree = pack([Row(row) for row in batch])
            last = tree.nodes([len(row) - 1 for row in batch])
            kept: dict[Place, Tensor] = {}

            def keep(place: Place) -> Tap:
                return lambda values: kept.__setitem__(place, values[last.to(values.device)])

            model.run(tree, {place: keep(place) for place in everywhere(model, "attention", "head")})
            weights = torch.cat([kept[place].cpu() for place in everywhere(model, "attention")], dim=1)
            return (
                np.concatenate([weights[n, :, : len(row)].T for n, row in enumerate(batch)]),
                [kept[place] for place in everywhere(model, "head")],
            )

        attention, z = zip(*in_batches(model, rows, tree_costs(rows), work), strict=True)
        self.rows, self._attention = rows, np.concatenate(attention)
        self._z = dict(zip(model.shape.layers_of("head"), map(torch.cat, zip(*z, strict=True)), strict=True))

    def arrays(self, model: Model, heads: Sequence[Unit]) -> Arrays:
        """The result of `last_rows`, without another pass."""
        with model.locked():
            written = torch.stack([_written(model, head, self._z[head.layer]).cpu() for head in heads], dim=2)
            writes = [
                model.unembedding(torch.tensor(row)).cpu() @ written[n] for n, row in enumerate(self.rows)
            ]
        return {"attention": self._attention, "writes": np.concatenate(writes)}


def last_rows(model: Model, rows: Sequence[Ids], heads: Sequence[Unit]) -> Arrays:
    """For every token of the rows, one row after another: the `attention` that every head gives it from the
    last position, and the inner product of its unembedding with what each of `heads` `writes` there."""
    return LastPositions(model, rows).arrays(model, heads)


def attention_maps(model: Model, rows: Sequence[Ids], heads: Sequence[Unit]) -> Arrays:
    """Under each row's number, its whole maps: heads × queries × keys."""
    model.shape.require(heads)
    tree, kept = pack([Row(row) for row in rows]), dict[Place, Tensor]()
    taps = {("attention", u.layer): partial(remember, kept, ("attention", u.layer)) for u in heads}
    model.run(tree, taps, through=max(head.layer for head in heads))
    maps = model.finite(torch.stack([kept["attention", head.layer][:, head.number].cpu() for head in heads]))
    return {str(n): maps[:, path, : len(path)].numpy() for n, path in enumerate(tree.paths)}


def neuron_activations(model: Model, rows: Sequence[Ids], neurons: Sequence[Unit]) -> Arrays:
    """Each neuron's activation on every token of the rows, one row after another: tokens × neurons."""
    deepest = max(neuron.layer for neuron in neurons)
    through = deepest + 1 if deepest + 1 < model.shape.layers else None

    def work(batch: Sequence[Ids]) -> np.ndarray:
        tree, kept = pack([Row(row) for row in batch]), dict[Place, Tensor]()
        taps = {("neuron", u.layer): partial(remember, kept, ("neuron", u.layer)) for u in neurons}
        model.run(tree, taps, through=through)
        values = torch.stack([kept["neuron", u.layer][:, u.number].float().cpu() for u in neurons], dim=1)
        return model.finite(values)[tree.nodes([0] * len(batch))].numpy()

    return {"activation": np.concatenate(list(in_batches(model, rows, tree_costs(rows), work)))}
