"""Reading plain texts: one on each line of a file, or a column of any table that Lesion reads."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.resources import files as packaged
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lesion.core.data import sources
from lesion.core.data.reading import decoding, files
from lesion.core.data.reading.decoding import MAX_BYTES, MAX_CHARACTERS, MAX_ROWS, too_large, too_long
from lesion.core.data.reading.layouts import TEXTS
from lesion.core.data.reading.rows import Rows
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
            return files.with_encoding(_from_lines(decoding.unfenced(text).split("\n")), text, encoding)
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


class NoClasses(LesionError):
    """One source was given for both sets, and it does not say which text is in which."""


class TwoSets(NamedTuple):
    first: tuple[str, ...]
    second: tuple[str, ...]
    labels: tuple[str, str]
    #: What was chosen or guessed in reading them.
    reading: tuple[str, ...]


#: The packaged pairs of sets, which are model-written.
EXAMPLES = {"glad": ("glad", "sad"), "french": ("french", "english")}


def example_set(name: str) -> NamedBytes:
    return NamedBytes(
        f"{name}.txt", packaged("lesion.core.data").joinpath("examples", f"{name}.txt").read_bytes()
    )


def _by_class(found: Rows, first_class: str | None, name: str) -> TwoSets:
    classes = list(dict.fromkeys(label for _, label in found.rows))
    if len(classes) != 2 or "" in classes:
        listed = ", ".join(repr(label) for label in classes[:6] if label) or "none"
        raise NoClasses(
            "One table must have a column class (or label) with one of two values in every row, and this has: "
            f"{listed}. Mend that column, or give a file for each set."
        )
    if first_class is not None and first_class not in classes:
        raise LesionError(f"The table has no class {first_class!r}. Choose {classes[0]!r} or {classes[1]!r}.")
    # A class that has the direction's name, or that says yes, is the one that it points to.
    meant = [label for label in classes if label.casefold() in (name.casefold(), "1", "1.0", "true", "yes")]
    first = first_class or (meant or classes)[0]
    (second,) = set(classes) - {first}
    texts = [tuple(text for text, label in found.rows if label == wanted) for wanted in (first, second)]
    note = f"The direction points from the class “{second}” to “{first}”. To turn it round, name the other (--toward)."
    return TwoSets(texts[0], texts[1], (first, second), (*found.notes, *[note] * (first_class is None)))


def read_two_sets(
    first: TextSource,
    second: TextSource | None,
    name: str,
    toward: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> TwoSets:
    """Read a source for each set, or one table with a column of classes, of which `toward` comes first."""
    one = read_texts(first, "The first set", columns, encoding)
    if second is None:
        return _by_class(one, None if toward is None else str(toward), name)
    if toward is not None:
        raise LesionError("With a file for each set, the direction points to the first. Leave out --toward.")
    other = read_texts(second, "The second set", columns, encoding)
    labels = Path(name_of(first)).stem, Path(name_of(second)).stem
    return TwoSets(
        tuple(text for text, _ in one.rows),
        tuple(text for text, _ in other.rows),
        labels if all(labels) and labels[0] != labels[1] else ("first set", "second set"),
        tuple(dict.fromkeys(one.notes + other.notes)),
    )
