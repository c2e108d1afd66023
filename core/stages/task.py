"""What a task is: one record of its settings, how its samples are built, and its stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.reading.layouts import Layout
from lesion.core.data.reading.rows import Rows
from lesion.core.experiments.samples import Sample
from lesion.core.methods.metrics import Scale
from lesion.core.model.answers import Query
from lesion.core.model.info import ModelInfo
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind
from lesion.core.runs.run import Run
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Sizes, Stage

#: From a mask of the blocks of samples to a value for every unit of a kind.
Statistic = Callable[[np.ndarray], np.ndarray]
#: Some rows as queries, and their other columns by name. A cell is any number of token sequences.
TokenisedRows = tuple[list[Query], dict[str, list[tuple[Ids, ...]]]]


@dataclass(frozen=True, kw_only=True)
class RowsFile:
    """How the user's rows are previewed and written back to a file, for a task whose settings hold rows."""

    #: What takes the file in the task's Python function, and on the command line. With no flag it is the operand.
    keyword: str
    flag: str = ""
    #: From the settings to the file's columns.
    layout: Callable[[Any], Layout]
    #: From the model, the settings and a count to that many first rows as tokens.
    tokenised: Callable[[ModelInfo, Any, int], TokenisedRows]


@dataclass(frozen=True, kw_only=True)
class UnitMap:
    """How a task's value for every unit is compared between two runs. Both must have the same `UnitMap`."""

    #: The columns of the table `samples` that must be equal for the runs to be paired.
    texts: tuple[str, ...]
    #: What a run's effects are divided by, and the column that holds them undivided.
    scale: Callable[[Run], Scale]
    raw: str
    #: The sizes of a run's blocks of samples, and its values on some of them; `None` if it keeps no sums.
    statistic: Callable[[Run, Kind, Scale], tuple[list[int], Statistic] | None]


@dataclass(frozen=True, kw_only=True)
class Task:
    title: str
    #: The command that runs it, and that command's line of help.
    command: str
    help: str
    #: Its own function in Python, if it has one.
    function: str = ""
    #: The class of its settings, which also holds the task's name, its inputs, and its usual metric and change.
    settings: type[Settings]
    #: From the study to its samples.
    build: Callable[[Any], list[Sample]]
    #: In the order in which they run. The first is `samples`.
    steps: Sequence[Stage]
    #: About how much there is to work on, from the settings and the number of heads, without a model.
    sizes: Callable[[Any, float], Sizes]
    #: A digest of data that the settings name but do not hold, such as a word list. It is part of the run's id.
    fingerprint: Callable[[Any], str] = lambda study: ""
    #: The stages that find the units, and so run even when nothing is held out.
    finding: tuple[str, ...] = ()
    #: From a run and a kind of unit to how strong each row of that kind's table is.
    strength: Callable[[Run, Kind], pd.Series] = lambda run, kind: run[f"{kind}s"]["effect"].abs()
    #: The kind of the units that a run chose to test, and how many they are.
    chosen: Callable[[Run], tuple[Kind, int]] = lambda run: ("head", 0)
    #: The stage that tests a run's one change. The card of a model that is saved with that change quotes it.
    test_stage: str = "set"
    #: Returns held-out samples that were drawn without regard to whether the model answers them correctly.
    unscreened: Callable[[Any], list[Sample]] = lambda study: study.evaluate
    none_held_out: str = "No sample is held out to test on."
    #: From the user's data, a preset and the other arguments to the settings, and the rows if any were read.
    #: A task without it makes its own samples, and refuses data.
    read: Callable[[Any, str, dict[str, Any]], tuple[Settings, Rows | None]] | None = None
    #: The part of the split that each of the user's rows is in, if some are held out. The run's record keeps it.
    parts: Callable[[Any], tuple[str, ...]] = lambda settings: ()
    #: What a run's title calls the task with these settings. The model's name follows it.
    run_name: Callable[[Any], str] = lambda settings: (
        (dict(settings).get("graph") and dict(settings).get("graph_file"))
        or settings.template
        or settings.source
        or settings.study.capitalize()
    )
    rows_file: RowsFile | None = None
    #: The settings whose defaults depend on the data, so that a printed request always gives them.
    always_printed: tuple[str, ...] = ()
    unit_map: UnitMap | None = None
    #: Whether it is about one prompt, so that there are no samples to count.
    of_one_prompt: bool = False

    @property
    def tests_sets(self) -> bool:
        """Whether its samples have answers on which any set of units can be tested. The sidebar lists such tasks."""
        return "set" in self.stages

    @cached_property
    def stages(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.steps}
