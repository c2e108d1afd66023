"""Where a prompt ends and its answer begins, in tokens."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

from lesion.core.errors import LesionError
from lesion.core.model.tokens import Ids, Tokens

#: The rows that every table of means has: for a prompt's first token, for those between, and for its last.
FIRST, BETWEEN, LAST = 0, 1, 2
#: In the place of such a row, for a token whose mean is its own value. It also marks a token that a change spares.
UNCHANGED = -1


def plain_mean_rows(length: int) -> Ids:
    """Which mean each token of a prompt takes, if none of its positions is named."""
    return (FIRST, *[BETWEEN] * (length - 2), LAST)[:length]


@dataclass(frozen=True)
class Donor:
    """Where resampled values come from: for each position of a query, one of `ids`, or -1 to leave it."""

    ids: Ids
    positions: Ids


class Target(NamedTuple):
    """What a row should answer: its right and its wrong token sequences."""

    right: tuple[Ids, ...]
    wrong: tuple[Ids, ...] = ()


class Position(NamedTuple):
    """A named stretch of a pair: tokens of the prompt, each with its partner in the counterfactual."""

    name: str
    prompt: Ids
    counterfactual: Ids


@dataclass(frozen=True)
class Query:
    """A prompt and the answer that should follow. With `whole_word`, the next token must not continue it."""

    prompt: Ids
    answer: Ids
    whole_word: bool = False
    donor: Donor | None = None
    _: KW_ONLY
    #: Other answers that are right too.
    also: tuple[Ids, ...] = ()
    #: For each token from the first, its row in a table of means. By default they are `plain_mean_rows`.
    mean_rows: Ids = ()
    #: The tokens of each named position at which a change acts.
    named: tuple[tuple[str, Ids], ...] = ()

    @property
    def ids(self) -> Ids:
        """What a teacher-forced pass reads."""
        return self.prompt + (self.answer if self.whole_word else self.answer[:-1])

    def means_taken(self) -> Ids:
        """The row of means for each of `ids`. An answer's own tokens take the last position's."""
        given = self.mean_rows or plain_mean_rows(len(self.prompt))
        return (given + (LAST,) * len(self.answer))[: len(self.ids)]

    def first_averaged(self) -> int:
        """The first position that a mean can change, or else the first that is scored."""
        return min(self.mean_rows.count(UNCHANGED), len(self.prompt) - 1)

    def branches(self) -> list["Query"]:
        """Queries that together have all the answers, each with those that differ in their last token alone.

        One teacher-forced row scores a whole branch, so a set of single tokens costs what one does.
        """
        by_row: dict[Ids, list[Ids]] = {}
        for answer in (self.answer, *self.also):
            by_row.setdefault(answer if self.whole_word else answer[:-1], []).append(answer)
        return [replace(self, answer=first, also=tuple(others)) for first, *others in by_row.values()]


@dataclass(frozen=True)
class Pair:
    """A prompt and its counterfactual, with the right answer and the first token of a wrong one."""

    prompt: Ids
    counterfactual: Ids
    answer: Ids
    wrong: int | None = None
    _: KW_ONLY
    #: The other members of a set of right answers, and the first tokens of the other wrong ones.
    also_right: tuple[Ids, ...] = ()
    also_wrong: Ids = ()
    #: How many of the prompt's last tokens begin both the right and the wrong answer. The model must give them.
    shared: int = 0
    #: Set only for the methods that read them: named positions, and the row that a user's metric sees.
    positions: tuple[Position, ...] = ()
    cells: tuple[tuple[str, Any], ...] = ()

    @property
    def target(self) -> Target:
        wrong = () if self.wrong is None else (self.wrong, *self.also_wrong)
        return Target((self.answer, *self.also_right), tuple((token,) for token in wrong))

    @property
    def query(self) -> Query:
        end = len(self.prompt) - self.shared
        answer, *also = (self.prompt[end:] + right for right in self.target.right)
        return Query(self.prompt[:end], answer, also=tuple(also))

    @property
    def other(self) -> Query:
        """The counterfactual, with the prompt's answer."""
        return replace(self, prompt=self.counterfactual).query


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


def cut(tokens: Tokens, prompt: str, answer: str, wrong: str | None = None) -> tuple[Ids, Ids, int | None]:
    """Tokenise prompt and answer together. Returns the prompt, the answer and the wrong answer's token.

    A leading token that is blank, or shared with the wrong answer, joins the prompt.
    """
    ids, ends = tokens.encode_with_ends(prompt + answer)
    rival = None
    if wrong is None:
        start = next((n for n, end in enumerate(ends) if end > len(prompt)), len(ids))
        while start < len(ids) - 1 and not tokens.piece(ids[start]).strip():
            start += 1
        if start == len(ids):
            raise LesionError(f"the answer {answer!r} has no token for this model; write another answer")
    else:
        other = tokens.encode(prompt + wrong)
        start = shared_length(ids, other)
        if start in (len(ids), len(other)):
            raise LesionError(
                f"no token tells the answer {answer!r} from the wrong answer {wrong!r}, as one begins with "
                "the other; choose another wrong answer"
            )
        rival = other[start]
    if start == 0:
        raise LesionError(f"the prompt {prompt!r} has no token of its own before the answer; lengthen it")
    return ids[:start], ids[start:], rival
