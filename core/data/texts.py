"""Reading plain texts: one on each line of a file, or a column of any table that Lesion reads."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lesion.core.data import decoding, files, sources
from lesion.core.data.decoding import MAX_BYTES, MAX_CHARACTERS, MAX_ROWS, too_large, too_long
from lesion.core.data.layouts import TEXTS
from lesion.core.data.rows import Rows
from lesion.core.errors import LesionError

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


class NamedBytes(NamedTuple):
    """A file that is already in memory, such as an upload."""

    name: str
    data: bytes


#: A file, a list of texts, or a table.
TextSource = sources.Source | NamedBytes | Iterable[str]


def name_of(source: TextSource) -> str:
    """Return a file's name without its folder, or "" for texts that come from no file."""
    return (
        source.name
        if isinstance(source, NamedBytes)
        else Path(source).name
        if isinstance(source, str | PathLike)
        else ""
    )


def _from_lines(lines: list[str]) -> Rows:
    kept = {number: line for number, line in enumerate(lines, start=1) if line.strip()}
    if not kept:
        raise LesionError("It has no texts. Write one text on each line.")
    if len(kept) > MAX_ROWS:
        raise too_large("rows")
    for number, line in kept.items():
        if len(line) > MAX_CHARACTERS:
            raise LesionError(f"Line {number} is {too_long(len(line))}.")
    return Rows(tuple((line, "") for line in kept.values()), tuple(kept), TEXTS)


def _read(source: Any, columns: Mapping[str, str] | None, encoding: str | None) -> Rows:
    if isinstance(source, str | PathLike):
        source = NamedBytes(name_of(source), files.read_bytes(Path(source)))
    if isinstance(source, NamedBytes):
        name, source = source
        if len(source) > MAX_BYTES:
            raise too_large("bytes")
        is_table = Path(name).suffix.lower() in _TABLES or source.startswith((b"PK\x03\x04", b"PAR1\x15"))
        if not is_table and not columns:
            text, encoding = decoding.decode(source, encoding)
            if "\x00" in text:
                raise LesionError(
                    f"It is not text in {encoding}. Save it as UTF-8, with one text on each line."
                )
            return files.with_encoding(_from_lines(text.split("\n")), text, encoding)
    elif isinstance(source, Iterable) and not isinstance(source, bytes | pd.DataFrame | Mapping):
        source = list(source)
        if all(isinstance(item, str) for item in source):
            return _from_lines(source)
    return sources.load(source, TEXTS, columns=columns, encoding=encoding)


def read_texts(
    source: TextSource, what: str, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> Rows:
    """Return rows of a text and its class, which may be empty. `what` names the texts in an error.

    A file is a table if its name ends as a table's does, since a line of prose may hold commas. Space around a text
    is dropped.
    """
    try:
        found = _read(source, columns, encoding)
    except LesionError as error:
        raise LesionError(f"{name_of(source) or what} cannot be used. {error}") from error
    return replace(found, rows=tuple((text.strip(), label.strip()) for text, label in found.rows))
