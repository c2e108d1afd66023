"""Tables of accuracy under named conditions, some of which are repeated draws of a control."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.model.changes import Change
from lesion.core.stats.contrasts import Estimate, Measure, difference, level
from lesion.core.stats.intervals import Arrays, Bootstrap


def _columns(estimates: Sequence[Estimate], prefix: str, name: str) -> Arrays:
    names = (name or prefix.rstrip("_"), f"{prefix}low", f"{prefix}high")
    return dict(zip(names, np.array(estimates).T, strict=True))


@dataclass
class Conditions:
    interventions: list[Change] = field(default_factory=list)
    labels: list[dict[str, Any]] = field(default_factory=list)

    def add(self, intervention: Change, draw: int = 0, **labels: Any) -> None:
        self.interventions.append(intervention)
        self.labels.append(labels | {"draw": draw})

    def groups(self) -> Iterator[tuple[dict[str, Any], list[int]]]:
        """Each condition's labels, and the places of its draws."""
        found: dict[tuple[tuple[str, Any], ...], list[int]] = {}
        for place, labels in enumerate(self.labels):
            found.setdefault(tuple(item for item in labels.items() if item[0] != "draw"), []).append(place)
        return ((dict(key), places) for key, places in found.items())

    def per_sample(self, values: np.ndarray) -> np.ndarray:
        """From samples × draws of all conditions to samples × conditions, by the mean of each one's draws."""
        return np.stack([values[:, places].mean(axis=1) for _, places in self.groups()], axis=1)

    def frame(self, **columns: Any) -> pd.DataFrame:
        return pd.DataFrame([labels for labels, _ in self.groups()]).assign(**columns)

    def levels(
        self, values: np.ndarray, bootstrap: Bootstrap, measure: Measure, prefix: str = "", name: str = ""
    ) -> Arrays:
        """Columns for `frame`: each condition's mean, with an interval that allows for its samples and its draws."""
        found = [level(values[:, places], measure, bootstrap.group_of) for _, places in self.groups()]
        return _columns(found, prefix, name)

    def gains(
        self,
        values: np.ndarray,
        intact: int,
        bootstrap: Bootstrap,
        measure: Measure,
        prefix: str,
        name: str = "",
    ) -> Arrays:
        """The same for what each condition adds to the draw at `intact`, which changes nothing."""
        found = [
            difference(values[:, places], values[:, intact], measure, bootstrap.group_of)
            if self.interventions[places[0]].units
            else Estimate(0.0, 0.0, 0.0)
            for _, places in self.groups()
        ]
        return _columns(found, prefix, name)

    def losses(
        self, values: np.ndarray, bootstrap: Bootstrap, measure: Measure, prefix: str, name: str = ""
    ) -> Arrays:
        """What each condition loses against the first."""
        return self.gains(-values.astype(float), 0, bootstrap, measure, prefix, name)

    def accuracy(self, scores: Arrays, bootstrap: Bootstrap, **labels: Any) -> pd.DataFrame:
        """A row for each condition, with the spread of its draws. Scores are samples × interventions."""
        by_draw = scores["correct"].mean(axis=0)
        spreads = [by_draw[places] for _, places in self.groups()]
        return self.frame(
            **labels,
            **self.levels(scores["correct"], bootstrap, "accuracy", name="accuracy"),
            n=bootstrap.n,
            draws=[len(spread) for spread in spreads],
            draw_min=[spread.min() for spread in spreads],
            draw_max=[spread.max() for spread in spreads],
            **self.levels(scores["logprob"], bootstrap, "logprob", "logprob_"),
        )

    def draws(self, scores: Arrays, bootstrap: Bootstrap | None = None, **labels: Any) -> pd.DataFrame:
        """A row for each draw of each condition. Without a `bootstrap` every sample is independent."""
        correct = scores["correct"]
        columns = (bootstrap or Bootstrap(len(correct), 0)).accuracy(correct)
        return pd.DataFrame(self.labels).assign(**labels, **columns, logprob=scores["logprob"].mean(axis=0))

    def rows(self, scores: Arrays, samples: Sequence[int], **labels: Any) -> pd.DataFrame:
        """A row for each sample in each draw of each condition."""
        table = pd.DataFrame({"sample": samples}).merge(pd.DataFrame(self.labels), how="cross")
        return table.assign(**labels, correct=scores["correct"].ravel(), logprob=scores["logprob"].ravel())
