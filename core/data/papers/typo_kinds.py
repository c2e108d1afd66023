"""The kinds of typo, each as a change to one token's text."""

import random
import string
from collections.abc import Callable

TYPO_KINDS = ("insert", "delete", "substitute", "swap", "neighbour")
_CHARACTERS = string.ascii_lowercase + string.digits
_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")


def _neighbours(letter: str) -> str:
    """The letters that touch this one on a QWERTY keyboard, whose rows each shift to the right."""
    row = next(n for n, keys in enumerate(_KEYBOARD) if letter.lower() in keys)
    column = _KEYBOARD[row].index(letter.lower())
    around = [
        (row + down, column + right) for down, right in ((0, -1), (0, 1), (-1, 0), (-1, 1), (1, -1), (1, 0))
    ]
    keys = "".join(_KEYBOARD[r][c] for r, c in around if 0 <= r < 3 and 0 <= c < len(_KEYBOARD[r]))
    return keys.upper() if letter.isupper() else keys


def places(text: str, kind: str) -> list[int]:
    """Where a typo of this kind can go. There is no place in a token without a letter."""
    letters = [n for n, character in enumerate(text) if character.isalpha()]
    if not letters:
        return []
    if kind == "insert":
        return list(range(len(text) - len(text.lstrip()), len(text) + 1))
    if kind == "delete":
        return letters if len(letters) > 1 else []  # deleting its only letter would delete the word
    if kind == "swap":
        return [n for n in letters if n + 1 in letters and text[n] != text[n + 1]]
    if kind == "neighbour":
        return [n for n in letters if text[n] in string.ascii_letters]
    return letters


def misspell(text: str, kind: str, generator: random.Random) -> str:
    at = generator.choice(places(text, kind))
    rests: dict[str, Callable[[], str]] = {
        "insert": lambda: generator.choice(_CHARACTERS) + text[at:],
        "delete": lambda: text[at + 1 :],
        "substitute": lambda: generator.choice(_CHARACTERS.replace(text[at], "")) + text[at + 1 :],
        "swap": lambda: text[at + 1] + text[at] + text[at + 2 :],
        "neighbour": lambda: generator.choice(_neighbours(text[at])) + text[at + 1 :],
    }
    return text[:at] + rests[kind]()


KINDS = TYPO_KINDS
