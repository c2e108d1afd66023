"""Accuracy on the three inputs under ablations, which the `ablation` and `set` stages share."""

from collections.abc import Sequence

import pandas as pd

from lesion.core.data.typos import INPUTS
from lesion.core.methods.replacing import with_donor
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.set_tests import MEASURES, SetTests
from lesion.core.stages.stage import Table
from lesion.core.stages.study import stacked
from lesion.core.stats.intervals import Arrays, Bootstrap
from lesion.core.tasks.typos.build import Sample, TypoStudy

_SHARD = 8
#: Tokens of a sample's three inputs, less what they share.
THREE_INPUTS = 50


def _specificity(conditions: Conditions, scores: dict[str, Arrays], bootstrap: Bootstrap) -> pd.DataFrame:
    """The loss on typo inputs minus the loss on clean ones. The first condition ablates nothing."""
    frames = []
    for measure, name in zip(MEASURES, ("correct", "logprob"), strict=True):
        clean, typo = (scores[which][name].astype(float) for which in ("clean", "typo"))
        table = conditions.frame(
            measure=measure,
            **conditions.losses(typo - clean, bootstrap, measure, "", "specificity"),
            **conditions.losses(clean, bootstrap, measure, "clean_loss_"),
            **conditions.losses(typo, bootstrap, measure, "typo_loss_"),
            n=bootstrap.n,
        )
        frames.append(table[1:])
    return pd.concat(frames, ignore_index=True)


def accuracy_tables(
    study: TypoStudy, name: str, samples: Sequence[Sample], conditions: Conditions
) -> tuple[Tables, SetTests]:
    """The tables that `described` lists, under this name; and tests on the typo inputs, ready for sets."""

    def tables(parts: Sequence[Arrays]) -> Tables:
        joined = stacked(parts, "correct", "logprob")
        scores = {which: {key: rows[n::3] for key, rows in joined.items()} for n, which in enumerate(INPUTS)}
        numbers = [sample.number for sample in samples[: len(joined["correct"]) // 3]]
        bootstrap = Bootstrap(len(numbers), study.settings.seed)
        accuracy = pd.concat([conditions.accuracy(s, bootstrap, input=which) for which, s in scores.items()])
        first = ["units", "choice", "input", "accuracy", "low", "high"]
        return {
            name: accuracy.sort_index(kind="stable")[[*first, *accuracy.columns.drop(first)]],
            "specificity": _specificity(conditions, scores, bootstrap),
            f"{name}_draws": pd.concat([conditions.draws(s, input=which) for which, s in scores.items()]),
            f"{name}_samples": pd.concat(
                [conditions.rows(s, numbers, input=which) for which, s in scores.items()]
            ),
        }

    queries = [sample.inputs.query(which) for sample in samples for which in INPUTS]
    if study.mode == "resample":  # a sample's three inputs share a donor
        donors = study.donors
        queries = [with_donor(query, donors[n // 3 % len(donors)], "all") for n, query in enumerate(queries)]
    scores = study.under("Ablating", queries, conditions.interventions, 3 * _SHARD, tables)
    on_typos = slice(INPUTS.index("typo"), None, 3)
    tests = SetTests(study, queries[on_typos])
    tests.learn(conditions.interventions, {key: rows[on_typos] for key, rows in scores.items()})
    return tables([scores]), tests


def described(name: str, specificity: str, labels: c.Columns) -> dict[str, Table]:
    """What `accuracy_tables` makes of conditions with these labels."""
    return {
        name: Table(
            "Accuracy on each input without the units and their controls", labels | c.INPUT | c.CONDITION
        ),
        specificity: Table(
            "Whether an ablation costs more with a typo than without",
            labels
            | {"measure": "`accuracy` or `logprob`"}
            | c.bounded("specificity", "`typo_loss` less `clean_loss`", "")
            | c.bounded("clean_loss", "What the ablation costs on clean inputs")
            | c.bounded("typo_loss", "What it costs on typo inputs")
            | c.N,
        ),
        f"{name}_draws": Table("Each draw", labels | c.INPUT | c.ONE_DRAW),
        f"{name}_samples": Table("Each sample in each draw", c.SAMPLE | labels | c.DRAW | c.INPUT | c.SCORE),
    }
