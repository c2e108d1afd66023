"""Two sets of texts, and the name of the direction between them."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from lesion.core.data.reading.texts import Text, Turns
from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.directions import direction_name
from lesion.core.model.spelling import read_change
from lesion.core.stages.settings import Settings

#: Each third of a set needs two texts, or it has no spread.
FEWEST = 6


class DirectionSettings(Settings):
    study = "direction"
    only = ("seed", "chat", "system", "bos", "side_text")
    noun = "text"

    name: str = ""
    #: The texts that have the behaviour, and those that lack it.
    first: tuple[str, ...] = ()
    second: tuple[str, ...] = ()
    #: For each set, the turns before each of its texts, as `Text.before` has them. It is empty for plain texts.
    before: tuple[tuple[Turns, ...], ...] = ()
    #: For each set, a number for each of its texts. Texts with one number stay in one part of the split.
    groups: tuple[tuple[int, ...], ...] = ()
    #: What sentences call the two sets.
    labels: tuple[str, str] = ("first", "second")
    #: Stored directions with their strengths, as in `d:glad=2`. They are tested on the texts, and none is found.
    tested: str = ""
    #: Whether to delete the run that has this name already. It is an order for one call, so no record keeps it.
    replace: bool = False

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self if name != "replace"}

    def __eq__(self, other: object) -> bool:
        """A job that replaces a direction is the job of the same settings without that order."""
        return isinstance(other, type(self)) and self.as_json() == other.as_json()

    def __hash__(self) -> int:
        return hash(tuple(self.as_json().values()))

    def key(self) -> dict[str, Any]:
        return {name: value for name, value in super().key().items() if name != "replace"}

    @property
    def set_change(self) -> Change:
        return read_change("", self.tested, ablation="zero", where="all")

    @property
    def holds_data(self) -> bool:
        return True

    @property
    def subject(self) -> str:
        return f" d:{self.name}, from “{self.labels[1]}” to “{self.labels[0]}”"

    @field_validator("name", mode="before")
    @classmethod
    def _named(cls, name: Any) -> str:
        if not isinstance(name, str) or not name.strip():
            raise LesionError(
                "A direction needs a name, by which it is added or removed. Give one, such as glad."
            )
        return direction_name("d:" + name.strip().removeprefix("d:"))

    def texts(self, first: bool) -> list[tuple[Text, int | None]]:
        """Return one set's texts, each with the turns before it, and its group if it has one."""
        texts, side = (self.first, 0) if first else (self.second, 1)
        before = self.before[side] if self.before else [()] * len(texts)
        groups = self.groups[side] if self.groups else [None] * len(texts)
        return [(Text(text, turns), group) for text, turns, group in zip(texts, before, groups, strict=True)]

    @model_validator(mode="after")
    def _two_sets(self) -> Self:
        if not all(one.strength for one in self.set_change.directions):
            raise LesionError("To test a direction on these texts, give it a strength other than 0.")
        sizes = [len(self.first), len(self.second)]
        if any(given and list(map(len, given)) != sizes for given in (self.before, self.groups)):
            raise LesionError(
                "The texts and what is known of each differ in number. Read them from their file again."
            )
        first, second = ({text for text, _ in self.texts(side)} for side in (True, False))
        if both := sorted(first & second):
            others = f", and {len(both) - 1:,} more are too" if len(both) > 1 else ""
            raise LesionError(
                f"The text {both[0].text!r:.100} is in both sets{others}. Keep each text in one set."
            )
        for label, texts in zip(self.labels, (first, second), strict=True):
            if len(texts) < FEWEST:
                raise LesionError(
                    f"The set “{label}” has too few different texts: {len(texts)}. Give at least {FEWEST}, since "
                    "each set is split in three. Forty or more are better."
                )
        return self
