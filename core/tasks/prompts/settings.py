"""The settings of the user's prompts with answers, which hold the prompts too."""

from typing import Any, Self

from pydantic import model_validator

from lesion.core.data.chats import Chats
from lesion.core.data.reading.cells import Cell
from lesion.core.errors import LesionError
from lesion.core.stages.settings import Settings
from lesion.core.tasks.pairs.settings import SPACES_SETTING, usual_metric


class PromptSettings(Settings):
    study = "prompts"

    add_spaces: bool = SPACES_SETTING
    #: As a pairs file has them: the prompt, "" for a counterfactual, the answer, and a wrong answer or "".
    rows: tuple[tuple[str, str, Cell, Cell], ...] = ()
    #: Where each row is in its file, for messages.
    lines: tuple[int, ...] = ()
    #: For each row of a chat, its earlier turns and the start of its reply, twice.
    chats: Chats = ()

    @property
    def averaged_inputs(self) -> tuple[str, ...]:
        """None. Prompts that show one behaviour all excite its units, so their own mean would leave it in."""
        return ()

    @property
    def metric_name(self) -> str:
        return usual_metric(self.rows)

    @property
    def holds_out(self) -> bool:
        return False

    @property
    def given_rows(self) -> tuple[Any, ...]:
        return self.rows

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.rows:
            raise LesionError("There are no prompts. Give at least one prompt with its answer.")
        if self.ablation == "resample" and len({row[0] for row in self.rows}) < 2:
            raise LesionError(
                "Resampling takes a unit's value from another prompt, and there is only one. Add prompts, or give "
                "the units their mean or zero."
            )
        return self
