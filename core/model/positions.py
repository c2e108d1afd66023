"""The positions at which a change acts, as one text.

That text is `all`, or the names of some positions with commas between them. `last` is every token at which an answer
token is predicted: the prompt's last and the answer's own, as in each step of generation. `token 13` is the token of
that number, counted from 0. Any other name is one that a task's samples give, such as a template's slot.
"""

import re
from typing import Literal

#: The two choices of positions that every prompt has.
Where = Literal["last", "all"]
#: What a table says in the place of a change's positions, if its units have different ones.
MIXED = "mixed"


def parse_positions(text: str) -> str:
    """Return positions that a user typed as a change holds them. The result is empty if none is named."""
    names = sorted({name.strip() for name in text.split(",")} - {""})
    return "all" if "all" in names else ",".join(names)


def token_number(name: str) -> int | None:
    """Return 13 for `token 13`, and `None` for a position that is not given by its number."""
    found = re.fullmatch(r"token ([0-9]{1,8})", name)
    return int(found[1]) if found else None


def sample_names(positions: str) -> list[str]:
    """Return those of the positions that only a task's samples can place."""
    return [
        name for name in positions.split(",") if name not in ("all", "last") and token_number(name) is None
    ]


def _in_words(name: str) -> str:
    if name == "last":
        return "the last position"
    return f"“{name}”" if (number := token_number(name)) is None else f"position {number}"


def at_words(positions: str) -> str:
    """Return a change's positions in words, such as "at the last position"."""
    if positions in ("all", MIXED):
        return "at every position" if positions == "all" else "at their own positions"
    return "at " + " and ".join(map(_in_words, positions.split(",")))
