"""What the live panel shows: the `set` stage's experiment, a step at a time. Importing this does not import torch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from lesion.core.experiments.controls import control_changes, control_read
from lesion.core.experiments.experiment import Results, measure_in_steps
from lesion.core.experiments.samples import Sample, changeable, with_role
from lesion.core.methods import routines
from lesion.core.methods.metrics import METRICS
from lesion.core.model.changes import INTACT
from lesion.core.model.units import Shape
from lesion.core.stages import flips
from lesion.core.stages.named_set import (
    second_experiment,
    set_experiment,
    set_samples,
    set_verdict,
    tests_twice,
)
from lesion.core.stages.sentences import counted
from lesion.core.stages.set_tests import tests_tables
from lesion.core.stages.settings import Settings
from lesion.core.stages.verdict import Verdict

if TYPE_CHECKING:
    from lesion.core.inspect.live_runner import LiveRunner

#: The panel's quick look takes at most so many samples. Its verdict takes all that the page's test does.
MOST_SAMPLES = 64


class Tried(NamedTuple):
    """A change's results so far, the share of the work that is done, and at the end of a full test its verdict."""

    results: Results
    progress: float
    notes: tuple[str, ...]
    verdict: Verdict | None = None
    #: How many samples the verdict takes, of which a quick look may have only the first.
    total: int = 0


def on_panel_samples(
    settings: Settings, samples: Sequence[Sample], stored: Settings | None = None
) -> Settings:
    """Return the settings that test a change on the samples that the page's tests use, so that both give one verdict.

    The set of the run's `stored` settings has samples of its own. Any other has the held-out ones, if any are.
    """
    if stored and stored.units and stored.set_change.parts == settings.set_change.parts:
        return settings.changed(test_on=stored.test_on, test_samples=stored.test_samples)
    return settings.changed(
        test_on="held-out" if with_role(samples, "evaluate") else "all", test_samples=None
    )


def _samples(runner: "LiveRunner", settings: Settings) -> tuple[list[Sample], tuple[str, ...]]:
    """Return the samples of the test, and a sentence on each reason for which others are not among them."""
    notes: list[str] = []
    samples = set_samples(settings, runner.samples, notes.append)
    if settings.test_on == "held-out" and samples[0].role == "evaluate":
        notes.insert(
            0,
            f"The run's other {counted(len(runner.identify), 'sample')} chose its units, and cannot test them.",
        )
    return changeable(samples, settings.set_change, notes.append), tuple(notes)


def control_tokens(settings: Settings, samples: Sequence[Sample], shape: Shape, full: bool) -> float:
    """Return about how many tokens through the whole model the control's draws take, or the `full` test."""
    change = settings.set_change
    control = control_read(shape, change)
    draws = len(
        control_changes(shape, change, control, settings.seed, settings.test_draws(named=True)).changes
    )
    samples = samples if full else samples[:MOST_SAMPLES]
    tokens = sum(1 if change.where == "last" else len(sample.ids(settings.inputs[0])) for sample in samples)
    layers = 1 - (change.first_layer if control == "matched" else 0) / shape.layers
    return (1 + (full and tests_twice(settings))) * draws * tokens * layers


def preview(runner: "LiveRunner", settings: Settings, place: int, name: str) -> pd.DataFrame:
    """Return one sample's five likeliest tokens and its answer's probability, without and with the change."""
    from lesion.core.inspect.live_runner import sort_of

    change, model = settings.set_change.with_directions(runner.direction), runner.model
    sample = _samples(runner, settings)[0][place]
    query, changes = runner.query(sample, name, change, place), [INTACT, change]
    metric, values = METRICS.get(settings.metric_name), [np.nan] * 2
    runner.means_for(change)  # before the model is locked, since another tab may be computing them
    with model.locked(urgent=True):
        baseline = runner.one_pass((query,), sort_of(change))
        scores = baseline.under(changes)
        if metric and metric.whole:
            values = scores.logprob[:, 0].tolist()
        elif metric and metric.name != "logit" and (sample.wrong or metric.needs != "wrong answer"):
            values = routines.changed_metric.on_baseline(baseline, [sample.pair], change, metric.name)[
                0
            ].tolist()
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
    samples, notes = _samples(runner, settings)
    control, some = control_read(runner.shape, settings.set_change), samples[:MOST_SAMPLES]
    for so_far in measure_in_steps(set_experiment(settings, some, [control], draws), runner):
        results = so_far()
        yield Tried(results, len(results[settings.inputs[0]].samples) / len(some), notes, total=len(samples))


def full_test(runner: "LiveRunner", settings: Settings) -> Iterator[Tried]:
    """Yield the share that is done, again and again, and at last the results and verdict of the `set` stage."""
    (samples, notes), first = _samples(runner, settings), settings.inputs[0]
    experiments = {
        "set": set_experiment(settings, samples, [control_read(runner.shape, settings.set_change)])
    }
    if again := second_experiment(settings, samples, runner.shape):
        experiments["set_resampled"] = again
    done: dict[str, Results] = {}
    tables: dict[str, pd.DataFrame] = {}
    for name, experiment in experiments.items():
        for so_far in measure_in_steps(experiment, runner):
            results = so_far()
            yield Tried({}, (len(done) + len(results[first].samples) / len(samples)) / len(experiments), ())
        done[name] = results
        tables |= tests_tables(name, results[first].tests())

    if tables:  # a function of the user's lives only in the process that made the run
        readable = flips.has_other_metric(settings) and not settings.has_own_metric
        tables["set_prompts"] = flips.prompts_table(
            runner,
            done["set"][first],
            partial(runner.metric, name=settings.metric_name) if readable else None,
        )
    yield Tried(done["set"], 1.0, notes, set_verdict(tables, settings), len(samples))
