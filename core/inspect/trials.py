"""What a toggle asks for, as a value. Importing this does not import torch."""

from dataclasses import dataclass

import pandas as pd

from lesion.core.experiments.controls import Control, rivals
from lesion.core.methods.replacing import mode_of
from lesion.core.model.changes import Change, Where
from lesion.core.model.units import Shape, Unit
from lesion.core.seeds import rng
from lesion.core.stages.set_verdict import tests_twice
from lesion.core.stages.settings import Settings
from lesion.core.stats.contrasts import FULL_DRAWS

_GIVEN = {"mean": "set to the mean", "resample": "resampled from the other prompt", "zero": "zeroed"}


def inputs_of(settings: Settings) -> tuple[str, ...]:
    """The inputs of a sample that are scored. The first is the one that the study is about."""
    return ("typo", "clean", "split") if settings.study == "typos" else ("prompt",)


@dataclass(frozen=True)
class Trial:
    """Units to ablate as the study does, or to multiply by `factor`. With `only`, the rest of their kind are."""

    units: frozenset[Unit]
    factor: float | None = None
    only: bool = False
    where: Where = "all"

    @property
    def better(self) -> bool:
        """Whether the question is if the units do more good than a control, and not more harm."""
        return self.only != (self.factor is not None and self.factor > 1)

    def given(self, settings: Settings) -> str:
        return (
            _GIVEN[mode_of(settings.study, settings.ablation)]
            if self.factor is None
            else f"scaled by {self.factor:g}"
        )

    def control(self, shape: Shape, seed: int) -> tuple[Control, frozenset[Unit]]:
        """One other set from the same layers or, if they have none, from anywhere. Of everything, that again."""
        for control in ("matched", "random"):
            if sets := rivals(shape, self.units, control, seed, 1).sets:
                return control, rng(seed, "live control").choice(sets)
        return "random", self.units

    def intervention(self, units: frozenset[Unit], settings: Settings, shape: Shape) -> Change:
        """What is done to these units, which are the trial's own or a control's."""
        units = shape.others(units) if self.only else units
        if self.factor is None:
            return Change(units, mode_of(settings.study, settings.ablation), self.where)
        return Change(units, "scale", self.where, self.factor)


def full_test_tokens(samples: pd.DataFrame, settings: Settings, where: Where) -> int:
    """How many tokens a full test on these samples puts through the model, at most."""
    lengths = samples[f"{inputs_of(settings)[0]}_ids"].map(len)
    rounds = 2 if where == "all" and tests_twice(settings) else 1
    return rounds * (2 + FULL_DRAWS) * (len(samples) if where == "last" else int(lengths.sum()))
