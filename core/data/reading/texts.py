"""Reading texts: one set for a unit's card, or the two sets of a direction."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files as packaged
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lesion.core.data.reading import files
from lesion.core.data.reading.cells import Raw, has_hidden
from lesion.core.data.reading.checking import fault_of
from lesion.core.data.reading.conversations import Conversation
from lesion.core.data.reading.text_columns import (
    ROLES,
    NoClasses,
    Roles,
    UnclearColumns,
    class_counts,
    class_key,
    quoted,
    roles_of,
)
from lesion.core.data.reading.text_tables import TextTable, text_table
from lesion.core.errors import LesionError, keyword, listed

#: A chat's messages, each as a role and its content.
Turns = tuple[tuple[str, str], ...]
#: With fewer different questions than this, the split cannot keep each question in one part.
_FEWEST_QUESTIONS = 6


class NamedBytes(NamedTuple):
    """A file that is already in memory, such as an upload."""

    name: str
    data: bytes


#: A file, a list of texts, or a table.
TextSource = str | PathLike[str] | bytes | NamedBytes | pd.DataFrame | Iterable[Any]


class Text(NamedTuple):
    text: str
    #: The turns before it in a chat. If the last is the user's, the text is the reply to that message.
    before: Turns = ()

    @property
    def message(self) -> str | None:
        """The user's message to which this text is the reply, if it is one."""
        return self.before[-1][1] if self.before and self.before[-1][0] == "user" else None


class Texts(NamedTuple):
    rows: tuple[Text, ...]
    #: What was chosen or guessed in reading them.
    notes: tuple[str, ...]


class TwoSets(NamedTuple):
    """Its fields are those of the same names in `DirectionSettings`."""

    first: tuple[str, ...]
    second: tuple[str, ...]
    labels: tuple[str, str]
    reading: tuple[str, ...]
    before: tuple[tuple[Turns, ...], ...]
    groups: tuple[tuple[int, ...], ...]


class ColumnChoices(NamedTuple):
    """What a picker offers for a source: one of `columns`, or none, for each of `roles`."""

    columns: tuple[str, ...]
    #: Each role that the argument `columns` takes, with words for it.
    roles: Mapping[str, str]
    #: The column of each role that is in use, or that Lesion proposes if the table is unclear.
    chosen: Roles


#: The packaged pairs of sets, which are model-written.
EXAMPLES = {"glad": ("glad", "sad"), "french": ("french", "english"), "formal": ("formal", "casual")}


def example_set(name: str) -> NamedBytes:
    return NamedBytes(
        f"{name}.txt", packaged("lesion.core.data").joinpath("examples", f"{name}.txt").read_bytes()
    )


def name_of(source: TextSource) -> str:
    """Return a file's name without its folder, or "" for texts that come from no file."""
    if isinstance(source, NamedBytes):
        return source.name
    return Path(source).name if isinstance(source, str | PathLike) else ""


@contextmanager
def _naming(source: TextSource, what: str) -> Iterator[None]:
    """Begin an error with the name of the source's file, or else with `what`."""
    try:
        yield
    except NoClasses:
        raise
    except LesionError as error:
        error.args = (f"{name_of(source) or what} cannot be used. {error}",)
        raise


def _table(source: TextSource, columns: Mapping[str, str] | None, encoding: str | None) -> TextTable:
    if not isinstance(source, PathLike | Iterable):
        raise LesionError("It is no file, list of texts or table. Give one of those.")
    if not isinstance(columns, Mapping | None):
        raise LesionError(f"Name its columns in a dict, as in {keyword('columns', {'text': 'NAME'})}.")
    data: Any = source.data if isinstance(source, NamedBytes) else source
    if isinstance(data, str | PathLike):
        data = files.read_bytes(Path(data))
    named = [name for name in (columns or {}).values() if name and isinstance(name, str)]
    table = text_table(
        files.opened(data, encoding) if isinstance(data, bytes) else data, name_of(source), named
    )
    if not table.lines:
        raise LesionError("It has no texts. Write one text on each line.")
    return table


def _turns(cell: Raw) -> Turns:
    if isinstance(cell, Conversation):
        return cell.turns
    return (("user", str(cell).strip()),) if cell else ()


