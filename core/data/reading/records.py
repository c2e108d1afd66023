"""Rows that name their own cells: JSON objects, Python dicts, and the rows of Parquet or a DataFrame."""

import io
import json
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.reading.cells import Float, NotText, Raw
from lesion.core.data.reading.conversations import conversation
from lesion.core.data.reading.decoding import MAX_CELLS, MAX_COLUMNS, MAX_UNPACKED, numbered_lines, too_large
from lesion.core.data.reading.documents import rows_of, unfolded
from lesion.core.data.reading.layouts import Layout
from lesion.core.data.reading.rows import Record
from lesion.core.errors import LesionError, first_line

_DEPTH = 5  # how far down the fields of nested objects are named
#: From any place outside a JSON string to the next mark outside one that a value follows, or to the end.
_NEXT_VALUE = re.compile(r'(?:[^",{\[]++|"(?:[^"\\]++|\\.)*+"?)*+.?', re.DOTALL)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value if isinstance(value, NotText) else str.__str__(value)
    if isinstance(value, Mapping | list | tuple | set | frozenset | np.ndarray):
        return NotText("it holds an object or a nested list; write a text, or name one of its fields")
    if value is None or pd.isna(value) is True:
        return ""
    if isinstance(value, float | np.floating):
        return Float(value)
    if isinstance(value, numbers.Integral | np.bool_):
        return str(value)
    return NotText(
        f"it is a {type(value).__name__}, and how it was typed is lost; give texts (read a file with "
        "dtype=str, or give its path)"
    )


def _json_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool) else _text(value)


def _cell(value: Any, from_json: bool = False) -> Raw:
    text = _json_text if from_json else _text
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, set | frozenset):
        return tuple(sorted(map(text, value)))
    if isinstance(value, list | tuple):
        return conversation(value) or tuple(map(text, value))
    return text(value)


def _fields(row: Iterable[tuple[Any, Any]], within: str = "") -> Iterator[tuple[str, Any]]:
    """An object's fields, and those of the objects in it under names such as `target.text`."""
    for key, value in row:
        yield f"{within}{key}", value
        if isinstance(value, Mapping) and within.count(".") < _DEPTH:
            yield from _fields(value.items(), f"{within}{key}.")


def _flat(number: int, items: Iterable[tuple[Any, Any]], from_json: bool = False) -> Record:
    fields = list(_fields(items))
    return number, tuple(name for name, _ in fields), [_cell(value, from_json) for _, value in fields]


def record(number: int, row: Any, from_json: bool = False) -> Record:
    if isinstance(row, NotText):
        return number, (), [row]
    if not isinstance(row, Mapping):
        return number, (), [NotText("it is not an object; write each row as {...}")]
    return _flat(number, row.items(), from_json)


def _numbered(rows: Iterable[Any], from_json: bool = False) -> Iterator[Record]:
    every = (row for given in rows for row in unfolded(given))
    return (record(number, row, from_json) for number, row in enumerate(every, start=1))


def from_frame(table: pd.DataFrame) -> Iterator[Record]:
    if len(table.columns) > MAX_COLUMNS:
        raise too_large("columns")
    names = list(table.columns)
    for number, values in enumerate(table.itertuples(index=False, name=None), start=1):
        yield _flat(number, zip(names, values, strict=True))


def from_python(table: Any, layout: Layout, named: Mapping[str, str]) -> Iterator[Record]:
    """Return the rows of a DataFrame, of any iterable of dicts, or of a dict of columns, numbered from 1."""
    if isinstance(table, pd.DataFrame):
        return from_frame(table)
    return _numbered(rows_of(table, layout, named) if isinstance(table, Mapping) else table)


def _parquet_rows(data: bytes) -> Iterator[dict[str, Any]]:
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


def from_parquet(data: bytes) -> Iterator[Record]:
    return _numbered(_parquet_rows(data))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        found[key] = NotText("its key is given twice; keep one") if key in found else value
    return found


_parse = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=str, strict=False, object_pairs_hook=_unique
).decode


def _has_too_many_values(text: str) -> bool:
    if sum(map(text.count, ",{[")) <= MAX_CELLS:
        return False
    return any(islice(_NEXT_VALUE.finditer(text), MAX_CELLS + 1, None))


def _json_lines(text: str) -> Iterator[tuple[int, Any]]:
    for number, line in numbered_lines(text):
        try:
            yield number, _parse(line)
        except (json.JSONDecodeError, RecursionError) as error:
            yield number, NotText(f"it is not JSON ({first_line(error)}); mend the line")


def parse_json(text: str) -> Any:
    """Return a JSON document, or for JSON Lines an iterator of each line's number and value.

    Numbers keep their spelling.
    """
    if _has_too_many_values(text):
        raise too_large("cells")
    try:
        return _parse(text)
    except RecursionError as error:
        raise LesionError("The JSON is nested too deeply. Write it as a list of flat objects.") from error
    except json.JSONDecodeError as error:
        if re.match(r'\s*+(\{.*+\n\s*+\{|["\[].*["\]]\s*\n\s*+["\[])', text):
            return _json_lines(text)
        raise LesionError(
            f"The JSON is broken at line {error.lineno}, column {error.colno}: {error.msg}. Mend it there."
        ) from error


def from_json(text: str, layout: Layout, named: Mapping[str, str]) -> Iterator[Record]:
    """Return the objects of a file, by their number (JSON) or their line (JSON Lines)."""
    if isinstance(document := parse_json(text), Iterator):
        return (record(line, row, from_json=True) for line, value in document for row in unfolded(value))
    return _numbered(rows_of(document, layout, named), from_json=True)
