"""Tokenising the user's own pairs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from lesion.core.data.chats import BARE, Chat, Chats, whole_text
from lesion.core.data.contrast import repeated_difference
from lesion.core.data.reading.cells import Cell, members
from lesion.core.data.spacing import following
from lesion.core.errors import LesionError, keyword, listed
from lesion.core.model.answers import Pair, cut, shared_length
from lesion.core.model.info import ModelInfo
from lesion.core.model.tokens import Ids, Tokens

#: A prompt, its counterfactual, the answer and a wrong answer.
Row = tuple[str, str, Cell, Cell]


@dataclass(frozen=True)
class Tokenised:
    """One row in tokens, with what had to be done to it. If the row has no answer, `pair.answer` is empty."""

    line: int
    pair: Pair
    spaced: bool  # whether a missing space was supplied
    cut_off: str = ""  # what both sides lost to the answer's first token, apart from spaces
    kept_apart: bool = False  # whether a token of running text would lie across the join, and none does
    run_together: str = ""  # the prompt's end and the answer, if their digits join and may not be meant to


class _Side(NamedTuple):
    """A prompt or a counterfactual, with the view that frames it."""

    tokens: Tokens
    text: str

    @property
    def framed(self) -> str:
        return self.tokens.prompt(self.text)

    @property
    def ending(self) -> str:
        return self.tokens.before_answer(self.text)

    def followed_by(self, answer: str, add_spaces: bool) -> str:
        return following(self.tokens, self.text, answer, add_spaces)


class _Join(NamedTuple):
    """One side, as it is cut when it is tokenised together with the answers."""

    ids: Ids
    answer: Ids
    rival: int | None
    cut_off: str  # the end of its text that is in none of its own tokens
    shared: Ids  # its last tokens, which begin both answers


def _join(side: _Side, answer: str, wrong: str, add_spaces: bool) -> _Join:
    tokens, text = side.tokens, side.framed
    right, rival = (side.followed_by(ending, add_spaces) for ending in (answer, wrong))
    ids, answer_ids, rival_id = cut(tokens, text, right, rival or None)
    own = min(len(ids), len(cut(tokens, text, right)[0])) if wrong else len(ids)
    end = tokens.encode_with_ends(text + right)[1][own - 1]
    return _Join(ids, answer_ids, rival_id, text[end:].strip(), ids[own:])


def _together(tokens: Tokens, ours: _Join, theirs: _Join) -> Pair | None:
    """Return the pair, tokenised together with its answers as running text would be.

    Return `None` if the two sides then end at different places, or if a scored token holds nothing of its answer.
    """
    if (ours.cut_off, ours.shared) != (theirs.cut_off, theirs.shared):
        return None
    if ours.cut_off and not ours.shared:
        scored = [token for token in (ours.answer[0], ours.rival) if token is not None]
        if any(len(tokens.piece(token).strip()) <= len(ours.cut_off.encode()) for token in scored):
            return None
    return Pair(ours.ids, theirs.ids, ours.answer, ours.rival, shared=len(ours.shared))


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


def _apart(prompt: _Side, other: _Side, answer: Cell, wrong: Cell, add_spaces: bool) -> Pair:
    """Tokenise the two sides separately.

    Tokens with which all answers begin go to the prompt, if they are blank or if the row has a wrong answer.
    """
    # A space at a side's end belongs to the first token of an answer that is text.
    tokens, words = prompt.tokens, [m for m in members(answer) if isinstance(m, str)]
    moved = " " if words and prompt.ending.endswith(" ") else ""
    spaced = moved or any(prompt.followed_by(word, add_spaces).startswith(" ") for word in words)
    texts = [s.framed[:-1] if spaced and s.ending.endswith(" ") else s.framed for s in (prompt, other)]

    def tokenised(cell: Cell) -> list[Ids]:
        spelt = [
            m if isinstance(m, int) else moved + prompt.followed_by(m, add_spaces) for m in members(cell)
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


def _require_neutral_start(tokens: Tokens, pair: Pair, prompt: str, counterfactual: str) -> None:
    """Refuse answers whose common start suits only the prompt, as that start is added to the counterfactual too."""
    if not pair.shared:
        return
    start = tokens.decode(pair.prompt[-pair.shared :])
    if word := repeated_difference(start, prompt, counterfactual, tokens.decode(pair.answer)):
        remedy = (
            f"give each side its own start of the reply, with {keyword('prefill')} or the columns prefill and "
            "counterfactual_prefill"
            if tokens.chat
            else "end the prompt and the counterfactual each with its own version (in a chat, use "
            f"{keyword('prefill')})"
        )
        raise LesionError(
            f"both answers begin with {start.strip()!r:.80}, which would be added to the counterfactual too, but "
            f"{word!r} is among the words in which the two differ; take that start out of the answers, and "
            f"{remedy}"
        )


def _run_together(ending: str, answer: str) -> str:
    """The end of a prompt and its answer, if their digits join and nothing shows that they are meant to.

    They are meant to if they make a number like an earlier one, as in `from 1841 to 18` and `60`.
    """
    if not (ending[-1:].isdecimal() and (rest := re.match(r"\d+", answer))):
        return ""
    *earlier, begun = re.findall(r"\d+", ending)
    alike = [number for number in earlier if len(number) == len(begun) + len(rest[0])]
    if any(number.startswith(begun) or len(number) >= 4 for number in alike):
        return ""
    return ending[-24:] + answer[:12]


def _tokenised(tokens: Tokens, context: int, line: int, row: Row, add_spaces: bool, chat: Chat) -> Tokenised:
    answer, wrong = row[2:]
    prompt, other = (_Side(tokens.within(*side), text) for side, text in zip(chat, row[:2], strict=True))
    pair, cut_off, kept_apart = None, "", False
    if answer and isinstance(answer, str) and isinstance(wrong, str):
        ours, theirs = (_join(side, answer, wrong, add_spaces) for side in (prompt, other))
        pair = _together(tokens, ours, theirs)
        cut_off, kept_apart = (ours.cut_off, False) if pair else ("", bool(ours.cut_off))
    pair = pair or _apart(prompt, other, answer, wrong, add_spaces)
    longest = max(len(pair.prompt), len(pair.counterfactual)) + max(1, *map(len, pair.target.right)) - 1
    if longest > context:
        raise LesionError(f"it has {longest} tokens, and the model reads at most {context}; shorten it")
    _require_neutral_start(tokens, pair, whole_text(row[0], chat[0]), whole_text(row[1], chat[1]))
    texts = [member for member in members(answer) if isinstance(member, str)]
    spaced = any(len(prompt.followed_by(t, add_spaces)) > len(prompt.followed_by(t, False)) for t in texts)
    run_together = _run_together(prompt.ending, texts[0]) if texts else ""
    return Tokenised(line, pair, spaced, cut_off, kept_apart, run_together)


def tokenise_pair(tokens: Tokens, context: int, row: Row, add_spaces: bool) -> tuple[Pair, bool]:
    """Return a row's pair, and whether a missing space was supplied."""
    done = _tokenised(tokens, context, 1, row, add_spaces, (BARE, BARE))
    return done.pair, done.spaced


