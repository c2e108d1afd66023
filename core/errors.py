"""The errors that users see, and how any message names a setting."""

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

_KEYWORD = re.compile(r"‹([a-z_]+)(?:=([^‹›\n]+))?›")


class LesionError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


class NewerFormat(LesionError):
    """A file that a later Lesion wrote. Unlike a damaged one, it must never be replaced."""


class MissingTable(LesionError, KeyError):
    """A run was asked for a table that it lacks."""

    __str__ = LesionError.__str__  # a KeyError would put the sentence in quotes


class Unavailable(LesionError):
    """A stage has nothing to work on. The run records why, and goes on."""


class NotDrawn(LesionError):
    """The chart renderer failed or died."""


class Cancelled(Exception):
    """The user stopped a job. Its finished shards stay in the store."""


def keyword(name: str, value: Any = None) -> str:
    """Name a setting in an error, a note or a warning, as in ‹seed› or, with a value, ‹chat=True›.

    That is the keyword argument, so Python and stored runs show it as it is. The command line puts the flag in its
    place, and the app the label of the control.
    """
    return f"‹{name}›" if value is None else f"‹{name}={value!r}›"


def keywords(message: str) -> list[str]:
    """Return the names of the settings that a message names."""
    return [found[1] for found in _KEYWORD.finditer(message)]


def reworded(message: str, word: Callable[[str, Any], str]) -> str:
    """Return the message with `word(name, value)` in the place of each `keyword(name, value)`."""

    def one(found: re.Match[str]) -> str:
        try:
            value = ast.literal_eval(found[2] or "None")
        except (ValueError, SyntaxError):  # the user's own text, which only looks like a keyword
            return found[0]
        return word(found[1], value)

    return _KEYWORD.sub(one, message)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def listed_in_words(items: Sequence[str]) -> str:
    """Return names as a list in a sentence, such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def listed(sentence: str, problems: list[str], most: int = 50) -> str:
    """One message for all the faults of a file, so that they can be mended in one go."""
    more = [f"and {len(problems) - most:,} more"] if len(problems) > most else []
    return "\n  ".join([sentence, *problems[:most], *more])
