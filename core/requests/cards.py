"""A unit's card. The pass over the texts serves every unit, is kept in the store, and resumes."""

import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lesion.core.data.corpus import Corpus
from lesion.core.engine.model import Model
from lesion.core.errors import LesionError
from lesion.core.methods import cards, survey
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit
from lesion.core.requests.execute import runner_for, store_for
from lesion.core.runs.runner import shard_key
from lesion.core.runs.store import Store
from lesion.core.seeds import digest
from lesion.core.stats.intervals import Arrays

#: A longer text is cut after so many tokens.
MOST_TOKENS = 256
#: How many texts are read between two reports, and how many seconds lie between two saves.
_STEP, _SAVE_EVERY = 64, 15
_MODERATE, _TOKENS = 4, 10


def _ids(model: Model, text: str) -> Ids:
    return model.tokens.encode(text)[: min(MOST_TOKENS, model.shape.context)]


def _key(model: Model, corpus: Corpus) -> str:
    return shard_key(
        model.info.identity, survey.surveyed, {"texts": digest(corpus.texts), "kept": survey.KEPT}
    )


def stored_survey(model: Model, corpus: Corpus, store: Store) -> Arrays | None:
    """Return the finished survey of these texts, if the store has it."""
    stored = store_for(model, store).read_shard(_key(model, corpus))
    return stored[0] if stored and stored[0]["counts"][0] == len(corpus.texts) else None


def surveying(model: Model, corpus: Corpus, store: Store) -> Iterator[tuple[int, Arrays]]:
    """Yield how many texts have been read and the survey's state, from where an earlier call stopped to the end.

    The state's `counts` are of the texts that were read, that were too short, and that were cut.
    """
    store, key, activations = store_for(model, store), _key(model, corpus), survey.Activations(model)
    state, _ = store.read_shard(key) or ({}, 0)
    counts, saved = state.pop("counts", np.zeros(3, int)), time.monotonic()
    yield int(counts[0]), state | {"counts": counts}
    for first in range(counts[0], len(corpus.texts), _STEP):
        whole = [model.tokens.encode(text) for text in corpus.texts[first : first + _STEP]]
        most = min(MOST_TOKENS, model.shape.context)
        rows = {number: ids[:most] for number, ids in enumerate(whole, start=first) if len(ids) > 1}
        state = survey.surveyed(model, activations, state, rows)
        counts = counts + np.array(
            [len(whole), len(whole) - len(rows), sum(len(ids) > most for ids in whole)]
        )
        if counts[0] == len(corpus.texts) or time.monotonic() - saved > _SAVE_EVERY:
            store.write_shard(key, state | {"counts": counts}, os.getpid())
            saved = time.monotonic()
        yield int(counts[0]), state | {"counts": counts}


def _chosen(state: Arrays, kind: str, flat: int) -> dict[str, list[int]]:
    """Return the numbers of a unit's texts in each group. None is in two."""
    highest, drawn = (state[f"{kind}_{name}_texts"][:, flat].tolist() for name in ("highest", "drawn"))
    groups = {"top": highest, "moderate": [number for number in drawn if number not in highest][:_MODERATE]}
    if kind == "neuron":
        below_zero = state["neuron_lowest_keys"][:, flat] > 0
        taken = {*highest, *groups["moderate"]}
        groups["lowest"] = [
            n for n in state["neuron_lowest_texts"][below_zero, flat].tolist() if n not in taken
        ]
    return groups


def _example(model: Model, group: str, text: str, reading: cards.Reading) -> dict[str, Any]:
    ids, values = _ids(model, text), reading.activations
    position = 1 + int(values[1:].argmin() if group == "lowest" else values[1:].argmax())
    example = {"text": text, "token": model.tokens.text(ids[position]), "activation": float(values[position])}
    example |= {
        "group": group,
        "position": position,
        "tokens": model.tokens.labels(ids),
        "activations": values.tolist(),
    }
    if reading.attention is not None:
        looks = reading.attention[position]
        example |= {"attention": looks.tolist(), "looks_at": model.tokens.text(ids[looks.argmax()])}
    return example


def _notes(corpus: Corpus, state: Arrays, most: int) -> list[str]:
    _, short, cut = state["counts"]
    notes = {
        "A text's first token is left out, since values there are huge whatever it is.": True,
        f"Texts of a single token were left out: {short:,}.": short,
        f"Texts that were cut after {most} tokens: {cut:,}.": cut,
    }
    return [*corpus.notes, *(note for note, applies in notes.items() if applies)]


def card(model: Model, unit: Unit, corpus: Corpus, state: Arrays, store: Store) -> dict[str, Any]:
    """Return a unit's card, as `describe_unit` documents it, from a finished survey."""
    if "tokens" not in state:
        raise LesionError(f"No text in {corpus.name} has two tokens. Give whole sentences.")
    shape = model.shape
    chosen = [
        (group, corpus.texts[n])
        for group, some in _chosen(state, unit.kind, shape.flat(unit)).items()
        for n in some
    ]
    mean = state[f"{unit.kind}_sums"].reshape(shape.count(unit.kind), -1)[shape.flat(unit)] / state["tokens"]
    read = cards.readings(model, unit, [_ids(model, text) for _, text in chosen], mean.astype(np.float32))
    examples = [_example(model, *item, reading) for item, reading in zip(chosen, read, strict=True)]
    writes = [r.written[e["position"]] for e, r in zip(examples, read, strict=True) if e["group"] == "top"]
    # A gate can turn a neuron's sign from one text to the next, so only its strongest is used.
    scores = cards.token_scores(model, writes[0] if unit.kind == "neuron" else torch.stack(writes).mean(0))
    groups = list(dict.fromkeys(group for group, _ in chosen))
    examples.sort(key=lambda example: (groups.index(example["group"]), -abs(example["activation"])))
    found = {
        "unit": str(unit),
        "model": model.info.identity.name,
        "source": corpus.name,
        "texts": len(corpus.texts),
    }
    for name, sign in (("promotes", 1), ("suppresses", -1)):
        tokens = (sign * scores).topk(_TOKENS).indices.tolist()
        found[name] = [{"token": model.tokens.text(token), "score": float(scores[token])} for token in tokens]
    if unit.kind == "head":
        every = runner_for(model, store).call(survey.head_scores)
        found["scores"] = {name: float(values[unit.layer, unit.number]) for name, values in every.items()}
    return found | {"examples": examples, "notes": _notes(corpus, state, min(MOST_TOKENS, shape.context))}
