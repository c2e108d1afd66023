"""Prompts with answers as a user types them: one on each line, as `prompt => answer => wrong answer`."""

import re
from collections.abc import Iterable, Sequence

from lesion.core.errors import LesionError, listed
from lesion.ui.state.view import Upload

NAME = "your typed prompts"
_COLUMNS = ("prompt", "answer", "wrong_answer")


def upload(text: str) -> Upload | None:
    return Upload(NAME, text.encode(errors="replace")) if text.strip() else None


def rows(typed: Upload) -> list[list[str]]:
    """Only one space on each side of an arrow belongs to it, so that a prompt can end in another."""
    lines = filter(str.strip, typed.data.decode().split("\n"))
    return [[cell.replace("↵", "\n") for cell in re.split(" ?=> ?", line)] for line in lines]


def as_lines(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(" => ".join(filter(None, row)).replace("\n", "↵") for row in rows)


def records(typed: Upload) -> list[dict[str, str]]:
    found = rows(typed)
    if faulty := [f"“{as_lines([row])[:80]}”" for row in found if not 2 <= len(row) <= len(_COLUMNS)]:
        sentence = (
            "Each line needs a prompt, then => and its answer, and can end with => and a wrong answer. If a prompt has "
            "=> in it, give the prompts as a file. These lines have no arrow, or too many:"
        )
        raise LesionError(listed(sentence, faulty, 5))
    return [dict(zip(_COLUMNS, [*row, ""], strict=False)) for row in found]
