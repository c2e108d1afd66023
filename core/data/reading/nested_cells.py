"""Objects and messages that were saved into the cells of a flat table, as pandas saves them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lesion.core.data.reading.cells import NotText
from lesion.core.data.reading.decoding import MAX_CHARACTERS
from lesion.core.data.reading.layouts import column_key, holds_messages
from lesion.core.data.reading.records import record
from lesion.core.data.reading.rows import Record

#: The columns that data sets of facts fill with objects, and fields that those are known to have.
_FIELDS = {"requested_rewrite": ("prompt", "target_true"), "target_true": (), "target_new": ()}


def implied(header: Sequence[str], named: Mapping[str, str]) -> list[str]:
    """Return a header, followed by the dotted names of the fields that objects in its cells can have."""
    given = {name.strip() for name in header}
    known = [f"{name}.{field}" for name in given & set(_FIELDS) for field in _FIELDS[name]]
    return [*header, *known, *(name for name in named.values() if name.partition(".")[0] in given)]


def nested_places(names: Sequence[str], named: Mapping[str, str]) -> list[int]:
    """The columns whose cells may spell an object or a list of messages. Any other text stays text."""
    roots = {
        *_FIELDS,
        *(name.partition(".")[0] for name in named.values() if "." in name and name not in names),
    }
    keys = set(map(column_key, roots))
    return [place for place, name in enumerate(names) if holds_messages(name) or column_key(name) in keys]


def _value(text: str) -> Any:
    """The object or the list of objects that a text spells, as JSON or as Python writes it; else `None`."""
    if len(text) > MAX_CHARACTERS or not re.match(r"""\s*(\[\s*)?\{\s*['"]""", text):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):  # of an escape that Python does not know
                return ast.literal_eval(text.strip().replace("}\n {", "}, {"))  # NumPy writes no commas
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return NotText("it begins as an object or a list of them, and is not one; mend it")


def opened(row: Record, places: Sequence[int]) -> Record:
    """The row, with what is spelt at these places read as it would be in a JSON file."""
    line, names, cells = row
    cells = [*cells[: len(names)], *[""] * (len(names) - len(cells))]
    for place in places:
        cell = cells[place]
        if isinstance(cell, str) and (value := _value(cell)) is not None:
            _, (_, *fields), (cells[place], *inner) = record(line, {names[place].strip(): value})
            names, cells = (*names, *fields), cells + inner
    return line, names, cells
