"""From records of raw cells to checked rows, with a note of everything that was chosen on the way."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from lesion.core.data.chats import Chats
from lesion.core.data.reading.cells import Cell, as_cell, members, shown, written_list
from lesion.core.data.reading.conversations import Conversation
from lesion.core.data.reading.decoding import (
    MAX_CELLS,
    MAX_CHARACTERS,
    MAX_COLUMNS,
    MAX_ROWS,
    MAX_UNPACKED,
    NotText,
    too_large,
    too_long,
)
from lesion.core.data.reading.layouts import PAIRS, WORDS, Layout, MissingColumns, holds_ids, holds_messages
from lesion.core.data.reading.nested_cells import nested_places, opened
from lesion.core.data.reading.records import Float, Raw, Record
from lesion.core.data.reading.shapes import Shaper
from lesion.core.data.reading.spans import Span
from lesion.core.errors import LesionError, listed


@dataclass(frozen=True)
class Rows:
    """A file's rows in the layout's order of columns, and each one's number in the file.

    Every cell is a text, but for the answers of pairs, which are any `Cell`.
    """

    rows: tuple[tuple[Any, ...], ...]
    lines: tuple[int, ...]
    layout: Layout = PAIRS
    notes: tuple[str, ...] = ()  # what was chosen or guessed
    hints: tuple[str, ...] = ()  # the flags that change those choices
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


class _Fault(Exception):
    """What is wrong with one cell, and the remedy."""


def _text(raw: str) -> str:
    if isinstance(raw, NotText):
        raise _Fault(raw)
    if len(raw) > MAX_CHARACTERS:
        raise _Fault(f"it is {too_long(len(raw))}")
    if isinstance(raw, Float) and float(raw).is_integer():
        raise _Fault(
            "it is a float, so 3 cannot be told from 3.0; give texts (read a file with dtype=str, or give its path)"
        )
    if re.search("[\ud800-\udfff]", raw):
        raise _Fault("it holds half a character; type it again")
    return str.__str__(raw)


def _token_id(raw: str) -> int:
    if found := re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", raw):
        return int(found[1])
    raise _Fault(
        "the column's name says that it holds token ids, and this is none; mend it, or rename the column"
    )


def _cell(raw: Raw, ids: bool, may_be_set: bool) -> Cell:
    read = _token_id if ids else _text
    if isinstance(raw, str):
        return read(raw) if raw.strip() else ""
    if not may_be_set and len(raw) != 1:
        raise _Fault("it holds a list; write one text")
    if not all(member.strip() for member in raw):
        raise _Fault("the list has an empty member; remove that member")
    return as_cell([read(member) for member in raw])


def _with_lists(cells: list[Raw], ids: bool) -> list[Raw]:
    """A column with its written lists taken apart. `[1]` and `[]` alone are too like text to count as lists."""
    lists = [written_list(cell) if isinstance(cell, str) else None for cell in cells]
    plainly = any(
        found and (len(found) > 1 or "'" in cell or '"' in cell)
        for cell, found in zip(cells, lists, strict=True)
    )
    if not (ids or plainly):
        return cells
    broken = NotText("it begins as a list and is not one; mend it, or keep the column's lists as text")
    read: list[Raw] = []
    for cell, found in zip(cells, lists, strict=True):
        if found is None and isinstance(cell, str) and re.match(r"""\s*\[\s*['"].*\]""", cell, re.DOTALL):
            read.append(broken)
        else:
            read.append(cell if found is None else found)
    return read


def shared_answer(answer: Cell, wrong: Cell) -> str | int | None:
    """An answer that is both right and wrong, if there is one."""
    wrongs = set(members(wrong))
    return next((member for member in members(answer) if member in wrongs), None)


def _characters(cell: Raw) -> int:
    if isinstance(cell, Conversation):
        return sum(len(text) for _, text in cell.turns)
    return len(cell) if isinstance(cell, str) else sum(map(len, cell))


def _within_limits(records: Iterable[Record]) -> Iterator[Record]:
    counted = characters = 0
    for number, (line, names, cells) in enumerate(records):
        counted += len(cells)
        characters += sum(map(_characters, cells))
        if number >= MAX_ROWS or counted > MAX_CELLS:
            raise too_large("cells" if counted > MAX_CELLS else "rows")
        if any(names[MAX_COLUMNS:]):
            raise too_large("columns")
        if characters > MAX_UNPACKED:
            raise too_large("characters when unpacked")
        yield line, names, cells


def _other_cells(
    names: Sequence[str], cells: Sequence[Raw], found: Mapping[str, list[int]]
) -> dict[str, Raw]:
    """The named cells that no column of the layout took, but for those that are not text."""
    taken = {place for places in found.values() for place in places}
    return {
        name.strip(): str.__str__(cell) if isinstance(cell, str) else cell
        for place, (name, cell) in enumerate(zip_longest(names, cells[: len(names)], fillvalue=""))
        if place not in taken and name.strip() and not isinstance(cell, NotText)
    }


@dataclass
class _Column:
    """One of the layout's columns as it is gathered: each row's cell, and the file's name for it there."""

    cells: list[Raw] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def taken(self) -> list[str]:
        return [name for name in dict.fromkeys(self.names) if name]


class _Reader:
    def __init__(self, layout: Layout, named: Mapping[str, str], lists_as_text: bool) -> None:
        self.layout, self.named = layout, named
        self.shaper = Shaper(layout, lists_as_text)
        self.columns = {column: _Column() for column in layout.columns}
        self.lines: list[int] = []
        self.extras: list[dict[str, Raw]] = []
        self.headers: dict[tuple[str, ...], None] = {}
        self.problems: list[tuple[int, str]] = []

    def _add(self, record: Record, found: Mapping[str, list[int]]) -> None:
        line, names, cells = record

        def cell_of(column: str) -> Raw:
            places = found[column]
            if len(places) > 1:
                tied = " and ".join(repr(names[place]) for place in places)
                return NotText(f"the columns {tied} could each be {column}; keep one, or say which it is")
            return cells[places[0]] if places and places[0] < len(cells) else ""

        if "prompt" in found and "answer" not in self.named:
            chat = cell_of("prompt")
            if (
                isinstance(chat, Conversation)
                and chat.is_answered
                and holds_messages(names[found["prompt"][0]])
            ):
                found = {**found, "answer": found["prompt"]}
        taken, others = {column: cell_of(column) for column in found}, _other_cells(names, cells, found)
        if "prompt" in found:
            if (
                found["answer"] == found["prompt"]
                and "answer" not in self.named
                and not isinstance(taken["prompt"], NotText)
                and taken["prompt"]
            ):
                taken["prompt"] = NotText(
                    "it is no list of messages, each with a role and a content; mend it"
                )
            self.shaper.shape(taken, others)
        self.lines.append(line)
        self.extras.append(others)
        for column, places in found.items():
            self.columns[column].cells.append(taken[column])
            self.columns[column].names.append(names[places[0]].strip() if places else "")

    def gather(self, records: Iterable[Record]) -> None:
        """Each record may spell its names in its own way, so they are matched one record at a time."""
        find = lru_cache(maxsize=256)(lambda names: self.layout.find(names, self.named))
        nested = lru_cache(maxsize=256)(lambda names: nested_places(names, self.named))
        for record in _within_limits(records):
            line, names, cells = opened(record, places) if (places := nested(record[1])) else record
            if not names:
                self.problems += [(line, f"row {line}: {cell}") for cell in cells]
                continue
            self.headers[names] = None
            if any(cell != "" for cell in cells):
                self._add((line, names, cells), find(names))
        if all(self.layout.missing(names, self.named) for names in self.headers) and self.headers:
            nearest = min(self.headers, key=lambda names: len(self.layout.missing(names, self.named)))
            raise MissingColumns(self.layout, nearest, self.named)

    def check(self, column: str, raws: list[Raw]) -> list[Cell]:
        is_answer, names = column in self.layout.answers, self.columns[column].names
        ids = {name: is_answer and holds_ids(name) for name in set(names)}
        cells: list[Cell] = []
        faults = defaultdict(list)
        for line, name, raw in zip(self.lines, names, raws, strict=True):
            try:
                cell = _cell(raw, ids[name] and not isinstance(raw, NotText), is_answer)
                if cell == "" and column not in self.layout.optional:
                    raise _Fault("it is empty; fill it in or remove the row")
            except _Fault as fault:
                faults[str(fault)].append(line)
                cell = ""
            # Spaces matter at the ends of a prompt, but not around a word.
            cells.append(str(cell).strip() if self.layout == WORDS else cell)
        for sentence, lines in faults.items():
            if len(lines) == len(self.lines) > 1:
                self.problems.append((0, f"every row, column {column}: {sentence}"))
            else:
                self.problems += [(line, f"row {line}, column {column}: {sentence}") for line in lines]
        return cells

    def with_shapes(self, found: Rows) -> Rows:
        if self.layout.answers and any(self.shaper.spans):
            found = replace(found, spans=tuple(self.shaper.spans))
        if self.shaper.in_chat:
            found = replace(found, chats=tuple(self.shaper.chats))
        for note, hint in self.shaper.notes():
            found = found.noted(note, hint)
        if found.columns.get("prompt") == "prompt_templates.1":
            last = [name for name in found.header if name.startswith("prompt_templates.")][-1]
            if last != "prompt_templates.1":
                found = found.noted(
                    "A relation's first template is the one that is used.",
                    f"To take another template: --column prompt={last}.",
                )
        return found

    def column_notes(self, found: Rows) -> Rows:
        choices = []
        for column, gathered in self.columns.items():
            taken = gathered.taken()
            ranks = self.layout.candidates(column, found.header)
            others = [found.header[n] for rank in ranks for n in rank if found.header[n] not in taken]
            if others or any(name.casefold() != column for name in taken):
                source = " or ".join(map(repr, taken[:5])) or "no column"
                passed = f" (not {' or '.join(map(repr, others[:5]))})" if others else ""
                choices.append(f"{column.replace('_', ' ')} from {source}{passed}")
        if choices:
            hint = "To take another column: --column answer=NAME." if self.layout.answers else None
            found = found.noted(f"The columns were read as: {', '.join(choices)}.", hint)
        ids = [column for column in self.layout.answers if any(map(holds_ids, self.columns[column].taken()))]
        if ids:
            found = found.noted(
                f"The answers in {' and '.join(repr(found.columns[column]) for column in ids)} are token ids, which "
                "belong to one tokenizer: check that they decode to the answers that you meant."
            )
        for column, gathered in self.columns.items():
            if column not in ids and (floats := [cell for cell in gathered.cells if isinstance(cell, Float)]):
                found = found.noted(
                    f"{found.columns[column]!r} holds floats, which are read as Python writes them, such as "
                    f"{floats[0]}. Give texts to keep another spelling."
                )
        return found


def checked(records: Iterable[Record], layout: Layout, named: Mapping[str, str], lists_as_text: bool) -> Rows:
    """The records as rows, or one error that lists every fault by row and column."""
    reader = _Reader(layout, named, lists_as_text)
    reader.gather(records)
    cells, written = {}, []
    for column, gathered in reader.columns.items():
        raws = gathered.cells
        ids = any(map(holds_ids, gathered.taken()))
        if column.endswith("answer") and (ids or not lists_as_text):
            raws = _with_lists(raws, ids)
            changed = zip(reader.lines, gathered.cells, raws, strict=True)
            written += [(line, before) for line, before, after in changed if after is not before and not ids]
        cells[column] = reader.check(column, raws)
    if layout.answers:
        for line, answer, wrong in zip(reader.lines, cells["answer"], cells["wrong_answer"], strict=True):
            if (both := shared_answer(answer, wrong)) is not None:
                problem = (
                    f"row {line}: {both!r} is both a right and a wrong answer; remove it from one of them"
                )
                reader.problems.append((line, problem))
    taken = {name: column.taken()[0] for name, column in reader.columns.items() if column.taken()}
    if reader.problems:
        problems = [problem for _, problem in sorted(reader.problems, key=lambda item: item[0])]
        error = FaultyRows(listed(f"The {layout.name} file cannot be used as it is.", problems))
        error.header, error.columns = _names(reader.headers), taken
        raise error
    if not reader.lines:
        raise LesionError(f"The {layout.name} file has no rows. Add at least one.")
    found = reader.column_notes(
        Rows(
            tuple(zip(*cells.values(), strict=True)),
            tuple(reader.lines),
            layout,
            header=_names(reader.headers),
            extras=tuple(reader.extras),
            columns=taken,
        )
    )
    found = reader.with_shapes(found)
    if written:
        line, text = min(written)
        found = found.noted(
            f"Answers that are written as lists were read as sets, of which any member counts: {shown(text):.80} "
            f"in row {line} is the first.",
            "To keep such a cell as one text: --lists-as-text.",
        )
    return found


def _names(headers: Iterable[Sequence[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for header in headers for name in header if name.strip()))
