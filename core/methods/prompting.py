"""One prompt at a time: its next tokens, a continuation and the logit lens, with some units changed."""

from collections.abc import Iterator
from dataclasses import replace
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
from lesion.core.model.answers import UNCHANGED, Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.tokens import Ids


class Applied(NamedTuple):
    """A change, with what it needs to act on one prompt."""

    change: Change = INTACT
    means: Means | None = None
    #: The prompt, with its rows of means and its named positions. Without it, the prompt is taken to have none.
    query: Query | None = None


_UNCHANGED_MODEL = Applied()


def _edits(model: Model, ids: Ids, past: int, applied: Applied) -> list[edits.Edit]:
    """Return the edits for a pass over a whole prompt or, after `past` tokens, over one token of the reply."""
    # Only the lengths matter here. A reply's token is changed as an answer's is when that is scored.
    query = applied.query or Query((0,) * (past or len(ids)), (0,))
    query = replace(query, answer=(0,) * (past + len(ids) - len(query.prompt) + 1), whole_word=False)
    reached = {
        part: {node: row for node, row in enumerate(part.sources(query)[past:]) if row != UNCHANGED}
        for part in applied.change.parts
    }
    return edits.of_changes(model.shape, reached, torch.arange(past, past + len(ids)), applied.means)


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
