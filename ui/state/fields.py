"""The settings that users choose, as the studies declare them: in the sidebar, the URL and the labels."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lesion.core.errors import LesionError, reworded
from lesion.core.model.positions import at_words
from lesion.core.stages.options import Option
from lesion.core.stages.settings import Settings
from lesion.core.tasks import registry
from lesion.core.tasks.registry import TASKS
from lesion.ui.state.tasks import app_task

_STUDIES = [name for name, task in TASKS.items() if task.tests_sets or app_task(name).writes_replies]
#: Each setting of any study, by name.
OPTIONS = {name: option for study in _STUDIES for name, option in TASKS[study].settings.options().items()}
#: The settings that name a set to test. The app has the view's one change in their place.
SET_SETTINGS = ("units", "add", "keep_only", "scale_by", "samples_of")
#: The labels of the controls that messages name, and that are not among the settings in the sidebar.
_LABELS = {
    "model": "Model",
    "precision": "Precision",
    "device": "Device",
    "revision": "Revision",
    "workers": "Ray workers",
    "ray": "Ray address",
    "preset": "Size of run",
    "encoding": "Encoding",
    "columns": "Columns",
    "pair_rows": "Pair the rows",
    "lists_as_text": "Keep lists as text",
    "set": "Sets",
    "toward": "Point towards",
    "zero": "Toggle by name",
    "units": "Toggle by name",
    "scale_by": "Scale them by",
    "keep_only": "Keep only these units",
    "prefill": "The reply begins",
}


@dataclass(frozen=True)
class Form:
    """A study's settings before the user's choices: a preset, the data, and what suits that data."""

    study: str
    size: str = "quick"
    data: Mapping[str, Any] = field(default_factory=dict)
    suited: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def options(self) -> Mapping[str, Option]:
        options = TASKS[self.study].settings.options()
        return {name: option for name, option in options.items() if name not in SET_SETTINGS}

    def usual(self, name: str) -> Any:
        preset = TASKS[self.study].settings.presets.get(self.size, {})
        return {**preset, **self.suited}.get(name, self.options[name].default)

    def check(self, chosen: Mapping[str, Any]) -> None:
        """Raises a `LesionError` unless the study can have these settings together."""
        TASKS[self.study].settings.preset(self.size, **chosen, **app_task(self.study).any_data)

    def accepted(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the user's choices that this study has, and can have together."""
        own = {name: chosen[name] for name in self.options if name in chosen}
        with suppress(LesionError):
            self.check(own)
            return own
        kept: dict[str, Any] = {}
        for name, value in own.items():
            with suppress(LesionError):
                self.check(kept | {name: value})
                kept[name] = value
        return kept

    def value(self, chosen: Mapping[str, Any], name: str) -> Any:
        return self.accepted(chosen).get(name, self.usual(name))

    def settings(self, chosen: Mapping[str, Any]) -> Settings:
        return TASKS[self.study].settings.preset(
            self.size, **{**self.suited, **self.accepted(chosen), **self.data}
        )


def usable(size: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that some study accepts."""
    return {name: value for study in _STUDIES for name, value in Form(study, size).accepted(chosen).items()}


def without_set(settings: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return some of a run's settings, less those that spell the change that it tests."""
    spelling = (*SET_SETTINGS, "ablation", "where") if settings.units else SET_SETTINGS
    return {name: value for name, value in chosen.items() if name not in spelling}


def data_of(settings: Settings) -> dict[str, Any]:
    """Return the fields that hold the user's data, or nothing for a task that makes its own samples."""
    if not settings.holds_data and not settings.as_json().get("graph"):
        return {}
    return {name: value for name, value in settings.as_json().items() if name not in settings.options()}


def described(chosen: Mapping[str, Any]) -> list[str]:
    """Each setting in a few words, such as "seed 3"."""

    def words(option: Option, value: Any) -> str:
        label = option.label[0].lower() + option.label[1:]
        if option.name == "where" and value:
            return f"units changed {at_words(value)}"
        if option.kind is bool:
            return label if value else f"{label} off"
        text = "automatic" if value is None else option.text(value)
        text = text if len(text) <= 40 else text[:39] + "…"
        typed = option.kind is str and not option.choices and value is not None
        return f"{label} “{text}”" if typed else f"{label} {text}"

    return [words(registry.OPTIONS[name], value) for name, value in chosen.items()]


def _label(name: str, value: Any) -> str:
    option = registry.OPTIONS.get(name)
    label = _LABELS.get(name) or (option.label if option else name.replace("_", " ").capitalize())
    if value is False:
        return f"“{label}” off"
    return f"“{label}” set to {value}" if option and value is not None and value is not True else f"“{label}”"


def with_labels(message: str) -> str:
    """Return a message as the app words it: each setting that it names is the label of a control."""
    return reworded(message, _label)
