"""A word's clean, typo and split inputs. All offsets are in bytes, since a token can be part of a character."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from typing import NamedTuple

from lesion.core.data.papers import typo_kinds
from lesion.core.data.papers.splits import random_cut
from lesion.core.data.papers.words import SLOT, Word
from lesion.core.data.spacing import following
from lesion.core.errors import LesionError
from lesion.core.model.answers import Donor, Query, cut
from lesion.core.model.tokens import Ids, Tokens
from lesion.core.seeds import rng

INPUTS = ("clean", "typo", "split")
_ATTEMPTS = 60


class Span(NamedTuple):
    """A changed stretch: its tokens in the clean input, and in the typo and split inputs."""

    clean_start: int
    clean_end: int
    start: int
    end: int


@dataclass(frozen=True)
class TypoInputs:
    clean: Ids
    typo: Ids
    split: Ids
    answer: Ids
    spans: tuple[Span, ...]

    def ids(self, name: str) -> Ids:
        return {"clean": self.clean, "typo": self.typo, "split": self.split}[name]

    def changed(self, name: str) -> Ids:
        """The tokens that cover the spans."""
        ranges = [span[:2] if name == "clean" else span[2:] for span in self.spans]
        return tuple(sorted({p for start, end in ranges for p in range(start, end)}))

    def marked(self, name: str) -> list[int]:
        """Return the tokens that the typos changed, and the prompt's last token."""
        return sorted({*self.changed(name), len(self.ids(name)) - 1})

    def query(self, name: str) -> Query:
        return Query(self.ids(name), self.answer, whole_word=True)

    def carried(self, name: str, other_split: Ids | None = None) -> Query:
        """The typo or split input, with the clean input (or, as a placebo, another split) as its donor.

        A span's last token takes the value of the clean span's last, later tokens follow by their shift,
        and a span's earlier pieces are left alone.
        """
        positions = [-1] * (len(self.typo) + len(self.answer) - 1)
        for span in self.spans:
            shift = 0 if other_split else span.clean_end - span.end
            positions[span.start :] = [
                -1 if p < span.end - 1 else p + shift for p in range(span.start, len(positions))
            ]
        donor = Donor((other_split or self.clean) + self.answer[:-1], tuple(positions))
        return Query(self.ids(name), self.answer, donor=donor)


class _Edit(NamedTuple):
    token: int
    start: int
    end: int
    text: bytes


