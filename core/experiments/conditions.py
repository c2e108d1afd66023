"""A condition of an experiment, and the sets of units that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lesion.core.experiments.controls import Control, control_changes
from lesion.core.model.changes import Change, FindDirection
from lesion.core.model.units import Shape


@dataclass(frozen=True, eq=False)
class Condition:
    """A change, and the controls to which the same is done."""

    change: Change
    #: The columns that tell its rows from those of other conditions.
    labels: Mapping[str, Any] = field(default_factory=dict)
    #: How many sets to draw of each control.
    controls: Mapping[Control, int] = field(default_factory=dict)
    #: Whether its test asks for more good than the controls do, and not more harm. By default the change decides.
    better: bool | None = None
    #: If this is given, only the first so many sets of each control are scored, for a quick look.
    first_draws: int | None = None

    def arms(self, shape: Shape, seed: int, direction: FindDirection) -> list["Arm"]:
        """Return its own arm, and then one for each draw of each control."""
        change = self.change.with_directions(direction)
        arms = [Arm(self, "none" if change.is_empty else "top", 0, change)]
        for control, draws in self.controls.items():
            drawn, complete = (
                ([change], True) if change.is_empty else control_changes(shape, change, control, seed, draws)
            )
            arms += [
                Arm(self, control, draw, other, len(drawn) if complete else None)
                for draw, other in enumerate(drawn[: self.first_draws])
            ]
        return arms


class Arm(NamedTuple):
    """One change that is scored: a condition's own, or one draw of a control."""

    condition: Condition
    #: `none` for the intact model, `top` for the chosen units, or the control's name.
    choice: str
    draw: int
    change: Change
    #: How many sets the control has in all, if they are so few that every one is drawn.
    possible: int | None = None

    @property
    def is_control(self) -> bool:
        return self.choice not in ("none", "top")

    @property
    def labels(self) -> dict[str, Any]:
        """The first columns of its rows. `choice` follows `units`, which says what was chosen."""
        labels = self.condition.labels
        return {name: labels[name] for name in labels if name == "units"} | {"choice": self.choice, **labels}
