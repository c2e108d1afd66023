"""Check Lesion on a GPU, with no network and within ten minutes, and print a table for the docs.

It compares every stage with the CPU on a tiny model. It then times a click, a sweep and a reply on Qwen2.5-7B's shape
in each precision, beside a plain transformers loop. Without a GPU it does the same on a small shape.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr

from lesion.core import LesionError, load_model
from lesion.core.data.papers import arithmetic
from lesion.core.engine import hardware
from lesion.core.engine.scoring import Baseline
from lesion.core.errors import first_line
from lesion.core.methods.patching import patch_to_logits
from lesion.core.methods.prompting import continuation
from lesion.core.model.answers import Pair
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Ids, Tokens
from lesion.core.model.units import Unit
from lesion.core.requests.crosscheck import against_cpu
from lesion.core.stats.intervals import largest

from . import shapes
from .clock import megabytes
from .gpu_check_plain import Plain

PLAIN = "Plain transformers, bfloat16"
#: In the order in which they run, in case time runs out. Ranks are compared with the most exact one that ran.
ENTRIES = ("8bit", "bfloat16", PLAIN, "4bit", "float32", "float16")
_MOST_EXACT = ("float32", "bfloat16", "float16", "8bit")
_CLICKED, _SWEPT, _REPLY = 32, 2, 32


def _pairs() -> list[Pair]:
    """Return sums of one length, each with the next as its counterfactual."""
    tokens, template = (
        Tokens(shapes.tiny().byte_level(bos=True)),
        arithmetic.operation_templates("addition")[1],
    )
    sums = [query for problem in arithmetic.problems(template, {}, 0) if (query := problem.query(tokens))]
    return [Pair(own.prompt, other.prompt, own.answer) for own, other in pairwise(sums)][:_CLICKED]


class Ours:
    def __init__(self, folder: Path, precision: str, device: str) -> None:
        self.model = load_model(folder, precision=precision, device=device)
        self.model.tokens.endings = frozenset()  # so that every reply has the same length
        self._baseline: Baseline | None = None

    def click(self, pairs: Sequence[Pair], head: Unit) -> None:
        change = Change(frozenset([head]), "zero", "last")
        self._baseline = self._baseline or Baseline(self.model, [pair.query for pair in pairs], [change])
        self._baseline.under([change])

    def sweep(self, pairs: Sequence[Pair]) -> np.ndarray:
        return np.asarray(patch_to_logits(self.model, pairs, metric="logit")["change"].mean(0))

    def reply(self, prompt: Ids, length: int) -> None:
        list(continuation(self.model, prompt, length))


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds and the result. Each piece of work ends by copying to the CPU, so the GPU has finished."""
    began, result = time.perf_counter(), work()
    return time.perf_counter() - began, result


def measure(entry: str, folder: Path, layers: int, device: str) -> dict[str, Any]:
    pairs, gpu = _pairs(), device.startswith("cuda")
    loading, model = _timed(lambda: Plain(folder, device) if entry == PLAIN else Ours(folder, entry, device))
    model.click(pairs, Unit("head", layers // 2, 0))  # the first click also runs the intact model
    click = _timed(lambda: model.click(pairs, Unit("head", layers // 2, 1)))[0]
    sweep, effects = _timed(lambda: model.sweep(pairs[:_SWEPT]))
    reply = _timed(lambda: model.reply(pairs[0].prompt, _REPLY))[0]
    peak = torch.cuda.max_memory_allocated(device) / 1e9 if gpu else megabytes("VmHWM") / 1000
    return {"cells": [loading, click, sweep, reply, peak], "effects": effects}


def stages_agree(folder: Path, precision: str, device: str) -> bool:
    found = list(against_cpu(load_model(folder, precision=precision, device=device)))
    ran = [agreement for agreement in found if agreement.error is not None]
    for agreement in found:
        if agreement.error is None or not agreement.passed:
            print(f"{precision}: {agreement}")
    worst = max(agreement.error or 0 for agreement in ran)
    print(
        f"{precision}: {len(ran)} stages ran on both devices, and the largest error is {worst:.1e}.",
        flush=True,
    )
    return all(agreement.passed for agreement in found)


def _write_tiny(folder: Path) -> str:
    torch.set_num_threads(1)
    return str(shapes.tiny().save(shapes.tiny().trained_net(), folder))


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    transformers.logging.disable_progress_bar()
    return function(*arguments)


def apart(deadline: float, function: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    """Call a function in a process of its own, which frees the GPU as it ends. Return its result, or why it failed."""
    if time.monotonic() >= deadline:
        return None, "out of time"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(_quietly, (function, *arguments)).get(deadline - time.monotonic()), ""
        except multiprocessing.TimeoutError:
            return None, "out of time"
        except (LesionError, RuntimeError) as error:
            fits = not (
                hardware.out_of_memory(error) or "needs about" in str(error) or "not fit" in str(error)
            )
            return None, f"FAILED: {first_line(error)}" if fits else "does not fit"


def table(results: dict[str, tuple[Any, str]]) -> str:
    exact = next((entry for entry in _MOST_EXACT if results[entry][0]), None)
    heads = ["Loading, s", f"A click on {_CLICKED} prompts, s", f"Every head on {_SWEPT} pairs, s"]
    heads += [f"A reply of {_REPLY} tokens, s", "Peak, GB", f"Correlation with {exact}", "Of its top 10"]
    rows = [["", *heads], ["---"] * (len(heads) + 1)]
    for entry, (found, reason) in results.items():
        cells = [f"{value:.3g}" for value in found["cells"]] if found else [reason]
        if found and exact not in (None, entry):
            ours, theirs = found["effects"], results[str(exact)][0]["effects"]
            shared = np.intersect1d(largest(abs(ours), 10), largest(abs(theirs), 10))
            cells += [f"{spearmanr(ours, theirs).statistic:.3f}", str(len(shared))]
        rows.append([entry, *cells, *[""] * (len(heads) - len(cells))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--shape", choices=shapes.SHAPES, help="by default Qwen2.5-7B, or on a CPU the small one"
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="what has not ended by then is left out")
    arguments = parser.parse_args()
    device, deadline = arguments.device, time.monotonic() + 60 * arguments.minutes
    shape, gpu = arguments.shape or ("small" if device == "cpu" else "Qwen2.5-7B"), device.startswith("cuda")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"HF_HUB_OFFLINE": "1", "LESION_CACHE": str(Path(scratch, "store"))}
        tiny, large = Path(scratch, "tiny"), Path(scratch, shape)

        def required(function: Callable[..., Any], *given: Any) -> Any:
            result, reason = apart(deadline, function, *given)
            if reason:
                raise SystemExit(f"{function.__name__}: {reason}")
            return result

        required(_write_tiny, tiny)
        agree = [required(stages_agree, tiny, precision, device) for precision in ("float32", "8bit")]
        required(shapes.write, shape, large, device)
        layers = shapes.SHAPES[shape]["num_hidden_layers"]
        results = {entry: apart(deadline, measure, entry, large, layers, device) for entry in ENTRIES}
    name = torch.cuda.get_device_name(device) if gpu else device
    print(
        f"\nThe shape {shape} with random weights, on {name}, with torch {torch.__version__}:\n\n{table(results)}"
    )
    if not all(agree) or any(reason.startswith("FAILED") for _, reason in results.values()):
        raise SystemExit("Lesion failed the check on this device.")


if __name__ == "__main__":
    main()
