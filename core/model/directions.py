"""A direction in the residual stream with its controls, and the strengths with which directions are added."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from lesion.core.errors import LesionError
from lesion.core.model.units import Unit
from lesion.core.seeds import digest

#: For each direction that is added, its name and its strength, in order of name.
Strengths = tuple[tuple[str, float], ...]
MAX_STRENGTH = 100


@dataclass(frozen=True)
class Direction:
    """`vectors` has the direction itself, and then its controls. All are added to the stream that enters `layer`."""

    name: str
    layer: int
    vectors: np.ndarray = field(compare=False, repr=False)
    #: It stands for the vectors when directions are compared, and in the key of a shard.
    fingerprint: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fingerprint", digest(self.vectors))

    @property
    def unit(self) -> Unit:
        return Unit.direction(f"d:{self.name}")


def parse_strengths(given: str | Mapping[str, Any] | None) -> Strengths:
    """Read "d:glad=2,d:french=-1", or the same as a dict."""
    if isinstance(given, str):
        parts = re.sub(r"\s*=\s*", "=", given).replace(",", " ").split()
        pairs: list[tuple[Any, Any]] = [(part.partition("=")[0], part.partition("=")[2]) for part in parts]
    elif isinstance(given, Mapping | None):
        pairs = list((given or {}).items())
    else:
        raise LesionError(f'The setting add is {given!r:.60}. Give it a dict such as {{"d:glad": 2}}.')
    found: dict[str, float] = {}
    for name, value in pairs:
        unit = Unit.direction(str(name))
        try:
            strength = (
                float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
            )
        except ValueError:
            strength = math.nan
        if not abs(strength) <= MAX_STRENGTH or unit.name in found:
            raise LesionError(
                f"Give {unit} one strength, from -{MAX_STRENGTH} to {MAX_STRENGTH}, as in {unit}=2. A strength of 1 is "
                "the gap between the two sets of texts."
            )
        found[unit.name] = strength
    return tuple(sorted(found.items()))


def format_strengths(strengths: Strengths) -> str:
    return ",".join(f"d:{name}={str(strength).removesuffix('.0')}" for name, strength in strengths)


def added_units(strengths: Strengths) -> frozenset[Unit]:
    return frozenset(Unit.direction(f"d:{name}") for name, _ in strengths)
