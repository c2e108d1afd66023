"""The second step of reading: from a file, or a table in Python, to its records."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from lesion.core.data.reading import grids, records
from lesion.core.data.reading.cells import NotText, Raw
from lesion.core.data.reading.conversations import Conversation
from lesion.core.data.reading.decoding import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, MAX_UNPACKED, too_large
from lesion.core.data.reading.files import File
from lesion.core.data.reading.grids import Grid
from lesion.core.data.reading.layouts import Layout, MissingColumns
from lesion.core.data.reading.nested_cells import implied, nested_places, opened
from lesion.core.data.reading.rows import Record
from lesion.core.errors import LesionError

Named = Mapping[str, str]


def _header(top: Grid, layout: Layout, named: Named) -> tuple[int, list[str]] | None:
    return next((row for row in top if not layout.missing(implied(row[1], named), named)), None)


def _no_header(tops: list[Grid], layout: Layout, named: Named) -> LesionError:
    """Return the error for a file with no header. It quotes the row with the most known columns, or a usual width."""
    ranked = []
    for top in tops:
        widths = Counter(len(cells) for _, cells in top if len(cells) > 1)
        for line, cells in top:
            if not isinstance(cells[0], NotText) and any(cell.strip() for cell in cells):
                is_title = sum(map(bool, cells)) < 2
                lacking = len(layout.missing(implied(cells, named), named))
                ranked.append((lacking, is_title, -widths[len(cells)], line, cells))
    if not ranked:
        return LesionError(
            f"The file is empty. Give it a header row with {', '.join(layout.columns)}, and rows."
        )
    header = min(ranked)[-1]
    if any(header[MAX_COLUMNS:]):
        return too_large("columns")
    return MissingColumns(layout, list(dict.fromkeys(implied(header, named))), named)


def _from_text(text: str, layout: Layout, named: Named) -> Iterator[Record]:
    if re.match(r'\s*+(\{\s*+["}]|\[\s*+[\[{\]])', text):
        return records.from_json(text, layout, named)
    tops = []
    for delimiter in grids.DELIMITERS:
        tops.append(grids.top(grids.delimited(text, delimiter, padded=True)))
        if header := _header(tops[-1], layout, named):
            line, names = header
            if len(names) == 1:
                return grids.below(
                    grids.delimited(text, grids.NO_DELIMITER, padded=False), line, delimited=True
                )
            padded = grids.is_padded(text, line, delimiter, len(names))
            return grids.below(grids.delimited(text, delimiter, padded), line, delimited=True)
    if found := re.search(r'^[ \t]*(\[\s*)?\{\s*"', text[:10_000], re.MULTILINE):
        line = text.count("\n", 0, found.start()) + 1
        raise LesionError(
            f"The JSON begins at line {line}, and other text comes before it. Remove that text."
        )
    raise _no_header(tops, layout, named)


def _from_workbook(data: bytes, layout: Layout, named: Named) -> Iterator[Record]:
    sheets = list(grids.sheets(data))
    fitting = [(grid, header[0]) for grid in sheets if (header := _header(grids.top(grid), layout, named))]
    if len(fitting) > 1:
        raise LesionError(
            f"{len(fitting)} sheets hold {layout.name}. Put them in one sheet, or in a file each."
        )
    if not fitting:
        raise _no_header([grids.top(grid) for grid in sheets], layout, named)
    return grids.below(*fitting[0], delimited=False)


def _characters(cell: Raw) -> int:
    if isinstance(cell, Conversation):
        return sum(len(text) for _, text in cell.turns)
    return len(cell) if isinstance(cell, str) else sum(map(len, cell))


def within_limits(records: Iterable[Record]) -> Iterator[Record]:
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


def records_of(source: Any, layout: Layout, named: Named) -> list[Record]:
    """Return the records of a `File` or of a table in Python, with the objects in their cells opened."""
    if not isinstance(source, File):
        found = records.from_python(source, layout, named)
    elif source.format == "workbook":
        found = _from_workbook(source.data, layout, named)
    elif source.format == "parquet":
        found = records.from_parquet(source.data)
    else:
        found = _from_text(source.text, layout, named)
    nested = lru_cache(maxsize=256)(lambda names: nested_places(names, named))
    return [opened(row, places) if (places := nested(row[1])) else row for row in within_limits(found)]
