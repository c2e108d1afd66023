"""Single cells: answers that are sets, text kept inert in a spreadsheet, and what cannot be seen in it."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

#: An answer: a text, a token id, or a set of either. An empty text is no answer.
Cell = str | int | tuple[str, ...] | tuple[int, ...]
#: A cell before it is checked: a text, or a list of them.
Raw = str | tuple[str, ...]

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_MEMBER = re.compile(rf"\s*+(?:np\.\w+\()?({_QUOTED}|-?[0-9]++(?:\.[0-9]++)?)\)?(?:\s*+,|\s++|$)", re.DOTALL)
_FORMULA = r"'*\s*[=+\-@]|'*[\t\r]"
_HIDDEN = re.compile(r"[\x00-\x08\x0b-\x1f\xa0\u200b\u202f\ufeff]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_NUMBER = re.compile(r"\s*[+-]?[0-9]+(\.[0-9]+)?")


class NotText(str):
    """A cell that cannot be read as what was typed. Its value says why."""


class Float(str):
    """A number that Python holds as a float, so that its spelling is lost."""


def members(cell: Cell) -> tuple[str, ...] | tuple[int, ...]:
    """Return the answers in a cell: none, one or several."""
    if isinstance(cell, tuple):
        return cell
    if isinstance(cell, int):
        return (cell,)
    return (cell,) if cell else ()


def as_cell(found: Sequence[Any]) -> Cell:
    """The cell for some answers: none is the empty text, and one is itself."""
    distinct = tuple(dict.fromkeys(found))
    if len(distinct) > 1:
        return distinct
    return distinct[0] if distinct else ""


def shared_answer(answer: Cell, wrong: Cell) -> str | int | None:
    """Return an answer that is both right and wrong, if there is one."""
    wrongs = set(members(wrong))
    return next((member for member in members(answer) if member in wrongs), None)


def shown(cell: Cell) -> str:
    """A cell as text for a table. A set is JSON, which reads back as that set."""
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, tuple) else str(cell)


def _unquoted(member: str) -> str:
    if member[0] not in "'\"":
        return member
    if "\\" not in member:
        return member[1:-1]
    try:
        return str(json.loads(member))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # of an escape that Python does not know
            return str(ast.literal_eval(member))


def written_list(text: str) -> tuple[str, ...] | None:
    """The members of a list of texts or numbers as Python, NumPy or JSON writes it; `None` for any other text."""
    text = text.strip()
    is_tuple_or_set = text[:1] + text[-1:] in ("()", "{}") and text[1] in "'\"" and "," in text
    if text[:1] + text[-1:] != "[]" and not is_tuple_or_set:
        return None
    inside, found, at = text[1:-1].strip(), [], 0
    while at < len(inside):
        member = _MEMBER.match(inside, at)
        if not member:
            return None
        try:
            found.append(_unquoted(member[1]))
        except (ValueError, SyntaxError):
            return None
        at = member.end()
    return tuple(found)


def guarded(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return "'" + text if re.match(_FORMULA, text) and not _NUMBER.fullmatch(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and guarded(text[1:]) == text else text


def visible(text: str) -> str:
    """The text with a mark such as ‹U+000B› for each control character but tabs and new lines."""
    return _CONTROL.sub(lambda found: f"‹U+{ord(found[0]):04X}›", text)


def has_hidden(text: str) -> bool:
    """Return whether a text has a character that changes its tokens, and cannot be seen in an editor."""
    return bool(_HIDDEN.search(text))


def hidden_characters(rows: Sequence[Sequence[Cell]], answer_column: int) -> list[str]:
    """Warnings of what changes the tokens and cannot be seen in an editor. The text is kept as it is."""

    def texts(*cells: Cell) -> list[str]:
        return [member for cell in cells for member in members(cell) if isinstance(member, str)]

    checks = {
        "hold a no-break space, a zero-width space or a control character": lambda row: any(
            map(has_hidden, texts(*row))
        ),
        "have an answer that ends in a space, which the model must then give too": lambda row: any(
            text.endswith(" ") for text in texts(row[answer_column])
        ),
    }
    found = {problem: [row for row in rows if check(row)] for problem, check in checks.items()}
    return [
        f"{len(odd)} of {len(rows)} rows {problem}. Mend them if that is not meant. The first is "
        f"{tuple(odd[0])!r:.200}."
        for problem, odd in found.items()
        if odd
    ]
