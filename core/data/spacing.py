"""The space that people leave out between a prompt and its answer."""

import unicodedata

from lesion.core.model.tokens import Tokens

_UNSPACED_SCRIPTS = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
    "IDEOGRAPHIC",
    "FULLWIDTH",
)


def _opens(prompt: str) -> bool:
    """Whether the prompt ends in an opening quote or bracket. A straight quote opens unless it ends a word."""
    if prompt[-1] in "\"'`":
        return len(prompt) == 1 or prompt[-2].isspace() or prompt[-2] in "([{=:"
    return unicodedata.category(prompt[-1]) in ("Ps", "Pi") or prompt[-1] == "„"


def _is_punctuation(answer: str) -> bool:
    """Whether the answer begins with a mark that follows a word closely: not a sign, or an opening one."""
    if answer[0] == "-" and answer[1:2].isdigit():
        return False
    if answer[0] == '"' and answer[1:2].isalnum():
        return False
    category = unicodedata.category(answer[0])
    return category.startswith("P") and category not in ("Ps", "Pi")


def spaced(prompt: str, answer: str) -> str:
    """The answer, with a space before it if running text would have one."""
    if not prompt or not answer:
        return answer
    last, first = prompt[-1], answer[0]
    joined = (
        last.isspace()
        or first.isspace()
        or (last.isdigit() and first.isdigit())
        or _opens(prompt)
        or _is_punctuation(answer)
        or any(unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS) for character in (last, first))
    )
    return answer if joined else " " + answer


def following(tokens: Tokens, prompt: str, answer: str, add_spaces: bool = True) -> str:
    """The answer as it follows the prompt: with one space between, whichever of the two brings it.

    In a chat it follows the prefill. At the start of a reply it has only the space that the template writes. None
    is added before an added token, which a space cannot join.
    """
    prompt = tokens.before_answer(prompt)
    if not add_spaces or not prompt or not answer:
        return tokens.as_answer(answer)
    first = tokens.encode(answer)[len(tokens.opening) :][:1]
    if first and tokens.is_added(first[0]) and tokens.piece(first[0]).strip():
        return answer
    return spaced(prompt, answer.removeprefix(" ") if prompt.endswith(" ") else answer)


def ending_space(tokens: Tokens, prompt: str) -> str | None:
    """What to tell the user of a prompt that ends in a space, if the space is a token by itself."""
    text = tokens.before_answer(prompt)
    if not text.endswith(" ") or tokens.piece(tokens.encode(text)[-1]).strip():
        return None
    return (
        f"The {'prefill' if tokens.chat else 'prompt'} ends in a space, which becomes a token by itself. Most "
        "words bring their own space, so the model now expects what has none, such as a digit. Leave the "
        "space out if a word should follow."
    )
