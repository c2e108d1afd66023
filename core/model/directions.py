"""A direction in the residual stream with its controls, and what a change does with one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from lesion.core.errors import LesionError, keyword
from lesion.core.seeds import digest

#: What a direction can be called.
DIRECTION_NAME = r"\w[\w-]{0,39}"
MAX_STRENGTH = 100


@dataclass(frozen=True)
class Direction:
    """`vectors` has the direction itself, and then its controls. All are added to the stream that enters `layer`."""

    name: str
    layer: int
    vectors: np.ndarray = field(compare=False, repr=False)
    #: A direction is known by this, and not by its name, which another vector may be given later.
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", digest(self.layer, self.vectors)[:12])


@dataclass(frozen=True)
class Steering:
    """The part of a change that concerns one direction: it is added with a strength, or else removed."""

    name: str
    strength: float | None = None
    positions: str = "all"
    #: Which vector is meant. It is empty only until `Change.with_directions` has looked the name up.
    digest: str = ""
    #: 0 for the direction itself, and 1 to 19 for its controls.
    draw: int = 0
    #: Whether it is added at a text's first token too, as a bias in the weights adds it.
    at_first_token: bool = False
    #: The vectors, once `Change.with_directions` has found them.
    found: Direction | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, direction: Direction, strength: float | None = None) -> "Steering":
        return cls(direction.name, strength, digest=direction.digest, found=direction)

    def __str__(self) -> str:
        return f"d:{self.name}#{self.draw}" if self.draw else f"d:{self.name}"

    @property
    def is_added(self) -> bool:
        return self.strength is not None

    @property
    def direction(self) -> Direction:
        if self.found is None:
            raise ValueError(f"the vectors of {self} were not looked up")
        return self.found

    @property
    def vector(self) -> np.ndarray:
        return np.asarray(self.direction.vectors[self.draw])


def direction_name(text: str) -> str:
    """Read `d:NAME`, and return the name."""
    if not re.fullmatch(f"d:{DIRECTION_NAME}", text):
        raise LesionError(
            f"{text!r:.60} names no direction. Write d: and then its name, of up to 40 letters, digits and hyphens."
        )
    return text[2:]


def parse_strengths(given: str | Mapping[str, Any] | None) -> dict[str, float]:
    """Read "d:glad=2,d:french=-1", or the same as a dict. Return each direction's strength by its name."""
    if isinstance(given, str):
        parts = re.sub(r"\s*=\s*", "=", given).replace(",", " ").split()
        pairs: list[tuple[Any, Any]] = [(part.partition("=")[0], part.partition("=")[2]) for part in parts]
    elif isinstance(given, Mapping | None):
        pairs = list((given or {}).items())
    else:
        raise LesionError(f'{keyword("add")} is {given!r:.60}. Give it a dict such as {{"d:glad": 2}}.')
    found: dict[str, float] = {}
    for written, value in pairs:
        name = direction_name(str(written))
        try:
            strength = (
                float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
            )
        except ValueError:
            strength = math.nan
        if not abs(strength) <= MAX_STRENGTH or name in found:
            raise LesionError(
                f"Give d:{name} one strength, from -{MAX_STRENGTH} to {MAX_STRENGTH}, as in d:{name}=2. A strength of "
                "1 is the gap between the two sets of texts."
            )
        found[name] = strength
    return dict(sorted(found.items()))


def format_strengths(strengths: Mapping[str, float]) -> str:
    return ",".join(f"d:{name}={str(strength).removesuffix('.0')}" for name, strength in strengths.items())
