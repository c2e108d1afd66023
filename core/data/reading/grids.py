"""The cells of delimited text and of workbooks, before it is known which row is the header."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lesion.core.data.reading.cells import NotText, unguarded
from lesion.core.data.reading.decoding import (
    MAX_CELLS,
    MAX_CHARACTERS,
    MAX_COLUMNS,
    MAX_ROWS,
    MAX_UNPACKED,
    too_large,
)
from lesion.core.data.reading.rows import Record
from lesion.core.errors import LesionError, first_line

#: Rows, each with its number in the file and its cells. A cell that is not text is a `NotText`.
Grid = list[tuple[int, list[str]]]

DELIMITERS = ",;\t|"
#: A character that no text holds. A file of one column has no delimiter, and need not quote one.
NO_DELIMITER = "\x1f"
_TITLE_ROWS = 50  # how far down the header may be


def delimited(text: str, delimiter: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Rows by the line on which they start. With `padded`, spaces after a delimiter are not part of a cell."""
    last, counted = "", 0

    def lines() -> Iterator[str]:
        nonlocal last
        for found in re.finditer(r".*\n|.+", text):
            last = found[0]
            if last.count(delimiter) > MAX_CELLS:  # before the row is built
                raise too_large("cells")
            yield last

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field larger" in str(error):
                cells = [NotText(f"a cell is over {MAX_CHARACTERS:,} characters long; shorten it")]
            elif delimiter == "\t" and reader.line_num == line:
                cells = last.removesuffix("\n").split("\t")  # many programs write tabs with no quoting at all
            else:
                cells = [
                    NotText('a quotation mark is not closed; quote the whole cell, and write " in it as ""')
                ]
        counted += len(cells) or 1
        if counted > MAX_CELLS:
            raise too_large("cells")
        yield line, cells


def _shown(cell: Any) -> str:
    """A spreadsheet cell as its author sees it."""
    value, form = cell.value, cell.number_format or "General"
    if value is None or cell.data_type == "s":
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if cell.data_type == "n" and form in ("General", "@"):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if cell.data_type == "n" and (zeros := re.fullmatch(r"0+(?:\.(0+))?", form)):
        return f"{value:0{len(form)}.{len(zeros[1] or '')}f}"
    return NotText(
        f"the spreadsheet turned it into a date, an error or a formatted number ({value}); format it "
        "as text and type it again"
    )


def sheets(data: bytes) -> Iterator[Grid]:
    from openpyxl import load_workbook

    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_UNPACKED:
            raise too_large("bytes when unpacked")
        for sheet in load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers state a wrong size, which would cut rows off
            grid: Grid = []
            for number, row in enumerate(sheet.iter_rows(), start=1):
                if len(row) > MAX_COLUMNS or len(grid) > MAX_ROWS + 100 or number > 2**20:
                    raise too_large("rows or columns")
                grid += (
                    [(number, [_shown(cell) for cell in row])]
                    if any(c.value is not None for c in row)
                    else []
                )
            yield grid
    except LesionError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged workbook
        raise LesionError(
            f"The workbook cannot be read ({first_line(error)}). Save it again as xlsx or CSV."
        ) from error


def top(grid: Iterable[tuple[int, list[str]]]) -> Grid:
    """Return the rows that could be the header."""
    rows = islice((row for row in grid if any(row[1])), _TITLE_ROWS)
    return [(line, cells[: MAX_COLUMNS + 1]) for line, cells in rows]


def below(grid: Iterable[tuple[int, list[str]]], first: int, delimited: bool) -> Iterator[Record]:
    """Yield the rows below the header, which is on line `first`."""
    header: tuple[str, ...] = ()
    for line, cells in grid:
        if line == first:
            header = tuple(cells)
        if line <= first or tuple(cells) == header or not any(cell.strip() for cell in cells):
            continue
        if delimited and isinstance(cells[0], NotText):
            yield line, (), [cells[0]]
        elif delimited and any(cell.strip() for cell in cells[len(header) :]):
            yield (
                line,
                (),
                [NotText("it has more cells than the header; quote any cell that holds the delimiter")],
            )
        else:
            yield line, header, [unguarded(cell) if delimited else cell for cell in cells]


def is_padded(text: str, line: int, delimiter: str, cells: int) -> bool:
    """Return whether a line, such as the header `a, b, c`, has a space after each delimiter between its cells."""
    (found,) = islice(re.finditer(r"^.*", text, re.MULTILINE), line - 1, line)
    return re.sub(r'"[^"]*"', '""', found[0]).count(delimiter + " ") >= cells - 1
