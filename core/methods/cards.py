"""One unit on a few texts: its activations, where it looks, and which tokens it promotes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import everywhere, in_batches, tree_costs
from lesion.core.engine.edits import Edit, taps
from lesion.core.engine.model import Model, remember
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.replay import frozen_layer, mixer_output
from lesion.core.methods.survey import Activations
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit


class Reading(NamedTuple):
    """One unit on one text. Every array has a row for each token."""

    activations: np.ndarray
    #: What the unit adds to the residual stream.
    written: Tensor
    #: For a head, its attention to each token.
    attention: np.ndarray | None


def _written(model: Model, unit: Unit, seen: dict[Place, Tensor], without: Tensor | float) -> Tensor:
    """Return the layer's output, less its output when the unit alone is `without`.

    That is the layer's own arithmetic, so it allows for a gate, and for a norm after the sublayer.
    """
    layer = unit.layer
    frozen = [Edit(("mlp", layer), new=seen["mlp", layer])] if unit.kind == "head" else []
    outputs = []
    for edits in (
        frozen,
        [*frozen, Edit((unit.kind, layer), columns=model.shape.columns(unit), new=without)],
    ):
        with model.hooked(taps(edits)):
            outputs.append(
                frozen_layer(model, layer, seen["resid", layer], mixer_output(model, layer, seen), seen)
            )
    return (outputs[0] - outputs[1]).cpu()


def readings(model: Model, unit: Unit, rows: Sequence[Ids], mean: np.ndarray) -> list[Reading]:
    """Read a unit on some texts. What a neuron or an MLP writes is counted from its `mean`, and a head's from zero."""
    activations, layer, is_head = Activations(model), unit.layer, unit.kind == "head"
    sites = {
        "resid",
        *(site for site, own in everywhere(model, "head", "recurrent") if own == layer),
        "mlp",
        unit.kind,
        *(["attention"] if is_head else []),
    }

    def work(batch: Sequence[Ids]) -> list[Reading]:
        tree, seen = pack([Row(row) for row in batch]), dict[Place, Tensor]()
        through = layer + 1 if layer + 1 < model.shape.layers else None
        model.run(
            tree, {(site, layer): partial(remember, seen, (site, layer)) for site in sites}, through=through
        )
        values = model.finite(activations((unit.kind, layer), seen[unit.kind, layer]))[:, unit.number].cpu()
        written = _written(model, unit, seen, 0.0 if is_head else torch.tensor(mean))
        looks = seen["attention", layer][:, unit.number].cpu() if is_head else None
        return [
            Reading(
                values[path].numpy(),
                written[path],
                None if looks is None else looks[path, : len(path)].numpy(),
            )
            for path in tree.paths
        ]

    return [reading for part in in_batches(model, rows, tree_costs(rows), work) for reading in part]


def token_scores(
    model: Model, written: Float[Tensor, "*vectors hidden"]
) -> Float[Tensor, "*vectors vocabulary"]:
    """Return the centred logits of a residual stream that holds only one of these vectors, without any bias."""
    head = model.net.get_output_embeddings()
    with model.locked():
        states = model.normalise(torch.stack([written, 0 * written]).to(head.weight.device))
        with_it, without = head(states).float().cpu()
    scores = with_it - without
    return (scores - scores.mean(-1, keepdim=True))[..., : model.tokens.size]
