"""The settings that every task has.

A setting is one field. Its flag, its place in the sidebar and the URL, its validation and its line in the
manual all come from that field.
"""

from collections.abc import Collection, Mapping
from functools import cache
from os import PathLike
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from lesion.core.data.reading import side_texts
from lesion.core.errors import LesionError, keyword
from lesion.core.methods.metrics import OWN
from lesion.core.model.changes import Ablation, Change
from lesion.core.model.directions import format_strengths, parse_strengths
from lesion.core.model.positions import Where, parse_positions
from lesion.core.model.spelling import as_settings, read_change, tidy_members
from lesion.core.model.units import Unit
from lesion.core.stages.options import Option, setting
from lesion.core.stats.contrasts import FULL_DRAWS

PRESETS = ("quick", "standard", "paper")
#: The settings that say how a text becomes a prompt.
FRAMING = ("chat", "system", "thinking", "bos")
MAX_SAMPLES = 1_000_000
MAX_SCALE = 4.0


def _plain(value: Any) -> Any:
    """Lists, ranges, paths and NumPy's scalars as the tuples, texts and numbers that they stand for."""
    if isinstance(value, list | tuple | range):
        return tuple(item if type(item) is str else _plain(item) for item in value)
    if isinstance(value, PathLike):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


class Settings(BaseModel):
    """What every study has. A value of the wrong type, or past a limit, raises a `LesionError` that names it."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)

    #: The task's name, which begins the ids of its runs.
    study: ClassVar[str]
    #: What each preset changes of the defaults, which are `quick`.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    #: The inputs of a sample that an experiment scores. The first is the one that the task is about.
    inputs: ClassVar[tuple[str, ...]] = ("prompt",)
    #: What a sentence calls one sample, and the accuracy on its first input.
    noun: ClassVar[str] = "prompt"
    accuracy_words: ClassVar[str] = "accuracy"
    #: How units are ablated unless the user says, and where the task's own method finds them.
    usual_ablation: ClassVar[Ablation] = "mean"
    found_at: ClassVar[Where] = "all"
    #: The settings of this class that the task has, if it does not have them all.
    only: ClassVar[tuple[str, ...] | None] = None

    seed: int = setting(0, "Seed", "Fixes every random choice.", low=0, high=2**32)
    draws: int = setting(
        2,
        "Random sets",
        "How many random sets each control draws, where a test does not need 19.",
        low=1,
        high=1000,
    )
    full_test: bool = setting(
        False,
        "Always test against 19 sets",
        "A p of 0.05 needs 19 random sets. Tests that change every position are slow, so by default they use fewer.",
    )
    ablation: Literal["mean", "resample", "zero"] | None = setting(
        None,
        "How to switch units off",
        "What a unit is given when it is switched off. By default zero for typos, and else its mean.",
    )
    where: str | None = setting(
        None,
        "Change units at",
        "The positions at which units are changed: last, all, or names such as a template's slots, with commas "
        "between them. By default, units that patching finds at the last position are ablated there, and any others "
        "at every position.",
    )
    units: str = setting(
        "",
        "Set to test",
        "Units of your own choice to test against controls, such as 24.2,n30.17 or d:NAME. One can have a position of "
        "its own, as in m0@last.",
    )
    add: str = setting(
        "", "Directions to add", "Directions that join the set, each added with a strength, such as d:glad=2."
    )
    keep_only: bool = setting(
        False, "Keep only the set", "Ablate everything of the set's kind but the set, to see if it is enough."
    )
    scale_by: int | float | None = setting(
        None,
        "Scale the set by",
        "Multiply the set's values by this, and do not ablate them.",
        low=0,
        high=MAX_SCALE,
    )
    test_on: Literal["all", "held-out"] = setting(
        "all", "Test the set on", "All samples, or only those that are held out, if any are."
    )
    test_samples: int | None = setting(
        None,
        "Samples to test the set on",
        "The most that are used. By default, all.",
        low=1,
        high=MAX_SAMPLES,
    )
    samples_of: str = setting(
        "",
        "Test the set on the samples of the run",
        "A stored run of this task, by its id. Its very samples are used, as when two precisions are compared.",
    )
    chat: bool = setting(
        False, "Chat", "Make each text the user's message, in the tokenizer's chat template."
    )
    system: str | None = setting(None, "System message", "Put before each message of a chat.")
    thinking: bool = setting(
        False,
        "Thinking",
        "In a chat, let a model that can think do so first. By default its thought is empty.",
    )
    bos: bool | None = setting(
        None,
        "Start token (BOS)",
        "Begin each prompt with the start token. By default, as the model's tokenizer does.",
    )
    side_text: str = setting(
        "",
        "Text that should be spared",
        "Your own prose, one text a line, on which an ablation's side effects are measured. By default, "
        "model-written sentences.",
    )
    related: str = setting(
        "",
        "Related prompts",
        "Prompts on which to measure side effects too, one a line, as: Sushi comes from => Japan",
    )
    #: What was chosen or guessed while the user's file was read. It is shown with the run, and changes nothing.
    reading: tuple[str, ...] = ()
    #: That file's name, without its folder. It too is only shown.
    source: str = ""

    def __init__(self, **values: Any) -> None:
        fields = type(self).model_fields
        lacked = {name for name, field in fields.items() if field.title} - set(self.options())
        if unknown := sorted(
            name
            for name in values
            if name not in fields or (name in lacked and values[name] != fields[name].default)
        ):
            known = ", ".join(self.options())
            raise LesionError(f"The {self.study} study has no setting {', '.join(unknown)}. It has {known}.")
        add, units = values.get("add"), values.get("units", "")
        if add and isinstance(add, str | Mapping) and isinstance(units, str):
            values |= {"add": format_strengths(parse_strengths(add)), "units": tidy_members(units, add)}
        try:
            super().__init__(**{name: _plain(value) for name, value in values.items()})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if name in self.options():
                raise self.options()[name].refusal(values[name]) from None
            raise LesionError(
                f"The setting {name} is not as a file gives it. Pass the data itself."
            ) from None

    @classmethod
    @cache
    def options(cls) -> Mapping[str, Option]:
        """The settings that users choose, the study's own first. The others hold their data."""
        names = sorted(cls.model_fields, key=lambda name: name not in cls.__annotations__)
        names.sort(key=lambda name: name in Settings.model_fields)
        names = [
            name
            for name in names
            if cls.only is None or name in cls.only or name not in Settings.model_fields
        ]
        return {
            name: Option.of(name, cls.model_fields[name]) for name in names if cls.model_fields[name].title
        }

    @classmethod
    def preset(cls, name: str = "quick", /, **changes: Any) -> Self:
        if name not in PRESETS:
            raise LesionError(f"There is no preset {name!r}. Choose {', '.join(PRESETS)}.")
        return cls(**cls.presets.get(name, {}) | changes)

    def changed(self, **changes: Any) -> Self:
        return type(self)(**self.as_json() | changes)

    def as_json(self) -> dict[str, Any]:
        return dict(self)

    def key(self) -> dict[str, Any]:
        """All that tells this run from another, as it enters the run's id. A new setting thus changes no id."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in self
            if value != fields[name].default and name not in ("reading", "source", "graph_file")
        }

    def differences(self) -> tuple[str, dict[str, Any]]:
        """The nearest preset, and the options that differ from it."""

        def apart(preset: str) -> dict[str, Any]:
            usual = {name: option.default for name, option in self.options().items()}
            usual |= self.presets.get(preset, {})
            return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}

        nearest = min(PRESETS, key=lambda preset: len(apart(preset)))
        return nearest, apart(nearest)

    @property
    def averaged_inputs(self) -> tuple[str, ...]:
        """The inputs that a mean is taken over. The last of them also gives resampled values.

        If there are none, means are taken over unrelated sentences.
        """
        return self.inputs[:1]

    @property
    def metric_name(self) -> str:
        """What patches are measured by, or "" for a task that does not patch."""
        return ""

    @property
    def has_own_metric(self) -> bool:
        return self.metric_name.startswith(OWN)

    @property
    def paths_end_at(self) -> str | None:
        """The receivers at which patched paths end, if that is not the logits."""
        return None

    @property
    def holds_out(self) -> bool:
        return True

    @property
    def template(self) -> str | None:
        """The built-in template that made the rows, if one did."""
        return None

    @property
    def given_rows(self) -> tuple[Any, ...]:
        """The rows that the settings hold. A task that makes its own samples has none."""
        return ()

    @property
    def framing(self) -> dict[str, Any]:
        """How a text becomes a prompt, as the arguments of `Tokens.framed`."""
        return {name: value for name, value in self if name in FRAMING}

    @property
    def holds_data(self) -> bool:
        """Whether the settings hold the user's data, which no flag or link can spell."""
        return bool(self.given_rows)

    @property
    def arguments(self) -> dict[str, Any]:
        """What the task's command and function take besides settings. The first needs no flag."""
        return {}

    @property
    def subject(self) -> str:
        """What a label says after the task's title."""
        return f" from {self.source}" if self.source else ""

    def change(self, units: Collection[Unit] = (), named: bool = False) -> Change:
        """Return the ablation of some units. Unlike those that the task found, `named` units may act anywhere."""
        positions = self.where or ("all" if named else self.found_at)
        return Change(frozenset(units), self.ablation or self.usual_ablation, positions)

    @property
    def set_change(self) -> Change:
        """The whole change that the `set` stage tests. Units that stand beside a direction are zeroed by default."""
        usual = "zero" if "d:" in self.units else self.usual_ablation
        return read_change(
            self.units,
            self.add,
            ablation=self.ablation or usual,
            where=self.where or "all",
            scale_by=self.scale_by,
            keep_only=self.keep_only,
        )

    def testing(self, change: Change) -> Self:
        """Return these settings with a `set_change` that is this change."""
        return self.changed(**as_settings(change))

    def test_draws(self, named: bool = False) -> int:
        """Return enough draws for a p of 0.05, unless a task's own units are tested before the last position.

        That costs the most, so it takes `full_test`.
        """
        full = named or self.full_test or self.change().positions == "last"
        return max(self.draws, FULL_DRAWS) if full else self.draws

    def change_words(self, change: Change) -> str:
        """Return what a change does to a unit, to follow "is" or "was"."""
        if change.action in ("zero", "scale"):
            return f"{'set to zero' if change.action == 'zero' else f'multiplied by {change.amount:g}'} {change.at()}"
        if change.action == "mean" and not self.averaged_inputs:
            return f"given its mean over unrelated, model-written sentences {change.at()}"
        *others, source = self.averaged_inputs or self.inputs[:1]
        noun = source if source in ("prompt", "counterfactual") else f"{source} input"
        if change.action == "mean":
            over = "prompts and counterfactuals together" if others else f"{noun}s"
            own = "" if change.where == "last" else ", with a mean of its own for each position"
            return f"given its mean over {over} {change.at()}{own}"
        if source == "counterfactual":
            return f"given its value on the counterfactual {change.at()}, which writes the counterfactual in"
        return f"given its value on another sample’s {noun} {change.at()}"

    @field_validator("where")
    @classmethod
    def _sorted_positions(cls, text: str | None) -> str | None:
        return parse_positions(text or "") or None

    @field_validator("*")
    @classmethod
    def _within_limits(cls, value: Any, field: Any) -> Any:
        option = cls.options().get(field.field_name)
        own_metric = field.field_name == "metric" and value.startswith(OWN)
        if option and not option.admits(value) and not own_metric:
            raise option.refusal(value)
        return value

    @field_validator("units")
    @classmethod
    def _sorted_units(cls, text: str) -> str:
        return tidy_members(text)

    @field_validator("side_text", "related")
    @classmethod
    def _side_lines(cls, text: str, field: Any) -> str:
        lines = side_texts.lines(text) if field.field_name == "side_text" else side_texts.related(text)
        return text if lines else ""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.keep_only and not self.units:
            raise LesionError(f"{keyword('keep_only')} needs a set to keep. Name one, or turn it off.")
        if self.samples_of and not self.units:
            raise LesionError(
                f"{keyword('samples_of')} serves only to test a set. Name one, or leave that out."
            )
        change = self.set_change
        change.require_consistent()
        if change.removed and not change.units and change.action in ("mean", "resample"):
            raise LesionError(
                "A direction is removed or added, and has no mean and no counterfactual. Leave out "
                f"{keyword('ablation')}."
            )
        if self.system and not self.chat:
            raise LesionError("A system message belongs to a chat. Turn chat on, or leave the message out.")
        return self


def count_setting(default: int | None, label: str, help: str, low: int = 1, high: int = MAX_SAMPLES) -> Any:
    return setting(default, label, help, low=low, high=high)


def share_setting(default: float, label: str, help: str) -> Any:
    return setting(default, label, help, low=0, high=1)


SAMPLES_SETTING = count_setting(
    48, "Samples", "How many to use in all. Some choose the units, and the others test them.", low=2
)
