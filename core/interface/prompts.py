"""The Python interface to a model itself: loading it, and questions whose answers are not runs."""

import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lesion.core.data import sources
from lesion.core.data.corpus import corpus_of
from lesion.core.data.pairs import tokenise_pairs
from lesion.core.data.reading.layouts import PAIRS
from lesion.core.data.reading.texts import TextSource
from lesion.core.data.spacing import ending_space
from lesion.core.engine.generation import Sampling
from lesion.core.engine.model import Model
from lesion.core.errors import LesionError, keyword
from lesion.core.export import archive
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.inspect.one_prompt import applied_to
from lesion.core.interface.documenting import with_arguments
from lesion.core.loading import loading, user_model
from lesion.core.methods import prompting
from lesion.core.methods.effects import Scaling, effect_table, unit_columns
from lesion.core.methods.metrics import own_metric
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.model.tokens import Ids
from lesion.core.model.units import KINDS, Unit
from lesion.core.requests import cards
from lesion.core.requests.asked_change import Added, Asked, Units, asked_change, listed_units
from lesion.core.runs.run import Run
from lesion.core.runs.shards import chunks, stacked
from lesion.core.runs.store import Store
from lesion.core.stages.settings import FRAMING
from lesion.core.stats.intervals import Bootstrap

#: What `activations` can give, and our name for it.
_SITES = {f"{kind}s": kind for kind in KINDS} | {"residual": "resid", "attention": "attention"}
_EMPTY_REPLY = (
    "The reply is empty: this chat model took the text for a finished turn. To ask it as a chat would, turn chat on "
    f"({keyword('chat', True)})."
)


class Activations(NamedTuple):
    """A prompt's tokens as labels, and the values that `activations` was asked for."""

    tokens: list[str]
    values: np.ndarray


@with_arguments("precision", "device", "revision")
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
        return user_model.current(model)
    if isinstance(model, str | Path):
        return loading.load(loading.describe(ModelSpec(str(model), precision, device, revision)))
    if tokenizer is None:
        raise LesionError(
            "A model that is already loaded needs its tokenizer: use load_model(model, tokenizer)."
        )
    return user_model.adopt(model, tokenizer)


def patch_heads(
    pairs: sources.Source, model: Any, metric: Callable[[Tensor, Tensor], Tensor], *, seed: int = 0
) -> pd.DataFrame:
    """Every head's direct effect on a metric of your own, as a raw mean change. Nothing is stored.

    `metric(logits, answers)` takes rows × vocabulary logits and each row's answer token, and returns one
    number a row. With a parameter `rows`, it also gets each row's cells as a dict.
    """
    loaded, found, measure = load_model(model), sources.load(pairs), own_metric(metric)
    rows = tokenise_pairs(loaded.info, found.rows, found.lines, add_spaces=True, chats=found.chats)
    made = [
        replace(row.pair, cells=(*zip(PAIRS.columns, cells, strict=True), *extras.items()))
        for row, cells, extras in zip(rows, found.rows, found.extras or [{}] * len(rows), strict=True)
    ]
    parts = [patch_to_logits(loaded, shard, metric=measure, may_round=False) for shard in chunks(made, 8)]
    patched = stacked(parts, "reference", "other", "change")
    bootstrap = Bootstrap([pair.prompt for pair in made], seed)
    return effect_table(
        unit_columns(loaded.shape, "head"), parts[0]["senders"], patched, "logprob", bootstrap, Scaling()
    )


def _for_one_prompt(model: Any, *uses_store: object) -> Model:
    """Return the loaded model. One that the user holds is identified by its weights only if the store is needed."""
    return user_model.ready(model) if isinstance(model, Model) and not any(uses_store) else load_model(model)


def _encoded(
    model: Model,
    prompt: str,
    chat: bool,
    system: str | None,
    bos: bool | None,
    prefill: str | None,
    thinking: bool,
) -> Ids:
    if not isinstance(prompt, str):
        raise LesionError(f"The prompt is {prompt!r:.60}. Give one text.")
    tokens = model.tokens.framed(chat, system, bos, prefill, thinking)
    if note := ending_space(tokens, prompt):
        warnings.warn(note, stacklevel=3)
    return tokens.encode_prompt(prompt)


def _changed(
    model: Any, zero: Units, add: Added, saved: str | None, run: Run | str | Path | None, scale: float = 0.0
) -> tuple[Model, Callable[[Ids], prompting.Applied]]:
    """Return the loaded model, and a function that makes the change ready for one prompt."""
    zero = listed_units(zero)
    loaded = _for_one_prompt(model, run is not None, add, saved, "d:" in zero)
    store = Store()
    stored = run if isinstance(run, Run | None) else archive.opened(run, store)
    asked = asked_change(store, loaded.info, zero, add, saved, stored, scale)
    if asked.note:
        warnings.warn(asked.note, stacklevel=3)

    def runner_of(asked: Asked) -> LiveRunner:
        assert asked.run is not None and asked.settings
        return LiveRunner(loaded, asked.run, asked.settings.averaged_inputs, store)

    return loaded, partial(applied_to, asked=asked, runner_of=runner_of)


