"""The `curve` stage: accuracy against the number of typos."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.methods import routines
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, interval, row_of
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stats.intervals import Arrays, Bootstrap
from lesion.core.tasks.typos.build import TypoStudy, kept_words, variant
from lesion.core.tasks.typos.counts import MADE, UNCOUNTED, made_table, typos_words
from lesion.core.tasks.typos.settings import TypoSettings


def curve(study: TypoStudy) -> Tables:
    """Figure 2. It uses the held-out samples if there are any, so that it agrees with the ablation table."""
    samples = [sample for sample in kept_words(study) if sample.role == "evaluate"] or kept_words(study)
    labels: list[dict[str, Any]] = []
    queries = []
    for sample in samples:
        for count in sorted(set(study.settings.curve)):
            inputs = variant(study, sample, count) if count else sample.inputs
            for name in ("typo", "split") if inputs else ():
                labels.append({"sample": sample.number, "typos": count, "input": name})
                queries.append((inputs or sample.inputs).query(name if count else "clean"))
    size = 2 * len(set(study.settings.curve)) * 4
    if lost := size // 4 * len(samples) - len(queries):
        study.notes.append(
            f"{lost // 2} combinations of a sample and a number of typos had no matching split and were left out."
        )

    def tables(parts: Sequence[Arrays]) -> Tables:
        scores = stacked(parts, "correct", "logprob")
        rows = pd.DataFrame(labels[: len(scores["correct"])]).assign(**scores)
        points = [
            {"typos": count, "input": name, **Bootstrap(len(group), 0).accuracy(np.array(group["correct"]))}
            for (count, name), group in rows.groupby(["typos", "input"])
        ]
        return {"curve": pd.DataFrame(points), "curve_samples": rows}

    made = made_table(
        study, ((kept_words(study)[at["sample"]], at["typos"]) for at in labels if at["input"] == "typo")
    )
    parts = study.showing(study.map_shards("Adding typos", size, routines.ablation.answer, queries), tables)
    return {**tables(parts), "curve_typos": made}


def _finding(tables: Tables, settings: TypoSettings) -> str:
    table = tables["curve"]
    most = table["typos"].max()
    typo, split = (interval(row_of(table, typos=most, input=name), "accuracy") for name in ("typo", "split"))
    return (
        f"With {typos_words(tables, 'curve_typos', most)}, accuracy is {typo}. If the text is only split into as "
        f"many tokens, with no misspelling, accuracy is {split}."
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    table = tables["curve"]
    return (
        f"Accuracy was measured on {counted(table['n'].max(), 'sample')} with ever more typos, one a token, as far as "
        f"{typos_words(tables, 'curve_typos', table['typos'].max())}."
    )


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    """Most definitions have no room for a tenth typo, so a long curve's later points are its earlier ones again."""
    points = [t for t in settings.curve if t <= 9 or len(settings.curve) < 9]
    return (sizes.evaluate or sizes.samples) * sum(36 + 4 * t for t in points)


_POINT = {"typos": "How many were asked for", "input": "`typo` or `split`"}
CURVE = Stage(
    name="curve",
    question="How does accuracy fall with the number of typos?",
    compute=curve,
    tables={
        "curve": Table("Accuracy at each number of typos", _POINT | c.ACCURACY),
        "curve_samples": Table("Each sample there", c.SAMPLE | _POINT | c.SCORE),
        "curve_typos": MADE,
    },
    changes=(UNCOUNTED,),
    cost=_cost,
    finding=_finding,
    methods=_methods,
)
