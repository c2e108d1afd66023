"""The last step of reading a table: from raw cells to `Rows`, or to one error that lists every fault."""

import re
from collections import defaultdict
from dataclasses import replace

from lesion.core.data.reading.cells import (
    Cell,
    Float,
    NotText,
    Raw,
    as_cell,
    shared_answer,
    shown,
    written_list,
)
from lesion.core.data.reading.columns import Unchecked
from lesion.core.data.reading.decoding import MAX_CHARACTERS, too_long
from lesion.core.data.reading.layouts import WORDS, holds_ids
from lesion.core.data.reading.rows import FaultyRows, Rows
from lesion.core.errors import LesionError, keyword, listed


class _Fault(Exception):
    """What is wrong with one cell, and the remedy."""


def fault_of(raw: str) -> str | None:
    """Return what keeps a cell from being used as text, with the remedy."""
    if isinstance(raw, NotText):
        return raw
    if len(raw) > MAX_CHARACTERS:
        return f"it is {too_long(len(raw))}"
    if isinstance(raw, Float) and float(raw).is_integer():
        return "it is a float, so 3 cannot be told from 3.0; give texts (read a file with dtype=str, or give its path)"
    return "it holds half a character; type it again" if re.search("[\ud800-\udfff]", raw) else None


def _text(raw: str) -> str:
    if fault := fault_of(raw):
        raise _Fault(fault)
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


def _column(table: Unchecked, column: str, raws: list[Raw]) -> tuple[list[Cell], list[tuple[int, str]]]:
    """Return a column's cells, and its problems, each with its line."""
    layout, lines, names = table.about.layout, table.about.lines, table.names[column]
    is_answer = column in layout.answers
    ids = {name: is_answer and holds_ids(name) for name in set(names)}
    cells: list[Cell] = []
    faults = defaultdict(list)
    for line, name, raw in zip(lines, names, raws, strict=True):
        try:
            cell = _cell(raw, ids[name] and not isinstance(raw, NotText), is_answer)
            if cell == "" and column not in layout.optional:
                raise _Fault("it is empty; fill it in or remove the row")
        except _Fault as fault:
            faults[str(fault)].append(line)
            cell = ""
        # Spaces matter at the ends of a prompt, but not around a word.
        cells.append(str(cell).strip() if layout == WORDS else cell)
    problems = []
    for sentence, faulty in faults.items():
        if len(faulty) == len(lines) > 1:
            problems.append((0, f"every row, column {column}: {sentence}"))
        else:
            problems += [(line, f"row {line}, column {column}: {sentence}") for line in faulty]
    return cells, problems


def checked(table: Unchecked, lists_as_text: bool) -> Rows:
    """Return the table's rows, or raise one error that lists every fault by row and column."""
    about, layout, problems = table.about, table.about.layout, list(table.problems)
    cells, written = {}, []
    for column in layout.columns:
        given = raws = [row[column] for row in table.cells]
        ids = table.has_ids(column)
        if column.endswith("answer") and (ids or not lists_as_text):
            raws = _with_lists(given, ids)
            changed = zip(about.lines, given, raws, strict=True)
            written += [(line, before) for line, before, after in changed if after is not before and not ids]
        cells[column], faults = _column(table, column, raws)
        problems += faults
    if layout.answers:
        for line, answer, wrong in zip(about.lines, cells["answer"], cells["wrong_answer"], strict=True):
            if (both := shared_answer(answer, wrong)) is not None:
                problems.append(
                    (
                        line,
                        f"row {line}: {both!r} is both a right and a wrong answer; remove it from one of them",
                    )
                )
    if problems:
        in_order = [problem for _, problem in sorted(problems, key=lambda item: item[0])]
        error = FaultyRows(listed(f"The {layout.name} file cannot be used as it is.", in_order))
        error.header, error.columns = about.header, about.columns
        raise error
    if not about.lines:
        raise LesionError(f"The {layout.name} file has no rows. Add at least one.")
    found = replace(about, rows=tuple(zip(*cells.values(), strict=True)))
    if not written:
        return found
    line, text = min(written)
    return found.noted(
        f"Answers that are written as lists were read as sets, of which any member counts: {shown(text):.80} "
        f"in row {line} is the first.",
        f"To keep such a cell as one text: {keyword('lists_as_text', True)}.",
    )
