"""Directions: finding one against repeng, steered replies against plain ones, the examples, and random halves."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, permutations

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from lesion.core import ask, find_direction, load_model
from lesion.core.data.reading.texts import EXAMPLES, example_set, read_texts
from lesion.core.engine.model import Model
from lesion.core.methods import prompting
from lesion.core.runs.directions import direction_in
from lesion.core.seeds import rng
from lesion.core.tasks.direction.scores import adding

from .clock import Clock

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example_texts(name: str, times: int = 1) -> list[str]:
    """Return a packaged set or, for more, texts that join the halves of two of its texts."""
    texts = [text for text, _ in read_texts(example_set(name), name).rows]
    pairs = list(permutations((text.split() for text in texts), 2))
    rng(0, name).shuffle(pairs)
    joined = (" ".join(one[: len(one) // 2] + other[len(other) // 2 :]) for one, other in pairs)
    return list(islice(dict.fromkeys([*texts, *joined]), times * len(texts)))


def _in_turn(rounds: int, **ways: Callable[[], object]) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * rounds:
        began = time.perf_counter()
        ways[name]()
        seconds[name].append(time.perf_counter() - began)
    print(", ".join(f"{name} {np.median(values):.3f} s" for name, values in seconds.items()))


def _find(model: Model, times: int) -> None:
    with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
        clock = Clock()
        find_direction(
            example_texts("glad", times), example_texts("sad", times), model, name="glad", stages=["layers"]
        )
        print(f"  Lesion peaks at {clock.read()['megabytes']:.0f} MB above the model.")


def against_repeng(model: Model) -> None:
    vars(np)["float_"] = np.float64  # repeng names this, which NumPy 2 has dropped
    from repeng import ControlVector, DatasetEntry

    name = model.info.identity.name
    net, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    for times in (1, 10):
        entries = [
            DatasetEntry(*pair)
            for pair in zip(example_texts("glad", times), example_texts("sad", times), strict=True)
        ]
        print(f"{2 * len(entries)} texts:")
        _in_turn(
            2,
            Lesion=partial(_find, model, times),
            repeng=partial(ControlVector.train, net, tokenizer, entries),
        )


def replies(model: Model) -> None:
    with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
        direction = direction_in(find_direction(model=model, example="glad", stages=["layers"]), "glad")
    ids = model.tokens.encode("Yesterday I went to the market, and")

    def reply(strength: float) -> None:
        applied = prompting.Applied(adding(direction, strength)) if strength else prompting.Applied()
        if len(list(prompting.continuation(model, ids, 20, applied))) < 20:
            raise SystemExit("A reply ended early, so the times do not compare.")

    _in_turn(9, plain=partial(reply, 0), steered=partial(reply, 1))


def held(model: Model) -> None:
    """Time a second `ask` of a model that the user holds, against that model's own forward pass."""
    tokenizer = AutoTokenizer.from_pretrained(model.info.identity.name)
    handle, prompt = load_model(model.net, tokenizer), "When Mary and John went home, John gave a drink to"
    _in_turn(
        15,
        plain=partial(model.net, **tokenizer(prompt, return_tensors="pt")),
        ask=partial(ask, prompt, handle),
    )


def examples(model: Model, names: Sequence[str]) -> None:
    """Print all that is found of the packaged sets, and the CPU time that each takes."""
    with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
        for name in names:
            began = time.process_time()
            print(run := find_direction(model=model, example=name))
            print(run["removal"].round(3).to_string(), f"{time.process_time() - began:.0f} s", flush=True)


def halves(model: Model, splits: int, size: int) -> None:
    """Count how often the test passes two sets that are drawn at random from one."""
    passed = 0
    with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
        for seed in range(splits):
            texts = rng(seed, "halves").sample(example_texts("glad"), 2 * size)
            run = find_direction(
                texts[:size],
                texts[size:],
                model,
                name=f"half{seed}",
                stages=["steering"],
                side_text="The road is long.",
            )
            test = run["steering_tests"].iloc[0]
            passed += test["steers"]
            print(f"Split {seed + 1}: p = {test['p']:.2f}. So far {passed} have passed.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=list(EXAMPLES))
    parser.add_argument("--splits", type=int, default=60, help="how many pairs of random halves to test")
    parser.add_argument("--size", type=int, default=24, help="how many texts each half has")
    ways: dict[str, Callable[[Model], None]] = {way.__name__: way for way in (against_repeng, replies, held)}
    ways["examples"] = lambda model: examples(model, options.examples)
    ways["halves"] = lambda model: halves(model, options.splits, options.size)
    parser.add_argument("--only", nargs="+", choices=ways, default=list(ways))
    options: argparse.Namespace = parser.parse_args()
    model = load_model(options.model, precision="float32", device="cpu")
    for work in options.only:
        ways[work](model)


if __name__ == "__main__":
    main()
