"""The third step of reading: which of each record's cells is which of the layout's columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import zip_longest

from lesion.core.data.reading.cells import Float, NotText, Raw
from lesion.core.data.reading.conversations import Conversation
from lesion.core.data.reading.layouts import Layout, MissingColumns, holds_ids, holds_messages
from lesion.core.data.reading.rows import Record, Rows
from lesion.core.errors import keyword

#: One row's cells, under the layout's names for their columns.
Cells = dict[str, Raw]


@dataclass(frozen=True)
class Unchecked:
    """A table whose columns are known, and whose cells are not checked yet."""

    #: All that is known of the table but its `rows`, which are empty.
    about: Rows
    cells: Sequence[Cells]
    #: For each column, the file's name for it in each row, or "" where the row lacks it.
    names: Mapping[str, Sequence[str]]
    #: The records that could not be read: each one's line, and a sentence.
    problems: Sequence[tuple[int, str]]

    def taken(self, column: str) -> list[str]:
        """Return the file's different names for a column."""
        return [name for name in dict.fromkeys(self.names[column]) if name]

    def has_ids(self, column: str) -> bool:
        return column in self.about.layout.answers and any(map(holds_ids, self.taken(column)))


def _other_cells(
    names: Sequence[str], cells: Sequence[Raw], found: Mapping[str, list[int]]
) -> dict[str, Raw]:
    """Return the named cells that no column of the layout took, but for those that are not text."""
    taken = {place for places in found.values() for place in places}
    return {
        name.strip(): str.__str__(cell) if isinstance(cell, str) else cell
        for place, (name, cell) in enumerate(zip_longest(names, cells[: len(names)], fillvalue=""))
        if place not in taken and name.strip() and not isinstance(cell, NotText)
    }


def _cell(record: Record, column: str, places: Sequence[int]) -> Raw:
    _, names, cells = record
    if len(places) > 1:
        tied = " and ".join(repr(names[place]) for place in places)
        return NotText(f"the columns {tied} could each be {column}; keep one, or say which it is")
    return cells[places[0]] if places and places[0] < len(cells) else ""


def _cells(
    record: Record, found: dict[str, list[int]], named: Mapping[str, str]
) -> tuple[Cells, dict[str, list[int]]]:
    """Return a record's cells, and their places. A chat that has its reply is both the prompt and the answer."""
    cells = {column: _cell(record, column, places) for column, places in found.items()}
    if "prompt" not in found or "answer" in named:
        return cells, found
    prompt, places = cells["prompt"], found["prompt"]
    if isinstance(prompt, Conversation) and prompt.is_answered and holds_messages(record[1][places[0]]):
        return cells | {"answer": prompt}, found | {"answer": places}
    if found["answer"] == places and prompt and not isinstance(prompt, NotText):
        cells["prompt"] = NotText("it is no list of messages, each with a role and a content; mend it")
    return cells, found


def _notes(table: Unchecked) -> Iterator[tuple[str, str | None]]:
    """Yield what was chosen, each with a hint on how to choose otherwise."""
    layout, header, columns = table.about.layout, table.about.header, table.about.columns
    choices = []
    for column in layout.columns:
        taken = table.taken(column)
        others = [
            header[n] for rank in layout.candidates(column, header) for n in rank if header[n] not in taken
        ]
        if others or any(name.casefold() != column for name in taken):
            source = " or ".join(map(repr, taken[:5])) or "no column"
            passed = f" (not {' or '.join(map(repr, others[:5]))})" if others else ""
            choices.append(f"{column.replace('_', ' ')} from {source}{passed}")
    if choices:
        hint = (
            f"To take another column: {keyword('columns', {'answer': 'NAME'})}." if layout.answers else None
        )
        yield f"The columns were read as: {', '.join(choices)}.", hint
    if ids := list(filter(table.has_ids, layout.answers)):
        yield (
            f"The answers in {' and '.join(repr(columns[column]) for column in ids)} are token ids, which "
            "belong to one tokenizer: check that they decode to the answers that you meant.",
            None,
        )
    for column in layout.columns:
        first = next((row[column] for row in table.cells if isinstance(row[column], Float)), None)
        if first and column not in ids:
            yield (
                f"{columns[column]!r} holds floats, which are read as Python writes them, such as {first}. Give "
                "texts to keep another spelling.",
                None,
            )
    templates = [name for name in header if name.startswith("prompt_templates.")]
    if columns.get("prompt") == "prompt_templates.1" and len(templates) > 1:
        yield (
            "A relation's first template is the one that is used.",
            f"To take another template: {keyword('columns', {'prompt': templates[-1]})}.",
        )


def with_columns(records: Sequence[Record], layout: Layout, named: Mapping[str, str]) -> Unchecked:
    """Find the layout's columns. Each record may spell its names in its own way, so each is matched by itself."""
    headers = list(dict.fromkeys(names for _, names, _ in records if names))
    if headers and all(layout.missing(names, named) for names in headers):
        raise MissingColumns(layout, min(headers, key=lambda names: len(layout.missing(names, named))), named)
    find = lru_cache(maxsize=256)(lambda names: layout.find(names, named))
    lines, rows, extras, problems = [], [], [], []
    spelt: dict[str, list[str]] = {column: [] for column in layout.columns}
    for record in records:
        line, names, cells = record
        if not names:
            problems += [(line, f"row {line}: {cell}") for cell in cells]
        elif any(cell != "" for cell in cells):
            row, found = _cells(record, find(names), named)
            lines.append(line)
            rows.append(row)
            extras.append(_other_cells(names, cells, found))
            for column, places in found.items():
                spelt[column].append(names[places[0]].strip() if places else "")
    about = Rows(
        (),
        tuple(lines),
        layout,
        header=tuple(dict.fromkeys(name.strip() for names in headers for name in names if name.strip())),
        columns={column: next(filter(None, names)) for column, names in spelt.items() if any(names)},
        extras=tuple(extras),
    )
    table = Unchecked(about, rows, spelt, problems)
    for note, hint in _notes(table):
        about = about.noted(note, hint)
    return replace(table, about=about)
