"""The test of a chosen set against random sets, as the two tables that every stage with a control writes."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.experiments.controls import CONTROLS, Control, rivals
from lesion.core.methods.replacing import where_of
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.stage import Table
from lesion.core.stages.study import Study
from lesion.core.stats.contrasts import FULL_DRAWS, Measure, contrast
from lesion.core.stats.intervals import Arrays

MEASURES: tuple[Measure, ...] = ("accuracy", "logprob")


class SetTests:
    """Tests on one list of queries. No intervention is computed twice."""

    def __init__(
        self, study: Study[Any, Any], queries: Sequence[Query], groups: Sequence[Hashable] | None = None
    ) -> None:
        self._study, self._queries, self._groups = study, queries, groups
        self._known: dict[Change, np.ndarray] = {}
        self.tests: list[dict[str, Any]] = []
        self.draws: list[dict[str, Any]] = []

    def learn(self, interventions: Sequence[Change], scores: Arrays) -> None:
        """Take over scores of these queries that the stage has already."""
        both = np.stack([scores["correct"], scores["logprob"]]).astype(float)
        self._known |= {made: both[:, :, place] for place, made in enumerate(interventions)}

    def scores(self, interventions: Sequence[Change]) -> dict[Measure, np.ndarray]:
        """Each measure as queries × interventions."""
        if new := [made for made in dict.fromkeys(interventions) if made not in self._known]:
            self.learn(new, self._study.under("Testing against random sets", self._queries, new, 16))
        return dict(zip(MEASURES, np.stack([self._known[made] for made in interventions], -1), strict=True))

    def add(
        self,
        units: Collection[Unit],
        labels: Mapping[str, Any] | None = None,
        *,
        change: Callable[[Collection[Unit]], Change] | None = None,
        draws: Mapping[Control, int] | None = None,
        better: bool = False,
        measures: Sequence[Measure] = MEASURES,
    ) -> None:
        """Test whether a set does more harm than its controls or, with `better`, more good.

        `change` is what is done to a set: by default it is ablated.
        """
        study, labels = self._study, labels or {}
        change, draws = change or study.knock_out, draws or dict.fromkeys(CONTROLS, study.test_draws)
        found = {name: rivals(study.shape, units, name, study.settings.seed, n) for name, n in draws.items()}
        changed = {name: [change(drawn) for drawn in (units, *sets)] for name, (sets, _) in found.items()}
        self.scores([Change(), *(made for some in changed.values() for made in some)])  # in one sweep
        for control, interventions in changed.items():
            values = self.scores([Change(), *interventions])
            intact = {measure: values[measure][:, 0].mean() for measure in MEASURES}
            values["logprob"] = values["logprob"] - values["logprob"][:, :1]
            for measure in measures:
                own, others = values[measure][:, 1], values[measure][:, 2:]
                row = contrast(
                    own,
                    others,
                    measure,
                    self._groups,
                    better=better,
                    complete=found[control].complete,
                    where=study.where,
                )
                self.tests.append({**labels, "control": control, **row, "intact": intact[measure]})
            self.draws += [
                {**labels, "control": control, "draw": draw}
                | {measure: values[measure][:, 2 + draw].mean() for measure in MEASURES}
                for draw in range(len(interventions) - 1)
            ]


def tests_tables(name: str, *made: SetTests) -> Tables:
    tests = pd.DataFrame([row for some in made for row in some.tests])
    if tests.empty:
        return {}
    labels = tests.columns[: list(tests.columns).index("control")]
    columns = [*labels, "control", "draw", *MEASURES]
    draws = pd.DataFrame([row for some in made for row in some.draws], columns=columns)
    return {f"{name}_tests": tests, f"{name}_test_draws": draws}


def planned_draws(settings: Any, named: bool = False) -> int:
    """`Study.test_draws`, for a cost."""
    full = named or where_of(settings.as_json()) == "last" or settings.full_test
    return int(max(settings.draws, FULL_DRAWS) if full else settings.draws)


def described_tests(name: str, what: str, labels: c.Columns | None = None) -> dict[str, Table]:
    """What `tests_tables` makes for sets with these labels."""
    control = (labels or {}) | {
        "control": "`random`, or layer-`matched`. Either may draw the chosen units too"
    }
    tests = (
        {"measure": "`accuracy`, or `logprob` as a change from the intact model"}
        | c.bounded("difference", "The set's mean less the draws', paired by sample", "")
        | {
            "p": "(1 + the draws that do at least as much) / (draws + 1)",
            "draws": "How many sets were drawn",
            "complete": "Whether those are all the sets that there are",
            "better": "Whether the question is of more good, and not of more harm",
            "where": "Whether the units were changed at the `last` position or at `all`",
        }
        | c.bounded("set_mean", "The measure with the chosen set", "set_")
        | c.bounded("control_mean", "Its mean over the draws", "control_")
        | c.N
        | {
            "independent": "How many of them are independent",
            "verdict": "`more`, `no more` (never if `where` is `last`), `undecided`, or `untested` for too few draws",
            "intact": "The intact model's accuracy or log-probability",
        }
    )
    draws = c.DRAW | {"accuracy": "With that set", "logprob": "The change from the intact model, in nats"}
    return {
        f"{name}_tests": Table(f"{what}, tested against random sets", control | tests),
        f"{name}_test_draws": Table("Each of those random sets", control | draws),
    }
