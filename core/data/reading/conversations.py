"""Cells that hold a chat's messages, as data for fine-tuning does."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from lesion.core.data.reading.cells import NotText
from lesion.core.data.reading.decoding import MAX_CHARACTERS, too_long

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Conversation(NotText):
    """A list of messages. In a column that cannot take one, it is a cell that is not text."""

    turns: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, turns: list[tuple[str, str]]) -> Self:
        cell = cls("it holds a chat's messages; write one text")
        cell.turns = tuple(turns)
        return cell

    @property
    def is_answered(self) -> bool:
        return self.turns[-1][0] == "assistant"

    def reply(self) -> str:
        """The assistant's last message, or no text if the user has the last word."""
        return self.turns[-1][1] if self.is_answered else ""

    def question(self) -> tuple[str, tuple[tuple[str, str], ...]]:
        """The message that the assistant is to answer, and the turns before it."""
        asked = self.turns[:-1] if self.is_answered else self.turns
        if not asked or asked[-1][0] != "user":
            roles = " and ".join(repr(role) for role, _ in self.turns[-2:])
            return NotText(
                f"its last roles are {roles:.80}; end it with user, or with user and assistant"
            ), ()
        return asked[-1][1], asked[:-1]


def _content(content: Any) -> str | None:
    """A message's text, which some files give as a list of parts."""
    if isinstance(content, list | np.ndarray):
        parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        return "".join(parts) if all(isinstance(part, str) for part in parts) else None  # type: ignore[arg-type]
    return content if isinstance(content, str) and not isinstance(content, NotText) else None


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and (
        {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys()
    )


def conversation(items: list[Any] | tuple[Any, ...]) -> NotText | None:
    """A list as a `Conversation`, or as what is wrong with it. It is `None` if it is no list of messages."""
    if not any(map(_is_message, items)):
        return None
    turns = []
    for number, item in enumerate(items, start=1):
        if not _is_message(item):
            return NotText(f"its message {number} lacks a role or a content; give it both")
        role = str(item.get("role", item.get("from"))).strip().casefold()
        text = _content(item.get("content", item.get("value")))
        if text is None:
            return NotText(f"its message {number} is not plain text; write it as one, or remove the row")
        if len(text) > MAX_CHARACTERS:
            return NotText(f"its message {number} is {too_long(len(text))}")
        if any("\ud800" <= character <= "\udfff" for character in set(role + text)):
            return NotText(f"its message {number} holds half a character; type it again")
        turns.append((_ROLES.get(role, role), text))
    return Conversation.of(turns)
