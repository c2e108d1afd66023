"""A tokenizer's chat template, rendered the same on every day."""

from datetime import date
from typing import Any

from lesion.core.errors import LesionError, first_line

#: What a template is told when it asks for today's date. Llama 3.1's template has this one written in.
DATE = date(2024, 7, 26)

# Templates take only plain data as arguments, so their clock is shadowed by a macro of the same name.
_FILLS = "".join(f"|replace('%{code}', '{DATE.strftime('%' + code)}')" for code in "aAbBdHIjmMpSyY")
_CLOCK = "{% macro strftime_now(format) %}{{ format|replace('%-', '%')" + _FILLS + " }}{% endmacro %}\n"


class ChatTemplate:
    """The template of a transformers tokenizer that has one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source: str = tokenizer.get_chat_template()
        #: The BOS token, if the template writes it as such. SmolLM2's has that id, but to open each turn.
        self.bos: int | None = tokenizer.bos_token_id if "bos_token" in self._source else None

    def _render(self, messages: list[tuple[str, str]], asking: bool) -> str:
        return self._tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in messages],
            chat_template=_CLOCK + self._source,
            add_generation_prompt=asking,
            tokenize=False,
        )

    def prompt(self, text: str, system: str | None = None) -> str:
        """All that the model reads before its reply to `text`."""
        opening = [("system", system)] if system else []
        try:
            return self._render([*opening, ("user", text)], asking=True)
        except Exception as error:  # a template can raise anything
            remedy = (
                "Leave out --system, and begin each prompt with its text" if system else "Leave out --chat"
            )
            raise LesionError(
                f"This model's chat template failed ({first_line(error)}). {remedy}."
            ) from error

    def after_reply(self) -> str:
        """What the template writes once a reply is over."""
        try:
            return self._render([("user", "Hello"), ("assistant", "REPLY")], asking=False).partition("REPLY")[
                2
            ]
        except Exception:  # `prompt` reports a broken template, if chat is ever asked for
            return ""
