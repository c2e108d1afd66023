"""Trying ablations on a stored run's samples, as the user toggles them."""

from collections.abc import Collection, Iterator
from functools import lru_cache

import numpy as np
import pandas as pd

from lesion.core.methods.controls import random_like
from lesion.core.methods.stats import Bootstrap
from lesion.core.model.answers import Query
from lesion.core.model.model import Model
from lesion.core.model.scoring import Baseline, Scores, score_under
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Intervention, Unit, Where
from lesion.core.runs.run import Run
from lesion.core.studies.study import chunks
from lesion.core.studies.tables import live_samples

CONDITIONS = ("intact", "ablated", "random control")


def ids_of(cell: Collection[int]) -> Ids:
    return tuple(map(int, cell))


class Bench:
    """Ablates as the run's study does: typos zero at every position, and patching studies knock out."""

    def __init__(self, model: Model, run: Run) -> None:
        self.model, self._settings = model, run.record["settings"]
        self._typos = run.study == "typos"
        self._inputs = ("clean", "typo", "split") if self._typos else ("prompt",)
        self._where: Where = "all" if self._typos else self._settings["where"]
        self._samples = live_samples(run["samples"])
        self._means = {}
        if "means" in run:
            self._means = {
                str(kind): np.stack(list(rows["values"])) for kind, rows in run["means"].groupby("kind")
            }
        self._kept: dict[tuple[Query, ...], Baseline] = {}
        self._shown = lru_cache(maxsize=2)(lambda query: self._baseline([query]))

    def _query(self, row: pd.Series, name: str) -> Query:
        return Query(ids_of(row[f"{name}_ids"]), ids_of(row["answer_ids"]), whole_word=self._typos)

    def _baseline(self, queries: list[Query]) -> Baseline:
        return Baseline(self.model, queries, [Intervention(where=self._where)], self._means)

    def _interventions(self, units: Collection[Unit], factor: float | None) -> list[Intervention]:
        control = random_like(self.model.shape, units, self._settings["seed"], 0)
        sets = (frozenset[Unit](), frozenset(units), control)
        if factor is not None:
            return [Intervention(chosen, "scale", self._where, factor) for chosen in sets]
        return [Intervention(chosen, "mean" if self._means else "zero", self._where) for chosen in sets]

    def preview(self, number: int, name: str, units: Collection[Unit], factor: float | None) -> pd.DataFrame:
        """One sample's five likeliest tokens and its answer's probability, ahead of any waiting job."""
        query = self._query(self._samples.iloc[number], name)
        with self.model.turn(urgent=True):
            scores = self._shown(query).under(self._interventions(units, factor))
        return pd.DataFrame(
            {
                "condition": condition,
                "token": self.model.tokens.label(int(token)),
                "probability": float(share),
                "begins_answer": token == query.answer[0],
                "answer_probability": float(np.exp(scores.logprob[n, 0])),
            }
            for n, condition in enumerate(CONDITIONS)
            for token, share in zip(scores.top[n, 0], scores.top_probability[n, 0], strict=True)
        )

    def _scores(self, queries: list[Query], interventions: list[Intervention]) -> Scores:
        if self._where == "all":
            return score_under(self.model, queries, interventions, self._means)
        # At the last position the cached keys and values make each later toggle one token a sample.
        if tuple(queries) not in self._kept:
            self._kept[tuple(queries)] = self._baseline(queries)
        return self._kept[tuple(queries)].under(interventions)

    def accuracy(self, units: Collection[Unit], factor: float | None) -> Iterator[pd.DataFrame]:
        """Accuracy under each condition, over more of the samples each time."""
        interventions, names = self._interventions(units, factor), self._inputs[:2]
        size = 8 if self._where == "all" else len(self._samples)
        parts = []
        for rows in chunks((row for _, row in self._samples.iterrows()), size):
            scores = self._scores([self._query(row, name) for row in rows for name in names], interventions)
            parts.append(scores.correct.T.reshape(len(rows), -1))
            correct = np.concatenate(parts)
            labels = pd.DataFrame(
                [(name, c) for name in names for c in CONDITIONS], columns=["input", "condition"]
            )
            yield labels.assign(**Bootstrap(len(correct), 0).accuracy(correct))
