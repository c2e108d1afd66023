"""Tables about one prompt, or one pair, typed by hand. Nothing here is stored."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from lesion.core.data.pairs import tokenise_pair
from lesion.core.data.spacing import spaced
from lesion.core.data.typos import Span, TypoInputs
from lesion.core.errors import LesionError
from lesion.core.methods import prompting
from lesion.core.methods.behaviour import attention_maps, neuron_activations
from lesion.core.methods.deltas import delta_sums
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.patching import patch_to_logits
from lesion.core.methods.stats import Bootstrap
from lesion.core.model.answers import Query, cut, shared_length
from lesion.core.model.model import Model
from lesion.core.model.scoring import score_under
from lesion.core.model.units import Intervention, Kind, Unit
from lesion.core.studies.typos.deltas import attention_table

_LONGEST_MAP = 100  # tokens; a longer prompt's map cannot be read


def next_tokens(
    model: Model, prompt: str, answer: str, units: Sequence[Unit], factor: float
) -> tuple[pd.DataFrame, float | None]:
    """The likeliest tokens, and the whole answer's probability if there is one."""
    table = prompting.likeliest(
        model, prompting.next_probabilities(model, model.tokens.encode(prompt), units, factor), 8
    )
    table = pd.DataFrame(
        {"token": model.tokens.labels(tuple(table["id"])), "probability": table["probability"]}
    )
    if not answer:
        return table, None
    query = Query(*cut(model.tokens, prompt, spaced(prompt, answer))[:2])
    scores = score_under(model, [query], [Intervention(frozenset(units), "scale", "all", factor)])
    return table, float(np.exp(scores.logprob[0, 0]))


def continuation(model: Model, prompt: str, units: Sequence[Unit], factor: float) -> list[str]:
    return model.tokens.labels(prompting.continuation(model, model.tokens.encode(prompt), 6, units, factor))


def lens(model: Model, prompt: str, units: Sequence[Unit], factor: float) -> pd.DataFrame:
    return prompting.logit_lens(model, model.tokens.encode(prompt), units, factor)


def attention(
    model: Model, prompts: Mapping[str, str], head: Unit
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    rows = {name: model.tokens.encode(text) for name, text in prompts.items()}
    if max(map(len, rows.values())) > _LONGEST_MAP:
        raise LesionError(f"An attention map can show {_LONGEST_MAP} tokens. Shorten the prompt.")
    table = attention_table(attention_maps(model, list(rows.values()), [head]), [head], list(rows))
    return table, {name: model.tokens.labels(ids) for name, ids in rows.items()}


def activations(
    model: Model, prompts: Mapping[str, str], neuron: Unit
) -> dict[str, tuple[list[str], np.ndarray]]:
    rows = {name: model.tokens.encode(text) for name, text in prompts.items()}
    return {
        name: (model.tokens.labels(ids), neuron_activations(model, [ids], [neuron])["activation"][:, 0])
        for name, ids in rows.items()
    }


def patching(model: Model, prompt: str, counterfactual: str, answer: str) -> pd.DataFrame:
    patched = patch_to_logits(
        model, [tokenise_pair(model.card, (prompt, counterfactual, answer, ""), True)[0]]
    )
    return effect_table(
        unit_columns(model.shape, "head"), patched["senders"], patched, "logit", Bootstrap(1, 0)
    )


def changes(model: Model, prompt: str, other: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """What differs between two prompts: their predictions, each head's focus, and the neurons that rise most."""
    first, second = model.tokens.encode(prompt), model.tokens.encode(other)
    start = shared_length(first, second)
    tail = shared_length(first[start:][::-1], second[start:][::-1])
    inputs = TypoInputs(
        first, second, second, (), (Span(start, len(first) - tail, start, len(second) - tail),)
    )
    sums = delta_sums(model, [inputs])

    def moved(kind: Kind) -> pd.DataFrame:
        return unit_columns(model.shape, kind).assign(
            first=sums[kind][0], second=sums[kind][1], change=sums[kind][1] - sums[kind][0]
        )

    both = f"first: {prompt}\nsecond: {other}"
    predictions = [
        next_tokens(model, text, "", (), 0)[0][:5].assign(when=name, rank=range(1, 6), prompt=both)
        for name, text in (("first prompt", prompt), ("second prompt", other))
    ]
    return (
        pd.concat(predictions),
        moved("head").assign(low=np.nan, high=np.nan, n=1),
        moved("neuron").nlargest(10, "change"),
    )
