"""Arithmetic problems from templates, and their counterfactuals."""

import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import product, zip_longest
from string import Formatter
from typing import Any

from lesion.core.data.papers.words import packaged_lines
from lesion.core.model.answers import Query, cut
from lesion.core.model.tokens import Ids, Tokens
from lesion.core.seeds import rng

OPERATIONS = ("addition", "subtraction", "multiplication", "division")
Fills = Mapping[str, str]


@cache
def definitions() -> dict[str, Any]:
    return tomllib.loads(files("lesion.core.data").joinpath("arithmetic.toml").read_text(encoding="utf-8"))


def result(operation: str, a: int, b: int) -> int | None:
    """The answer, if it is a digit from 1 to 9."""
    value = {"addition": a + b, "subtraction": a - b, "multiplication": a * b, "division": a / b}[operation]
    return int(value) if value in range(1, 10) else None


@cache
def _digit_triples(operation: str) -> list[tuple[int, int, int]]:
    return [(a, b, c) for a, b in product(range(1, 10), repeat=2) if (c := result(operation, a, b))]


@dataclass(frozen=True)
class Template:
    name: str
    text: str
    operation: str = "addition"
    swaps: str = ""

    @property
    def slots(self) -> list[str]:
        return list(dict.fromkeys(slot for _, slot, _, _ in Formatter().parse(self.text) if slot))

    def swapped(self) -> list["Template"]:
        """This template with the words that carry the addition swapped for irrelevant ones."""

        def apply(swap: dict[str, str]) -> str:
            return re.sub(r"(?<![{\w])[a-z]+", lambda word: swap.get(word[0], word[0]), self.text)

        return [replace(self, text=apply(swap)) for swap in definitions()["swaps"][self.swaps]]


def templates(group: str) -> list[Template]:
    """Return the paper's templates of a group: `addition` (Figure 11), `unseen` (12) or `subtraction` (13)."""
    operation = "subtraction" if group == "subtraction" else "addition"
    return [
        Template(name, text, operation, *swaps) for name, text, *swaps in definitions()["templates"][group]
    ]


def operation_templates(operation: str) -> list[Template]:
    """Return the four templates of one operation, from the paper's Figure 14."""
    sign, phrase, word = definitions()["operations"][operation]
    texts = [f"{{A}} {sign} {{B}} = ", f"The {phrase} {{A}} and {{B}} is "]
    texts += [f"Q: {question} is {{A}} {word} {{B}}? A: " for question in ("What", "How much")]
    return [Template(f"{operation}-{n}", text, operation) for n, text in enumerate(texts, start=1)]


def pools(tokens: Tokens) -> dict[str, list[str]]:
    """The words for each slot that are one token for this model, or its shortest if fewer than two are."""
    chosen = {}
    for slot, text in definitions()["pools"].items():
        cost = {word: len(tokens.encode(f"a {word}")) - len(tokens.encode("a")) for word in text.split()}
        limit = max(1, sorted(cost.values())[1])
        chosen[slot] = [word for word in cost if cost[word] <= limit][: 100 if slot == "name" else 20]
    return chosen | {"name2": chosen["name"], "YYY": [str(year) for year in range(100, 200)]}


@dataclass(frozen=True)
class Problem:
    template: Template
    fills: Fills

    @property
    def prompt(self) -> str:
        return self.template.text.format_map(self.fills)

    @property
    def answer(self) -> str:
        return self.fills["C"]

    def with_numbers(self, a: int, b: int, c: int) -> "Problem":
        return replace(self, fills={**self.fills, "A": str(a), "B": str(b), "C": str(c)})

    def query(self, tokens: Tokens) -> Query | None:
        """Return the problem as a query, or `None` if the answer's digit does not get a token of its own."""
        prompt, answer, _ = cut(tokens, tokens.prompt(self.prompt), tokens.as_answer(self.answer))
        alone = len(answer) == 1 and tokens.text(answer[0]).strip() == self.answer
        return Query(prompt, answer) if alone else None

    def operands(self) -> Iterator[tuple[str, int, int]]:
        """A and B wherever they are in the prompt, each with its first and end character."""
        at = 0
        for literal, slot, _, _ in Formatter().parse(self.template.text):
            at += len(literal)
            if slot in ("A", "B"):
                yield slot, at, at + len(self.fills[slot])
            at += len(self.fills[slot]) if slot else 0

    def operand_positions(self, tokens: Tokens) -> Ids:
        """The tokens that hold A and B."""
        text, positions = tokens.prompt(self.prompt), []
        ends = tokens.encode_with_ends(text + self.answer)[1]
        for _, at, _ in self.operands():
            # The last of them, because a SentencePiece prefix claims the first character too.
            first_end = min(end for end in ends if end > at + text.rfind(self.prompt.strip()))
            positions.append(max(n for n, end in enumerate(ends) if end == first_end))
        return tuple(sorted(positions))

    def counterfactuals(self, kind: str, seed: int) -> list["Problem"]:
        """Return the possible counterfactuals of a kind.

        For `words` they are every swap of words. For `operands` they are all with another answer, in a seeded order.
        """
        if kind == "words":
            return [replace(self, template=swapped) for swapped in self.template.swapped()]
        others = [
            triple for triple in _digit_triples(self.template.operation) if str(triple[2]) != self.answer
        ]
        rng(seed, "operands", self.prompt).shuffle(others)
        return [self.with_numbers(*triple) for triple in others]


def problems(template: Template, words: Mapping[str, Sequence[str]], seed: int) -> Iterator[Problem]:
    """A template's problems in a seeded order, until it runs out."""
    triples = _digit_triples(template.operation)
    choices = [[dict(zip("ABC", map(str, triple), strict=True)) for triple in triples]]
    if "A1" in template.slots:
        choices.append([dict(zip(("A1", "B1", "C1"), map(str, triple), strict=True)) for triple in triples])
    choices += [[{slot: word} for word in words[slot]] for slot in template.slots if slot in words]
    total = math.prod(map(len, choices))
    generator, moved = rng(seed, "problems", template.name), dict[int, int]()
    for drawn in range(total):  # a Fisher–Yates shuffle that stores only what it has moved
        place = generator.randrange(drawn, total)
        number, moved[place] = moved.get(place, place), moved.get(drawn, drawn)
        fills: dict[str, str] = {}
        for options in choices:
            number, option = divmod(number, len(options))
            fills |= options[option]
        if "name2" not in fills or fills["name2"] != fills["name"]:
            yield Problem(template, fills)


def drawn_evenly(
    chosen: Sequence[Template], words: Mapping[str, Sequence[str]], seed: int
) -> Iterator[Problem]:
    """One problem from each template in turn. No prompt repeats."""
    for turn in zip_longest(*(problems(template, words, seed) for template in chosen)):
        yield from filter(None, turn)


def meaningless(words: Mapping[str, Sequence[str]], count: int, seed: int) -> list[Problem]:
    """Random words with two digits among them, which ask nothing."""
    vocabulary = sorted({word for line in unrelated_sentences() for word in re.findall(r"\b[a-z]+", line)})
    sentences = []
    for number in range(count):
        generator = rng(seed, "meaningless", number)
        parts = [*generator.sample(vocabulary, 7), generator.choice(words["object"]), "{A}", "{B}"]
        generator.shuffle(parts)
        template = Template("meaningless", " ".join(["The", *parts, generator.choice(vocabulary), ""]))
        sentences.append(Problem(template, {slot: str(generator.randint(1, 9)) for slot in "ABC"}))
    return sentences


def unrelated_sentences() -> list[str]:
    """Model-written prose with no numbers in it."""
    return packaged_lines("unrelated.txt")