def _single(table: TextTable, name: str, is_answer: bool, notes: list[str]) -> list[Raw]:
    """Return a column's cells, checked, with the first text of each that lists several."""
    cells = table.columns[name]
    if is_answer and sum(type(cell) is str and "; " in cell for cell in cells) > len(cells) / 2:
        cells = [tuple(cell.split("; ")) if type(cell) is str and cell else cell for cell in cells]
    if several := sum(isinstance(cell, tuple) and len(cell) > 1 for cell in cells):
        notes.append(
            f"In {several:,} of {len(cells):,} rows “{name}” lists several texts, and only the first was taken."
        )
    firsts = [cell if isinstance(cell, str) else next(iter(cell), "") for cell in cells]
    faults = (
        (line, fault_of(cell))
        for line, cell in zip(table.lines, firsts, strict=True)
        if not isinstance(cell, Conversation)
    )
    if problems := [f"row {line}, column {name}: {fault}" for line, fault in faults if fault]:
        raise LesionError(listed("Some texts cannot be read.", problems))
    return list(firsts)


def _texts(table: TextTable, roles: Roles, role: str, notes: list[str]) -> dict[int, Text]:
    """Return the texts of a role's column, by the place of their row. A row that has none is left out and counted."""
    name, is_answer = roles[role], "prompt" in roles
    questions = _single(table, roles["prompt"], False, notes) if is_answer else [""] * len(table.lines)
    found = {}
    for row, (cell, question) in enumerate(
        zip(_single(table, name, is_answer, notes), questions, strict=True)
    ):
        text, before = cell, _turns(question)
        if isinstance(cell, Conversation):
            text, own = cell.turns[-1][1], cell.turns[:-1]
            before = own if any(who == "user" for who, _ in cell.turns) else before + own
        if str(text).strip() and (before or not is_answer):
            found[row] = Text(str(text).strip() if before else str(text), before)
    if hidden := [row for row, text in found.items() if has_hidden(text.text + (text.message or ""))]:
        notes.append(
            "Texts with a no-break space, a zero-width space or a control character were kept as they are: "
            f"{len(hidden):,}. The first is in row {table.lines[hidden[0]]}."
        )
    # Of two lists of plain texts, one may just be the shorter.
    rows = len(table.lines) if is_answer or role == "text" else max(found, default=-1) + 1
    if empty := rows - len(found):
        lacking = quoted([name]) + (f" or in {quoted([roles['prompt']])}" if is_answer else "")
        notes.append(f"Rows with no text in {lacking} were left out: {empty:,} of {len(table.lines):,}.")
    return found


def _notes(table: TextTable, roles: Roles) -> list[str]:
    """Return the table's notes, and which column was taken for what, unless each has its role's name."""
    if all(name.casefold().replace("label", "class") == role for role, name in roles.items()):
        return list(table.notes)
    taken = ", ".join(f"“{name}” for {ROLES[role]}" for role, name in roles.items())
    return [*table.notes, f"These columns were read: {taken}."]


def _one_set(table: TextTable, roles: Roles) -> Texts:
    notes = _notes(table, roles)
    found = _texts(table, roles, "text", notes)
    if not found:
        raise LesionError(
            f"It has no texts in the column “{roles['text']}”. Fill that in, or choose another."
        )
    return Texts(tuple(found.values()), tuple(notes))


def read_texts(
    source: TextSource, what: str, encoding: str | None = None, columns: Mapping[str, str] | None = None
) -> Texts:
    """Return the texts of a source, from its wordiest column if several have texts. `what` names them in an error."""
    with _naming(source, what):
        table = _table(source, columns, encoding)
        try:
            return _one_set(table, roles_of(table, columns or {}, both_sets=False))
        except UnclearColumns as error:
            return _one_set(table, error.likely)


