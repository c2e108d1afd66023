"""What the steps of reading hand on: a file's records, and in the end its `Rows`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lesion.core.data.chats import Chats
from lesion.core.data.reading.cells import Raw
from lesion.core.data.reading.layouts import PAIRS, Layout
from lesion.core.errors import LesionError

#: A row's number, the names of its cells, and the cells. One that cannot be read has no names, and says why.
Record = tuple[int, tuple[str, ...], list[Raw]]
#: A slot's name, then where its text starts and ends in the prompt and in the counterfactual, in characters.
#: The characters of a prefill are counted on from the end of its message.
Span = tuple[str, int, int, int, int]


@dataclass(frozen=True)
class Rows:
    """A file's rows in the layout's order of columns, and each one's number in the file.

    Every cell is a text, but for the answers of pairs, which are any `Cell`.
    """

    rows: tuple[tuple[Any, ...], ...]
    lines: tuple[int, ...]
    layout: Layout = PAIRS
    notes: tuple[str, ...] = ()  # what was chosen or guessed
    hints: tuple[str, ...] = ()  # how to choose otherwise
    header: tuple[str, ...] = ()  # the names of the file's columns
    columns: Mapping[str, str] = field(
        default_factory=dict
    )  # which of them was taken for each of the layout's
    encoding: str | None = None  # of a file that is not Unicode
    spans: tuple[tuple[Span, ...], ...] = ()  # for each row, if the rows have slots or spans
    extras: tuple[Mapping[str, Raw], ...] = ()  # each row's other cells as text, or its slots' values
    held_out: tuple[bool, ...] = ()  # for each row, if the rows were made or stored in two halves
    chats: Chats = ()  # for each row, if the rows belong in a chat

    def noted(self, note: str, hint: str | None = None) -> "Rows":
        return replace(self, notes=(*self.notes, note), hints=(*self.hints, hint) if hint else self.hints)


class FaultyRows(LesionError):
    """Some cells cannot be used. It has the `header` and `columns` of `Rows`, so that a page can offer others."""

    header: tuple[str, ...]
    columns: Mapping[str, str]
