"""Trying ablations on a stored run's samples, as the user toggles them."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain

import numpy as np
import pandas as pd

from lesion.core.engine.edits import Means
from lesion.core.engine.model import Model
from lesion.core.engine.scoring import Baseline, Scores, score_under
from lesion.core.experiments.controls import Control, control_read, rivals
from lesion.core.inspect.means import StoredMeans, ids_of
from lesion.core.inspect.trials import Trial, inputs_of
from lesion.core.methods.measuring import Measure
from lesion.core.methods.metrics import METRICS
from lesion.core.methods.replacing import Ablation, mode_of, with_donor
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change, Where
from lesion.core.model.tokens import Ids
from lesion.core.model.units import KINDS, Unit
from lesion.core.runs.run import Run
from lesion.core.stages.sentences import outcome
from lesion.core.stages.set_verdict import set_verdict, tests_twice
from lesion.core.stages.settings import from_record
from lesion.core.stages.study import chunks
from lesion.core.stages.tables import live_samples
from lesion.core.stats import contrasts
from lesion.core.stats.claims import tested

CONDITIONS = ("intact", "ablated", "control")
#: Plain passes at every position are kept between toggles only if they take fewer bytes than this.
_KEPT_BYTES = 1e9


class Bench:
    """Ablates as the run's study does, on the samples of `live_samples`."""

    def __init__(self, model: Model, run: Run, ablation: Ablation | None = None) -> None:
        self.model, settings = model, from_record(run.record)
        self._settings = settings.model_copy(update={"ablation": ablation or settings.ablation})
        self._inputs, self._stored = inputs_of(self._settings), StoredMeans(model, run)
        self._samples = [row for _, row in live_samples(run["samples"]).iterrows()]
        self._groups = [ids_of(row[f"{self._inputs[0]}_ids"]) for row in self._samples]
        self._run, self._mode = run, mode_of(run.study, self._settings.ablation)
        self._pairs = [] if run.study == "typos" else list(live_samples(self._stored.pairs)["pair"])
        tokens = sum(len(row[f"{name}_ids"]) for row in self._samples for name in self._inputs)
        # Each token keeps every layer's input, keys and values, in float32.
        self._keeps_all = 3 * 4 * tokens * model.shape.layers * model.shape.hidden < _KEPT_BYTES
        self._kept = cache(self._baseline)
        self._shown = lru_cache(maxsize=4)(self._baseline)
        self._means = cache(self._means_at)

    @cached_property
    def _donors(self) -> list[Ids]:
        return list(map(ids_of, self._run["samples"].query("role == 'identify'")["clean_ids"]))

    def _means_at(self, where: Where) -> Means:
        if self._mode != "mean":
            return {}
        return self._stored.values(where, first_too=any(len(pair.query.prompt) == 1 for pair in self._pairs))

    def _query(self, number: int, name: str, where: Where) -> Query:
        pair = self._pairs[number] if self._pairs else None
        row = self._samples[number]
        query = (
            pair.query
            if pair
            else Query(ids_of(row[f"{name}_ids"]), ids_of(row["answer_ids"]), whole_word=True)
        )
        if self._mode == "resample":
            return with_donor(
                query, pair.other.prompt if pair else self._donors[number % len(self._donors)], where
            )
        return self._stored.plan(where).placed(query, pair) if self._mode == "mean" else query

    def _baseline(self, queries: tuple[Query, ...], where: Where) -> Baseline:
        every_kind = frozenset(Unit(kind, 0) for kind in KINDS)
        like = [Change(positions=where), Change(every_kind, self._mode, where)]
        return Baseline(self.model, queries, like, self._means(where))

    def _metric(self, number: int, conditions: Sequence[Change], logprobs: np.ndarray) -> list[float]:
        """The run's metric on one pair under each condition; NaN where the stored run cannot give it."""
        metric, pair = METRICS.get(getattr(self._settings, "metric", "")), self._pairs[number : number + 1]
        if not metric or not pair or (metric.needs == "wrong answer" and pair[0].wrong is None):
            return [np.nan] * len(conditions)
        if metric.whole:
            return logprobs.tolist()
        where = conditions[0].positions
        baseline, measure = (
            self._shown((self._query(number, "prompt", where),), where),
            Measure(self.model, pair, metric),
        )
        finals = [baseline.finals([(made, 0)])[pair[0].shared, None] for made in conditions]
        measure.anchor(finals[0], finals[0])
        return [float(measure(final)) for final in finals]

    def _doing(self, trial: Trial, sets: Sequence[frozenset[Unit]]) -> list[Change]:
        return [trial.intervention(units, self._settings, self.model.shape) for units in sets]

    def _conditions(self, trial: Trial) -> list[Change]:
        _, control = trial.control(self.model.shape, self._settings.seed)
        return [Change(positions=trial.where), *self._doing(trial, [trial.units, control])]

    def preview(self, number: int, name: str, trial: Trial) -> pd.DataFrame:
        """One sample's five likeliest tokens and its answer's probability, ahead of any waiting job."""
        query, conditions = self._query(number, name, trial.where), self._conditions(trial)
        with self.model.locked(urgent=True):
            scores = self._shown((query,), trial.where).under(conditions)
            plain = getattr(self._settings, "metric", "logit") == "logit"  # the panel has no row for that
            metric = [np.nan] * 3 if plain else self._metric(number, conditions, scores.logprob[:, 0])
        beginnings = {answer[0] for answer in (query.answer, *query.also)}
        return pd.DataFrame(
            {
                "condition": condition,
                "token": self.model.tokens.label(int(token)),
                "probability": float(share),
                "begins_answer": token in beginnings,
                "answer_probability": float(np.exp(scores.logprob[n, 0])),
                "metric": metric[n],
            }
            for n, condition in enumerate(CONDITIONS)
            for token, share in zip(scores.top[n, 0], scores.top_probability[n, 0], strict=True)
        )

    def _scores(self, queries: list[Query], interventions: list[Change]) -> Scores:
        where = interventions[0].positions
        if where == "all" and not self._keeps_all:
            return score_under(self.model, queries, interventions, self._means(where))
        # With the plain pass kept, a later toggle starts at its own layer and, at the last position, is one token.
        return self._kept(tuple(queries), where).under(interventions)

    def _sweep(self, names: Sequence[str], interventions: list[Change]) -> Iterator[dict[str, np.ndarray]]:
        """Each measure as samples × inputs × interventions, over more of the samples each time."""
        correct, logprob, where = [], [], interventions[0].positions
        for rows in chunks(range(len(self._samples)), 16 if where == "last" else 8 if self._pairs else 4):
            scores = self._scores(
                [self._query(row, name, where) for row in rows for name in names], interventions
            )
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

    def _ranked(self, trial: Trial, control: Control) -> Iterator[float | pd.DataFrame]:
        """The share that is done, again and again, and at last the rows of a tests table."""
        sets, complete = rivals(
            self.model.shape, trial.units, control, self._settings.seed, contrasts.FULL_DRAWS
        )
        changes = [Change(positions=trial.where), *self._doing(trial, [trial.units, *sets])]
        for scores in self._sweep(self._inputs[:1], changes):
            yield len(scores["accuracy"]) / len(self._samples)
        rows, how = [], {"better": trial.better, "complete": complete}
        for measure in contrasts.WORTH:
            values, intact = scores[measure][:, 0, 1:], scores[measure][:, 0, :1]
            values = values - intact if measure == "logprob" else values
            row = contrasts.contrast(
                values[:, 0], values[:, 1:], measure, self._groups, where=trial.where, **how
            )
            rows.append(row | {"control": control, "intact": intact.mean()})
        yield pd.DataFrame(rows)

    def test(self, trial: Trial) -> Iterator[float | str]:
        """The share that is done, again and again, and at last the verdict, as the `set` stage would give it."""
        ablates = trial.factor is None and not trial.only
        control = control_read(self.model.shape, trial.units)
        rounds = [self._ranked(trial, control)]
        if ablates and trial.where == "all" and tests_twice(self._settings):
            rounds.append(Bench(self.model, self._run, "resample")._ranked(trial, control))
        tables: list[pd.DataFrame] = []
        for step in chain(*rounds):
            if isinstance(step, pd.DataFrame):
                tables.append(step)
            else:
                yield (len(tables) + step) / len(rounds)
        tests, resampled = tables[0], tables[1] if tables[1:] else None
        verdict = set_verdict(tests, resampled, self._mode) if ablates else tested(tests)
        yield f"The change takes accuracy {outcome(tests)}. {verdict}"