def column_choices(
    source: TextSource, both_sets: bool, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> ColumnChoices:
    """Return the choices for the argument `columns` of `read_two_sets`. `both_sets` is false if it has a `second`."""
    with _naming(source, "The texts"):
        table = _table(source, columns, encoding)
    try:
        chosen = roles_of(table, columns or {}, both_sets)
    except UnclearColumns as error:
        chosen = error.likely
    except LesionError:  # `read_two_sets` says why
        chosen = {role: name for role, name in (columns or {}).items() if name in table.columns}
    roles = ROLES if both_sets else {role: ROLES[role] for role in ("text", "prompt")}
    return ColumnChoices(tuple(table.columns), roles, chosen)


def _by_class(table: TextTable, roles: Roles, notes: list[str]) -> dict[str, dict[int, Text]]:
    """Return each class's texts, under the class's first spelling."""
    texts, cells = _texts(table, roles, "text", notes), table.columns[roles["class"]]
    classes = class_counts([cells[row] for row in texts])
    spelt: dict[str, str] = {}
    sets: dict[str, dict[int, Text]] = {}
    bare = []
    for row, text in texts.items():
        if (key := class_key(cells[row])) in classes:
            sets.setdefault(spelt.setdefault(key, str(cells[row]).strip()), {})[row] = text
        else:
            bare.append(table.lines[row])
    if len(sets) != 2:
        found = f": {quoted(list(sets))}" if sets else ""
        if len(sets) > 2:
            rarest = min(sets, key=lambda label: len(sets[label]))
            found += f". The rarest is “{rarest:.40}”, first in row {table.lines[min(sets[rarest])]}"
        raise NoClasses(
            f"A direction needs two classes, and the column “{roles['class']}” has {len(sets):,}{found}. Keep the "
            "rows of two classes, or give a file for each set."
        )
    if bare:
        notes.append(
            f"Rows with no class were left out: {len(bare):,} of {len(table.lines):,}. The first is row {bare[0]}."
        )
    return sets


def _groups(sets: Sequence[Mapping[int, Text]]) -> tuple[tuple[int, ...], ...]:
    """Number the texts that belong together: those of one row, and those that answer one question."""
    questions = {text.before for some in sets for text in some.values()}
    by_question = len(questions) >= _FEWEST_QUESTIONS
    numbers: dict[Any, int] = {}
    groups = tuple(
        tuple(
            numbers.setdefault(text.before if by_question and text.before else row, len(numbers))
            for row, text in some.items()
        )
        for some in sets
    )
    return groups if len(numbers) < sum(map(len, sets)) else ()


def _two_sets(sets: Sequence[Mapping[int, Text]], labels: Sequence[str], notes: Sequence[str]) -> TwoSets:
    if both := set(sets[0].values()) & set(sets[1].values()):
        example = min(both).text
        sets = [{row: text for row, text in some.items() if text not in both} for some in sets]
        if not all(sets):
            raise LesionError("Every text of one set is in the other too. Give two sets that differ.")
        notes = [
            *notes,
            f"Texts that are in both sets were left out: {len(both):,}, such as {example!r:.80}.",
        ]
    first, second = (tuple(text.text for text in some.values()) for some in sets)
    before = tuple(tuple(text.before for text in some.values()) for some in sets)
    reading = tuple(dict.fromkeys(notes))
    return TwoSets(
        first, second, (labels[0], labels[1]), reading, before if any(map(any, before)) else (), _groups(sets)
    )


def _from_one(table: TextTable, columns: Mapping[str, str], name: str, toward: str | None) -> TwoSets:
    roles = roles_of(table, columns, both_sets=True)
    notes: list[str] = []
    if "class" in roles:
        sets = _by_class(table, roles, notes)
    else:
        sets = {roles[role]: _texts(table, roles, role, notes) for role in ("first", "second")}
    labels = list(sets)
    if toward is not None and class_key(toward) not in map(class_key, labels):
        raise LesionError(f"It has no set “{toward}” to point to. Choose “{labels[0]}” or “{labels[1]}”.")
    # A set that has the direction's name, or a class that says yes, is the one that it points to.
    meant = {class_key(toward)} if toward is not None else {name.casefold(), "1", "true", "yes"}
    if toward is not None or not columns.get("first"):
        labels.sort(key=lambda label: class_key(label) not in meant)
    if "first" in roles:
        roles |= {"first": labels[0], "second": labels[1]}
    if toward is None:
        notes.append(
            f"The direction points from “{labels[1]}” to “{labels[0]}”. To turn it round, use "
            f"{keyword('toward', labels[1])}."
        )
    return _two_sets([sets[label] for label in labels], labels, _notes(table, roles) + notes)


def read_two_sets(
    first: TextSource,
    second: TextSource | None,
    name: str,
    toward: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> TwoSets:
    """Read a source for each set, or one table that holds both.

    `name` is the direction's. `toward` is the class or the column that has the behaviour. `columns` names the table's
    columns by their `ROLES`, as in `{"first": "chosen", "second": "rejected"}`.
    """
    if second is None:
        with _naming(first, "The first set"):
            table = _table(first, columns, encoding)
            return _from_one(table, columns or {}, name, None if toward is None else str(toward))
    if toward is not None:
        raise LesionError(
            f"With a file for each set, the direction points to the first. Leave out {keyword('toward')}."
        )
    found = []
    for source, what in ((first, "The first set"), (second, "The second set")):
        with _naming(source, what):
            table = _table(source, columns, encoding)
            found.append(_one_set(table, roles_of(table, columns or {}, both_sets=False)))
    one, other = found
    labels = Path(name_of(first)).stem, Path(name_of(second)).stem
    return _two_sets(
        [dict(enumerate(one.rows)), dict(enumerate(other.rows, start=len(one.rows)))],
        labels if all(labels) and labels[0] != labels[1] else ("first set", "second set"),
        one.notes + other.notes,
    )
