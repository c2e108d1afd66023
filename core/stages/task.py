"""What a task is: one record of its settings, how its samples are built, and its stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from lesion.core.experiments.samples import Sample
from lesion.core.model.units import Kind
from lesion.core.runs.run import Run
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Sizes, Stage

if TYPE_CHECKING:
    from lesion.core.stages.study import Study


@dataclass(frozen=True, kw_only=True)
class Task:
    title: str
    #: The command that runs it, and that command's line of help.
    command: str
    help: str
    #: Its own function in Python, if it has one.
    function: str = ""
    #: They also give its name, its inputs, and its usual metric and change.
    settings: type[Settings]
    build: Callable[["Study[Any]"], list[Sample]]
    #: In the order in which they run. The first is `samples`.
    steps: Sequence[Stage]
    #: About how much there is to work on, from the settings and the number of heads, without a model.
    sizes: Callable[[Any, float], Sizes]
    #: A digest of any data that the settings only name. It enters the run's id.
    fingerprint: Callable[["Study[Any]"], str] = lambda study: ""
    #: The stages that find the units, and so run even when nothing is held out.
    finding: tuple[str, ...] = ()
    #: From a run and a kind of unit to how strong each row of that kind's table is.
    strength: Callable[[Run, Kind], pd.Series] = lambda run, kind: run[f"{kind}s"]["effect"].abs()
    #: The kind of the units that a run chose to test, and how many they are.
    chosen: Callable[[Run], tuple[Kind, int]] = lambda run: ("head", 0)
    #: Held-out samples that were not chosen for being answered.
    unscreened: Callable[["Study[Any]"], list[Sample]] = lambda study: study.evaluate
    none_held_out: str = "No sample is held out to test on."

    @property
    def tests_sets(self) -> bool:
        """Whether its samples have answers on which any set of units can be tested. The sidebar lists such tasks."""
        return "set" in self.stages

    @cached_property
    def stages(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.steps}
