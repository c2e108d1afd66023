"""What a stage is. Each is one record, in a file that imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lesion.core.runs.run import Run, Tables
from lesion.core.stages.settings import Settings


class Table(NamedTuple):
    """What a table's rows are, and a line on each column that it can have."""

    about: str
    columns: Mapping[str, str]


class Sizes(NamedTuple):
    """What a cost is estimated from, before any model is loaded."""

    samples: int
    #: How many of them choose the units.
    identify: int
    #: In the whole model.
    heads: float
    #: A prompt's tokens.
    length: float

    @property
    def evaluate(self) -> int:
        return self.samples - self.identify


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step of a study, from the question that it answers to the words for its result.

    `finding` and `methods` take the run's tables and its settings, and are called only if the stage made any.
    """

    name: str
    question: str
    #: From the study to its tables. It raises `Unavailable` if it has nothing to work on.
    compute: Callable[[Any], Tables]
    tables: Mapping[str, Table]
    #: From the settings and the sizes to its cost, counted in tokens that pass through the whole model.
    cost: Callable[[Any, Sizes], float]
    #: The answer to the question, which claims no more than was measured.
    finding: Callable[[Tables, Any], str | None] = lambda tables, settings: None
    #: A few cases that stand beside the answer wherever that is printed, such as changed replies: one line each.
    cases: Callable[[Tables, Any], list[str]] = lambda tables, settings: []
    #: What was done, for a paper's methods.
    methods: Callable[[Tables, Any], str]
    #: Whether it tests on held-out samples, so that asking for it holds some out.
    holds_out: bool = False
    #: Whether it runs when no stages are named.
    default: bool = True
    #: For an optional stage: returns true if these settings ask for it. It then always runs, and the other stages
    #: run only if they are named.
    given: Callable[[Any], bool] | None = None
    #: Refuses what it cannot work on, before any stage runs and before the weights are loaded.
    check: Callable[[Any], object] = lambda study: None
    #: Add a sentence whenever the stage starts to make different tables from the same measurements. Older runs show
    #: that sentence, with no other context, so it must say what is missing or wrong in them.
    changes: tuple[str, ...] = ()
    #: More files for an export, by name.
    files: Mapping[str, Callable[[Run], bytes]] = field(default_factory=dict)

    @property
    def version(self) -> int:
        return 1 + len(self.changes)

    def exists_with(self, settings: Settings) -> bool:
        return self.given is None or self.given(settings)

    def made(self, tables: Tables) -> bool:
        """Whether it has a result among these tables."""
        return any(name in tables for name in self.tables)


#: Changes that several stages share.
NARROW_INTERVALS = (
    "An earlier Lesion made this run. Its intervals are too narrow where samples or draws are few."
)
NO_TESTS = "It has no test of its chosen sets against their controls. Run it again for both."

OTHER_CONTROLS = (
    "An earlier Lesion made this run. The layer-matched sets in its tables of accuracy are not those of its tests, "
    "and avoid the chosen units. Run it again for one control throughout."
)


def condition_cost(settings: Settings, sizes: Sizes, named: bool = False) -> float:
    """Return what one change costs on one prompt. Before the last position it resumes, on average, halfway up."""
    return 1 if settings.change(named=named).where == "last" else 0.6 * sizes.length
