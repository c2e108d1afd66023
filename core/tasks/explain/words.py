"""How an explanation names tokens and probabilities."""

from collections.abc import Collection, Sequence
from typing import Self

from lesion.core.runs.run import Tables

_ORDINALS = ("first", "second", "third", "fourth", "fifth")


def percent(probability: float) -> str:
    """Return a probability as a percentage, which is never rounded to 0% or to 100%."""
    if probability < 1e-5:
        return "under 0.001%"
    return "over 99.9%" if probability > 0.999 else f"{100 * probability:.{3 if probability > 0.99 else 2}g}%"


def bare(label: str) -> str:
    """Return a token's label without the space before it, unless that is all of it."""
    return label.lstrip("␣") or label


def quoted(label: str) -> str:
    return f"“{bare(label)}”"


def _is_letter(character: str) -> bool:
    """Return whether a character is a letter of a script that has case, and so puts spaces between its words."""
    return character.lower() != character.upper()


class Words:
    """A prompt's tokens, of which several may spell one word."""

    def __init__(self, labels: Sequence[str], template: Collection[int] = ()) -> None:
        self.labels, self.template, self.last = list(labels), frozenset(template), len(labels) - 1
        #: For each token, the position at which its word begins.
        self.starts: list[int] = []
        #: Each word, by that position.
        self.spelt: dict[int, str] = {}
        for position, label in enumerate(self.labels):
            joined = position and _is_letter(label[:1]) and _is_letter(self.labels[position - 1][-1:])
            same_part = (position in self.template) == (position - 1 in self.template)
            self.starts.append(start := self.starts[-1] if joined and same_part else position)
            self.spelt[start] = self.spelt.get(start, "") + label

    @classmethod
    def of(cls, tables: Tables) -> Self:
        sample = tables["samples"].iloc[0]
        return cls(sample["prompt_tokens"], [n for n, own in enumerate(sample.get("template", ())) if own])

    def name(self, position: int) -> str:
        """Return what a sentence calls the word at a position, such as: the second “John”."""
        if position in self.template:
            return "the chat template" if len(self.template) > 1 else "the start token"
        start = self.starts[position]
        word = bare(self.spelt[start])
        same = [n for n, other in self.spelt.items() if bare(other) == word and n not in self.template]
        name = {"␣": "space", "↵": "line break"}.get(word, f"“{word}”")
        if len(same) == 1:
            return name if name.startswith("“") else f"the {name}"
        if (number := same.index(start)) < len(_ORDINALS):
            return f"the {_ORDINALS[number]} {name}"
        return f"the {name} at position {start}"
