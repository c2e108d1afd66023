"""The settings of the typo study."""

from typing import Any, ClassVar, Literal

from pydantic import field_validator

from lesion.core.data.papers.typo_kinds import TYPO_KINDS
from lesion.core.data.papers.words import DEFAULT_PROMPT, SLOT, check_prompt
from lesion.core.model.spec import ModelSpec
from lesion.core.stages.options import setting
from lesion.core.stages.settings import SAMPLES_SETTING, Settings, count_setting, share_setting


class TypoSettings(Settings):
    study = "typos"
    inputs = ("typo", "clean", "split")
    noun = "sample"
    accuracy_words = "accuracy with typos"
    usual_ablation = "zero"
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
    samples: int = SAMPLES_SETTING
    identify: int | None = count_setting(
        None, "Samples that choose units", "The others are held out. By default a third, and at most 100."
    )
    typos: int = count_setting(
        1, "Typos", "One goes into each of this many of the most important tokens.", high=1000
    )
    kind: str = setting(
        "insert", "Kind of typo", "The paper inserts a letter or a digit.", choices=TYPO_KINDS
    )
    neuron_share: int | float = share_setting(0.005, "Share of neurons", "How many count as typo neurons.")
    head_share: int | float = share_setting(0.015, "Share of heads", "How many count as typo heads.")
    head_score: Literal["mean", "sum"] = setting(
        "mean",
        "Head score",
        "Whether a head's score is the mean or the sum over the tokens. The paper writes a sum, but its tables "
        "fit the mean.",
    )
    prompt: str = setting(DEFAULT_PROMPT, "Prompt", "Each definition takes the place of {definition}.")
    importance_from: str | None = setting(
        None,
        "Model that places the typos",
        "Typos go into the most important tokens. A smaller model with the same tokenizer can rank those.",
    )
    samples_from: str | None = setting(
        None, "Share samples with", "A model with the same tokenizer, whose samples are tried first."
    )
    keep_copies: bool = setting(
        False,
        "Allow a word in its own definition",
        "Keep definitions that contain their own word, which the model could simply copy.",
    )
    screen_all: bool = setting(
        False,
        "Try every word",
        "Score every word and keep the likeliest, and do not stop when there are enough.",
    )
    many: int = count_setting(
        16, "Many typos", "The most typos that a text gets when many are compared with few.", high=1000
    )
    curve: tuple[int, ...] = setting(
        (0, 1, 2, 4, 8, 16), "Typos on the curve", "The numbers of typos to try.", low=0, high=1000
    )
    role_units: int = count_setting(
        2,
        "Units tested singly",
        "How many units of each predicted role are also tested one by one.",
        high=1000,
    )
    neuron_draws: int | None = count_setting(
        None,
        "Random sets for the typo neurons",
        "How many sets from the same layers they are tested against, if more than usual.",
        high=1000,
    )
    #: The user's own words and definitions, in the place of `words`.
    rows: tuple[tuple[str, str], ...] = ()
    #: Or their own task: a prompt, its answer, and their misspelt version of the prompt or "".
    prompts: tuple[tuple[str, str, str], ...] = ()

    @property
    def averaged_inputs(self) -> tuple[str, ...]:
        return ("clean",)

    @property
    def given_rows(self) -> tuple[Any, ...]:
        return self.prompts or self.rows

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
