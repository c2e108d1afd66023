"""The one way in for the user's data, wherever it is: a file, a template, an upload or a table in Python.

A file goes through the steps of `load` once, in order: bytes, records, columns, shape, checks, and pairs.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.core.data.reading import files
from lesion.core.data.reading.checking import checked
from lesion.core.data.reading.columns import with_columns
from lesion.core.data.reading.decoding import MAX_ROWS
from lesion.core.data.reading.layouts import PAIRS, PROMPTS, WORDS, Layout, MissingColumns, column_key
from lesion.core.data.reading.partners import paired
from lesion.core.data.reading.prefills import with_prefills
from lesion.core.data.reading.rows import Rows
from lesion.core.data.reading.shapes import shaped
from lesion.core.data.reading.tables import records_of
from lesion.core.data.templates import slots
from lesion.core.errors import LesionError, keyword

#: A path, a file's bytes, a DataFrame, a list of dicts or a dict of columns.
Source = str | PathLike[str] | bytes | pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Any]


def named_columns(given: Iterable[str]) -> dict[str, str]:
    """Texts such as `answer=attribute` as the `columns` of `load`."""
    named = {}
    for text in given:
        column, equals, name = text.partition("=")
        column = column.strip().casefold().replace("-", "_").replace(" ", "_")
        if not equals or column in named:
            raise LesionError(
                f"{text!r} does not say which column is which. Write it as answer=NAME, once for each column."
            )
        named[column] = name.strip()
    return named


def _require(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise LesionError(f"The setting {keyword(name)} is {value!r:.80}. Give it {wanted}.")


def as_prompts(found: Rows) -> Rows:
    """Pairs as a task for the typo study, which has no use for their counterfactuals."""
    if any(not isinstance(row[2], str) for row in found.rows):
        raise LesionError(
            "The typo study scores one answer for each prompt. Give it texts, and no answer sets."
        )
    if found.chats:
        raise LesionError(
            "The typo study cannot give each prompt its own start of the reply. Take the prefill out of the template."
        )
    rows = tuple(dict.fromkeys((prompt, answer, "") for prompt, _, answer, _ in found.rows))
    kept = replace(
        found, rows=rows, lines=tuple(range(1, len(rows) + 1)), layout=PROMPTS, spans=(), extras=()
    )
    if len(rows) < len(found.rows):
        return kept.noted(
            f"Without their counterfactuals, the {len(found.rows):,} pairs are {len(rows):,} prompts."
        )
    return kept


def _with_roles(found: Rows) -> Rows:
    """Keep the halves of a file whose column `role` says which rows find the units and which test them."""
    name = next((name for name in found.header if column_key(name) == "role"), None)
    roles = [str(cells.get(name, "")).strip().casefold() for cells in found.extras] if name else []
    halves = {"identify", "evaluate"}
    if halves & set(roles) and (others := sorted(set(roles) - halves)):
        return found.noted(
            f"The column {name!r} does not divide the rows, because it holds {others[0]!r:.40}. To have it do so, "
            "write identify or evaluate in every row."
        )
    if set(roles) != halves:
        return found
    held_out = tuple(role == "evaluate" for role in roles)
    return replace(found, held_out=held_out).noted(
        f"The column {name!r} divides the rows: {sum(held_out):,} of {len(held_out):,} are marked evaluate, and "
        "those are the ones to hold out."
    )


def load(
    source: Source,
    layout: Layout = PAIRS,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    lists_as_text: bool = False,
    pair_rows: bool = False,
    samples: int | None = None,
    seed: int = 0,
    hold_out: bool = False,
    prefill: str | None = None,
) -> Rows:
    """Rows from a file, from a `.toml` template or from a table.

    `columns` says which column is which, as `{"answer": "attribute"}`. `encoding` replaces the guess.
    `lists_as_text` keeps an answer such as `['a', 'b']` as that text. `pair_rows` gives a row without a
    counterfactual another row's prompt. `samples` is how many rows to draw from a template. With
    `hold_out`, counterfactuals that Lesion draws stay within their own half of the rows. `prefill` is the
    start of the reply in a chat, in which `{name}` is a slot of the template or a column of the file.
    """
    _require("columns", columns, Mapping | None, 'a dict such as {"answer": "attribute"}')
    _require("encoding", encoding, str | None, 'a name such as "cp1251"')
    _require("lists_as_text", lists_as_text, bool, "True or False")
    _require("pair_rows", pair_rows, bool, "True or False")
    _require("samples", samples, int | None, "a whole number")
    _require("prefill", prefill, str | None, "a text")
    _require("data", source, PathLike | Iterable, "a path, a DataFrame or a list of dicts")
    named = dict(columns or {})
    layout.check(named)
    if prefill and not layout.answers:
        raise LesionError("Only pairs are read with a prefill. Leave it out.")
    if isinstance(source, str | PathLike):
        path = Path(source)
        source = files.read_bytes(path)
        if path.suffix.lower() == ".toml" and layout != WORDS:
            if named or pair_rows:
                raise LesionError(
                    "A template has no columns to name and no rows to pair. Leave that option out."
                )
            count = slots.DEFAULT_COUNT if samples is None else samples
            found = slots.expand(source, count, seed, encoding, hold_out, prefill)
            return as_prompts(found) if layout == PROMPTS else found
    if samples is not None:
        raise LesionError(
            "A number of samples is for templates, and a pairs file is used whole. Leave it out."
        )
    if pair_rows and "counterfactual" not in layout.columns:
        raise LesionError(
            f"A {layout.name} file needs no counterfactuals, so its rows are not paired. Leave that out."
        )
    lenient = layout.allowing("counterfactual") if pair_rows else layout
    file = files.opened(source, encoding) if isinstance(source, bytes) else None
    records = records_of(file or source, lenient, named)
    table = shaped(with_columns(records, lenient, named), lists_as_text)
    found = checked(table, lists_as_text)
    if file:
        found = files.with_encoding(found, file.text, file.encoding)
    if layout.answers:
        found = with_prefills(_with_roles(found), prefill)
    return replace(paired(found, seed, hold_out), layout=layout) if pair_rows else found


def load_for_typos(source: Source, *, columns: Mapping[str, str] | None = None, **options: Any) -> Rows:
    """Words with their definitions, or else any prompts with their answers. `Rows.layout` says which."""
    is_template = isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".toml"
    if is_template or (isinstance(columns, Mapping) and set(columns) & set(PROMPTS.columns)):
        return load(source, PROMPTS, columns=columns, **options)
    if isinstance(source, Iterator):  # it may be read twice
        source = list(islice(source, MAX_ROWS + 1))
    try:
        return load(source, WORDS, columns=columns, **options)
    except MissingColumns as no_words:
        has_prompts = PROMPTS.candidates("prompt", no_words.header)
        if columns or (no_words.columns and not has_prompts):
            raise
    return load(source, PROMPTS, **options)
