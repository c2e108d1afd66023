"""Three ratios within one process: 8bit to float32, batched replies to transformers', and many pairs to two."""

import argparse
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM

from lesion.core import ask, generate, load_model, run_pairs
from lesion.core.data.papers.words import starter_words
from lesion.core.engine import kernels
from lesion.core.engine.model import Model
from lesion.core.experiments.controls import random_order
from lesion.core.methods import ablation
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.spec import DEFAULT_MODEL

from . import workloads
from .clock import Clock, in_turn
from .waits import _pairs

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "When Mary and John went home, John gave a drink to"
_REPLY = 16


def _report(title: str, rounds: int, entries: Mapping[str, Callable[[Clock], object]]) -> None:
    by_entry = pd.DataFrame(in_turn(rounds, entries)).groupby("entry", sort=False)
    table = by_entry["ratio"].agg(ratio="median", least="min", most="max")
    table = table.join(by_entry.agg({"seconds": "median", "megabytes": "max"}))
    print(title, table.to_string(float_format="{:.3g}".format), sep="\n", end="\n\n", flush=True)


def precisions(name: str | None, rounds: int) -> None:
    """Time a sweep, `ask` and a reply in 8bit against float32."""
    models = {p: load_model(name or DEFAULT_MODEL, precision=p, device="cpu") for p in ("float32", "8bit")}
    pairs = workloads.years(models["float32"], 8)

    def reply(model: Model, _: Clock) -> None:
        if generate(_PROMPT, model, tokens=_REPLY)["tokens"][0] < _REPLY:
            raise SystemExit("A reply ended early, so the times do not compare.")

    work: list[tuple[str, int, Callable[[Model, Clock], object]]] = [
        ("The exact sweep", rounds, lambda model, _: patch_to_logits(model, pairs)),
        ("ask", 3 * rounds, lambda model, _: ask(_PROMPT, model)),
        (f"A reply of {_REPLY} tokens", rounds, reply),
    ]
    for title, count, one in work:
        _report(title, count, {precision: partial(one, model) for precision, model in models.items()})


def _plain_replies(
    net: Any, prompts: list[tuple[int, ...]], change: Change, endings: list[int]
) -> list[list[int]]:
    """Return replies by transformers' own batched `generate`, with hooks that zero a change's neurons."""
    longest = max(map(len, prompts))
    ids = torch.tensor([(0,) * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(longest) >= torch.tensor([longest - len(prompt) for prompt in prompts])[:, None]
    with ExitStack() as stack, torch.no_grad():
        for layer in {unit.layer for unit in change.units}:
            columns = torch.tensor([unit.number for unit in change.units if unit.layer == layer])
            activation = net.model.layers[layer].mlp.act_fn
            stack.enter_context(
                activation.register_forward_hook(lambda _, a, x, at=columns: x.index_fill_(-1, at, 0))
            )
        written = net.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=_REPLY,
            do_sample=False,
            eos_token_id=endings,
            pad_token_id=0,
        )
    return written[:, longest:].tolist()


def replies(name: str | None, rounds: int) -> None:
    """Time 32 replies in a chat under each of 20 sets of 100 neurons. transformers runs every fifth set."""
    model = load_model(name or _CHAT_MODEL, precision="float32", device="cpu")
    net = AutoModelForCausalLM.from_pretrained(name or _CHAT_MODEL, dtype=torch.float32).eval()
    chat = model.tokens.framed(True, None, None, None, False)
    prompts = [chat.encode_prompt(f"Tell me about the word {word.word}.") for word in starter_words()[:32]]
    changes = [Change(frozenset(random_order(model.shape, "neuron", 100, 0, draw))) for draw in range(20)]
    ours: dict[str, Any] = {}

    def lesion(_: Clock) -> None:
        ours.update(ablation.replies(model, [Query(prompt, ()) for prompt in prompts], changes, _REPLY))

    def transformers(rerouted: bool, clock: Clock) -> None:
        with kernels.fastest(model.device, model.shape.hidden**2) if rerouted else nullcontext():
            for number, change in clock.sampled(changes, 5):
                theirs = _plain_replies(net, prompts, change, sorted(model.tokens.endings))
                rows = zip(
                    theirs, ours["tokens"][:, number].tolist(), ours["lengths"][:, number], strict=True
                )
                if any(first[:length] != second[:length] for first, second, length in rows):
                    raise SystemExit("transformers wrote another reply, so the times do not compare.")

    entries = {
        "transformers": partial(transformers, False),
        "with Lesion's matmul": partial(transformers, True),
    }
    _report("32 replies under 20 changes", rounds, {"Lesion": lesion, **entries})


def prefix(name: str | None, rounds: int) -> None:
    """Time a study of 16 pairs that share 480 tokens against one of 2."""
    model = load_model(name or DEFAULT_MODEL, precision="float32", device="cpu")

    def study(count: int, stages: list[str] | None, _: Clock) -> None:
        model.prefix = (), {}
        with (
            tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"],
            warnings.catch_warnings(action="ignore"),
        ):
            run_pairs(_pairs(count, 480), model, stages=stages)

    for title, stages in (("patch", ["patch"]), ("The default stages", None)):
        _report(title, rounds, {f"{count} pairs": partial(study, count, stages) for count in (2, 16)})


WORK = {work.__name__: work for work in (precisions, replies, prefix)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help=f"of the Llama family; by default {DEFAULT_MODEL}, or {_CHAT_MODEL} to reply"
    )
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for work in options.only:
        WORK[work](options.model, options.rounds)


if __name__ == "__main__":
    main()