def require_in_model(info: ModelInfo, *texts: Ids) -> None:
    """Refuse a token that was added to the tokenizer, and not to the model."""
    size = info.config.get_text_config().vocab_size
    if (token := max((token for ids in texts for token in ids), default=0)) >= size:
        raise LesionError(
            f"the token {info.tokens.text(token)!r} (id {token}) is in the tokenizer, but the model has embeddings "
            f"only for the ids 0 to {size - 1}; leave it out, or use a model that was resized for it"
        )


def tokenise_pairs(
    info: ModelInfo,
    rows: Sequence[Row],
    lines: Sequence[int],
    add_spaces: bool,
    tokens: Tokens | None = None,
    chats: Chats = (),
) -> list[Tokenised]:
    """Tokenise every row, or refuse with all the rows that fail. `tokens` is the view that the run asks for."""
    tokens = tokens or info.tokens
    if chats and not tokens.chat:
        raise LesionError(
            f"These rows belong in a chat: they are messages, or have a prefill. Turn on {keyword('chat')}, with a "
            "model that has a chat template."
        )
    done, problems = [], []
    for line, row, chat in zip(lines, rows, chats or [(BARE, BARE)] * len(rows), strict=True):
        try:
            done.append(_tokenised(tokens, info.shape.context, line, row, add_spaces, chat))
            pair = done[-1].pair
            require_in_model(info, pair.prompt, pair.counterfactual, *pair.target.right, *pair.target.wrong)
        except LesionError as error:
            problems.append(f"row {line}: {error}")
    if problems:
        raise LesionError(listed("Some pairs cannot be used with this model.", problems))
    return done


def _foreign_mark(tokens: Tokens, prompt: Ids) -> str | None:
    """The special token of another tokenizer, such as `<|endoftext|>`, with which a prompt begins."""
    own = prompt[len(tokens.opening) :][:20]
    found = re.match(r" ?(<\|\w+\|>|<s>|<bos>)", tokens.decode(own))
    return found[1] if found and found[1] not in map(tokens.text, own) else None


def pair_notes(tokens: Tokens, rows: Sequence[Tokenised]) -> list[str]:
    """What the user should know of how the rows were cut into tokens."""
    notes, of_all = [], f"of {len(rows):,} rows"
    if found := [row for row in rows if row.cut_off]:
        pair = found[0].pair
        notes.append(
            f"In {len(found):,} {of_all} the prompt's end and the answer's start make one token, so the prompt "
            f"and the counterfactual were both cut back to before it. In row {found[0].line} they lose "
            f"{found[0].cut_off!r}, and the answer is {tokens.decode(pair.query.answer)!r}."
        )
    if found := [row for row in rows if row.kept_apart]:
        pair = found[0].pair
        notes.append(
            f"In {len(found):,} {of_all} the prompt's end and the answer's start would make one token in running "
            "text. Nothing was cut, so that both sides end where you ended them: in row "
            f"{found[0].line}, {tokens.decode(pair.query.answer)!r} is scored after the token "
            f"{tokens.text(pair.query.prompt[-1])!r}. The model has seldom seen that split, and may find the "
            "answer less likely for it."
        )
    if found := [row for row in rows if row.run_together]:
        notes.append(
            f"In {len(found):,} {of_all} the answer's digits join the prompt's, as in “…{found[0].run_together}”. "
            "If the answer is a number of its own, begin it with a space."
        )
    if marks := [mark for row in rows if (mark := _foreign_mark(tokens, row.pair.prompt))]:
        notes.append(
            f"In {len(marks):,} {of_all} the prompt begins with {marks[0]}, which is no token of this model, so it "
            "reads those characters as text. If that is another model's BOS token, take it out of the file."
        )
    if found := [row for row in rows if row.pair.prompt[0] != row.pair.counterfactual[0]]:
        remedy = (
            f"Put a BOS token before them ({keyword('bos', True)})"
            if tokens.bos
            else "Begin both with the same word"
        )
        notes.append(
            f"In {len(found):,} {of_all} the prompt and the counterfactual differ in their very first token. The "
            "model uses that position as its attention sink, where heads rest when they have nothing to read, "
            f"so it reads a word there poorly. {remedy}."
        )
    return notes
