"""Matching the slots of a template's prompt with what stands in their places in its counterfactual."""

import re
from collections import Counter
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache, cached_property
from itertools import accumulate, chain

from lesion.core.data.reading.layouts import PAIRS
from lesion.core.data.reading.rows import Span
from lesion.core.data.templates.parsing import PREFILLS, Form, Mention, Term, Text
from lesion.core.errors import LesionError

_MAX_ALIGNED = 2000  # words and marks in a text


class Wording:
    """A form, with what stands in the counterfactual where each slot stands in the prompt."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.prompt, self.counterfactual = form["prompt"][0], form["counterfactual"][0]
        across = _in_order(self.prompt, self.counterfactual)
        if across is None:
            self.prompt, self.counterfactual = _in_words(self.prompt), _in_words(self.counterfactual)
            across = _aligned(self.prompt, self.counterfactual)
        self.across, self.names = across, _numbered(_places(self.prompt))
        own, other = (form[key] for key in PREFILLS)
        self.prefill: Text = own[0] if own else ()
        #: For each piece of the prefill, what stands for it on the other side. It is empty if that side is given.
        self._mirrored: list[Text] = [] if other else list(map(cache(self._mirror), self.prefill))
        self.other_prefill: Text = other[0] if other else tuple(chain(*self._mirrored))

    def _mirror(self, piece: str | Mention) -> Text:
        """What stands in the counterfactual where a piece of the prefill stands in the prompt."""
        if isinstance(piece, str):
            return (piece,)
        if places := [place for place, own in self._in_prompt if own == piece]:
            found = {self._opposite(place) for place in places}
            if len(found) == 1 and (text := found.pop()):
                return text
        elif all(terms := [self._mirror_term(term) for term in piece.terms]):
            return (replace(piece, terms=tuple(filter(None, terms))),)
        raise LesionError(
            f"The template does not show what the prefill's {{{piece.name}}} stands for in the counterfactual. "
            "Give the start of the counterfactual's reply in the template, as counterfactual_prefill."
        )

    @cached_property
    def _in_prompt(self) -> list[tuple[int, Mention]]:
        return [(place, piece) for place, piece in enumerate(self.prompt) if isinstance(piece, Mention)]

    def _opposite(self, place: int) -> Text:
        return self.counterfactual[slice(*self.across[place])] if place in self.across else ()

    def _mirror_term(self, term: Term) -> Term | None:
        """The same field of the draw that takes this one's place, if just one does."""
        draws: set[str | None] = set()
        for place, own in self._in_prompt:
            if any(used.draw == term.draw for used in own.terms):
                match own.terms, self._opposite(place):
                    case [used], [Mention(terms=[other])] if replace(other, draw=used.draw) == used:
                        draws.add(other.draw)
                    case _:
                        draws.add(None)
        if not draws:  # it is the same on both sides, unless the answers or the counterfactual depend on it
            texts = (text for key in PAIRS.columns for text in self.form[key])
            used_elsewhere = {t.draw for p in chain(*texts) if isinstance(p, Mention) for t in p.terms}
            return None if term.draw in used_elsewhere else term
        return replace(term, draw=draw) if len(draws) == 1 and (draw := draws.pop()) else None

    def reply_spans(self, ends: tuple[int, int], own: list[str], other: list[str]) -> tuple[Span, ...]:
        """The prefill's slots. `ends` are the lengths of the two messages, and the lists are filled pieces."""
        here, there = (
            list(accumulate(map(len, pieces), initial=end))
            for pieces, end in zip((own, other), ends, strict=True)
        )
        if self._mirrored:
            edges = list(accumulate(map(len, self._mirrored), initial=0))
            across = {place: (edges[place], edges[place + 1]) for place in _places(self.prefill)}
        else:
            across = _in_order(self.prefill, self.other_prefill) or {}
        return tuple(
            (f"{name} in the reply", here[n], here[n + 1], there[across[n][0]], there[across[n][1]])
            for n, name in _numbered(_places(self.prefill)).items()
            if n in across
        )

    def spans(self, prompt: list[str], counterfactual: list[str]) -> tuple[Span, ...]:
        """`prompt` and `counterfactual` are the filled pieces."""
        here, there = ([0, *accumulate(map(len, pieces))] for pieces in (prompt, counterfactual))
        return tuple(
            (self.names[place], here[place], here[place + 1], there[start], there[end])
            for place, (start, end) in self.across.items()
        )


def _places(text: Text) -> dict[int, str]:
    return {place: piece.name for place, piece in enumerate(text) if isinstance(piece, Mention)}


def _numbered(mentions: dict[int, str]) -> dict[int, str]:
    """Name each mention of a slot. One that is mentioned twice gives `name #1` and `name #2`."""
    counts, seen, names = Counter(mentions.values()), Counter[str](), {}
    for place, name in mentions.items():
        seen[name] += 1
        names[place] = f"{name} #{seen[name]}" if counts[name] > 1 else name
    return names


def _in_order(text: Text, other: Text) -> dict[int, tuple[int, int]] | None:
    """Match slots by their order, if the two texts have as many."""
    ours, theirs = _places(text), _places(other)
    if len(ours) != len(theirs):
        return None
    return {place: (there, there + 1) for place, there in zip(ours, theirs, strict=True)}


def _in_words(text: Text) -> Text:
    pieces: list[str | Mention] = []
    for piece in text:
        pieces += re.findall(r"\w+|\W", piece) if isinstance(piece, str) else [piece]
    return tuple(pieces)


def _aligned(prompt: Text, counterfactual: Text) -> dict[int, tuple[int, int]]:
    """Match slots by the words around them, where the two texts have different numbers of slots."""
    if max(len(prompt), len(counterfactual)) > _MAX_ALIGNED:
        return {}
    first, second = (
        [piece if isinstance(piece, str) else tuple((t.slot, t.field) for t in piece.terms) for piece in text]
        for text in (prompt, counterfactual)
    )
    across: dict[int, tuple[int, int]] = {}
    for _, start, end, other_start, other_end in SequenceMatcher(None, first, second).get_opcodes():
        if end - start == other_end - other_start:
            across |= {start + n: (other_start + n, other_start + n + 1) for n in range(end - start)}
        elif end - start == 1 and other_end > other_start:
            across[start] = other_start, other_end
    return {place: across[place] for place in _places(prompt) if place in across}
