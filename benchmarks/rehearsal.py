"""Do a user's first hour on a checkpoint of a published model's shape, and print each step's time and memory.

The steps are the self-check, both studies on a few samples, a click and saving a changed model. Memory is the
process's own at its peak, without the checkpoint's files that the system caches. This needs Linux.
"""

import argparse
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lesion.core import run_arithmetic, run_task, save_model
from lesion.core.data.papers.words import starter_words
from lesion.core.engine.model import Model
from lesion.core.inspect import toggles
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.loading import loading, self_check
from lesion.core.model.spec import ModelSpec
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import from_record

from . import shapes
from .clock import megabytes

STEPS = ("check", "arithmetic", "typos", "save")
_SAMPLES = 4
#: The table so far. It is printed at the end, below the studies' own progress.
_ROWS = ["| Step | Processor, s | Clock, s | Peak, GB |", "|---|---|---|---|"]


def _processor_seconds() -> float:
    used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(own.ru_utime + own.ru_stime for own in used)


@contextmanager
def measured(step: str) -> Iterator[None]:
    """Add a row for this step. Linux keeps no peak of a process's own memory, so a thread reads it every 10 ms."""
    done, seen = threading.Event(), [0.0]

    def watch() -> None:
        while not done.wait(0.01):
            seen[0] = max(seen[0], megabytes("RssAnon") + megabytes("RssShmem"))

    watcher, began, used = threading.Thread(target=watch), time.perf_counter(), _processor_seconds()
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    seconds = _processor_seconds() - used, time.perf_counter() - began
    _ROWS.append(f"| {step} | {seconds[0]:.1f} | {seconds[1]:.1f} | {seen[0] / 1000:.1f} |")
    print(_ROWS[-1], file=sys.stderr)


def typos(model: Model) -> Run:
    """Run the typo study on definitions that end in a mark after which the model gives a fixed word."""
    marks = [":", "="] * (_SAMPLES // 2)
    rows = [
        (word.definition + mark, shapes.ANSWERS[mark], "")
        for word, mark in zip(starter_words(), marks, strict=False)
    ]
    return run_task("typos", model, prompts=tuple(rows), identify=2, draws=1, stages=["deltas", "ablation"])


def clicks(model: Model, run: Run) -> None:
    """Do what the panel does when a head of a middle layer is clicked, and then another."""
    stored, layer = from_record(run.record), model.shape.layers // 2
    runner = LiveRunner(model, run, stored.averaged_inputs, Store())
    for step, head in (("The first click", 0), ("Another click", 1)):
        settings = toggles.on_panel_samples(stored.changed(units=f"{layer}.{head}"), runner.samples)
        with measured(step):
            toggles.preview(runner, settings, 0, settings.inputs[0])
            list(toggles.look(runner, settings))


def rehearse(folder: Path, precision: str, steps: list[str], scratch: Path) -> None:
    with measured("Loading"):
        model = loading.load_weights(loading.describe(ModelSpec(str(folder), precision, "cpu")))
    if "check" in steps:
        with measured("The self-check"):
            self_check.require_sound(model, comparisons := self_check.run_check(model))
        print(f"Its first error is {comparisons[0].error:.1e}, and its limit {comparisons[0].tolerance:.1e}.")
    if "arithmetic" in steps:
        # The model answers 9 to the counterfactual too, and is sure of it.
        few: dict[str, Any] = {
            "samples": _SAMPLES,
            "keep_leaks": True,
            "metric": "logit",
            "draws": 1,
            "top": 3,
        }
        with measured("Arithmetic: screening, every head patched, a knockout"):
            run = run_arithmetic(model, stages=["patch", "knockout"], **few)
        clicks(model, run)
    if "typos" in steps:
        with measured("Typos: importance, every unit's Δ, an ablation"):
            typos(model)
    if "save" in steps:
        with measured("Saving the model without a head, with its check"):
            text = ["The sum of 3 and 4 is 7.", "Snow is cold, and so is ice."]
            save_model(scratch / "saved", model, zero=f"{model.shape.layers // 2}.0", side_text=text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shapes.SHAPES)
    parser.add_argument("--precision", default="8bit")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument(
        "--folder", type=Path, help="where the checkpoint is kept; by default it is deleted afterwards"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LESION_CACHE"] = str(Path(scratch, "store"))
        with measured("Writing the checkpoint"):
            folder = shapes.write(arguments.shape, arguments.folder or Path(scratch, arguments.shape))
        rehearse(folder, arguments.precision, arguments.steps, Path(scratch))
    print("", *_ROWS, sep="\n")


if __name__ == "__main__":
    main()
