"""Any file or table of texts as named columns. No name is expected, so the header is told by how it looks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lesion.core.data.contrast import count_words
from lesion.core.data.reading import grids, records
from lesion.core.data.reading.cells import NotText, Raw, written_list
from lesion.core.data.reading.conversations import Conversation, conversation
from lesion.core.data.reading.decoding import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, numbered_lines, too_large
from lesion.core.data.reading.files import File, encoding_note
from lesion.core.data.reading.grids import Grid
from lesion.core.data.reading.layouts import places_named
from lesion.core.data.reading.nested_cells import opened
from lesion.core.data.reading.rows import Record
from lesion.core.data.reading.tables import within_limits
from lesion.core.errors import LesionError, listed

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
#: What a column is called if the texts came with no name.
TEXT = "text"


class TextTable(NamedTuple):
    #: Each column has a cell for every row.
    columns: dict[str, list[Raw]]
    lines: Sequence[int]
    notes: tuple[str, ...] = ()


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"column {n + 1}" for n in range(count))


def _opened(cell: Raw) -> Raw:
    """Return a cell, or the messages that it spells as JSON or as Python writes them."""
    if type(cell) is str and re.match(r"\s*\[\s*\{", cell):
        found = opened((0, (TEXT,), [cell]), [0])[2][0]
        return found if isinstance(found, Conversation) else cell
    return cell


def _table(found: Iterable[Record], *notes: str) -> TextTable:
    """Gather records into columns. Names that differ only in letter case are one column."""
    rows = [row for row in list(within_limits(found)) if any(row[2])]
    if problems := [f"row {line}: {cells[0]}" for line, names, cells in rows if not names]:
        raise LesionError(listed("Some rows cannot be read.", problems))
    spelt: dict[str, str] = {}
    places: dict[tuple[str, ...], list[str]] = {}
    for names, _ in Counter(names for _, names, _ in rows).most_common():
        keys = [name.strip().casefold() for name in names]
        own = [
            name.strip() if key and keys.count(key) == 1 else number
            for name, key, number in zip(names, keys, _numbered(len(names)), strict=True)
        ]
        places[names] = [spelt.setdefault(name.casefold(), name) for name in own]
        if len(spelt) > MAX_COLUMNS:
            raise too_large("columns")
    if len(spelt) * len(rows) > MAX_CELLS:
        raise too_large("cells")
    columns: dict[str, list[Raw]] = {name: [""] * len(rows) for name in spelt.values()}
    for number, (_, names, cells) in enumerate(rows):
        for name, cell in zip(places[names], cells, strict=False):
            columns[name][number] = _opened(cell.strip() if type(cell) is str else cell)
    for name, cells in columns.items():
        if all(type(cell) is str and (not cell or written_list(cell)) for cell in cells):
            columns[name] = [written_list(str(cell)) or "" for cell in cells]
    return TextTable(columns, [line for line, _, _ in rows], notes)


def _is_sentence(cell: str) -> bool:
    words = count_words(cell)
    return words >= 5 or (words >= 2 and cell.rstrip("\"'”’ ")[-1] in ".!?。！？")


def _is_header(row: Sequence[str], below: Grid) -> bool:
    """Return whether a row names the columns. It does not if it has a sentence above the texts, or a class's value."""
    columns = list(zip_longest(*(cells for _, cells in below if cells != row), fillvalue=""))[: len(row)]
    if not columns or [cell for cell in row if cell] == list(
        map(str, range(len(row) - (not row[0])))
    ):  # as pandas numbers them
        return True
    wordiest = max(range(len(columns)), key=lambda n: sum(map(count_words, columns[n])))
    recurs = any(cell and cell in column for cell, column in zip(row, columns, strict=False))
    return not recurs and not _is_sentence(row[wordiest])


class _Start(NamedTuple):
    """The first row of a table, below any title."""

    is_header: bool
    #: The share of the first rows that have as many cells as this one.
    regular: float
    line: int
    cells: list[str]


def _start(top: Grid, named: Sequence[str]) -> _Start | None:
    """Return the row that has the names that the user gave, or else the first that is about as full as most."""
    top = [row for row in top if not isinstance(row[1][0], NotText) and any(map(str.strip, row[1]))]
    top = (
        list(dropwhile(lambda row: re.match(r"# \S|sep=", row[1][0]), top)) or top
    )  # remarks above the table
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
    if not top:
        return None
    given = [
        n for n, (_, cells) in enumerate(top) if named and all(places_named(name, cells) for name in named)
    ]
    usual = Counter(filled).most_common(1)[0][0]
    # A title has fewer cells than the table, or stands apart from it, above a row that can be the header.
    full = [n for n, count in enumerate(filled) if count > usual / 2]
    first = given[0] if given else full[0]
    if not given and len(full) > 2:
        (line, _), (next_line, following) = top[full[0]], top[full[1]]
        apart = next_line - line > top[full[2]][0] - next_line
        if apart and _is_header(following, top[full[1] + 1 :]):
            first = full[1]
    line, cells = top[first]
    regular = sum(len(other) == len(cells) for _, other in top[first:]) / len(top[first:])
    return _Start(bool(given) or _is_header(cells, top[first + 1 :]), regular, line, cells)


def _from_grid(grid: Iterable[tuple[int, list[str]]], start: _Start, delimited: bool) -> TextTable:
    if start.is_header:
        return _table(grids.below(grid, start.line, delimited))
    header = (0, list(_numbered(len(start.cells))))
    return _table(
        grids.below(chain([header], grid), 0, delimited),
        "The file seems to have no header, so its first row was read as texts too.",
    )


