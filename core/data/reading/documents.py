"""Finding the rows in nested data: a list under a key, an object of columns, a relation or a dictionary."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lesion.core.data.reading.conversations import conversation
from lesion.core.data.reading.layouts import PROMPTS, WORDS, Layout

_FEW_KEYS = 20  # an object with more is no single row of words, whatever its keys are
_TEMPLATES = ("prompt_templates", "prompt_templates_zs")


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_relation(row: Any) -> bool:
    return isinstance(row, Mapping) and _is_rows(row.get("samples")) and _TEMPLATES[0] in row


def unfolded(row: Any) -> Iterator[Any]:
    """The rows that one object stands for: a relation's samples, a case's several facts, or else itself.

    Each sample gets its relation's templates as the columns `prompt_templates.1` and so on.
    """
    if _is_relation(row):
        listed = {
            key: row[key] if isinstance(row[key], list) else [row[key]] for key in _TEMPLATES if key in row
        }
        templates = {f"{key}.{n}": text for key in listed for n, text in enumerate(listed[key], start=1)}
        yield from (templates | sample if isinstance(sample, dict) else sample for sample in row["samples"])
    elif isinstance(row, Mapping) and _is_rows(facts := row.get("requested_rewrite")):
        yield from ({**row, "requested_rewrite": fact} for fact in facts)  # type: ignore[union-attr]
    else:
        yield row


def _are_columns(values: Iterable[Any]) -> bool:
    lengths = {len(value) if isinstance(value, list | dict) else None for value in values}
    return len(lengths) == 1 and None not in lengths


def _is_dictionary(document: Mapping[Any, Any], named: Mapping[str, str]) -> bool:
    """Whether an object's keys are words, and not the names of columns."""
    keys, values = list(map(str, document)), list(document.values())
    if not keys or any(map(_is_rows, values)):
        return False
    if all(isinstance(value, dict) for value in values):
        return "definition" not in WORDS.missing(list(map(str, values[0])), named)
    if len(keys) > _FEW_KEYS:
        return True
    is_row = not WORDS.missing(keys, named) or not PROMPTS.missing(keys, {})
    return not is_row and not named and not (_are_columns(values) and len(values[0]) > 1)


def _entries(dictionary: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    """A row for each definition. An entry that is an object may name its word itself."""
    for word, entry in dictionary.items():
        if isinstance(entry, dict):
            yield (
                entry if WORDS.candidates("word", list(map(str, entry))) else {"dictionary key": word} | entry
            )
        else:
            for definition in entry if isinstance(entry, list) and entry else [entry]:
                yield {"dictionary key": word, "dictionary value": definition}


def rows_of(document: Any, layout: Layout, named: Mapping[str, str]) -> Iterable[Any]:
    """The rows of a document: itself, a dictionary's entries, a list under one key, or an object of columns."""
    if not isinstance(document, Mapping):
        return document if isinstance(document, list) else [document]
    if layout == WORDS and _is_dictionary(document, named):
        return _entries(document)
    # Messages, facts and a relation's samples are parts of one row.
    lists = [value for key, value in document.items() if _is_rows(value) and key != "requested_rewrite"]
    if _is_relation(document) or any(map(conversation, lists)):
        return [document]
    if len(lists) == 1:
        return lists[0]
    if _are_columns(document.values()):
        columns = [list(item.values()) if isinstance(item, dict) else item for item in document.values()]
        return (dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True))
    return [document]
