"""What the live panel shows: the `set` stage's experiment, a step at a time. Importing this does not import torch."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from lesion.core.experiments.controls import control_changes, control_read
from lesion.core.experiments.experiment import Results, measure_in_steps
from lesion.core.experiments.samples import Sample, changeable, with_role
from lesion.core.methods.metrics import METRICS
from lesion.core.model.changes import INTACT
from lesion.core.model.units import Shape
from lesion.core.stages.named_set import second_experiment, set_experiment, set_samples
from lesion.core.stages.sentences import outcome
from lesion.core.stages.set_verdict import set_verdict, tests_twice
from lesion.core.stages.settings import Settings

if TYPE_CHECKING:
    from lesion.core.inspect.live_runner import LiveRunner

#: The panel tries a change on at most so many samples.
MOST_SAMPLES = 64


class Tried(NamedTuple):
    """A change's results so far, the share of the work that is done, and at the end of a full test its verdict."""

    results: Results
    progress: float
    notes: tuple[str, ...]
    verdict: str = ""


def on_panel_samples(settings: Settings, samples: Sequence[Sample]) -> Settings:
    """Return the settings that test a set on what the panel does: the first samples, held out if any are."""
    held_out = with_role(samples, "evaluate")
    most = MOST_SAMPLES if len(held_out or samples) > MOST_SAMPLES else None
    return settings.changed(test_on="held-out" if held_out else "all", test_samples=most)


def control_tokens(settings: Settings, samples: Sequence[Sample], shape: Shape, full: bool) -> float:
    """Return about how many tokens through the whole model the control's draws take, or the `full` test."""
    change = settings.set_change
    control = control_read(shape, change)
    draws = len(
        control_changes(shape, change, control, settings.seed, settings.test_draws(named=True)).changes
    )
    tokens = sum(1 if change.where == "last" else len(sample.ids(settings.inputs[0])) for sample in samples)
    layers = 1 - (change.first_layer if control == "matched" else 0) / shape.layers
    return (1 + (full and tests_twice(settings))) * draws * tokens * layers


def preview(runner: "LiveRunner", settings: Settings, place: int, name: str) -> pd.DataFrame:
    """Return one sample's five likeliest tokens and its answer's probability, without and with the change."""
    from lesion.core.inspect.live_runner import sort_of
    from lesion.core.methods.pair_metric import PairMetric

    change, model = settings.set_change.with_directions(runner.direction), runner.model
    sample = changeable(set_samples(settings, runner.samples, runner.note), change, runner.note)[place]
    query, changes = runner.query(sample, name, change, place), [INTACT, change]
    metric, values = METRICS.get(settings.metric_name), [np.nan] * 2
    runner.means_for(change)  # before the model is locked, since another tab may be computing them
    with model.locked(urgent=True):
        baseline = runner.one_pass((query,), sort_of(change))
        scores = baseline.under(changes)
        if metric and metric.whole:
            values = scores.logprob[:, 0].tolist()
        elif metric and metric.name != "logit" and (sample.wrong or metric.needs != "wrong answer"):
            measured = PairMetric(model, [sample.pair], metric)
            finals = [baseline.finals([(made, 0)])[sample.shared, None] for made in changes]
            measured.anchor(finals[0], finals[0])
            values = [float(measured(final)) for final in finals]
    beginnings = {answer[0] for answer in (query.answer, *query.also)}
    return pd.DataFrame(
        {
            "condition": condition,
            "token": model.tokens.label(int(token)),
            "probability": float(share),
            "begins_answer": token in beginnings,
            "answer_probability": float(np.exp(scores.logprob[n, 0])),
            "metric": values[n],
        }
        for n, condition in enumerate(("intact", "changed"))
        for token, share in zip(scores.top[n, 0], scores.top_probability[n, 0], strict=True)
    )


def look(runner: "LiveRunner", settings: Settings, draws: int | None = 0) -> Iterator[Tried]:
    """Yield the change's results on more and more samples, beside the control's first `draws`, or all for `None`."""
    notes: list[str] = []
    samples = changeable(
        set_samples(settings, runner.samples, notes.append), settings.set_change, notes.append
    )
    control = control_read(runner.shape, settings.set_change)
    for so_far in measure_in_steps(set_experiment(settings, samples, [control], draws), runner):
        results = so_far()
        yield Tried(results, len(results[settings.inputs[0]].samples) / len(samples), tuple(notes))


def full_test(runner: "LiveRunner", settings: Settings) -> Iterator[Tried]:
    """Yield the share that is done, again and again, and at last the results and verdict of the `set` stage."""
    notes: list[str] = []
    change, first = settings.set_change, settings.inputs[0]
    samples = changeable(set_samples(settings, runner.samples, notes.append), change, notes.append)
    experiments = [set_experiment(settings, samples, [control_read(runner.shape, change)])]
    experiments += filter(None, [second_experiment(settings, samples, runner.shape)])
    done: list[Results] = []
    for experiment in experiments:
        for so_far in measure_in_steps(experiment, runner):
            results = so_far()
            yield Tried({}, (len(done) + len(results[first].samples) / len(samples)) / len(experiments), ())
        done.append(results)
    tests, *again = (results[first].tests()[0] for results in done)
    verdict = set_verdict(tests, again[0] if again else None, change)
    yield Tried(done[0], 1.0, tuple(notes), f"This change takes accuracy {outcome(tests)}. {verdict}")
