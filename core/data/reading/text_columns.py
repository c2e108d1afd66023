"""Which columns of a table hold the texts, the two sets, their class or their question. Their cells tell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cached_property
from itertools import combinations
from statistics import median

from lesion.core.data.contrast import count_words
from lesion.core.data.reading.cells import NotText, Raw
from lesion.core.data.reading.conversations import Conversation
from lesion.core.data.reading.layouts import column_key, places_named
from lesion.core.data.reading.text_tables import TextTable
from lesion.core.errors import LesionError, keyword

#: What a column can be. Either `text` is given, with a `class` if the table holds both sets, or `first` and `second`.
ROLES = {
    "text": "the texts",
    "class": "each text's class",
    "first": "the texts that have the behaviour",
    "second": "the texts that lack it",
    "prompt": "the question that they answer",
}
#: From a role to the name of its column.
Roles = dict[str, str]
_MISSING = ("nan", "na", "n/a", "null")
_JUDGED = 1000  # about how many cells of a column show its kind


class NoClasses(LesionError):
    """One source was given for both sets, and it does not say which text is in which."""


class UnclearColumns(LesionError):
    """A table can be read in several ways. `likely` is the way that the message proposes."""

    likely: Roles


def quoted(names: Sequence[str]) -> str:
    """Return names in quotation marks, as a list in words."""
    shown = [f"“{name:.40}”" for name in names[:12]] + ([f"{len(names) - 12:,} more"] if names[12:] else [])
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if len(shown) > 1 else "".join(shown)


def class_key(cell: Raw) -> str:
    """Return a class without what does not tell two classes apart: letter case, and how a number is written."""
    key = unicodedata.normalize("NFKC", str(cell)).strip().casefold()
    with suppress(ValueError):
        return f"{float(key):.15g}"
    return key


def class_counts(cells: Sequence[Raw]) -> Counter[str]:
    """Count a column's classes. A mark for a missing value is none, if there are two classes without it."""
    counts = Counter(class_key(_text(cell)) for cell in cells if cell)
    known = Counter({key: count for key, count in counts.items() if key not in _MISSING})
    return known if len(known) >= 2 else counts


def _value(cell: Raw) -> Hashable:
    return cell.turns if isinstance(cell, Conversation) else cell


def _text(cell: Raw) -> str:
    if isinstance(cell, Conversation):
        return cell.turns[-1][1]
    return cell[0] if isinstance(cell, tuple) else cell


