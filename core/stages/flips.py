"""What a change does prompt by prompt: which answers flip, and whether the model is left with a single answer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.runner import ExperimentRunner
from lesion.core.methods import routines
from lesion.core.methods.metrics import metric_of
from lesion.core.model.answers import Pair, Query
from lesion.core.model.changes import Change
from lesion.core.runs.shards import stacked
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Table
from lesion.core.stages.study import Study

#: From some queries, each with its pair, and a change to the run's metric, as rows × (intact, changed).
MetricReader = Callable[[Sequence[tuple[Query, Pair]], Change], np.ndarray]
#: The metric is read on so many prompts at a time.
AT_ONCE = 8
#: The model has collapsed if it says one token after this share of at least so many different prompts.
_NEARLY_ALL, _FEWEST = 0.9, 4
#: A task has few answers if one of them is right for this share of the prompts, and for at least so many.
_COMMON, _TIMES = 0.2, 3
NO_FLIPS = (
    "An earlier Lesion made this run. It does not list the prompts that a change flips, and cannot tell whether the "
    "model is left with a single answer. Run it again for both."
)


def has_other_metric(settings: Settings) -> bool:
    """Return whether the run's metric says something that the answer's log-probability does not."""
    return settings.metric_name not in ("", "logprob") and not metric_of(settings.metric_name).whole


def prompts_table(
    runner: ExperimentRunner, measured: Measurements, read_metric: MetricReader | None, *names: str
) -> pd.DataFrame:
    """Return a row for each sample under each change that has controls. `names` are the labels of those to keep."""
    tokens, samples, tables = runner.info.tokens, measured.samples, []
    name = next(iter(samples[0].inputs))
    queries = [sample.inputs[name] for sample in samples]
    for place, arm in enumerate(measured.arms):
        if arm.choice != "top" or not arm.condition.controls:
            continue
        columns: dict[str, Any] = {label: arm.condition.labels[label] for label in names} | {
            "sample": [sample.number for sample in samples],
            "role": [sample.role for sample in samples],
            "group": measured.groups,
            "prompt": [
                sample.facts.get(name) or tokens.decode(query.prompt)
                for sample, query in zip(samples, queries, strict=True)
            ],
            "answers": [[tokens.decode(ids) for ids in (query.answer, *query.also)] for query in queries],
        }
        changed = {score: values[:, place] for score, values in measured.scores.items()}
        for when, scores in (("before", measured.intact), ("after", changed)):
            columns[f"said_{when}"] = [tokens.text(int(token)) for token in scores["top"][:, 0]]
            columns |= {f"{score}_{when}": scores[score] for score in ("correct", "logprob")}
        gained = changed["correct"].astype(int) - measured.intact["correct"]
        columns["flip"] = np.array(["to wrong", "none", "to right"])[gained + 1]
        if read_metric:
            rows = [
                (runner.query(sample, name, arm.change, n), sample.pair) for n, sample in enumerate(samples)
            ]
            columns["metric_before"], columns["metric_after"] = read_metric(rows, arm.change).T
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def study_prompts(study: Study[Any], measured: Measurements, *names: str) -> pd.DataFrame:
    """Return `prompts_table` for a stage."""

    def read(rows: Sequence[tuple[Query, Pair]], change: Change) -> np.ndarray:
        routine, metric = routines.changed_metric.metric_under, study.settings.metric_name
        means = study.means_taken([change])
        return stacked(study.map_shards("Reading the metric", AT_ONCE, routine, rows, change, metric, means))[
            "metric"
        ]

    return prompts_table(study, measured, read if has_other_metric(study.settings) else None, *names)


def described_prompts(name: str, what: str, labels: c.Columns | None = None) -> dict[str, Table]:
    columns = (
        (labels or {}) | c.SAMPLE | c.ROLE | {"group": "Samples of one group count as one in an interval"}
    )
    columns |= {"prompt": "The text", "answers": "Its right answers"}
    for when, model in (("before", "the intact model"), ("after", "the changed model")):
        columns |= {
            f"said_{when}": f"The likeliest next token of {model}",
            f"correct_{when}": f"Whether {model} gives a right answer",
            f"logprob_{when}": f"The answer's log-probability in {model}, in nats",
            f"metric_{when}": f"The run's metric in {model}, unless that is a log-probability",
        }
    columns |= {"flip": "`to wrong`, `to right` or `none`"}
    return {f"{name}_prompts": Table(f"Each prompt without and with {what}, and whether it flipped", columns)}


def _quoted(text: str) -> str:
    return f"“{text.strip()}”" if text.strip() and text.strip().isprintable() else repr(text)


def collapse(prompts: pd.DataFrame, noun: str) -> str:
    """Return a sentence if the change leaves the model saying one thing whatever it is asked, and else ""."""
    token = prompts["said_after"].mode().iloc[0]
    after, before = prompts["said_after"] == token, prompts["said_before"] == token
    # Where that answer is right nearly every time, to say it always is no collapse.
    if (
        prompts["group"].nunique() < _FEWEST
        or after.mean() < _NEARLY_ALL
        or after.sum() - before.sum() < max(2, (1 - _NEARLY_ALL) * len(prompts))
        or prompts["correct_after"][after].mean() >= _NEARLY_ALL
    ):
        return ""
    where = f"every {noun}" if after.all() else f"{after.sum():,} of the {counted(len(prompts), noun)}"
    return f"The model has collapsed to one answer: it now says {_quoted(token)} after {where}."


def guessing(prompts: pd.DataFrame) -> str:
    """Return a sentence on what always giving the commonest answer scores, for a task with few answers."""
    counts = (
        prompts["answers"].explode().value_counts().sort_index().sort_values(ascending=False, kind="stable")
    )
    answer, times = str(counts.index[0]), counts.iloc[0]
    if times == len(prompts) or times < max(_TIMES, _COMMON * len(prompts)):
        return ""
    return f"Always answering {_quoted(answer)} would give an accuracy of {times / len(prompts):.0%}."


def flipped(lost: int, gained: int, noun: str) -> str:
    """Return a sentence on how many answers flip each way."""
    if not lost and not gained:
        return f"No {noun} flips between right and wrong."
    ways = sorted([(lost, "right to wrong"), (gained, "wrong to right")], key=lambda way: -way[0])
    (most, way), (fewer, other_way) = ways
    others = f"{fewer:,}" if fewer else "none"
    return (
        f"{counted(most, noun)} {'flip' if most > 1 else 'flips'} from {way}, and {others} from {other_way}."
    )
