"""From the bytes of a delimited file, a workbook or a Parquet file to its rows."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import chardet

from lesion.core.errors import LesionError, first_line

MAX_BYTES = 100_000_000
MAX_UNPACKED = 3 * MAX_BYTES
MAX_ROWS = 200_000
MAX_COLUMNS = 1000
MAX_CELLS = 5_000_000
MAX_CHARACTERS = 131_072  # in one text, which is also the most that Python's csv module reads

#: The encodings that a file may be guessed to have, with a label for each. A longer list guesses worse.
ENCODINGS = {
    "utf-8": "UTF-8",
    "utf-16": "UTF-16",
    "cp1252": "Windows-1252 (Western European)",
    "cp1250": "Windows-1250 (Central European)",
    "cp1251": "Windows-1251 (Cyrillic)",
    "cp1253": "Windows-1253 (Greek)",
    "mac-roman": "MacRoman",
    "gb18030": "GB 18030 and GBK (Chinese)",
    "cp932": "Shift JIS (Japanese)",
    "cp949": "Windows-949 (Korean)",
}
_GUESSED = (*ENCODINGS, "ascii", "utf-8-sig", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")

#: A row's number in its file, and its cells. A cell that is not text is a `NotText`.
Grid = list[tuple[int, list[str]]]


class NotText(str):
    """A cell that cannot be read as what was typed. Its value says why."""


def too_large(what: str) -> LesionError:
    return LesionError(
        f"The file has too many {what}. The limits are {MAX_BYTES // 10**6} MB, {MAX_ROWS:,} rows, "
        f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells: cut it into smaller files."
    )


def too_long(length: int) -> str:
    return f"{length:,} characters long, and a text may have at most {MAX_CHARACTERS:,}; shorten it"


def _guess(data: bytes) -> str | None:
    if chardet.__version__ >= "7":
        return chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_GUESSED)["encoding"]
    # Colab has chardet 5, which takes UTF-8 with few accents for Latin-1.
    is_utf8 = b"\0" not in data and data.decode(errors="ignore").encode() == data
    return "utf-8-sig" if is_utf8 else chardet.detect(data)["encoding"]


def decode(data: bytes, encoding: str | None = None) -> tuple[str, str]:
    """A file's text, with `\\n` for every line ending, and its encoding: the one given, or chardet's guess."""
    encoding = encoding or _guess(data)
    if not encoding:
        raise LesionError(
            "The file is not text, or is dense with control characters. Save it as CSV, TSV, JSON, JSON Lines, "
            "Parquet or xlsx; or, if it is one of those, name its encoding."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LesionError(
            f"Line {line} is not {encoding} text. Save the file as UTF-8, or name the encoding that it has."
        ) from error
    except (LookupError, ValueError, TypeError) as error:
        raise LesionError(
            f"There is no text encoding {encoding!r}. Name one such as {', '.join(ENCODINGS)}."
        ) from error
    return re.sub(r"\r\r?\n|\r", "\n", text.removeprefix("\ufeff")).rstrip("\x1a"), encoding


def unfenced(text: str) -> str:
    """Return a file's text without a Markdown code fence around the whole of it. Lines keep their numbers."""
    if not (opening := re.match(r"(\s*+)```\w*+ *\n", text)):
        return text
    body, _, last = text.rstrip().rpartition("\n")
    return f"{opening[1]}\n{body[opening.end() :]}" if last.strip() == "```" else text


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


def parquet_rows(data: bytes) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(io.BytesIO(data))
        groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
        if sum(group.total_byte_size for group in groups) > MAX_UNPACKED:
            raise too_large("bytes when unpacked")
        if sum(group.column(n).num_values for group in groups for n in range(group.num_columns)) > MAX_CELLS:
            raise too_large("cells")
        # Rows can share one stored text, so only a few are unpacked at a time.
        for batch in file.iter_batches(batch_size=8, use_threads=False):
            yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise LesionError(
            f"The Parquet file cannot be read ({first_line(error)}). Save or download it again."
        ) from error