class _Column:
    def __init__(self, name: str, cells: Sequence[Raw]) -> None:
        self.name, self.cells = name, cells
        self.filled = [
            cell
            for cell in cells
            if cell and (isinstance(cell, Conversation) or not isinstance(cell, NotText))
        ]
        self._some = self.filled[:: 1 + len(self.filled) // _JUDGED]

    @cached_property
    def words(self) -> float:
        """How many words a usual cell has. It is 0 if most cells are repeats, or are empty here and there."""
        count, distinct = len(self.filled), len(set(map(_value, self.filled)))
        is_list = count >= 6 and all(self.cells[:count])  # one of two lists may be much the shorter
        if (
            not count
            or (count < len(self.cells) / 2 and not is_list)
            or distinct < max(min(3, count), count / 4)
        ):
            return 0
        return median(
            99 if isinstance(cell, Conversation) else count_words(_text(cell)) for cell in self._some
        )

    @cached_property
    def classes(self) -> set[str]:
        return set(class_counts(self.filled))

    @property
    def has_replies(self) -> bool:
        return any(isinstance(cell, Conversation) and cell.is_answered for cell in self._some)

    @property
    def asks(self) -> bool:
        """Whether most cells hold a question, or a chat that waits for its reply."""
        asking = sum(
            isinstance(cell, Conversation) or bool(re.search("[?？؟]", _text(cell))) for cell in self._some
        )
        return not self.has_replies and asking > len(self._some) / 2

    def differs_from(self, other: "_Column") -> bool:
        """Return whether the two columns have different texts in nearly every row."""
        differing = sum(
            bool(a and b) and _text(a) != _text(b) for a, b in zip(self.cells, other.cells, strict=True)
        )
        return differing >= 0.9 * len(self.cells)

    def likeness(self, other: "_Column") -> float:
        """Return how alike the two columns' names are, from 0 to 1."""
        return SequenceMatcher(None, self.name.casefold(), other.name.casefold()).ratio()


def _prose(columns: Sequence[_Column]) -> list[_Column]:
    """Return the columns with three words or more in a cell, or the wordiest if none has. A copy counts once."""
    longest = max((column.words for column in columns), default=0)
    found: dict[Hashable, _Column] = {}
    for column in columns:
        if column.words and column.words >= min(3, longest * 2 / 3):
            found.setdefault(tuple(map(_value, column.cells)), column)
    return list(found.values())


def _question(prose: Sequence[_Column]) -> _Column | None:
    asking = [column for column in prose if column.asks]
    return asking[0] if len(asking) == 1 else None


def _short_answers(others: Sequence[_Column], asked: bool) -> tuple[_Column, _Column] | None:
    """Return two columns such as (A) and (B), which differ in each row, and share their values or much of a name."""
    worded = [
        c
        for c in others
        if c.filled and not c.classes <= {"true", "false"} and any(count_words(value) for value in c.classes)
    ]
    found = [
        (one, other)
        for one, other in combinations(worded[:30], 2)
        if (one.classes & other.classes or (asked and one.likeness(other) > 0.6)) and one.differs_from(other)
    ]
    return found[0] if len(found) == 1 else None


def _negates(name: str, other: str) -> bool:
    """Return whether a name says “negative”, or is the other with a negation in it, as `incorrect` is."""
    name, other = column_key(name), column_key(other)
    if name.startswith("neg") != other.startswith("neg"):
        return name.startswith("neg")
    return any(
        name[: at.start()] + name[at.end() :] == other for at in re.finditer("not|non|un|in|im|dis", name)
    )


def _pair(one: _Column, other: _Column, question: _Column | None = None) -> Roles:
    """Return two columns as the two sets. The earlier is the first, unless its name negates the other's."""
    first, second = (other, one) if _negates(one.name, other.name) else (one, other)
    return ({"prompt": question.name} if question else {}) | {"first": first.name, "second": second.name}


def _called(columns: Sequence[_Column], *names: str) -> _Column | None:
    return next((c for name in names for c in columns if column_key(c.name) == column_key(name)), None)


def _two_valued(columns: Sequence[_Column]) -> list[_Column]:
    """Return the columns that divide the rows in two. Those that divide them alike count once."""
    found: dict[Hashable, _Column] = {}
    for column in columns:
        if len(column.classes) == 2 and len(column.filled) > len(column.cells) / 2:
            first = class_key(_text(column.filled[0]))
            found.setdefault(
                tuple(bool(cell) and class_key(_text(cell)) == first for cell in column.cells), column
            )
    return list(found.values())


def _unclear(table: TextTable, question: str, likely: Roles, otherwise: str = "") -> UnclearColumns:
    proposed = ", ".join(f"“{name}” for {ROLES[role]}" for role, name in likely.items())
    error = UnclearColumns(
        f"The columns are {quoted(list(table.columns))}. {question} A likely reading is {proposed}. To read it so, use "
        f"{keyword('columns', likely)}.{otherwise}"
    )
    error.likely = likely
    return error


def _given(table: TextTable, named: Mapping[str, str]) -> Roles:
    """Return the columns that the user named, as the table spells them. An empty name leaves that role out."""
    names, given = list(table.columns), {}
    for role, name in named.items():
        if role not in ROLES or not isinstance(name, str):
            raise LesionError(
                f"{role}={name} names no column of texts. Before the = goes one of {', '.join(ROLES)}."
            )
        if name and not places_named(name, names):
            raise LesionError(f"It has no column “{name}”. The columns are {quoted(names)}.")
        given[role] = names[places_named(name, names)[0]] if name else ""
    sets, texts = (
        [role for role in roles if given.get(role)] for roles in (("first", "second"), ("text", "class"))
    )
    if len(sets) == 1 or (sets and texts):
        raise LesionError(
            f"Name either both sets, as in {keyword('columns', {'first': 'NAME', 'second': 'NAME'})}, or the texts "
            f"and their class, as in {keyword('columns', {'text': 'NAME', 'class': 'NAME'})}."
        )
    taken = list(filter(None, given.values()))
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise LesionError(
            f"The column “{twice[0]}” is named twice. Choose another column for one of the two."
        )
    return given


def _one_text(table: TextTable, free: Sequence[_Column], prose: Sequence[_Column], given: Roles) -> Roles:
    """Return the column of texts, with that of their question if there is one."""
    question = None if "prompt" in given else _question(prose)
    answers = [column for column in prose if column is not question]
    if text := _called(free, "text") or (len(prose) == 1 and prose[0]) or (len(free) == 1 and free[0]):
        return {"text": text.name}
    if question and len(answers) == 1:
        return {"prompt": question.name, "text": answers[0].name}
    if not free:
        raise LesionError("It has no column that is left for the texts. Name fewer columns.")
    longest = max(prose or free, key=lambda column: column.words)
    raise _unclear(table, "Which holds the texts?", {"text": longest.name})


def _two_sets(
    table: TextTable, free: Sequence[_Column], prose: Sequence[_Column], given: Roles
) -> Roles | None:
    """Return the columns of the two sets, or `None` if the table has one column of texts."""
    question = None if "prompt" in given else _question(prose)
    answers = [column for column in prose if column is not question]
    others = [column for column in free if column not in prose]
    if len(chats := [column for column in prose if column.has_replies]) == 2:
        return _pair(chats[0], chats[1], question)
    asked = question or (prose[0] if len(prose) == 1 else None)
    if (asked or given.get("prompt")) and (
        short := _short_answers(others, bool(question or given.get("prompt")))
    ):
        return _pair(*short, question=None if "prompt" in given else asked)
    if len(prose) < 2:
        return None
    labelled = _called(others, "class", "label")
    if len(prose) == 2:
        has_classes, (shorter, longer) = labelled or _two_valued(others), sorted(c.words for c in prose)
        # Beside a class, a question with its answer or a title with its text is likelier than two sets.
        return None if has_classes and (labelled or question or longer > 2 * shorter) else _pair(*prose)
    one, other = max(
        combinations(answers[:30], 2), key=lambda two: (two[0].differs_from(two[1]), two[0].likeness(two[1]))
    )
    rest = [column for column in prose if column not in (one, other)]
    likely = _pair(one, other, None if "prompt" in given else question or rest[0])
    if len(prose) == 3 and not labelled and (question or one.likeness(other) > 0.6):
        return likely
    by_class = keyword("columns", {"text": "NAME", "class": "NAME"})
    raise _unclear(
        table, "Which hold the two sets?", likely, f" If a column says which set a row is in, use {by_class}."
    )


def _class(table: TextTable, free: Sequence[_Column], roles: Roles) -> str:
    found = [called] if (called := _called(free, "class", "label")) else _two_valued(free)
    if len(found) > 1:
        raise _unclear(table, "Which says what set a text is in?", roles | {"class": found[-1].name})
    # A column with a few more values is returned too, so that the refusal can name them.
    found = found or [c for c in free if 2 < len(c.classes) <= min(5, len(c.filled) / 3)]
    if not found:
        raise NoClasses(
            "It holds one set of texts. Give a second, or a table with both: in a column each, or with a column class "
            "that has two values."
        )
    return found[0].name


def roles_of(table: TextTable, named: Mapping[str, str], both_sets: bool) -> Roles:
    """Return the columns that the user named, and the others that are needed for one set or for both."""
    given = _given(table, named)
    columns = [_Column(name, cells) for name, cells in table.columns.items()]
    free = [column for column in columns if column.name not in given.values()]
    prose = [column for column in _prose(columns) if column in free]
    roles = {role: name for role, name in given.items() if name}
    if "first" in roles:
        if not both_sets:
            raise LesionError("Its two sets are named, so it needs no second file. Leave that file out.")
        has_sentences = any(column.name == roles["first"] for column in _prose(columns))
        question = _question(prose) or (prose[0] if len(prose) == 1 and not has_sentences else None)
        return ({"prompt": question.name} if question and "prompt" not in given else {}) | roles
    labelled = "class" in roles or (_called(free, "text") and _called(free, "class", "label"))
    if both_sets and "text" not in roles and not labelled and (sets := _two_sets(table, free, prose, given)):
        return roles | sets
    if "text" not in roles:
        roles |= _one_text(table, free, prose, given)
    if both_sets and "class" not in roles:
        roles["class"] = _class(
            table, [column for column in free if column.name not in roles.values()], roles
        )
    return roles
