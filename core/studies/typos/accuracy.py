"""Accuracy on the three inputs under ablations, which the `ablation` and `set` stages share."""

from collections.abc import Sequence

import pandas as pd

from lesion.core.data.typos import INPUTS
from lesion.core.methods.stats import Arrays, Bootstrap
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.stage import Table
from lesion.core.studies.study import stacked
from lesion.core.studies.typos.study import Sample, TypoStudy

_SHARD = 8
#: Tokens of a sample's three inputs, less what they share.
THREE_INPUTS = 50


def _specificity(conditions: Conditions, scores: dict[str, Arrays], bootstrap: Bootstrap) -> pd.DataFrame:
    """The loss on typo inputs minus the loss on clean ones. The first condition ablates nothing."""
    frames = []
    for measure, name in (("accuracy", "correct"), ("logprob", "logprob")):
        clean, typo = (conditions.per_sample(scores[which][name]) for which in ("clean", "typo"))
        clean_loss, typo_loss = clean[:, :1] - clean, typo[:, :1] - typo
        table = conditions.frame(
            measure=measure,
            **bootstrap.mean(typo_loss - clean_loss, name="specificity"),
            **bootstrap.mean(clean_loss, "clean_loss_"),
            **bootstrap.mean(typo_loss, "typo_loss_"),
            n=bootstrap.n,
        )
        frames.append(table[1:])
    return pd.concat(frames, ignore_index=True)


def accuracy_tables(study: TypoStudy, name: str, samples: Sequence[Sample], conditions: Conditions) -> Tables:
    """The tables that `described` lists, under this name."""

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
    interventions = conditions.interventions
    return tables(
        study.gather(
            "Ablating", "ablation.ablate", 3 * _SHARD, tables, queries=queries, interventions=interventions
        )
    )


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
