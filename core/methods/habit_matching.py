"""Telling a habit in a reply: by words, by a pattern, by its looping, or by a function. This imports no torch."""

import codecs
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import regex

from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.errors import LesionError, first_line
from lesion.core.model.tokens import Ids, Tokens

#: The first character of a match, and the one after its last.
Span = tuple[int, int]
#: A reply loops once this many characters in a row have come before in it.
LOOP = 40
MAX_PATTERN = 5000
#: How long a pattern may search one text.
_SECONDS = 1.0
#: A letter of a script that puts spaces between its words.
_SPACED = regex.compile(r"(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])\w")
#: What lets text after a match undo it: a lookahead, or any way to forbid backtracking.
_LOOKS_AHEAD = regex.compile(r"\(\?[=!>(]|\(\*|[*+?}]\+")
_FUNCTIONS: dict[str, Callable[[str], Any]] = {}


def words_in(text: str) -> list[str]:
    """Return the words and phrases of a list that has commas or line breaks between them."""
    return [word for part in regex.split(r"[,，、\n]", text) if (word := " ".join(part.split()))]


def words_pattern(text: str) -> str:
    """Return the pattern for any of these whole words, in any case. A * stands for any letters."""

    def spelt(word: str) -> str:
        own = {"*": r"\w*", " ": r"\s+", "'": "['’]", "’": "['’]"}
        start, end = (r"\b" if _SPACED.match(edge) else "" for edge in (word[0], word[-1]))
        if not _SPACED.search(word):  # such as **, which is then meant as it stands
            del own["*"]
        return start + "".join(own.get(letter) or regex.escape(letter) for letter in word) + end

    if not (words := words_in(text)):
        raise LesionError("The list of words has no word. Give some, with commas between them.")
    return f"(?i){'|'.join(map(spelt, words))}"


@lru_cache(32)
def _compiled(pattern: str) -> Any:
    if len(pattern) > MAX_PATTERN:
        raise LesionError(f"The pattern or the list of words is over {MAX_PATTERN:,} characters. Shorten it.")
    try:
        return regex.compile(pattern, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise LesionError(
            f"The pattern “{pattern:.80}” is not a valid regular expression: {first_line(error)}. To mean a "
            "bracket, a star or a full stop itself, put a backslash before it."
        ) from None


def _search(pattern: str, text: str) -> Span | None:
    try:
        found = _compiled(pattern).search(text, timeout=_SECONDS)
    except (TimeoutError, MemoryError):
        raise LesionError(
            f"The pattern “{pattern:.80}” takes too long: it searched one short text for over a second. That "
            "happens when a repeated part can match the same text in many ways, as in (a|aa)+. Simplify it."
        ) from None
    return found.span() if found else None


@lru_cache(32)
def require_usable(pattern: str) -> None:
    """Refuse a pattern that is invalid, matches the empty text, or runs out of time on prose or on a loop."""
    letters = sorted({"a", "1", " ", *filter(str.isalnum, pattern)})[:40]
    for text in ("", " ".join(unrelated_sentences()[:4]), *(letter * 64 + "!" for letter in letters)):
        if (span := _search(pattern, text)) and span[0] == span[1]:
            raise LesionError(
                f"The pattern “{pattern:.80}” matches the empty text, so there would be nothing to mark. Make it "
                "need at least one character: write + in the place of *, and leave no | at either end."
            )


def first_loop(text: str) -> Span | None:
    """Return the first `LOOP` characters that have come before. All digits count as one, as in a list that loops."""
    plain, seen = regex.sub(r"\d", "0", text), set()
    for start in range(len(plain) - LOOP + 1):
        if (stretch := plain[start : start + LOOP]) in seen:
            return start, start + LOOP
        seen.add(stretch)
    return None


@contextmanager
def named_function(function: Callable[[str], Any]) -> Iterator[str]:
    """Yield a name that stands for a user's function within this block. What it does is unknown, so the name is new."""
    name = f"{getattr(function, '__name__', type(function).__name__)}:{uuid.uuid4().hex[:12]}"
    _FUNCTIONS[name] = function
    try:
        yield name
    finally:
        del _FUNCTIONS[name]


def _called(name: str, text: str) -> Span | None:
    if name not in _FUNCTIONS:
        raise LesionError(
            "This run's habit was told by a Python function. Run it again from Python, with that."
        )
    found = _FUNCTIONS[name](text)
    span = found.span() if hasattr(found, "span") else (0, len(text)) if found is True else found
    if span is None or span is False:
        return None
    numbers = isinstance(span, tuple | list) and len(span) == 2 and all(isinstance(n, Integral) for n in span)
    if not numbers or not 0 <= span[0] <= span[1] <= len(text):
        raise LesionError(
            f"The function returned {found!r:.60} for a reply of {len(text)} characters. It must return the start and "
            "the end of the habit in the reply, or None if the reply lacks it."
        )
    return int(span[0]), int(span[1])


@dataclass(frozen=True)
class Habit:
    """One way to tell a habit: a pattern, looping, or the name that `named_function` gave."""

    pattern: str = ""
    loops: bool = False
    function: str = ""

    def span(self, text: str) -> Span | None:
        """Return where the habit first shows in a text."""
        if self.function:
            return _called(self.function, text)
        return first_loop(text) if self.loops else _search(self.pattern, text)

    @property
    def settles(self) -> bool:
        """Whether the beginning of a reply can show that the whole has the habit."""
        return not self.function and not _LOOKS_AHEAD.search(self.pattern)

    def settled(self, beginning: str) -> bool:
        """Return whether any reply that begins so has the habit. A match at the very end may rest on that end."""
        return self.settles and (span := self.span(beginning)) is not None and span[1] < len(beginning) - 1


class Reply(NamedTuple):
    #: Its tokens, without one that ends it.
    ids: Ids
    text: str
    #: The characters that each token spells, or helps to spell.
    spans: tuple[Span, ...]
    #: Whether the model ended it. Any other was cut off.
    finished: bool

    @classmethod
    def of(cls, tokens: Tokens, written: Ids) -> "Reply":
        """Read a reply, without the space that some tokenizers put first, or a last character that was cut in two."""
        finished = bool(written) and written[-1] in tokens.endings
        ids, decoder = written[: len(written) - finished], codecs.getincrementaldecoder("utf-8")("replace")
        text, spans = "", []
        for place, token in enumerate(ids):
            start = len(text)
            text += decoder.decode(tokens.piece(token).removeprefix(b"" if place else b" "))
            spans.append((start, len(text) + bool(decoder.getstate()[0])))
        return cls(ids, text, tuple(spans), finished)

    def tokens_in(self, span: Span) -> list[int]:
        """Return the places of the tokens that spell any of these characters. An empty span is the next character."""
        start, end = span[0], max(span[1], span[0] + 1)
        return [place for place, own in enumerate(self.spans) if own[0] < end and start < own[1]]


class Marked(NamedTuple):
    """A text, with the places of the tokens that show the habit, and of those whose prediction should not change."""

    ids: Ids
    marks: Ids
    spared: Ids
