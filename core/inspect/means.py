"""The means that a stored run's ablations put in, for trying its units on any prompt."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import pandas as pd

from lesion.core.engine.edits import Means
from lesion.core.engine.model import Model
from lesion.core.methods.ablation import unit_means
from lesion.core.methods.means import MeanPlan, with_last
from lesion.core.model.answers import LAST, Pair
from lesion.core.model.changes import Where
from lesion.core.model.tokens import Ids
from lesion.core.runs.run import Run
from lesion.core.runs.upgrade import pooled_means
from lesion.core.stages.pairs.packed import pair_of
from lesion.core.stages.settings import from_record


def ids_of(cell: Collection[int]) -> Ids:
    return tuple(map(int, cell))


def stored_pairs(run: Run) -> pd.DataFrame:
    """Each sample's `role` and its `pair`."""
    if "targets" in run:
        table = run["targets"]
        return table[["role"]].assign(pair=pd.Series([pair_of(row) for _, row in table.iterrows()]))
    table = run["samples"]
    columns = (map(ids_of, table[f"{part}_ids"]) for part in ("prompt", "counterfactual", "answer"))
    return table[["role"]].assign(pair=pd.Series(list(map(Pair, *columns))))


class StoredMeans:
    """Each table of means is computed when it is first asked for, as the run's stages compute it."""

    def __init__(self, model: Model, run: Run) -> None:
        self._model, self._run, self._settings = model, run, from_record(run.record).as_json()
        self._plans: dict[Where, MeanPlan] = {}
        self._values: dict[Where, Means] = {}

    @cached_property
    def pairs(self) -> pd.DataFrame:
        return stored_pairs(self._run)

    def plan(self, where: Where) -> MeanPlan:
        if where not in self._plans:
            if self._run.study == "typos":
                clean = self._run["samples"].query("role == 'identify'")["clean_ids"]
                self._plans[where] = MeanPlan(list(map(ids_of, clean)), where)
            else:
                finding = list(self.pairs.query("role == 'identify'")["pair"])
                both = self._settings["mean_over"] == "both"
                self._plans[where] = MeanPlan.of_pairs(len(finding), finding.__getitem__, where, both)
        return self._plans[where]

    def values(self, where: Where, first_too: bool = True) -> Means:
        """The run stores the last position's means, which serve unless a prompt's last token is its first too."""
        if where == "last" and not first_too and "means" in self._run and not pooled_means(self._run.record):
            stored = {
                str(kind): np.stack(list(rows["values"])) for kind, rows in self._run["means"].groupby("kind")
            }
            return {
                kind: np.broadcast_to(rows[:, None], (len(rows), LAST + 1, rows.shape[1]))
                for kind, rows in stored.items()
            }
        if where not in self._values:
            means, capped = unit_means(self._model, self.plan(where)), self.plan(where).capped
            self._values[where] = with_last(means, self.values("last", first_too=False)) if capped else means
        return self._values[where]
