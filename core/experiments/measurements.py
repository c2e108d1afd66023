"""What an experiment measured on one input, and the tables that summarise it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.experiments.conditions import Arm, Condition
from lesion.core.experiments.samples import Sample
from lesion.core.model.spelling import format_members
from lesion.core.stats.contrasts import Estimate, Measure, contrast, difference, level
from lesion.core.stats.intervals import Arrays, Bootstrap, numbered

MEASURES: tuple[Measure, ...] = ("accuracy", "logprob")
#: The array of scores that each measure is the mean of.
SCORE_OF: dict[Measure, str] = {"accuracy": "correct", "logprob": "logprob"}


def _columns(estimates: Sequence[Estimate], name: str, prefix: str | None) -> Arrays:
    prefix = f"{name}_" if prefix is None else prefix
    return dict(zip((name, f"{prefix}low", f"{prefix}high"), np.array(estimates).T, strict=True))


@dataclass(frozen=True)
class Measurements:
    """`scores` holds the arrays of the engine's `Scores` as samples × arms, and `intact` those of the plain model.

    A summary has a row for each condition's own change, and one for each of its controls. A control's interval
    allows both for the samples and for which sets were drawn.
    """

    samples: Sequence[Sample]
    arms: Sequence[Arm]
    scores: Arrays
    intact: Arrays

    def of_arms(self, arms: Collection[Arm]) -> "Measurements":
        kept = set(arms)
        places = [place for place, arm in enumerate(self.arms) if arm in kept]
        scores = {name: rows[:, places] for name, rows in self.scores.items()}
        return replace(self, arms=[self.arms[place] for place in places], scores=scores)

    def of_conditions(self, conditions: Collection[Condition]) -> "Measurements":
        return self.of_arms([arm for arm in self.arms if arm.condition in conditions])

    def of_samples(self, samples: Collection[Sample]) -> "Measurements":
        kept = set(samples)
        rows = [row for row, sample in enumerate(self.samples) if sample in kept]
        scores, intact = (
            {name: values[rows] for name, values in part.items()} for part in (self.scores, self.intact)
        )
        return Measurements([self.samples[row] for row in rows], self.arms, scores, intact)

    @cached_property
    def groups(self) -> np.ndarray:
        return numbered([sample.group for sample in self.samples])

    @cached_property
    def _places(self) -> dict[tuple[Condition, str], list[int]]:
        """The arms of each row of a summary."""
        found: dict[tuple[Condition, str], list[int]] = {}
        for place, arm in enumerate(self.arms):
            found.setdefault((arm.condition, arm.choice), []).append(place)
        return found

    def _complete(self, places: Sequence[int]) -> bool:
        """Whether these arms are all the sets that their control has."""
        return not places or self.arms[places[0]].possible == len(places)

    def summary(self, **columns: Any) -> pd.DataFrame:
        """Return the labels of a summary's rows, with these columns."""
        return pd.DataFrame([self.arms[places[0]].labels for places in self._places.values()]).assign(
            **columns
        )

    def levels(self, values: np.ndarray, measure: Measure, name: str, prefix: str | None = None) -> Arrays:
        """Return columns for `summary`: the mean of some values (samples × arms), and its interval."""
        found = [
            level(values[:, places], measure, self.groups, self._complete(places))
            for places in self._places.values()
        ]
        return _columns(found, name, prefix)

    def gains(self, measure: Measure, name: str, prefix: str | None = None, sign: int = 1) -> Arrays:
        """Return columns for `summary`: what each row adds to the intact model's score, or with `sign=-1` loses."""
        values, intact = (sign * part[SCORE_OF[measure]].astype(float) for part in (self.scores, self.intact))
        found = [
            Estimate(0.0, 0.0, 0.0)
            if self.arms[places[0]].change.does_nothing
            else difference(values[:, places], intact, measure, self.groups, self._complete(places))
            for places in self._places.values()
        ]
        return _columns(found, name, prefix)

    def accuracy(self, **labels: Any) -> pd.DataFrame:
        """Return a summary of accuracy and log-probability, with the spread of each control's draws."""
        by_arm = self.scores["correct"].mean(axis=0)
        spreads = [by_arm[places] for places in self._places.values()]
        return self.summary(
            **labels,
            **self.levels(self.scores["correct"], "accuracy", "accuracy", ""),
            n=len(self.samples),
            draws=[len(spread) for spread in spreads],
            draw_min=[spread.min() for spread in spreads],
            draw_max=[spread.max() for spread in spreads],
            **self.levels(self.scores["logprob"], "logprob", "logprob"),
        )

    def _arm_labels(self) -> pd.DataFrame:
        return pd.DataFrame(arm.labels | {"draw": arm.draw} for arm in self.arms)

    def draws(self, **labels: Any) -> pd.DataFrame:
        """Return a row for each arm."""
        columns = Bootstrap(list(self.groups), 0).accuracy(self.scores["correct"])
        return self._arm_labels().assign(**labels, **columns, logprob=self.scores["logprob"].mean(axis=0))

    def rows(self, **labels: Any) -> pd.DataFrame:
        """Return a row for each sample in each arm. Every summary can be computed from this long table."""
        numbers = pd.DataFrame({"sample": [sample.number for sample in self.samples]})
        scores = {name: self.scores[name].ravel() for name in SCORE_OF.values()}
        return numbers.merge(self._arm_labels(), how="cross").assign(**labels, **scores)

    def tests(
        self, *names: str, measures: Sequence[Measure] = MEASURES, **labels: Any
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Test each condition against each of its controls. Return a row for each test, and one for each draw.

        The rows begin with `labels`, and with those of the condition's own labels that `names` lists.
        """
        logprob = self.scores["logprob"].astype(float) - self.intact["logprob"][:, None]
        values: dict[Measure, np.ndarray] = {
            "accuracy": self.scores["correct"].astype(float),
            "logprob": logprob,
        }
        tests, draws = [], []
        for (condition, choice), own in self._places.items():
            change = condition.change
            for control in condition.controls if choice == "top" and not change.does_nothing else ():
                first = labels | {name: condition.labels[name] for name in names} | {"control": control}
                places = self._places.get((condition, control), [])
                for measure in measures:
                    row = contrast(
                        values[measure][:, own[0]],
                        values[measure][:, places],
                        measure,
                        self.groups,
                        better=change.expects_gain if condition.better is None else condition.better,
                        complete=self._complete(places),
                        where=change.common_positions,
                    )
                    tests.append(first | row | {"intact": self.intact[SCORE_OF[measure]].mean(dtype=float)})
                draws += [
                    first
                    | {"draw": self.arms[place].draw, "drawn": format_members(self.arms[place].change)}
                    | {measure: values[measure][:, place].mean() for measure in MEASURES}
                    for place in places
                ]
        columns = [*labels, *names, "control", "draw", *MEASURES, "drawn"]
        return pd.DataFrame(tests), pd.DataFrame(draws, columns=columns)
