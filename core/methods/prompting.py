"""One prompt at a time: its next tokens, its replies and the logit lens, with some units changed."""

from collections.abc import Iterator, Sequence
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
from lesion.core.engine.generation import GREEDY, Sampling, write_replies
from lesion.core.engine.model import Model, remember
from lesion.core.engine.packing import Row, pack
from lesion.core.errors import LesionError
from lesion.core.model.answers import Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.tokens import Ids


class Applied(NamedTuple):
    """A change, with what it needs to act on one prompt."""

    change: Change = INTACT
    means: Means | None = None
    #: The prompt, with its rows of means and its named positions. Without it, the prompt is taken to have none.
    query: Query | None = None


_UNCHANGED_MODEL = Applied()


def _asked(model: Model, ids: Ids, applied: Applied) -> tuple[Query, Change]:
    """Return the prompt as a query, and its change. Refuse a prompt that the model cannot read."""
    if not ids:
        raise LesionError("The prompt is empty. Type some text for the model to continue.")
    model.shape.require(applied.change.units)
    require_in_model(model.info, ids)
    return replace(applied.query or Query(ids, ()), prompt=ids, answer=(0,), whole_word=False), applied.change


def _read_after(edit: Tap, read: Tap, values: Tensor) -> Tensor | None:
    changed = edit(values)
    read(values if changed is None else changed)
    return changed


def _last_state(model: Model, ids: Ids, applied: Applied, taps: dict[Place, Tap]) -> Tensor:
    (query, change), marker = _asked(model, ids, applied), edits.Marker()
    marks = marker.marks({part: part.sources(query) for part in change.parts}, range(len(ids)))
    tree = pack([Row(ids)])
    changes = edits.taps(edits.of_changes(model.shape, marker.reached(marks), tree.positions, applied.means))
    both = {
        place: partial(_read_after, changes[place], taps[place]) for place in taps.keys() & changes.keys()
    }
    return model.run(tree, taps | changes | both, read=tree.nodes([-1]))[0]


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


def replies(
    model: Model, ids: Ids, length: int, conditions: Sequence[Applied], sampling: Sampling = GREEDY
) -> Iterator[list[Ids]]:
    """Yield the reply so far under each condition, a token further each time. They are written in one batch.

    A reply stops after a token that ends it, after `length` tokens, or when the context is full. Conditions that take
    means must take the same.
    """
    asked = [_asked(model, ids, applied) for applied in conditions]
    means = next((applied.means for applied in conditions if applied.means), None)
    said: list[Ids] = [() for _ in asked]
    for step in write_replies(model, asked, length, means, sampling):
        said = [(*reply, step[number]) if number in step else reply for number, reply in enumerate(said)]
        yield said


def continuation(model: Model, ids: Ids, length: int, applied: Applied = _UNCHANGED_MODEL) -> Iterator[int]:
    """Yield the tokens of one greedy reply."""
    return (said[0][-1] for said in replies(model, ids, length, [applied]))


def activations(model: Model, ids: Ids, site: str) -> Float[Tensor, "layers tokens ..."]:
    """Return one site's values in the intact model. An attention map is tokens × heads × tokens.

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
    """Return what the last position would predict if each layer were the last."""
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
