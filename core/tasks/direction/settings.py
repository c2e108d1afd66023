"""Two sets of texts, and the name of the direction between them."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from lesion.core.errors import LesionError
from lesion.core.model.directions import direction_name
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
    #: What sentences call the two sets.
    labels: tuple[str, str] = ("first", "second")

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

    @model_validator(mode="after")
    def _two_sets(self) -> Self:
        if both := sorted(set(self.first) & set(self.second)):
            others = f", and {len(both) - 1:,} more are too" if len(both) > 1 else ""
            raise LesionError(
                f"The text {both[0]!r:.100} is in both sets{others}. Keep each text in one set."
            )
        for label, texts in zip(self.labels, (self.first, self.second), strict=True):
            if len(set(texts)) < FEWEST:
                raise LesionError(
                    f"The set “{label}” has too few different texts: {len(set(texts))}. Give at least {FEWEST}, since "
                    "each set is split in three. Forty or more are better."
                )
        return self
