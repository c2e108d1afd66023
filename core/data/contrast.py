"""Words in any script: how many a text has, and in which a prompt differs from its counterfactual."""

import re
from difflib import SequenceMatcher

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
#: A number, a word, or one character of a script that has no spaces.
_WORD = re.compile(rf"\d+(?:[.,]\d+)+|[^\W{_UNSPACED}]+|\w")


def count_words(text: str) -> int:
    """Return about how many words a text has. Numbers, ids and links are none, and two unspaced characters are one."""
    start = text[:500]
    words = [word for word in re.sub(f"[{_UNSPACED}]", " ", start).split() if not re.search(r"[\d_/@]", word)]
    return sum(any(map(str.isalpha, word)) for word in words) + len(
        re.findall(f"[{_UNSPACED}]{{1,2}}", start)
    )


def _differing(prompt: str, counterfactual: str) -> set[str]:
    ours, theirs = (_WORD.findall(text.casefold()) for text in (prompt, counterfactual))
    if len(ours) == len(theirs):
        return {word for both in zip(ours, theirs, strict=True) if both[0] != both[1] for word in both}
    stretches = SequenceMatcher(None, ours, theirs).get_opcodes()
    return {word for tag, a, b, c, d in stretches if tag != "equal" for word in ours[a:b] + theirs[c:d]}


def repeated_difference(text: str, prompt: str, counterfactual: str, following: str = "") -> str | None:
    """The first word of `text` that is one of those in which the pair differs.

    A word that runs on into `following` is not whole, and does not count.
    """
    words = [word[0] for word in _WORD.finditer(text + following) if word.end() <= len(text)]
    differing = _differing(prompt, counterfactual) if words else set()
    return next((word for word in words if word.casefold() in differing), None)
