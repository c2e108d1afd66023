"""How a running study reports, and how it is stopped."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from lesion.core.runs.run import Tables

if TYPE_CHECKING:
    from lesion.core.model.info import ModelInfo
    from lesion.core.stages.settings import Settings


class Progress:
    """Ignores everything. Any method of a subclass may raise `Cancelled` to stop the study."""

    def checkpoint(self) -> None:
        """Called before every batch."""

    def model_read(self, info: "ModelInfo", settings: "Settings") -> None:
        """The tokenizer is known, and nothing has been computed."""

    def stage(self, name: str, number: int, total: int) -> None:
        """A stage begins; `number` counts from 0."""

    def advance(self, label: str, done: int, total: int) -> None:
        """How far the present step is. `total` is 0 where that cannot be known."""

    def say(self, text: str) -> None:
        """Something that the user should read now, before the long work that follows."""

    def partial(self, tables: Callable[[], Tables]) -> None:
        """Tables of the samples so far can be had by calling this now."""
