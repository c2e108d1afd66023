"""How long a study keeps its user waiting: for its first chart, on a shared prefix, and on long prompts."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.core.runs.store import Store

_SMALL = "distilbert/distilgpt2"
_WORDS = ("red", "blue", "green", "black", "white", "brown", "pink", "grey")


def first_chart() -> dict[str, float]:
    """From the first import until a `quick` study has heads to draw."""
    began = time.perf_counter()
    from lesion.core.model.spec import ModelSpec
    from lesion.core.requests.execute import run_study
    from lesion.core.stages.progress import Progress
    from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
    from lesion.core.tasks.typos.settings import TypoSettings

    class Drawn(Exception):
        pass

    class First(Progress):
        def partial(self, tables: Callable[[], Any]) -> None:
            if "heads" in tables():
                raise Drawn

    found = {}
    imported = time.perf_counter() - began
    for settings, stage in ((ArithmeticSettings(), "patch"), (TypoSettings(), "deltas")):
        began = time.perf_counter()
        try:
            run_study(settings, ModelSpec(), [stage], progress=First(), store=Store())
        except Drawn:
            found[settings.study] = imported + time.perf_counter() - began
    return found


def _pairs(count: int, words: int) -> pd.DataFrame:
    """Pairs that differ in their last few tokens, after so many that they all share."""
    shared = "".join(f" {_WORDS[n * n % 7]}" for n in range(words))
    rows = [
        [f"{shared} {n} The car is {_WORDS[(n + k) % 8]}. It is" for k in (0, 1)] + [f" {_WORDS[n % 8]}"]
        for n in range(count)
    ]
    return pd.DataFrame(rows, columns=["prompt", "counterfactual", "answer"])


def _timed(cases: dict[str, pd.DataFrame], stage: str, **settings: Any) -> dict[str, float]:
    from lesion.core import load_model, run_pairs

    found = {}
    for name, pairs in cases.items():
        model, began = load_model(_SMALL), time.perf_counter()  # a new one has no prefix kept
        run_pairs(pairs, model, stages=[stage], **settings)
        found[name] = time.perf_counter() - began
    return found


def prefix() -> dict[str, float]:
    cases = {"warm-up": _pairs(2, 5)} | {f"{count} pairs": _pairs(count, 500) for count in (2, 16)}
    return _timed(cases, "patch", metric="logit")


def positions() -> dict[str, float]:
    """The two prompts differ in their first token, so that every position has an effect."""
    cases = {}
    for length in (5, 32, 128):
        pair = _pairs(1, length)
        cases[f"{length} words"] = pair.assign(
            prompt="A" + pair["prompt"], counterfactual="The" + pair["prompt"]
        )
    return _timed(cases, "positions", estimate=True)


def verdict() -> dict[str, float]:
    """Time the panel on the stored sums: a toggle of the top ten heads, and then their verdict."""
    from lesion.core import load_model
    from lesion.core.inspect import toggles
    from lesion.core.inspect.live_runner import LiveRunner
    from lesion.core.tasks.ranking import top_units
    from lesion.core.tasks.registry import from_record

    run = next(run for run in Store().runs() if run.study == "arithmetic")
    stored, top = from_record(run.record), top_units(run, "head", 10)
    runner = LiveRunner(load_model(), run, stored.averaged_inputs, Store())
    one, ten = (
        toggles.on_panel_samples(stored.testing(stored.change(heads)), runner.samples)
        for heads in (top[:1], top)
    )
    found = {}
    for name, steps in {
        "the plain passes": chain(toggles.look(runner, one), toggles.full_test(runner, one)),
        "a toggle": toggles.look(runner, ten),
        "19 matched sets": toggles.look(runner, ten, None),
        "the rest of the verdict": toggles.full_test(runner, ten),
    }.items():
        began = time.perf_counter()
        list(steps)
        found[name] = time.perf_counter() - began
    return found


WORK = {work.__name__: work for work in (first_chart, prefix, positions, verdict)}


def main() -> None:
    from lesion.benchmarks.versions import versions

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against",
        metavar="COMMIT",
        help="also run this earlier commit, in turn; a212b1c has prefix and positions",
    )
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), []
    with versions(options.against) as found:
        for work in options.only * options.rounds:
            for version in found:
                times = version.measured(str(Path(__file__).resolve()), "--one", work)
                rows += [(work, case, version.name, seconds) for case, seconds in times.items()]
    table = pd.DataFrame(rows, columns=["work", "case", "version", "seconds"])
    print(table.pivot_table("seconds", ["work", "case"], "version", "median", sort=False).round(2))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(WORK[sys.argv[2]]()))
    else:
        main()
