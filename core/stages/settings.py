"""Each study's settings, and their presets.

A setting is one field. Its flag, its place in the sidebar and the URL, its validation and its line in the
manual all come from that field.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from lesion.core.data import side_texts
from lesion.core.data.cells import Cell
from lesion.core.data.chats import Chats
from lesion.core.data.typo_kinds import TYPO_KINDS
from lesion.core.data.words import DEFAULT_PROMPT, SLOT, check_prompt
from lesion.core.errors import LesionError
from lesion.core.methods.metrics import METRICS, OWN, Scale
from lesion.core.model.changes import Where
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import format_units, parse_receivers, parse_units
from lesion.core.runs import upgrade
from lesion.core.stages.options import Option, setting

PRESETS = ("quick", "standard", "paper")
MAX_SAMPLES = 1_000_000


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

    study: ClassVar[str]
    #: What each preset changes of the defaults, which are `quick`.
    presets: ClassVar[dict[str, dict[str, Any]]]

    seed: int = setting(0, "Seed", "Fixes every random choice.", low=0, high=2**32)
    draws: int = setting(2, "Draws", "How many sets each random control draws.", low=1, high=1000)
    full_test: bool = setting(
        False,
        "Full test",
        "Give the tests of a study's own units at every position 19 draws too, which a p of 0.05 needs.",
    )
    ablation: Literal["mean", "resample", "zero"] | None = setting(
        None, "Ablation", "What an ablated unit is given. By default zero for typos, and else the mean."
    )
    units: str = setting("", "Set to test", "Units such as 24.2,n30.17, for the set stage to test.")
    keep_only: bool = setting(
        False, "Keep only the set", "Ablate everything of the set's kind but the set, to see if it is enough."
    )
    chat: bool = setting(
        False, "Chat", "Make each text the user's message, in the tokenizer's chat template."
    )
    system: str | None = setting(None, "System message", "Put before each message of a chat.")
    bos: bool | None = setting(
        None, "Opening token", "Begin each prompt with BOS. By default, as the model's tokenizer does."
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

    def __init__(self, **values: Any) -> None:
        if unknown := sorted(set(values) - set(type(self).model_fields)):
            known = ", ".join(self.options())
            raise LesionError(f"The {self.study} study has no setting {', '.join(unknown)}. It has {known}.")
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
        return {
            name: Option.of(name, cls.model_fields[name]) for name in names if cls.model_fields[name].title
        }

    @classmethod
    def preset(cls, name: str = "quick", **changes: Any) -> Self:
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
        return {name: value for name, value in self if value != fields[name].default and name != "reading"}

    def differences(self) -> tuple[str, dict[str, Any]]:
        """The nearest preset, and the options that differ from it."""

        def apart(preset: str) -> dict[str, Any]:
            usual = {name: option.default for name, option in self.options().items()}
            usual |= self.presets.get(preset, {})
            return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}

        nearest = min(PRESETS, key=lambda preset: len(apart(preset)))
        return nearest, apart(nearest)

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
        return format_units(parse_units(text))

    @field_validator("side_text", "related")
    @classmethod
    def _side_lines(cls, text: str, field: Any) -> str:
        lines = side_texts.lines(text) if field.field_name == "side_text" else side_texts.related(text)
        return text if lines else ""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.keep_only and not self.units:
            raise LesionError("The setting keep_only needs a set to keep. Name one, or turn it off.")
        if self.system and not self.chat:
            raise LesionError("A system message belongs to a chat. Turn chat on, or leave the message out.")
        return self


def _count(default: int | None, label: str, help: str, low: int = 1, high: int = MAX_SAMPLES) -> Any:
    return setting(default, label, help, low=low, high=high)


def _share(default: float, label: str, help: str) -> Any:
    return setting(default, label, help, low=0, high=1)


_SAMPLES = _count(48, "Samples", "Kept after screening, both parts together.", low=2)


class TypoSettings(Settings):
    study = "typos"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "standard": {"samples": 300, "draws": 5, "curve": tuple(range(17)), "role_units": 4},
        "paper": {
            "words": "wordnet",
            "samples": 5000,
            "screen_all": True,
            "draws": 20,
            "curve": tuple(range(17)),
            "role_units": 32,
        },
    }

    words: Literal["starter", "wordnet"] = setting(
        "starter", "Words", "A model-written list of everyday words, or WordNet."
    )
    samples: int = _SAMPLES
    identify: int | None = _count(
        None, "Samples that choose units", "The others are held out. By default a third, and at most 100."
    )
    typos: int = _count(
        1, "Typos", "One goes into each of this many of the most important tokens.", high=1000
    )
    kind: str = setting(
        "insert", "Kind of typo", "The paper inserts a letter or a digit.", choices=TYPO_KINDS
    )
    neuron_share: int | float = _share(0.005, "Share of neurons", "How many count as typo neurons.")
    head_share: int | float = _share(0.015, "Share of heads", "How many count as typo heads.")
    head_score: Literal["mean", "sum"] = setting(
        "mean",
        "Head score",
        "Over an attention map's rows. The paper prints a sum, but its tables fit the mean.",
    )
    prompt: str = setting(DEFAULT_PROMPT, "Prompt", "Each definition takes the place of {definition}.")
    importance_from: str | None = setting(
        None, "Importance from", "A smaller model with the same tokenizer, to rank the tokens."
    )
    samples_from: str | None = setting(
        None, "Share samples with", "A model with the same tokenizer, whose samples are tried first."
    )
    keep_copies: bool = setting(False, "Keep copies", "Keep definitions that contain their own word.")
    screen_all: bool = setting(False, "Screen all", "Score every word, and keep the likeliest.")
    many: int = _count(16, "Many typos", "The most typos in an input of the many stage.", high=1000)
    curve: tuple[int, ...] = setting(
        (0, 1, 2, 4, 8, 16), "Typos on the curve", "The numbers of typos to try.", low=0, high=1000
    )
    role_units: int = _count(2, "Units tested singly", "From each of the four nominated groups.", high=1000)
    neuron_draws: int | None = _count(
        None,
        "Draws for the typo neurons",
        "Layer-matched sets in their test, if not as many as draws.",
        high=1000,
    )
    #: The user's own words and definitions, in the place of `words`.
    rows: tuple[tuple[str, str], ...] = ()
    #: Or their own task: a prompt, its answer, and their misspelt version of the prompt or "".
    prompts: tuple[tuple[str, str, str], ...] = ()

    @property
    def frame(self) -> str:
        """The text around what takes the typos. The user's own prompts have none."""
        return SLOT if self.prompts else self.prompt

    @field_validator("prompt")
    @classmethod
    def _has_slot(cls, prompt: str) -> str:
        check_prompt(prompt)
        return prompt

    @field_validator("samples_from", "importance_from")
    @classmethod
    def _model_name(cls, name: str | None) -> str | None:
        return None if name is None else ModelSpec(name).name


