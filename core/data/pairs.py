"""Tokenising the user's own pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from lesion.core.data.cells import Cell, members
from lesion.core.data.spacing import following
from lesion.core.errors import LesionError, listed
from lesion.core.model.answers import Pair, cut, shared_length
from lesion.core.model.card import Card
from lesion.core.model.tokens import Ids, Tokens

#: A prompt, its counterfactual, the answer and a wrong answer.
Row = tuple[str, str, Cell, Cell]


@dataclass(frozen=True)
class Tokenised:
    """A row with no answer has `()` for it."""

    line: int
    pair: Pair
    spaced: bool  # whether a missing space was supplied


def _one_answer(tokens: Tokens, prompt: str, other: str, answer: str, wrong: str, add_spaces: bool) -> Pair:
    """Prompt and answer are tokenised together, as the model would have met them."""

    def after(text: str, rival: str) -> tuple[Ids, Ids, int | None]:
        right, rival = (following(tokens, text, ending, add_spaces) for ending in (answer, rival))
        return cut(tokens, tokens.prompt(text), right, rival or None)

    ids, answer_ids, rival = after(prompt, wrong)
    shared = max(0, len(ids) - len(after(prompt, "")[0])) if wrong else 0
    return Pair(ids, after(other, wrong)[0], answer_ids, rival, shared=shared)


def _member(tokens: Tokens, text: str, member: str | int) -> Ids:
    """The tokens of one answer, to follow those that the text has by itself."""
    if isinstance(member, int):
        if not 0 <= member < tokens.size:
            raise LesionError(
                f"the token id {member} is outside this model's vocabulary, 0 to {tokens.size - 1}; give the "
                "answers as text, or use the model that the ids are for"
            )
        return (member,)
    for before in (text, "\n", "0"):  # the next is tried if the answer's first token would merge with it
        own, both = tokens.encode(before), tokens.encode(before + member)
        if len(both) > len(own) and both[: len(own)] == own:
            return both[len(own) :]
    raise LesionError(f"the answer {member!r} has no token of its own for this model; write another answer")


def _sets(tokens: Tokens, prompt: str, other: str, answer: Cell, wrong: Cell, add_spaces: bool) -> Pair:
    """The prompt keeps its own tokens. What all the answers begin with joins it, if blank or if some are wrong."""
    # A space at the prompt's end belongs to the first token of an answer that is text.
    moved = not tokens.chat and prompt.endswith(" ") and any(isinstance(m, str) for m in members(answer))
    texts = [tokens.prompt(text.removesuffix(" ") if moved else text) for text in (prompt, other)]

    def tokenised(cell: Cell) -> list[Ids]:
        spelt = [
            m if isinstance(m, int) else (" " if moved else "") + following(tokens, prompt, m, add_spaces)
            for m in members(cell)
        ]
        return list(dict.fromkeys(_member(tokens, texts[0], member) for member in spelt))

    rights, wrongs = tokenised(answer), tokenised(wrong)
    # An answer that extends another is given whenever that one is, and would count twice.
    given = set(rights)
    rights = [ids for ids in rights if not any(ids[:end] in given for end in range(1, len(ids)))]
    common = reduce(lambda a, b: a[: shared_length(a, b)], [ids[:-1] for ids in rights + wrongs] or [()])
    blank = next((n for n, token in enumerate(common) if tokens.piece(token).strip()), len(common))
    common = common if wrongs else common[:blank]
    first, *also = [ids[len(common) :] for ids in rights] or [()]
    rivals = list(dict.fromkeys(ids[len(common)] for ids in wrongs))
    if both := [ids[0] for ids in (first, *also) if ids and ids[0] in rivals]:
        raise LesionError(
            f"a right and a wrong answer both begin with the token {tokens.text(both[0])!r}, so no first token "
            "tells them apart; take one of the two out"
        )
    ids, other_ids = (tokens.encode(text) + common for text in texts)
    return Pair(
        ids,
        other_ids,
        first,
        rivals[0] if rivals else None,
        also_right=tuple(also),
        also_wrong=tuple(rivals[1:]),
        shared=len(common) - blank,
    )


def tokenise_pair(tokens: Tokens, context: int, row: Row, add_spaces: bool) -> tuple[Pair, bool]:
    """A row's pair, and whether a missing space was supplied."""
    prompt, _, answer, wrong = row
    if answer and isinstance(answer, str) and isinstance(wrong, str):
        pair = _one_answer(tokens, *row[:2], answer, wrong, add_spaces)
    else:
        pair = _sets(tokens, *row, add_spaces)
    longest = max(len(pair.prompt), len(pair.counterfactual)) + max(1, *map(len, pair.target.right)) - 1
    if longest > context:
        raise LesionError(f"it has {longest} tokens, and the model reads at most {context}; shorten it")
    texts = [member for member in members(answer) if isinstance(member, str)]
    return pair, any(len(following(tokens, prompt, text, add_spaces)) > len(text) for text in texts)


def tokenise_pairs(
    card: Card, rows: Sequence[Row], lines: Sequence[int], add_spaces: bool, tokens: Tokens | None = None
) -> list[Tokenised]:
    """`tokens` is the model's own tokenizer, framed as the run asks."""
    done, problems = [], []
    for line, row in zip(lines, rows, strict=True):
        try:
            done.append(
                Tokenised(line, *tokenise_pair(tokens or card.tokens, card.shape.context, row, add_spaces))
            )
        except LesionError as error:
            problems.append(f"row {line}: {error}")
    if problems:
        raise LesionError(listed("Some pairs cannot be used with this model.", problems))
    return done
