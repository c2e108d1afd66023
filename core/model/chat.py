"""A tokenizer's chat template, rendered the same on every day."""

import re
from datetime import date
from functools import cached_property
from typing import Any

from lesion.core.errors import LesionError, first_line, keyword

#: What a template is told when it asks for today's date. Llama 3.1's template has this one written in.
DATE = date(2024, 7, 26)

# Templates take only plain data as arguments, so their clock is shadowed by a macro of the same name.
_FILLS = "".join(f"|replace('%{code}', '{DATE.strftime('%' + code)}')" for code in "aAbBdHIjmMpSyY")
_CLOCK = "{% macro strftime_now(format) %}{{ format|replace('%-', '%')" + _FILLS + " }}{% endmacro %}\n"
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_WITHOUT_SYSTEM = f"Leave out {keyword('system')} or the system turn, and begin each prompt with its text"

#: Messages, each as its role and its content.
Turns = tuple[tuple[str, str], ...]


class ChatTemplate:
    """The template of a transformers tokenizer that has one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source: str = tokenizer.get_chat_template()
        #: The BOS token, if the template writes it as such. SmolLM2's has that id, but to open each turn.
        self.bos: int | None = tokenizer.bos_token_id if "bos_token" in self._source else None

    @property
    def can_think(self) -> bool:
        return any(mark in self._source for mark in ("enable_thinking", "<think>", _FINAL_CHANNEL))

    def _render(self, messages: Turns, **ending: bool) -> str:
        return self._tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in messages],
            chat_template=_CLOCK + self._source,
            tokenize=False,
            **{"enable_thinking": False} | ending,
        )

    def _without_thought(self, rendered: str) -> str:
        """Close the thought of a template that has no switch for it, as DeepSeek-R1's and GPT-OSS's have none."""
        if rendered.rstrip().endswith("<think>"):
            return f"{rendered}\n</think>\n\n"
        if _FINAL_CHANNEL in self._source and rendered.endswith("assistant"):
            return rendered + _FINAL_CHANNEL
        return rendered

    def prompt(self, text: str, earlier: Turns = (), reply_start: str = "", thinking: bool = False) -> str:
        """All that the model reads: the earlier turns, the user's `text`, and the start of its own reply.

        Unless it is `thinking`, a model that can think has had an empty thought, and its next token is its answer.
        """
        messages, words = (*earlier, ("user", text)), reply_start.rstrip()
        try:
            if words:
                rendered = self._render((*messages, ("assistant", words)), continue_final_message=True)
            elif thinking:
                rendered = self._render(messages, add_generation_prompt=True, enable_thinking=True)
            else:
                rendered = self._without_thought(self._render(messages, add_generation_prompt=True))
        except Exception as error:  # a template can raise anything
            if any(role != "system" for role, _ in earlier):
                remedy = "Check the roles of the earlier turns, and their order"
            elif earlier:
                remedy = _WITHOUT_SYSTEM
            else:
                remedy = f"Leave out {keyword('prefill')}" if words else f"Turn off {keyword('chat')}"
            raise LesionError(
                f"This model's chat template failed ({first_line(error)}). {remedy}."
            ) from error
        if any(role == "system" and content.strip() not in rendered for role, content in earlier):
            raise LesionError(f"This model's chat template drops system messages. {_WITHOUT_SYSTEM}.")
        return rendered + reply_start[len(words) :]  # some templates trim a message

    def _probe(self, *messages: tuple[str, str], asking: bool = False) -> str:
        try:
            return self._render(messages, add_generation_prompt=asking)
        except Exception:  # `prompt` reports a broken template, if chat is ever asked for
            return ""

    def after_reply(self) -> str:
        """What the template writes once a reply is over."""
        return self._probe(("user", "Hello"), ("assistant", "REPLY")).partition("REPLY")[2]

    @cached_property
    def _marks(self) -> list[str]:
        """What the template writes to open a user's message, and what it writes from there to the reply."""
        rendered = self._probe(("user", "Hello"), ("assistant", "REPLY"), ("user", "MESSAGE"), asking=True)
        before, _, after = rendered.partition("REPLY")[2].partition("MESSAGE")
        opening = before.strip().removeprefix(self.after_reply().strip())
        return [mark.strip() for mark in (opening, after) if mark.strip()]

    def mark_in(self, text: str) -> str | None:
        """Return a mark of this template that the text contains, which shows that it is wrapped already.

        A mark of plain words, such as `USER:`, counts only if the text has the other mark too.
        """
        found = [mark for mark in self._marks if mark in text]
        return next((mark for mark in found if len(found) > 1 or re.search(r"[<\[]", mark)), None)
