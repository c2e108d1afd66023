"""Rows that name their own cells: JSON objects, Python dicts and the rows of a DataFrame."""

import json
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.decoding import MAX_CELLS, MAX_COLUMNS, NotText, too_large
from lesion.core.errors import LesionError, first_line

#: A cell before it is checked: a text, or a list of them.
Raw = str | tuple[str, ...]
#: A row's number, the names of its cells, and the cells. One that cannot be read has no names, and says why.
Record = tuple[int, tuple[str, ...], list[Raw]]

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Float(str):
    """A number that Python holds as a float, so that its spelling is lost."""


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
    return tuple(map(text, value)) if isinstance(value, list | tuple) else text(value)


def _fields(row: Mapping[Any, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """An object's fields, and those of the objects in it under names such as `target.text`."""
    for key, value in row.items():
        yield f"{within}{key}", value
        if isinstance(value, Mapping) and within.count(".") < 2:
            yield from _fields(value, f"{within}{key}.")


def _record(number: int, row: Any, from_json: bool = False) -> Record:
    if not isinstance(row, Mapping):
        return number, (), [NotText("it is not an object; write each row as {...}")]
    fields = list(_fields(row))
    return number, tuple(name for name, _ in fields), [_cell(value, from_json) for _, value in fields]


def _rows_of(value: Any) -> Iterable[Any]:
    """The rows of a document: itself, a list under one key, or an object of columns."""
    if not isinstance(value, Mapping):
        return value if isinstance(value, list) else [value]
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) == 1:
        return lists[0]
    columns = [list(item.values()) if isinstance(item, dict) else item for item in value.values()]
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return (dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True))
    return [value]


def from_python(table: Any) -> Iterator[Record]:
    """The rows of a DataFrame, of any iterable of dicts, or of a dict of columns, numbered from 1."""
    if isinstance(table, pd.DataFrame):
        if len(table.columns) > MAX_COLUMNS:
            raise too_large("columns")
        names = tuple(map(str, table.columns))
        for number, values in enumerate(table.itertuples(index=False, name=None), start=1):
            yield number, names, list(map(_cell, values))
    else:
        for number, row in enumerate(_rows_of(table) if isinstance(table, Mapping) else table, start=1):
            yield _record(number, row)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        found[key] = NotText("its key is given twice; keep one") if key in found else value
    return found


_parse = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=str, strict=False, object_pairs_hook=_unique
).decode


def _values(text: str) -> int:
    return sum(map(text.count, ",{["))


def _from_lines(text: str) -> Iterator[Record]:
    number, seen = 1, 0
    for line in re.finditer(r"\S.*", text):
        number += text.count("\n", seen, line.start())
        seen = line.start()
        try:
            yield _record(number, _parse(line[0]), from_json=True)
        except (json.JSONDecodeError, RecursionError) as error:
            yield number, (), [NotText(f"it is not JSON ({first_line(error)}); mend the line")]


def from_json(text: str) -> Iterator[Record]:
    """Objects by their number (JSON) or line (JSON Lines). Numbers keep their spelling."""
    if _values(text) > MAX_CELLS and _values(_JSON_STRING.sub("", text)) > MAX_CELLS:
        raise too_large("cells")
    try:
        rows = _rows_of(_parse(text))
    except RecursionError as error:
        raise LesionError("The JSON is nested too deeply. Write it as a list of flat objects.") from error
    except json.JSONDecodeError as error:
        if re.match(r"\s*+\{.*+\n\s*+\{", text):
            return _from_lines(text)
        raise LesionError(
            f"The JSON is broken at line {error.lineno}, column {error.colno}: {error.msg}. Mend it there."
        ) from error
    return (_record(number, row, from_json=True) for number, row in enumerate(rows, start=1))
