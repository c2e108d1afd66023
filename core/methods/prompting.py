"""One prompt at a time: its next tokens, a continuation and the logit lens, with some units changed."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.data.pairs import require_in_model
from lesion.core.engine import edits
from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import everywhere
from lesion.core.engine.edits import Means
from lesion.core.engine.model import Model, remember
from lesion.core.engine.packing import Row, pack
from lesion.core.errors import LesionError
from lesion.core.model.answers import LAST, UNCHANGED, Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.nodes import Node
from lesion.core.model.tokens import Ids


class Applied(NamedTuple):
    """A change, with what it needs to act on one prompt."""

    change: Change = INTACT
    means: Means | None = None
    #: `Change.sources` for the prompt's tokens. They can be left out unless it takes means or names positions.
    sources: Ids = ()
    #: Nodes of the prompt to cut, in the place of the change.
    nodes: frozenset[Node] = frozenset()
    #: Whether directions are added at the first position too, as a bias in the weights adds them.
    as_bias: bool = False


_UNCHANGED_MODEL = Applied()


def _edits(model: Model, ids: Ids, past: int, applied: Applied) -> list[edits.Edit]:
    """Return the edits for a pass over a whole prompt or, after `past` tokens, over one token of the reply."""
    change = applied.change
    if applied.nodes:
        return [] if past else edits.of_nodes(model.shape, applied.nodes, applied.means)
    if past:
        sources = (LAST if {"all", "last"} & set(change.positions.split(",")) else UNCHANGED,)
    rows = torch.tensor(sources if past else applied.sources or change.sources(Query(ids, (0,))))
    nodes, units = (rows != UNCHANGED).nonzero()[:, 0], change.changed_units(model.shape)
    if applied.means is not None:
        return edits.of_means(model.shape, units, nodes, applied.means, rows[nodes])
    scaled = edits.of_units(model.shape, units, nodes, change.amount if change.action == "scale" else 0.0)
    return scaled + edits.of_directions(model.shape, change, nodes, nodes[nodes + past + applied.as_bias > 0])


def _read_after(edit: Tap, read: Tap, values: Tensor) -> Tensor | None:
    changed = edit(values)
    read(values if changed is None else changed)
    return changed


def _last_state(
    model: Model, ids: Ids, applied: Applied, taps: dict[Place, Tap], cache: dict[Place, Tensor] | None = None
) -> Tensor:
    if not ids:
        raise LesionError("The prompt is empty. Type some text for the model to continue.")
    model.shape.require(applied.change.units)
    require_in_model(model.info, ids)
    past = len(cache["k", 0]) if cache else 0
    changes = edits.taps(_edits(model, ids, past, applied))
    both = {
        place: partial(_read_after, changes[place], taps[place]) for place in taps.keys() & changes.keys()
    }
    return model.run(pack([Row(ids, tuple(range(past)))], past), taps | changes | both, cache=cache)[-1]


def next_logits(model: Model, ids: Ids, applied: Applied = _UNCHANGED_MODEL) -> Tensor:
    with model.locked():
        return model.logits(_last_state(model, ids, applied, {})).cpu()


def next_probabilities(model: Model, ids: Ids, applied: Applied = _UNCHANGED_MODEL) -> Tensor:
    """Return the distribution of the next token."""
    return next_logits(model, ids, applied).softmax(-1)


def likeliest(model: Model, probabilities: Tensor, count: int) -> pd.DataFrame:
    shares, ids = probabilities.topk(min(count, len(probabilities)))
    tokens = [model.tokens.text(token) for token in ids.tolist()]
    return pd.DataFrame({"id": ids.tolist(), "token": tokens, "probability": shares.tolist()})


def continuation(model: Model, ids: Ids, length: int, applied: Applied = _UNCHANGED_MODEL) -> Iterator[int]:
    """The greedy choices, up to one that ends a reply, `length` of them, or a full context.

    Each token runs once: the keys and values of those before it are kept.
    """
    cache: dict[Place, Tensor] = {}
    done, places = 0, everywhere(model, "k", "v")
    for _ in range(min(length, model.shape.context - len(ids) + 1)):
        new: dict[Place, Tensor] = {}
        with model.locked():
            taps: dict[Place, Tap] = {place: partial(remember, new, place) for place in places}
            token = int(model.logits(_last_state(model, ids, applied, taps, cache)).argmax())
            cache = {place: torch.cat([cache[place], new[place]]) if done else new[place] for place in places}
        yield token
        if token in model.tokens.endings:
            return
        done, ids = done + len(ids), (token,)


def activations(model: Model, ids: Ids, site: str) -> Float[Tensor, "layers tokens ..."]:
    """One site's values in the intact model. An attention map is tokens × heads × tokens.

    A layer that lacks the site has NaN.
    """
    kept: dict[Place, Tensor] = {}
    with model.locked():
        _last_state(
            model,
            ids,
            _UNCHANGED_MODEL,
            {place: partial(remember, kept, place) for place in everywhere(model, site)},
        )
    absent = torch.full_like(next(iter(kept.values())), torch.nan)
    return torch.stack([kept.get((site, layer), absent).float().cpu() for layer in range(model.shape.layers)])


def logit_lens(model: Model, ids: Ids, applied: Applied = _UNCHANGED_MODEL, count: int = 5) -> pd.DataFrame:
    """What the last position would predict if each layer were the last."""
    states: list[Tensor] = []
    with model.locked():
        taps: dict[Place, Tap] = dict.fromkeys(
            everywhere(model, "resid")[1:], lambda resid: states.append(resid[-1])
        )
        final = _last_state(model, ids, applied, taps)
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
