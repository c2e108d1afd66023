"""An experiment: change some units on some samples, beside controls. `measure` is the one way to run it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.runner import ExperimentRunner
from lesion.core.experiments.samples import Sample, changeable
from lesion.core.model.changes import INTACT, Change
from lesion.core.runs.shards import stacked
from lesion.core.stats.intervals import Arrays

#: What was measured on each input, by its name.
Results = dict[str, Measurements]


@dataclass(frozen=True)
class Experiment:
    """The conditions differ in their units and amounts. All have the same action and the same named positions."""

    samples: Sequence[Sample]
    conditions: Sequence[Condition]
    #: It fixes the controls' draws.
    seed: int
    #: The inputs to score. The first is the one that the task is about.
    inputs: Sequence[str] = ("prompt",)
    #: If this is given, only so many draws of each control are scored on the other inputs.
    other_draws: int | None = None

    @property
    def change(self) -> Change:
        """One of its changes, which shows the action and the positions of all."""
        return next(
            (condition.change for condition in self.conditions if not condition.change.is_empty), INTACT
        )


def measure_in_steps(
    experiment: Experiment, runner: ExperimentRunner, label: str = ""
) -> Iterator[Callable[[], Results]]:
    """Score more and more of the samples. After each step, yield a function that returns the results so far."""
    change, inputs = experiment.change, experiment.inputs
    samples = changeable(experiment.samples, change, runner.note)
    arms = [
        arm
        for made in experiment.conditions
        for arm in made.arms(runner.shape, experiment.seed, runner.direction)
    ]
    most = experiment.other_draws if len(inputs) > 1 else None
    on_all = [most is None or not arm.is_control or arm.draw < most for arm in arms]
    # One pass scores a sample's inputs together, since they share tokens. A second adds the first input's draws.
    passes = [(inputs, np.flatnonzero(on_all)), (inputs[:1], np.flatnonzero(np.logical_not(on_all)))]
    size = runner.samples_at_once(change, len(inputs))
    streams = [
        runner.scores(
            [runner.query(sample, name, change, n) for n, sample in enumerate(samples) for name in names],
            [INTACT, *(arms[place].change for place in places)],
            size * len(names),
        )
        for names, places in passes[: 1 if all(on_all) else 2]
    ]
    steps: list[tuple[Arrays, ...]] = []

    def results() -> Results:
        common, *extra = (stacked(parts) for parts in zip(*steps, strict=True))
        found = {}
        for number, name in enumerate(inputs):
            scores, places = {key: rows[number :: len(inputs)] for key, rows in common.items()}, passes[0][1]
            if extra and not number:
                scores = {key: np.concatenate([scores[key], extra[0][key][:, 1:]], 1) for key in scores}
                places = np.concatenate([places, passes[1][1]])
            order = np.argsort(places)
            found[name] = Measurements(
                samples[: len(scores["correct"])],
                [arms[place] for place in places[order]],
                {key: rows[:, 1 + order] for key, rows in scores.items()},
                {key: rows[:, 0] for key, rows in scores.items()},
            )
        return found

    runner.advance(label, 0, len(samples))
    for step in zip(*streams, strict=True):
        steps.append(step)
        runner.advance(label, min(size * len(steps), len(samples)), len(samples))
        yield results


def measure(experiment: Experiment, runner: ExperimentRunner, label: str = "") -> Results:
    """Score every condition and control on every sample. `label` tells the user what is being done."""
    *_, results = measure_in_steps(experiment, runner, label)
    return results()
