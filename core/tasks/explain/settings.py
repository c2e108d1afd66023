"""What is to be explained, and how a node is cut."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from lesion.core.errors import LesionError, keyword
from lesion.core.stages.options import setting
from lesion.core.stages.settings import FRAMING, Settings

MAX_TOKEN = 1000


class ExplainSettings(Settings):
    study = "explain"
    only = ("seed", "ablation", *FRAMING)

    ablation: Literal["mean", "zero"] = setting(
        "mean",
        "How to cut a node",
        "What a node is given when it is cut: its mean over unrelated sentences, or zero.",
    )
    prompt: str = ""
    #: What should follow the prompt. By default it is the model's own reply.
    answer: str = ""
    #: What the answer is contrasted with. By default it is the ten likeliest other tokens.
    versus: str = ""
    #: Which token of the answer or the reply is explained, from 0. The earlier ones join the prompt.
    token: int = 0
    prefill: str = ""

    @property
    def averaged_inputs(self) -> tuple[str, ...]:
        return ()

    @property
    def arguments(self) -> dict[str, Any]:
        names = ("prompt", "answer", "versus", "token", "prefill")
        return {name: value for name, value in self if name in names and value}

    @property
    def subject(self) -> str:
        return f" of “{'…' if len(self.prompt) > 40 else ''}{self.prompt[-40:]}”"

    @field_validator("prompt", "answer", "versus", "prefill", mode="before")
    @classmethod
    def _text(cls, value: Any, field: Any) -> Any:
        if not isinstance(value, str | None):
            raise LesionError(f"The {field.field_name} is {value!r:.60}. Give one text.")
        return value or ""

    @field_validator("token", mode="before")
    @classmethod
    def _token(cls, value: Any) -> Any:
        if type(value) is not int or not 0 <= value <= MAX_TOKEN:
            raise LesionError(
                f"The token is {value!r:.60}. Give its number in the reply, from 0 to {MAX_TOKEN:,}."
            )
        return value

    @model_validator(mode="after")
    def _askable(self) -> Self:
        if not self.prompt:
            raise LesionError("The prompt is empty. Type some text for the model to continue.")
        if self.answer and self.versus and self.token:
            raise LesionError(
                "An answer is contrasted with another at the first token that tells them apart, so no later token "
                f"can be chosen. Leave out {keyword('versus')} or {keyword('token')}."
            )
        return self
