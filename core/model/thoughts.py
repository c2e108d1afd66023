"""Whether a chat model thinks before it answers, and what an empty thought of its looks like."""

import re
from typing import NamedTuple


class Thought(NamedTuple):
    """The marks that open and close a thought, and all that a model writes when it has nothing to think."""

    opening: str
    closing: str
    empty: str


_TAGS = Thought("<think>", "</think>", "<think>\n\n</think>\n\n")
THOUGHTS = (_TAGS, Thought("[THINK]", "[/THINK]", "[THINK][/THINK]"))
#: The variables by which templates turn thinking on and off.
SWITCHES = ("enable_thinking", "thinking")
#: gpt-oss thinks in one channel and answers in another. Its template names the latter in a finished reply.
FINAL_CHANNEL = "<|channel|>final<|message|>"
#: Phi-4-mini-reasoning's template has no other sign that the model thinks.
_PHI_REASONING = "an AI math expert"


def unprompted_thought(name: str, source: str, asking: str, has_switch: bool) -> Thought | None:
    """Return the thought with which a model begins its reply although its template does not open one.

    `source` is the template, and `asking` is a prompt that it wrote with thinking turned off. The signs are a default
    system message that asks for a thought, and a template that cuts thoughts out of earlier replies.
    The tokens `<think>` in a vocabulary are no sign: many models have them that never think.
    """
    if asked := next((t for t in THOUGHTS if t.opening in asking and t.closing in asking), None):
        return asked
    if has_switch or FINAL_CHANNEL in source:
        return None
    if _PHI_REASONING in source:
        return _TAGS
    # Some makers give one template to a model that thinks and to an "Instruct" one that does not.
    if "instruct" in name.lower() and not re.search("think|reason", name, re.IGNORECASE):
        return None
    return next((thought for thought in THOUGHTS if thought.closing in source), None)
