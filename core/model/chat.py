"""A tokenizer's chat template, rendered the same on every day."""

import re
from datetime import date
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from lesion.core.errors import LesionError, first_line, keyword
from lesion.core.model.thoughts import FINAL_CHANNEL, SWITCHES, THOUGHTS, unprompted_thought

#: What a template is told when it asks for today's date. Llama 3.1's template has this one written in.
DATE = date(2024, 7, 26)

# Templates take only plain data as arguments, so their clock is shadowed by a macro of the same name.
_FILLS = "".join(f"|replace('%{code}', '{DATE.strftime('%' + code)}')" for code in "aAbBdHIjmMpSyY")
_CLOCK = "{% macro strftime_now(format) %}{{ format|replace('%-', '%')" + _FILLS + " }}{% endmacro %}\n"
_MESSAGE = ("user", "MESSAGE")
_WITHOUT_SYSTEM = f"Leave out {keyword('system')} or the system turn, and begin each prompt with its text"

#: Messages, each as its role and its content.
Turns = tuple[tuple[str, str], ...]


class _Reply(NamedTuple):
    """What a template writes from the end of the user's message to the start of the reply."""

    asking: str  # in a prompt that asks for a reply
    before_answer: str  # in the finished conversation, with an empty thought if the model thinks
    before_prefill: str
    thinks: bool


class ChatTemplate:
    """The template of a transformers tokenizer that has one. `name` is that of its model."""

    def __init__(self, tokenizer: Any, name: str = "") -> None:
        self._tokenizer, self._name = tokenizer, PurePath(name).name
        self._source: str = tokenizer.get_chat_template()
        #: The BOS token, if the template writes it as such. SmolLM2's has that id, but to open each turn.
        self.bos: int | None = tokenizer.bos_token_id if "bos_token" in self._source else None

    def _render(self, messages: Turns, asking: bool, thinking: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in messages],
            chat_template=_CLOCK + self._source,
            tokenize=False,
            add_generation_prompt=asking,
            **dict.fromkeys(SWITCHES, thinking),
        )

    @cached_property
    def _has_switch(self) -> bool:
        return self._probe(_MESSAGE, asking=True) != self._probe(_MESSAGE, asking=True, thinking=True)

    @cached_property
    def _reply(self) -> _Reply:
        """Find how a reply begins, by comparing a prompt with the same conversation once it is finished."""
        prompt = self._probe(_MESSAGE, asking=True)
        asking = prompt.rpartition("MESSAGE")[2]
        finished = self._probe(_MESSAGE, ("assistant", "REPLY")).rpartition("MESSAGE")[2]
        finished = finished.partition("REPLY")[0] if "REPLY" in finished else asking
        own = finished if finished.startswith(asking) else asking
        if opened := next((t for t in THOUGHTS if own.rstrip().endswith(t.opening)), None):
            closing = opened.empty.removeprefix(opened.opening).removeprefix("\n")
            return _Reply(asking, own + closing, own + closing, thinks=True)
        if FINAL_CHANNEL in self._source and asking.endswith("assistant"):
            own = asking + FINAL_CHANNEL
        if FINAL_CHANNEL in own or any(thought.closing in own for thought in THOUGHTS):
            return _Reply(asking, own, own, thinks=True)
        if thought := unprompted_thought(self._name, self._source, prompt, self._has_switch):
            return _Reply(asking, own + thought.empty, own + thought.empty, thinks=True)
        # A few templates write other white space before a reply that they are given than before one that they ask for.
        return _Reply(asking, own, finished if finished.rstrip() == asking.rstrip() else own, thinks=False)

    @property
    def can_think(self) -> bool:
        return self._has_switch or self._reply.thinks

    @cached_property
    def _trims(self) -> bool:
        return "  REPLY" not in self._probe(_MESSAGE, ("assistant", "  REPLY"))

    def _begun(self, before: str, text: str) -> str:
        """Return a reply's text as the template writes it after `before`, with any space that `before` ends in."""
        if self._trims and text.strip():
            text = text.lstrip()
        return " " + text.removeprefix(" ") if before.endswith(" ") else text

    def as_reply(self, text: str) -> str:
        """Return a reply's text as it follows `prompt` in the finished conversation.

        Mistral's SentencePiece templates, for example, put a space before it, which joins its first token.
        """
        return self._begun(self._reply.before_answer, text)

    def _with_reply(self, messages: Turns, reply_start: str, thinking: bool) -> str:
        # Every prompt is made from the one that asks for a reply. In a finished conversation some templates leave
        # out the system message, or the thought.
        if thinking:
            return self._render(messages, asking=True, thinking=True)
        if own := next((t for t in THOUGHTS if reply_start.startswith(t.opening)), None):
            asking = self._render(messages, asking=True, thinking=True)
            return re.sub(rf"{re.escape(own.opening)}\s*$", "", asking) + reply_start
        asking, reply = self._render(messages, asking=True), self._reply
        before = reply.before_prefill if reply_start else reply.before_answer
        if not asking.endswith(
            reply.asking
        ):  # these turns end the prompt in another way, as a system message can
            return asking + reply_start
        start = self._begun(before, reply_start) if reply_start else ""
        return asking.removesuffix(reply.asking) + before.removesuffix(" ") + start

    def prompt(self, text: str, earlier: Turns = (), reply_start: str = "", thinking: bool = False) -> str:
        """Return all that the model reads: the earlier turns, the user's `text`, and the start of its own reply.

        Unless it is `thinking`, a model that can think has had an empty thought, and its next token is its answer.
        A `reply_start` that opens a thought takes the place of the empty one.
        """
        try:
            rendered = self._with_reply((*earlier, ("user", text)), reply_start, thinking)
        except Exception as error:  # a template can raise anything
            if any(role != "system" for role, _ in earlier):
                remedy = "Check the roles of the earlier turns, and their order"
            else:
                remedy = _WITHOUT_SYSTEM if earlier else f"Turn off {keyword('chat')}"
            raise LesionError(
                f"This model's chat template failed ({first_line(error)}). {remedy}."
            ) from error
        if any(role == "system" and content.strip() not in rendered for role, content in earlier):
            raise LesionError(f"This model's chat template drops system messages. {_WITHOUT_SYSTEM}.")
        if thinking and earlier and rendered == self.prompt(text, earlier):
            raise LesionError(
                "This model's chat template turns thinking on only in its own system message, which yours replaces. "
                f"Leave out {keyword('system')}, or turn off {keyword('thinking')}."
            )
        return rendered

    def _probe(self, *messages: tuple[str, str], asking: bool = False, thinking: bool = False) -> str:
        try:
            return self._render(messages, asking, thinking)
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
