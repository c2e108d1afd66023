"""The `samples` stage of a task that has nothing more to say of its samples than how often they are answered."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lesion.core.experiments.samples import targets_table
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, interval
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.study import Study
from lesion.core.stages.tables import described_targets, dropped_table


def _tables(study: Study[Any]) -> Tables:
    samples, inputs, tokens = study.samples, study.settings.inputs, study.tokens
    scores = study.answers("Scoring prompts", [sample.inputs[inputs[0]] for sample in samples])
    rows = (
        {"sample": sample.number, "role": sample.role, "prompt": tokens.decode(sample.ids(inputs[0]))}
        | sample.facts
        | {f"{name}_tokens": tokens.labels(sample.ids(name)) for name in inputs}
        for sample in samples
    )
    return {
        "samples": pd.DataFrame(rows).assign(**{name: scores[name] for name in c.SCORE}),
        "targets": targets_table(samples),
        "screening": pd.DataFrame([study.bootstrap(samples).accuracy(scores["correct"])]),
        "dropped": dropped_table(Counter()),
    }


def _finding(tables: Tables, settings: Settings) -> str:
    row = tables["screening"].iloc[0]
    return f"The model answers {interval(row, 'accuracy')} of {counted(int(row['n']), settings.noun)}."


def samples_stage(inputs: Sequence[str]) -> Stage:
    labels = {f"{name}_tokens": f"The input `{name}` as labels of tokens" for name in inputs}
    return Stage(
        name="samples",
        question="Does the model answer these prompts?",
        compute=_tables,
        tables={
            "samples": Table(
                "The samples", c.SAMPLE | c.ROLE | {"prompt": "The first input's text"} | labels | c.SCORE
            ),
            "targets": described_targets(*inputs),
            "screening": Table("Accuracy on all of them", c.ACCURACY),
            "dropped": Table("It is empty, since no sample is dropped", c.DROPPED),
        },
        cost=lambda settings, sizes: sizes.samples * sizes.length,
        finding=_finding,
        methods=lambda tables, settings: f"We used {counted(len(tables['samples']), settings.noun)}.",
    )
