"""The Python interface to a model itself: loading it, and questions whose answers are not stored."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lesion.core.data import sources
from lesion.core.data.pairs import tokenise_pairs
from lesion.core.errors import LesionError
from lesion.core.methods import prompting
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.metrics import own_metric
from lesion.core.methods.patching import patch_to_logits
from lesion.core.methods.stats import Bootstrap
from lesion.core.model import held, loading
from lesion.core.model.model import Model
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.model.units import parse_units
from lesion.core.studies.study import chunks, stacked


@torch.inference_mode(False)  # weights made in inference mode could never give a gradient
def load_model(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    precision: str = "auto",
    device: str = "auto",
    revision: str | None = None,
) -> Model:
    """Load and check a hub id or a folder; or check a transformers model that you hold, with its tokenizer.

    The result is a handle to pass as `model` to the other functions. Its attributes are not public.
    """
    if isinstance(model, Model):
        return held.current(model)
    if isinstance(model, str | Path):
        return loading.load(loading.describe(ModelSpec(str(model), precision, device, revision)))
    if tokenizer is None:
        raise LesionError(
            "A model that is already loaded needs its tokenizer: use load_model(model, tokenizer)."
        )
    return held.adopt(model, tokenizer)


def patch_heads(
    pairs: sources.Source, model: Any, metric: Callable[[Tensor, Tensor], Tensor], *, seed: int = 0
) -> pd.DataFrame:
    """Every head's direct effect on a metric of your own, as a raw mean change. Nothing is stored.

    `metric(logits, answers)` takes rows × vocabulary logits and each row's answer token, and returns one
    number a row.
    """
    loaded, found = load_model(model), sources.load(pairs)
    made = [row.pair for row in tokenise_pairs(loaded.card, found.rows, found.lines, add_spaces=True)]
    parts = [patch_to_logits(loaded, shard, metric=own_metric(metric)) for shard in chunks(made, 8)]
    patched = stacked(parts, "reference", "other", "change")
    bootstrap = Bootstrap([pair.prompt for pair in made], seed)
    return effect_table(
        unit_columns(loaded.shape, "head"), parts[0]["senders"], patched, "logprob", bootstrap
    )


def ask(
    prompt: str,
    model: Any = DEFAULT_MODEL,
    *,
    zero: str | Iterable[str] = (),
    top: int = 10,
    chat: bool = False,
    system: str | None = None,
    bos: bool = True,
) -> pd.DataFrame:
    """The likeliest next tokens, with the units in `zero` (such as "24.2,n30.17") zeroed at every position."""
    units = parse_units(zero if isinstance(zero, str) else ",".join(zero))
    if top < 1:
        raise LesionError(f"The top {top} tokens are none. Ask for at least 1.")
    loaded = load_model(model)
    ids = loaded.tokens.framed(chat, system, bos).encode_prompt(prompt)
    return prompting.likeliest(loaded, prompting.next_probabilities(loaded, ids, units), top)