def _from_delimited(text: str, named: Sequence[str]) -> TextTable:
    alone = _start(grids.top(grids.delimited(text, grids.NO_DELIMITER, padded=False)), named)
    found = []
    for delimiter in grids.DELIMITERS:
        start = _start(grids.top(grids.delimited(text, delimiter, padded=True)), named)
        if not start or len(start.cells) < 2 or not (start.is_header or start.regular > 0.8):
            continue
        padded = grids.is_padded(text, start.line, delimiter, len(start.cells))
        # In prose a space follows a comma. So in a table that counts only in a header with no lone name above it.
        below_name = alone and alone.line < start.line and count_words(alone.cells[0]) == 1
        if delimiter in ",;" and padded and (below_name or not start.is_header or start.regular <= 0.8):
            continue
        found.append((start, delimiter, padded))
    if found:
        start, delimiter, padded = max(
            found, key=lambda item: (item[0].regular > 0.5, item[1] == "\t", item[0][:2])
        )
        return _from_grid(grids.delimited(text, delimiter, padded), start, delimited=True)
    if not alone:
        return _from_lines(text)
    return _from_grid(grids.delimited(text, grids.NO_DELIMITER, padded=False), alone, delimited=True)


def _from_workbook(data: bytes, named: Sequence[str]) -> TextTable:
    sheets = sorted(grids.sheets(data), key=len, reverse=True)
    if not sheets or not (start := _start(grids.top(sheets[0]), named)):
        return TextTable({}, ())
    table = _from_grid(sheets[0], start, delimited=False)
    if any(sheets[1:]):
        return table._replace(
            notes=(*table.notes, "The workbook has several sheets, and only its longest was read.")
        )
    return table


def _rows_in(document: Mapping[Any, Any]) -> Iterable[Any]:
    """Return the rows of an object: from its lists of rows, from its columns, or from its values."""
    lists = {key: value for key, value in document.items() if isinstance(value, list | tuple) and value}
    objects = {key: value for key, value in document.items() if isinstance(value, Mapping) and value}
    tables = {key: rows for key, rows in lists.items() if isinstance(rows[0], Mapping | list | tuple)}
    if any(map(conversation, lists.values())):
        return [document]
    if len(tables) == 1:
        return next(iter(tables.values()))
    if tables:  # a list's key may be its rows' class
        return ({"list": key, **_as_row(row)} for key, rows in tables.items() for row in rows)
    if not lists and len(objects) == 1:
        return _rows_in(*objects.values())
    if not lists and objects and all(str(key).isdigit() for value in objects.values() for key in value):
        lists = {key: list(value.values()) for key, value in objects.items()}  # as pandas saves columns
    if lists:
        return (dict(zip(lists, row, strict=True)) for row in zip_longest(*lists.values()))
    return document.values()


def _as_row(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, list | tuple) and not conversation(item):
        return dict(zip(_numbered(len(item)), item, strict=True))
    return {TEXT: item}


def _from_items(items: Iterable[tuple[int, Any]]) -> TextTable:
    return _table(
        records.record(line, item if isinstance(item, NotText) else _as_row(item), from_json=True)
        for line, item in items
    )


def _from_values(values: Any) -> TextTable:
    return _from_items(enumerate(_rows_in(values) if isinstance(values, Mapping) else values, start=1))


def _from_json(text: str) -> TextTable:
    found = records.parse_json(text)
    if isinstance(found, Iterator):
        return _from_items(found)
    return _from_values(found if isinstance(found, list | dict) else [found])


def _from_lines(text: str) -> TextTable:
    """Return a text for each line. If most lines have a typed `\\n`, escapes are read as llama.cpp reads them."""
    lines = dict(islice(numbered_lines(text), MAX_ROWS + 1))
    if len(lines) > MAX_ROWS:
        raise too_large("rows")
    texts, note = [line.strip() for line in lines.values()], None
    typed = sum("\\n" in line for line in texts)
    if typed > len(texts) / 2:
        texts = [re.sub(r"""\\([nrt'"\\])""", lambda found: _ESCAPES[found[1]], line) for line in texts]
        note = "Most lines hold the two characters \\n, so these were read as line breaks, as llama.cpp reads them."
    elif typed:
        note = (
            f"The two characters \\n were kept as they are, since only {typed:,} of {len(texts):,} lines hold them. "
            "For texts with line breaks, give a JSON list."
        )
    return TextTable({TEXT: list(texts)}, list(lines), (note,) if note else ())


def _from_text(text: str, suffix: str, named: Sequence[str]) -> TextTable:
    if "json" in suffix and text.strip():
        return _from_json(text)
    if re.match(r'\s*+(\{\s*+"|\[\s*+[\[{"])', text):
        with suppress(LesionError):  # a line of prose can begin so too
            return _from_json(text)
    first = [line for _, line in islice(numbered_lines(text), 50)]
    has_tabs = first and all("\t" in line.rstrip() for line in first)
    return _from_delimited(text, named) if suffix in _TABLES or named or has_tabs else _from_lines(text)


def text_table(source: Any, name: str, named: Sequence[str]) -> TextTable:
    """Return the columns of a `File` of this name, or of texts or a table in Python.

    `named` are the names of columns that the user gave. A file of text is a table if its name ends as a table's does,
    or it is JSON, or every line has a tab. Any other has one text on each line, since prose may hold commas.
    """
    if isinstance(source, pd.DataFrame):
        return _table(records.from_frame(source))
    if not isinstance(source, File):
        return _from_values(source)
    if source.format == "parquet":
        return _table(records.from_parquet(source.data))
    if source.format == "workbook":
        return _from_workbook(source.data, named)
    table = _from_text(source.text, Path(name).suffix.lower() if name else ".csv", named)
    note = encoding_note(source.text, source.encoding)
    return table._replace(notes=(*table.notes, note)) if note else table