def _metric(default: str, help: str) -> Any:
    return setting(default, "Metric", help, choices=tuple(METRICS))


def _mean_over(default: str) -> Any:
    return setting(
        default,
        "Mean over",
        "Which prompts an ablated unit's mean comes from. If all counterfactuals are of one class, their mean alone "
        "writes that class in.",
    )


class PatchSettings(Settings):
    """What arithmetic and the user's own pairs have in common."""

    metric: str = _metric("logit", "What every patch is measured by.")
    effect_scale: Scale | None = setting(
        None,
        "Effects as a share of",
        "The gap between prompt and counterfactual, the metric's unpatched mean, or nothing (raw). By default the "
        "gap for logit-diff and prob-diff, the mean for logit, and otherwise raw.",
    )
    where: Where | None = setting(
        None,
        "Knock out at",
        "The last position, or all. By default, units that patching finds at the last position are ablated there, "
        "and units that you name at every position.",
    )
    mean_over: Literal["both", "counterfactuals"] = _mean_over("counterfactuals")
    neurons_at: str | None = setting(
        None,
        "Rank neurons at",
        "A named position, such as a template's slot, at which neurons are ranked by their total effect. By default "
        "they are ranked by their direct effect at the last position.",
    )
    top: int = _count(10, "Key heads", "How many of the strongest heads are knocked out.")
    keep_share: int | float = _share(
        0.9, "Accuracy to keep", "The share that the smallest set of heads must keep."
    )
    estimate: bool = setting(
        False, "Estimate", "Rank all heads by a gradient, and compute only the strongest 32 exactly."
    )
    reverse: bool = setting(False, "Reverse", "Patch the prompt's values into the counterfactual run.")
    receivers: int = _count(1, "Heads to trace", "How many key heads have their inputs traced.")
    receiver_samples: int = _count(4, "Pairs to trace", "How many the receivers and positions stages use.")
    receiver_exact: int | None = _count(
        12, "Exact senders", "How many of a traced head's senders are computed exactly. With none, all are."
    )
    total_samples: int = _count(64, "Pairs for total effects", "The most that the total stage uses.")
    edge_samples: int = _count(50, "Pairs for a circuit", "The most that the edges stage takes of each half.")
    edge_steps: int = _count(400, "Steps of the search", "How long the order of edges is learned.")
    edge_seeds: int = _count(2, "Searches", "How many seeds search for a circuit, to be compared.", high=10)
    drop_unequal: bool = setting(
        False, "Leave out unequal pairs", "Let the edges stage leave out pairs whose token counts differ."
    )
    #: A circuit from another tool, packed as a text, for the `graph` stage to measure.
    graph: str = ""


