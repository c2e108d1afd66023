"""A direction in the residual stream with its controls, and what a change does with one."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lesion.core.errors import LesionError, keyword
from lesion.core.model.units import Shape
from lesion.core.seeds import digest

#: What a direction can be called.
DIRECTION_NAME = r"\w[\w-]{0,39}"
MAX_STRENGTH = 100
#: What follows `d:NAME=`: how much of the direction to add, or that the stream's part along it is set to the mean of
#: the second set of texts.
Strength = float | Literal["mean"]


@dataclass(frozen=True)
class Direction:
    """`vectors` has the direction itself, and then its controls. All are added to the stream that enters `layer`.

    A control vector from a file can have a vector for each of several layers. `vectors` is then draws × layers ×
    hidden, for the layers from `layer` on. The stream after the last layer counts as entering one more.
    """

    name: str
    layer: int
    vectors: np.ndarray = field(compare=False, repr=False)
    #: Where the second set's mean state lies along each vector, in lengths of that vector from zero.
    second_means: np.ndarray | None = field(default=None, compare=False, repr=False)
    #: Whether it is added at a text's first token too, as repeng and llama.cpp add theirs.
    at_first_token: bool = False
    #: Whether it came from a file, and so from no run.
    imported: bool = False
    #: A direction is known by this, and not by its name, which another vector may be given later.
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", digest(self.layer, self.vectors)[:12])

    def by_layer(self, draw: int = 0) -> dict[int, np.ndarray]:
        """Return the vector of each layer that has one."""
        rows = np.atleast_2d(self.vectors[draw])
        return {layer: row for layer, row in enumerate(rows, start=self.layer) if row.any()}

    @property
    def first_layer(self) -> int:
        """A layer at which a changed pass can start. A file's only vector may follow the model's last layer."""
        return self.layer - 1 if self.imported else self.layer

    def misfit(self, shape: Shape) -> str | None:
        """Return why it cannot be added in a model of this shape, if it cannot."""
        remedy = "Use it with the model for which it was made."
        if (width := self.vectors.shape[-1]) != shape.hidden:
            return (
                f"The vectors of d:{self.name} are {width:,} wide, and this model's residual stream is "
                f"{shape.hidden:,} wide. {remedy}"
            )
        if (last := max(self.by_layer(), default=0) - 1) >= shape.layers:
            return (
                f"d:{self.name} has a vector for layer {last}, and this model's last layer is {shape.layers - 1}. "
                f"{remedy}"
            )
        return None


@dataclass(frozen=True)
class Steering:
    """The part of a change that concerns one direction.

    It is added with a strength, or the stream's part along it is set to the second set's mean, or else it is removed.
    """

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
    #: Whether the part along it is set to the second set's mean, at its layer. It then has no strength.
    to_mean: bool = False

    @classmethod
    def of(cls, direction: Direction, strength: Strength | None = None) -> "Steering":
        return cls(direction.name).doing(strength).with_vectors(direction)

    def __str__(self) -> str:
        return f"d:{self.name}#{self.draw}" if self.draw else f"d:{self.name}"

    def doing(self, strength: Strength | None) -> "Steering":
        """Return the same direction, added with this strength, or set to its mean, or with `None` removed."""
        number = None if isinstance(strength, str) else strength
        first = self.at_first_token and number is not None
        return replace(self, strength=number, to_mean=strength == "mean", at_first_token=first)

    def with_vectors(self, found: Direction) -> "Steering":
        """Return it with the vectors that its name stands for. Refuse what cannot be done with those."""
        if found.vectors.ndim > 2 and not self.is_added:
            raise LesionError(
                f"{self} has a vector for each of several layers, so it can only be added. To steer the other way, "
                "give it a strength below 0."
            )
        if self.to_mean and found.second_means is None:
            why = "came from a file" if found.imported else "was found by an earlier Lesion"
            raise LesionError(
                f"{self} {why}, so the mean of its second set of texts is not known. Find it again from the texts, or "
                "give it a strength below 0."
            )
        return replace(self, digest=found.digest, found=found)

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

    @property
    def shifts(self) -> dict[int, np.ndarray]:
        """What it adds to the stream that enters each layer."""
        strength = np.float32(self.strength or 0)
        return {layer: strength * row for layer, row in self.direction.by_layer(self.draw).items()}

    @property
    def reaches_first_token(self) -> bool:
        return self.at_first_token or bool(self.found and self.found.at_first_token)

    @property
    def second_mean(self) -> float:
        """Where the second set's mean lies along `vector`, in lengths of it."""
        assert self.direction.second_means is not None
        return float(self.direction.second_means[self.draw])


