"""The settings of the user's own pairs, which hold the pairs too."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from lesion.core.data.chats import Chats
from lesion.core.data.reading.cells import Cell
from lesion.core.errors import LesionError
from lesion.core.model.units import parse_receivers
from lesion.core.stages.options import setting
from lesion.core.stages.pairs.settings import PAPER, STANDARD, PatchSettings, mean_setting, metric_setting

SPACES_SETTING = setting(
    True, "Add spaces", "Put a space between prompt and answer where text would have one.", flag="--no-space"
)


def usual_metric(rows: Sequence[Any]) -> str:
    """The metric for the user's own pairs. Unlike a raw logit, neither moves when all logits shift together."""
    contrasted = all(isinstance(row, list | tuple) and len(row) == 4 and row[3] != "" for row in rows)
    return "logit-diff" if contrasted else "logprob"


class PairSettings(PatchSettings):
    study = "pairs"
    presets: ClassVar[dict[str, dict[str, Any]]] = {"standard": STANDARD, "paper": PAPER}

    metric: str = metric_setting(
        "logprob",
        "What every patch is measured by. By default logit-diff if every row has a wrong answer, and else logprob.",
    )
    mean_over: Literal["both", "counterfactuals"] = mean_setting("both")
    hold_out: bool = setting(
        False, "Hold out half", "Keep half of the pairs to test on, and run every usual stage."
    )
    only_correct: bool = setting(
        False, "Only prompts that the model gets right", "Drop the pairs that the model answers wrongly."
    )
    add_spaces: bool = SPACES_SETTING
    receiver: str | None = setting(
        None,
        "Receivers",
        "End the patched paths at these inputs, such as 24.2:q or m24, and not at the logits.",
    )
    #: Prompt, counterfactual, answer, and wrong answer or "".
    rows: tuple[tuple[str, str, Cell, Cell], ...] = ()
    #: Where each row is in its file, for messages.
    lines: tuple[int, ...] = ()
    #: For each row of a template, its slots: a name, and its characters in the prompt and in the counterfactual.
    spans: tuple[tuple[tuple[str, int, int, int, int], ...], ...] = ()
    #: For each row of a chat, each side's earlier turns and the start of its reply.
    chats: Chats = ()
    #: For each row, whether it is in the half to hold out, if the rows came in two halves.
    held_out: tuple[bool, ...] = ()
    #: For each row, the part that it had in a run that is made again. It is "" for a row that was left out.
    parts: tuple[Literal["identify", "evaluate", ""], ...] = ()
    #: Each row's other cells, as names and texts, if the metric is a function that can read them.
    extras: tuple[tuple[tuple[str, str], ...], ...] = ()
    #: The built-in task that made the rows, if one did.
    task: str | None = None

    def __init__(self, **values: Any) -> None:
        rows, lines = values.get("rows", ()), values.get("lines", ())
        if isinstance(rows, list | tuple) and isinstance(lines, list | tuple) and len(rows) != len(lines):
            values["lines"] = range(1, len(rows) + 1)
        if isinstance(rows, list | tuple):
            values.setdefault("metric", usual_metric(rows))
        super().__init__(**values)

    @property
    def paths_end_at(self) -> str | None:
        return self.receiver

    @property
    def holds_out(self) -> bool:
        return self.hold_out

    @property
    def template(self) -> str | None:
        return self.task

    @property
    def given_rows(self) -> tuple[Any, ...]:
        return self.rows

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.rows:
            raise LesionError("There are no pairs. Give at least one prompt, counterfactual and answer.")
        if self.receiver is not None:
            parse_receivers(self.receiver)
        return self
