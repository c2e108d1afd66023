"""What a figure is: the tables it needs, what it shows, and a function that draws it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from lesion.core.charts.style import Chart
from lesion.core.methods.effects import shown_metric
from lesion.core.methods.metrics import Metric
from lesion.core.runs.run import Tables
from lesion.core.stages.pairs.baseline import shows_nothing


@dataclass(frozen=True)
class FigureData:
    """What a figure is drawn from. `off` names the units switched off, where a chart can be clicked."""

    tables: Tables
    settings: dict[str, Any]
    off: Collection[str] | None = None

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.tables[name]

    @cached_property
    def metric(self) -> Metric:
        return shown_metric(self.tables, self.settings)

    @property
    def form(self) -> str:
        return self.metric.form()

    @property
    def measure(self) -> str:
        return self.metric.axis

    def limit(self, table: pd.DataFrame) -> float:
        """The end of a colour scale. If the pairs show nothing, noise must not fill it, so it is then made long."""
        largest = float(table["effect"].abs().max())
        return max(1.0, 4 * largest) if shows_nothing(self.tables, self.settings) else largest


class Paper(NamedTuple):
    """How a paper is named beside a chart, and in a caption that stands alone."""

    short: str
    full: str


Draw = Callable[[FigureData], Chart | dict[str, Chart]]


@dataclass(frozen=True)
class Figure:
    """The first of `tables` is the one that it shows. `after` is the place in `paper` that it follows."""

    tables: tuple[str, ...]
    about: str
    draw: Draw
    clickable: bool
    #: Whether it shows ablations, so that its caption must say of which kind.
    ablates: bool = False
    after: str = ""
    paper: Paper | None = None

    @property
    def help(self) -> str:
        """What goes under it on a page."""
        return f"{self.about} After {self.after} of {self.paper.short}" if self.paper else self.about


def collector(
    figures: dict[str, Figure], paper: Paper | None = None
) -> Callable[..., Callable[[Draw], Draw]]:
    """A decorator that lists a function as a figure under its name, with its docstring for what it shows."""

    def figure(
        *tables: str, clickable: bool = False, ablates: bool = False, after: str = ""
    ) -> Callable[[Draw], Draw]:
        def add(draw: Draw) -> Draw:
            about = " ".join((draw.__doc__ or "").split())
            figures[draw.__name__] = Figure(
                tables, about, draw, clickable, ablates, after, paper if after else None
            )
            return draw

        return add

    return figure


def of_first(table: pd.DataFrame, kind: str = "head") -> pd.DataFrame:
    """The rows of the unit that comes first."""
    return table[(table["layer"] == table["layer"].iloc[0]) & (table[kind] == table[kind].iloc[0])]