def zero_in_words(second_mean: float, first: str = "the first set", second: str = "the second set") -> str:
    """Return where zero lies along a direction whose second set is at `second_mean`, to follow "zero lies"."""
    if second_mean > 0:
        return f"{second_mean:.2f} gaps beyond {second}, on the side away from {first}"
    if second_mean < -1:
        return f"{-1 - second_mean:.2f} gaps beyond {first}, on the side away from {second}"
    return f"between the two sets, {abs(second_mean):.0%} of the way from {second} to {first}"


def where_zero_lies(removed: Iterable[Steering]) -> list[str]:
    """Return a note for each zeroed direction whose sets' means are known, since zero is seldom neutral."""
    return [
        f"Along {one}, zero lies {zero_in_words(one.second_mean)}. A gap is the distance between the sets. To move "
        f"that part to the second set's mean and no further, use {keyword('add', f'{one}=mean')}."
        for one in removed
        if one.direction.second_means is not None
    ]


def direction_name(text: str) -> str:
    """Read `d:NAME`, and return the name."""
    if not re.fullmatch(f"d:{DIRECTION_NAME}", text):
        raise LesionError(
            f"{text!r:.60} names no direction. Write d: and then its name, of up to 40 letters, digits and hyphens."
        )
    return text[2:]


def name_from_file(file: str, most: int = 40) -> str:
    """Return a valid name for a direction, made from a file's name: `my food texts.txt` gives `my-food-texts`."""
    return "-".join(re.findall(r"\w+", Path(file).stem))[:most].rstrip("-") or "direction"


def _strength(name: str, value: Any) -> Strength:
    if isinstance(value, str) and value == "mean":
        return "mean"
    try:
        number = float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
    except ValueError:
        number = math.nan
    if not abs(number) <= MAX_STRENGTH:
        raise LesionError(
            f"Give d:{name} one strength, from -{MAX_STRENGTH} to {MAX_STRENGTH}, as in d:{name}=2. A strength of 1 is "
            f"the gap between the two sets of texts, and d:{name}=mean sets that part to the second set's mean."
        )
    return number


def parse_strengths(given: str | Mapping[str, Any] | None) -> dict[str, Strength]:
    """Read "d:glad=2,d:french=mean", or the same as a dict. Return each direction's strength by its name."""
    if isinstance(given, str):
        parts = re.sub(r"\s*=\s*", "=", given).replace(",", " ").split()
        pairs: list[tuple[Any, Any]] = [(part.partition("=")[0], part.partition("=")[2]) for part in parts]
    elif isinstance(given, Mapping | None):
        pairs = list((given or {}).items())
    else:
        raise LesionError(f'{keyword("add")} is {given!r:.60}. Give it a dict such as {{"d:glad": 2}}.')
    found: dict[str, Strength] = {}
    for written, value in pairs:
        if (name := direction_name(str(written))) in found:
            raise LesionError(f"d:{name} is named twice. Give it one strength.")
        found[name] = _strength(name, value)
    return dict(sorted(found.items()))


def format_strengths(strengths: Mapping[str, Strength]) -> str:
    return ",".join(f"d:{name}={str(strength).removesuffix('.0')}" for name, strength in strengths.items())