_STANDARD = {"draws": 5, "receivers": 2, "receiver_samples": 16, "receiver_exact": 16}
_PAPER = {"draws": 20, "receivers": 2, "receiver_samples": 500, "receiver_exact": None}


class ArithmeticSettings(PatchSettings):
    study = "arithmetic"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "standard": _STANDARD | {"samples": 256, "side_samples": 36},
        "paper": _PAPER | {"samples": 100_000, "side_samples": 500, "counterfactual": "words"},
    }

    counterfactual: Literal["operands", "words"] = setting(
        "operands", "Counterfactual", "Other numbers, or (the paper's) other words."
    )
    samples: int = _SAMPLES
    group: Literal["prompt", "template", "operands"] = setting(
        "prompt",
        "Hold out and resample by",
        "What is kept whole: samples of one template are not independent.",
    )
    keep_leaks: bool = setting(
        False, "Keep leaks", "Keep counterfactuals on which the model still gives the answer."
    )
    side_samples: int = _count(
        8, "Samples of side stages", "For each transfer template, operation and kind of sentence.", low=2
    )


def usual_metric(rows: Sequence[Any]) -> str:
    """The metric for the user's own pairs. Unlike a raw logit, neither moves when all logits shift together."""
    contrasted = all(isinstance(row, list | tuple) and len(row) == 4 and row[3] != "" for row in rows)
    return "logit-diff" if contrasted else "logprob"


class PairSettings(PatchSettings):
    study = "pairs"
    presets: ClassVar[dict[str, dict[str, Any]]] = {"standard": _STANDARD, "paper": _PAPER}

    metric: str = _metric(
        "logprob",
        "What every patch is measured by. By default logit-diff if every row has a wrong answer, and else logprob.",
    )
    mean_over: Literal["both", "counterfactuals"] = _mean_over("both")
    hold_out: bool = setting(
        False, "Hold out", "Keep half of the pairs to test on, and run every usual stage."
    )
    only_correct: bool = setting(False, "Only correct", "Drop the pairs that the model answers wrongly.")
    add_spaces: bool = setting(
        True,
        "Add spaces",
        "Put a space between prompt and answer where text would have one.",
        flag="--no-space",
    )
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

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.rows:
            raise LesionError("There are no pairs. Give at least one prompt, counterfactual and answer.")
        if self.receiver is not None:
            parse_receivers(self.receiver)
        return self


SETTINGS: dict[str, type[Settings]] = {
    kind.study: kind for kind in (ArithmeticSettings, TypoSettings, PairSettings)
}


def from_record(record: dict[str, Any]) -> Settings:
    """The settings in a run.json."""
    try:
        kind = SETTINGS[record["study"]]
        return kind(**upgrade.settings_of(record, kind.options()))
    except (KeyError, TypeError, AttributeError) as error:
        raise LesionError("This is not the record of a run. Give the run.json that --out wrote.") from error
