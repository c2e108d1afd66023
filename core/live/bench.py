"""Trying ablations on a stored run's samples, as the user toggles them."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from lesion.core.live.trials import Trial, inputs_of, where_of
from lesion.core.methods import contrasts
from lesion.core.methods.controls import CONTROLS, rivals
from lesion.core.model.answers import Query
from lesion.core.model.model import Model
from lesion.core.model.scoring import Baseline, Scores, score_under
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Intervention, Unit
from lesion.core.runs.run import Run
from lesion.core.studies.settings import from_record
from lesion.core.studies.study import chunks
from lesion.core.studies.tables import live_samples

CONDITIONS = ("intact", "ablated", "control")


def ids_of(cell: Collection[int]) -> Ids:
    return tuple(map(int, cell))


class Bench:
    """Ablates as the run's study does, on the samples of `live_samples`."""

    def __init__(self, model: Model, run: Run) -> None:
        self.model, self._settings = model, from_record(run.record)
        self._inputs, self._where = inputs_of(self._settings), where_of(self._settings)
        self._samples = [row for _, row in live_samples(run["samples"]).iterrows()]
        self._groups = [ids_of(row[f"{self._inputs[0]}_ids"]) for row in self._samples]
        self._means = {}
        if "means" in run:
            self._means = {
                str(kind): np.stack(list(rows["values"])) for kind, rows in run["means"].groupby("kind")
            }
        self._kept: dict[tuple[Query, ...], Baseline] = {}
        self._shown = lru_cache(maxsize=2)(lambda query: self._baseline([query]))

    def _query(self, row: pd.Series, name: str) -> Query:
        return Query(ids_of(row[f"{name}_ids"]), ids_of(row["answer_ids"]), whole_word=name != "prompt")

    def _baseline(self, queries: list[Query]) -> Baseline:
        return Baseline(self.model, queries, [Intervention(where=self._where)], self._means)

    def _doing(self, trial: Trial, sets: Sequence[frozenset[Unit]]) -> list[Intervention]:
        return [trial.intervention(units, self._settings, self.model.shape) for units in sets]

    def _conditions(self, trial: Trial) -> list[Intervention]:
        _, control = trial.control(self.model.shape, self._settings.seed)
        return [Intervention(where=self._where), *self._doing(trial, [trial.units, control])]

    def preview(self, number: int, name: str, trial: Trial) -> pd.DataFrame:
        """One sample's five likeliest tokens and its answer's probability, ahead of any waiting job."""
        query = self._query(self._samples[number], name)
        with self.model.turn(urgent=True):
            scores = self._shown(query).under(self._conditions(trial))
        beginnings = {answer[0] for answer in (query.answer, *query.also)}
        return pd.DataFrame(
            {
                "condition": condition,
                "token": self.model.tokens.label(int(token)),
                "probability": float(share),
                "begins_answer": token in beginnings,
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

    def _sweep(
        self, names: Sequence[str], interventions: list[Intervention]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Each measure as samples × inputs × interventions, over more of the samples each time."""
        correct, logprob = [], []
        for rows in chunks(self._samples, 4 if self._where == "all" else 16):
            scores = self._scores([self._query(row, name) for row in rows for name in names], interventions)
            correct.append(scores.correct.T.reshape(len(rows), len(names), -1))
            logprob.append(scores.logprob.T.reshape(len(rows), len(names), -1))
            yield {"accuracy": np.concatenate(correct), "logprob": np.concatenate(logprob)}

    def accuracy(self, trial: Trial) -> Iterator[pd.DataFrame]:
        """Accuracy under each condition, and its paired difference from the control's, over ever more samples."""
        for found in self._sweep(self._inputs, self._conditions(trial)):
            rows, groups = [], self._groups[: len(found["accuracy"])]
            for name, correct in zip(self._inputs, found["accuracy"].swapaxes(0, 1), strict=True):
                for condition, own in zip(CONDITIONS, correct.T, strict=True):
                    level = contrasts.level(own, "accuracy", groups)
                    apart = contrasts.difference(own, correct[:, -1], "accuracy", groups)
                    rows.append((name, condition, *level, *apart, len(own)))
            estimates = ["accuracy", "low", "high", "difference", "difference_low", "difference_high"]
            yield pd.DataFrame(rows, columns=["input", "condition", *estimates, "n"])

    def test(self, trial: Trial) -> Iterator[float | pd.DataFrame]:
        """The share that is done, again and again, and at last the rows of a tests table."""
        shape, seed = self.model.shape, self._settings.seed
        drawn = {
            control: rivals(shape, trial.units, control, seed, contrasts.FULL_DRAWS) for control in CONTROLS
        }
        sets = [trial.units, *(units for found in drawn.values() for units in found.sets)]
        for scores in self._sweep(self._inputs[:1], self._doing(trial, sets)):
            yield len(scores["accuracy"]) / len(self._samples)
        rows = []
        for control, found in drawn.items():
            places = [sets.index(units) for units in found.sets]
            for measure in contrasts.WORTH:
                values = scores[measure][:, 0]
                row = contrasts.contrast(
                    values[:, 0],
                    values[:, places],
                    measure,
                    self._groups,
                    better=trial.better,
                    complete=found.complete,
                )
                rows.append(row | {"control": control})
        yield pd.DataFrame(rows)