@with_arguments("model", *FRAMING, "prefill")
def ask(
    prompt: str,
    model: Any = DEFAULT_MODEL,
    *,
    zero: Units = (),
    add: Added = None,
    set: str | None = None,
    run: Run | str | Path | None = None,
    top: int = 10,
    chat: bool = False,
    system: str | None = None,
    bos: bool | None = None,
    prefill: str | None = None,
    thinking: bool = False,
) -> pd.DataFrame:
    """The likeliest next tokens, with the units in `zero` (such as "24.2,n30.17") zeroed at every position.

    A direction in `zero` is removed, and `add={"d:glad": 2}` adds one with a strength. `set` makes a saved
    set's own change, with the means that it was saved with.
    With `run`, units are ablated just as that run ablates them: those in `zero`, or else the ones that it tested.
    """
    if top < 1:
        raise LesionError(f"The top {top} tokens are none. Ask for at least 1.")
    loaded, applied = _changed(model, zero, add, set, run)
    ids = _encoded(loaded, prompt, chat, system, bos, prefill, thinking)
    probabilities = prompting.next_probabilities(loaded, ids, applied(ids))
    return prompting.likeliest(loaded, probabilities, top)


@with_arguments("model", *FRAMING, "prefill")
def generate(
    prompt: str,
    model: Any = DEFAULT_MODEL,
    *,
    zero: Units = (),
    add: Added = None,
    set: str | None = None,
    run: Run | str | Path | None = None,
    scale: float = 0.0,
    tokens: int = 64,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool = False,
    system: str | None = None,
    bos: bool | None = None,
    prefill: str | None = None,
    thinking: bool = False,
) -> pd.DataFrame:
    """The reply of the `intact` model and, if any units are changed, of the `ablated` one.

    The units in `zero` are multiplied by `scale` at every position. `add`, `set` and `run` are as for `ask`.
    At a `temperature` of 0 each token is the likeliest. Above 0 tokens are sampled, and both replies use the same
    random numbers, which `seed` chooses.

    A row has `condition`, `text`, `tokens`, and `finished`, which is false if the reply was cut off at `tokens` or
    at the end of the context.
    """
    if type(tokens) is not int or tokens < 1:
        raise LesionError(f"A reply of {tokens!r} tokens is none. Ask for at least 1.")
    sampling = Sampling(temperature, seed)
    (loaded, ready), rows = _changed(model, zero, add, set, run, scale), []
    ids = _encoded(loaded, prompt, chat, system, bos, prefill, thinking)
    conditions = {"intact": prompting.Applied()}
    if not (applied := ready(ids)).change.is_empty:
        conditions["ablated"] = applied
    [said] = deque(prompting.replies(loaded, ids, tokens, list(conditions.values()), sampling), maxlen=1)
    for condition, reply in zip(conditions, said, strict=True):
        finished = reply[-1] in loaded.tokens.endings
        if finished and len(reply) == 1 and condition == "intact" and loaded.tokens.has_template and not chat:
            warnings.warn(_EMPTY_REPLY, stacklevel=2)
        rows.append(
            (condition, loaded.tokens.decode(reply[:-1] if finished else reply), len(reply), finished)
        )
    return pd.DataFrame(rows, columns=["condition", "text", "tokens", "finished"])


@with_arguments("model", *FRAMING, "prefill")
def activations(
    prompt: str,
    model: Any = DEFAULT_MODEL,
    kind: str = "heads",
    *,
    chat: bool = False,
    system: str | None = None,
    bos: bool | None = None,
    prefill: str | None = None,
    thinking: bool = False,
) -> Activations:
    """The intact model's values on one prompt, in float32. Their axes, by `kind`:

    - `heads`: layers × tokens × heads × head width, before the output projection (`z`)
    - `neurons`: layers × tokens × neurons
    - `mlps`, or `residual` for each layer's input: layers × tokens × hidden
    - `attention`: layers × heads × queries × keys
    """
    if kind not in _SITES:
        raise LesionError(f"There are no activations of the kind {kind!r}. Choose {', '.join(_SITES)}.")
    loaded = _for_one_prompt(model)
    if (site := _SITES[kind]) in KINDS:
        loaded.shape.require_kind(site)
    ids = _encoded(loaded, prompt, chat, system, bos, prefill, thinking)
    values = prompting.activations(loaded, ids, site)
    if kind == "heads":
        values = values.unflatten(-1, (loaded.shape.heads, -1))
    return Activations(
        loaded.tokens.labels(ids), (values.transpose(1, 2) if kind == "attention" else values).numpy()
    )


def describe_unit(
    unit: str, model: Any = DEFAULT_MODEL, *, text: TextSource | None = None, encoding: str | None = None
) -> dict[str, Any]:
    """A unit's card: the tokens that it `promotes` and `suppresses`, its `examples`, and for a head its `scores`.

    `text` is a file or a list of texts, "wordnet" or "packaged". By default it is WordNet's example sentences if
    they are on this machine, and else the packaged texts. They are read once, for all of the model's units.
    """
    if not isinstance(unit, str):
        raise LesionError(f"The unit is {unit!r:.60}. Give its name as a text, such as '9.10'.")
    chosen, corpus, loaded = Unit.parse(unit), corpus_of(text, encoding), load_model(model)
    loaded.shape.require([chosen])
    store = Store()
    with tqdm(desc="Reading texts", total=len(corpus.texts), disable=None, leave=False, delay=0.5) as bar:
        for step in cards.surveying(loaded, corpus, store):
            bar.update(step[0] - bar.n)
    return cards.card(loaded, chosen, corpus, step[1], store)