class Question:
    """One word's clean prompt, from which any number of typo inputs can be made."""

    def __init__(self, tokens: Tokens, prompt: str, word: Word) -> None:
        self.tokens, self.prompt, self.word = tokens, prompt, word
        self.ids, self.answer = self._tokenise(word.definition)

    @property
    def query(self) -> Query:
        return Query(self.ids, self.answer, whole_word=True)

    def _tokenise(self, definition: str) -> tuple[Ids, Ids]:
        text = self.prompt.replace(SLOT, definition)
        return cut(self.tokens, self.tokens.prompt(text), following(self.tokens, text, self.word.word))[:2]

    def _layout(self, ids: Ids) -> tuple[bytes, list[int]]:
        """The bytes that these tokens spell, and the offset of every boundary between them."""
        pieces = [self.tokens.piece(token) for token in ids]
        return b"".join(pieces), [0, *accumulate(map(len, pieces))]

    def _definition_start(self, text: bytes) -> int | None:
        before = self.prompt.partition(SLOT)[0].encode()
        search = text.rfind if self.tokens.chat else text.find  # a system message comes first
        found = search(before + self.word.definition.encode())
        return found + len(before) if found >= 0 else None  # not found if the tokenizer alters text

    def candidates(self, kind: str) -> dict[int, tuple[int, str]]:
        """The definition's tokens that can take this kind of typo: position → first byte and characters.

        A character belongs to the token that holds its first byte.
        """
        text, bounds = self._layout(self.ids)
        at = self._definition_start(text)
        if at is None:
            return {}
        owned: dict[int, tuple[int, str]] = {}
        position = 0
        for character in self.word.definition:
            while bounds[position + 1] <= at:
                position += 1
            start, characters = owned.get(position, (at, ""))
            owned[position] = start, characters + character
            at += len(character.encode())
        return {position: entry for position, entry in owned.items() if typo_kinds.places(entry[1], kind)}

    def with_typos(self, importance: Sequence[float], count: int, kind: str, seed: int) -> TypoInputs | None:
        """Put a typo in each of the `count` most important tokens. `None` if no draw can be split.

        Each token's typo is drawn by itself, so a larger count keeps the typos of a smaller one, unless
        their span has to be drawn again.
        """
        candidates = self.candidates(kind)
        chosen = sorted(sorted(candidates, key=lambda position: -importance[position])[:count])
        draws, (text, bounds) = dict.fromkeys(chosen, 0), self._layout(self.ids)
        for _ in range(_ATTEMPTS if chosen else 0):
            changes = []
            for position in chosen:
                start, characters = candidates[position]
                generator = rng(seed, self.word.word, self.word.definition, kind, position, draws[position])
                misspelt = typo_kinds.misspell(characters, kind, generator).encode()
                end = start + len(characters.encode())
                # A last character can run on into the next token, which is not edited if its bytes stay.
                overhang = text[bounds[position + 1] : end]
                if misspelt.endswith(overhang):
                    end, misspelt = end - len(overhang), misspelt.removesuffix(overhang)
                changes.append(_Edit(position, start, end, misspelt))
            outcome = self._align(changes, seed)
            if isinstance(outcome, TypoInputs):
                return outcome
            for position in outcome:
                draws[position] += 1
        return None

    def as_misspelt(self, seed: int) -> TypoInputs | None:
        """The inputs for the user's own misspelt version. `None` if it changes nothing, or no split matches it."""
        (text, bounds), clean, misspelt = self._layout(self.ids), self.word.definition, self.word.misspelt
        if (at := self._definition_start(text)) is None:
            return None
        changes = []
        for tag, a, b, c, d in SequenceMatcher(None, clean, misspelt, autojunk=False).get_opcodes():
            if tag != "equal":
                start, end = (at + len(clean[:n].encode()) for n in (a, b))
                # An insertion belongs to the token before it.
                owner = bisect_right(bounds, start if end > start else start - 1) - 1
                changes.append(_Edit(max(owner, 0), start, end, misspelt[c:d].encode()))
        outcome = self._align(changes, seed, given=True) if changes else None
        return outcome if isinstance(outcome, TypoInputs) else None

    def _align(self, changes: list[_Edit], seed: int, given: bool = False) -> TypoInputs | list[int]:
        """Return the clean, typo and split inputs, or else the tokens whose typos must be drawn again.

        Typos that the user has `given` are never drawn again. Other text that they tokenise anew becomes one more span.
        """
        everything = [change.token for change in changes]
        text, bounds = self._layout(self.ids)
        edited = text
        for change in reversed(changes):
            edited = edited[: change.start] + change.text + edited[change.end :]
        start = self._definition_start(text) or 0
        end = start + len(self.word.definition.encode()) + len(edited) - len(text)
        try:
            typo, answer = self._tokenise(edited[start:end].decode())
        except LesionError:
            return everything
        spelt, typo_bounds = self._layout(typo)
        if (spelt, answer) != (edited, self.answer):
            return everything

        typo_position = {offset: position for position, offset in enumerate(typo_bounds)}
        common = []  # boundaries of both texts, as positions in each
        for position, offset in enumerate(bounds):
            moved = offset + sum(len(c.text) - (c.end - c.start) for c in changes if c.end <= offset)
            if moved in typo_position and not any(c.start < offset < c.end for c in changes):
                common.append((position, typo_position[moved]))

        spans = []
        for (clean_start, first), (clean_end, last) in pairwise(common):
            recut = self.ids[clean_start:clean_end] != typo[first:last]
            if (given and recut) or any(clean_start <= token < clean_end for token in everything):
                spans.append(Span(clean_start, clean_end, first, last))
            elif recut:
                return everything  # the typo changed how untouched text is cut
        cuts = [self._cut(span, seed, "split") for span in spans]
        failed = [span for span, pieces in zip(spans, cuts, strict=True) if pieces is None]
        if failed:
            return [t for t in everything if any(span.clean_start <= t < span.clean_end for span in failed)]
        return TypoInputs(self.ids, typo, _inserted(typo, spans, cuts), self.answer, tuple(spans))

    def _cut(self, span: Span, seed: int, purpose: str) -> Ids | None:
        text = self._layout(self.ids[span.clean_start : span.clean_end])[0]
        generator = rng(seed, self.word.word, self.word.definition, purpose, span.clean_start)
        return random_cut(text, span.end - span.start, self.tokens.by_piece, generator)

    def another_split(self, inputs: TypoInputs, seed: int) -> Ids:
        """A second, independent draw of the split input."""
        return _inserted(
            inputs.typo, inputs.spans, [self._cut(span, seed, "placebo") for span in inputs.spans]
        )


def _inserted(ids: Ids, spans: Sequence[Span], cuts: Sequence[Ids | None]) -> Ids:
    result = list(ids)
    for span, pieces in zip(spans, cuts, strict=True):
        result[span.start : span.end] = pieces or ()
    return tuple(result)
