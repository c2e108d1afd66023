"""One prompt at a time: its next tokens, a continuation and the logit lens, with units zeroed or scaled."""

from collections.abc import Collection

import pandas as pd
import torch
from torch import Tensor

from lesion.core.errors import LesionError
from lesion.core.model import edits
from lesion.core.model.attention import Place, Tap
from lesion.core.model.batches import everywhere
from lesion.core.model.model import Model
from lesion.core.model.packing import Row, pack
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit


def _last_state(
    model: Model, ids: Ids, units: Collection[Unit], factor: float, taps: dict[Place, Tap]
) -> Tensor:
    if not ids:
        raise LesionError("The prompt is empty. Type some text for the model to continue.")
    model.shape.require(units)
    scaling = edits.taps(edits.of_units(model.shape, units, keep=factor))
    return model.run(pack([Row(ids)]), taps | scaling)[-1]


def next_probabilities(model: Model, ids: Ids, units: Collection[Unit] = (), factor: float = 0.0) -> Tensor:
    """The next token's distribution when `units` are multiplied by `factor` at every position."""
    with model.turn():
        return model.logits(_last_state(model, ids, units, factor, {})).softmax(-1).cpu()


def likeliest(model: Model, probabilities: Tensor, count: int) -> pd.DataFrame:
    shares, ids = probabilities.topk(min(count, len(probabilities)))
    tokens = [model.tokens.text(token) for token in ids.tolist()]
    return pd.DataFrame({"id": ids.tolist(), "token": tokens, "probability": shares.tolist()})


def continuation(
    model: Model, ids: Ids, length: int, units: Collection[Unit] = (), factor: float = 0.0
) -> Ids:
    """The greedy choice, `length` times over or until the context is full."""
    grown = ids
    for _ in range(min(length, model.shape.context - len(ids) + 1)):
        grown += (int(next_probabilities(model, grown, units, factor).argmax()),)
    return grown[len(ids) :]


def logit_lens(
    model: Model, ids: Ids, units: Collection[Unit] = (), factor: float = 0.0, count: int = 5
) -> pd.DataFrame:
    """What the last position would predict if each layer were the last."""
    states: list[Tensor] = []
    with model.turn():
        taps: dict[Place, Tap] = dict.fromkeys(
            everywhere(model, "resid")[1:], lambda resid: states.append(resid[-1])
        )
        final = _last_state(model, ids, units, factor, taps)
        normalised = [model.normalise(state.to(final.device)) for state in states]
        shares, tokens = model.logits(torch.stack([*normalised, final])).softmax(-1).topk(count)
    return pd.DataFrame(
        {
            "layer": layer,
            "rank": rank + 1,
            "token": model.tokens.label(int(tokens[layer, rank])),
            "probability": float(shares[layer, rank]),
        }
        for layer in range(len(tokens))
        for rank in range(count)
    )
