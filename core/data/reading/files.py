"""Reading the user's files: telling their format, and finding the table in them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lesion.core.data.reading import decoding, records
from lesion.core.data.reading.cells import unguarded
from lesion.core.data.reading.decoding import MAX_BYTES, MAX_COLUMNS, Grid, NotText, too_large
from lesion.core.data.reading.layouts import PAIRS, PROMPTS, WORDS, Layout, MissingColumns
from lesion.core.data.reading.nested_cells import implied
from lesion.core.data.reading.records import Record
from lesion.core.data.reading.rows import Rows, checked
from lesion.core.errors import LesionError

__all__ = ["PAIRS", "PROMPTS", "WORDS", "Layout", "Rows", "parse", "read", "read_bytes", "with_encoding"]

_TITLE_ROWS = 50  # how far down the header may be
Named = Mapping[str, str]


def _top(grid: Iterable[tuple[int, list[str]]]) -> Grid:
    """The rows that could be the header."""
    rows = islice((row for row in grid if any(row[1])), _TITLE_ROWS)
    return [(line, cells[: MAX_COLUMNS + 1]) for line, cells in rows]


def _header(top: Grid, layout: Layout, named: Named) -> tuple[int, list[str]] | None:
    return next((row for row in top if not layout.missing(implied(row[1], named), named)), None)


def _no_header(tops: list[Grid], layout: Layout, named: Named) -> LesionError:
    """The likeliest header has the most known columns, and otherwise is the first of the most rows of a width."""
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


def _below(grid: Iterable[tuple[int, list[str]]], first: int, delimited: bool) -> Iterator[Record]:
    """The rows below the header, which is on line `first`."""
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


def _from_text(text: str, layout: Layout, named: Named) -> Iterator[Record]:
    if re.match(r'\s*+(\{\s*+["}]|\[\s*+[\[{\]])', text):
        return records.from_json(text, layout, named)
    tops = []
    for delimiter in ",;\t|":
        tops.append(_top(decoding.delimited(text, delimiter, padded=True)))
        if header := _header(tops[-1], layout, named):
            line, names = header
            if len(names) == 1:  # a file of one column has no delimiter, and need not quote one
                return _below(decoding.delimited(text, "\x1f", padded=False), line, delimited=True)
            # A header such as `a, b, c` shows that this file has a space after each delimiter.
            padded = text.split("\n", line)[line - 1].count(delimiter + " ") >= len(names) - 1
            return _below(decoding.delimited(text, delimiter, padded), line, delimited=True)
    if found := re.search(r'^[ \t]*(\[\s*)?\{\s*"', text[:10_000], re.MULTILINE):
        line = text.count("\n", 0, found.start()) + 1
        raise LesionError(
            f"The JSON begins at line {line}, and other text comes before it. Remove that text."
        )
    raise _no_header(tops, layout, named)


def _from_workbook(data: bytes, layout: Layout, named: Named) -> Iterator[Record]:
    grids = list(decoding.sheets(data))
    fitting = [(grid, header[0]) for grid in grids if (header := _header(_top(grid), layout, named))]
    if len(fitting) > 1:
        raise LesionError(
            f"{len(fitting)} sheets hold {layout.name}. Put them in one sheet, or in a file each."
        )
    if not fitting:
        raise _no_header([_top(grid) for grid in grids], layout, named)
    return _below(*fitting[0], delimited=False)


def with_encoding(found: Rows, text: str, encoding: str) -> Rows:
    """Name an encoding that is not Unicode, with a piece of the text by which to judge it."""
    odd = re.search(r"[^\x00-\x7f]", text)
    if not odd or encoding.casefold().startswith("utf"):
        return found
    before = re.split(r"\W", text[max(0, odd.start() - 12) : odd.start()])[-1]
    after = re.split(r'[\n\t,;"]', text[odd.start() : odd.start() + 24])[0]
    return replace(found, encoding=encoding).noted(
        f"The file is not Unicode, and was read as {encoding}, which gives {before + after!r}. If that is not "
        "what you typed, name the file's encoding.",
        "To read the file in another encoding: --encoding NAME.",
    )


def parse(
    data: bytes,
    layout: Layout,
    *,
    columns: Named | None = None,
    encoding: str | None = None,
    lists_as_text: bool = False,
) -> Rows:
    """Read CSV, TSV, JSON, JSON Lines, Parquet or xlsx, known by content and not by name."""
    named = columns or {}
    if len(data) > MAX_BYTES:
        raise too_large("bytes")
    if data.startswith(b"PK\x03\x04"):
        return checked(_from_workbook(data, layout, named), layout, named, lists_as_text)
    if data.startswith(b"PAR1\x15"):
        return checked(records.from_parquet(data), layout, named, lists_as_text)
    text, encoding = decoding.decode(data, encoding)
    if "\x00" in text:
        raise LesionError(
            f"The file is not text in {encoding}. Save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx."
        )
    rows = _from_text(decoding.unfenced(text), layout, named)
    return with_encoding(checked(rows, layout, named, lists_as_text), text, encoding)


def read_bytes(path: Path | str, limit: int = MAX_BYTES) -> bytes:
    """Return a file's bytes. A file over the limit is refused without being read to its end."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(limit + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise LesionError(f"Could not read {path}: {reason}. Check the path.") from error


def read(path: Path | str, layout: Layout) -> Rows:
    return parse(read_bytes(path), layout)
