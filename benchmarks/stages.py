"""Every stage's time and memory at some samples, and at ten times as many."""

import argparse
import os
import tempfile
from collections.abc import Callable

import pandas as pd

from lesion.core import describe_unit, load_model
from lesion.core.data.templates.builtin import TEMPLATES
from lesion.core.engine.model import Model
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.requests import inputs
from lesion.core.requests.execute import run_study
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.stages.settings import Settings
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.registry import all_stages
from lesion.core.tasks.typos.settings import TypoSettings

from .clock import Clock
from .steering import example_texts

_SMALL, _CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Tokens in a batch. Memory can only be flat once a batch is full, and the fewer samples fill one of this size.
_BATCH = 256
Readings = dict[str, dict[str, float]]


class _ByStage(Progress):
    def __init__(self) -> None:
        self.readings, self._stage, self._clock = Readings(), "", Clock()

    def stage(self, name: str, number: int, total: int) -> None:
        if self._stage:
            self.readings[self._stage] = self._clock.read()
        self._stage = name
        self._clock.start()


def _model(name: str) -> Model:
    model = load_model(name)
    model.budget = _BATCH
    return model


def _study(name: str, settings: Settings, stages: list[str] | None = None) -> Readings:
    run_study(
        settings,
        _model(name),
        stages or all_stages(settings),
        progress=(progress := _ByStage()),
        store=Store(),
    )
    progress.stage("", 0, 0)
    return progress.readings


def pairs(times: int) -> Readings:
    few = {
        "receiver_samples": times,
        "total_samples": 4 * times,
        "edge_samples": 10 * times,
        "edge_steps": 20,
        "edge_seeds": 1,
        "units": "5.1",
        "metric": "logit-diff",
    }
    rows = TEMPLATES["ioi"].rows(32 * times, hold_out=True)
    return _study(_SMALL, inputs.pair_settings(rows, "quick", None, hold_out=True, **few))


def arithmetic(times: int) -> Readings:
    """Return the stages that it does not share with pairs."""
    settings = ArithmeticSettings(samples=4 * times, side_samples=2 * times, estimate=True)
    return _study(DEFAULT_MODEL, settings, ["behaviour", "transfer", "operations", "counterfactuals"])


def typos(times: int) -> Readings:
    return _study(_CHAT, TypoSettings(samples=4 * times, identify=2 * times, draws=1, curve=(0, 1, 4)))


def direction(times: int) -> Readings:
    first, second = (tuple(example_texts(name, 3)[: 12 * times]) for name in ("glad", "sad"))
    return _study(_SMALL, DirectionSettings(name="glad", first=first, second=second))


def cards(times: int) -> Readings:
    model, texts = _model(_SMALL), example_texts("glad", 2 * times)
    clock = Clock()
    describe_unit("n5.0", model, text=texts)
    return {"card": clock.read()}


WORK: dict[str, Callable[[int], Readings]] = {
    work.__name__: work for work in (pairs, arithmetic, typos, direction, cards)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    for work in parser.parse_args().only:
        tables = {}
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
                tables[f"{times}×"] = pd.DataFrame(WORK[work](times)).T
        print(work, pd.concat(tables, axis=1).to_string(float_format="{:.1f}".format), sep="\n", flush=True)


if __name__ == "__main__":
    main()
