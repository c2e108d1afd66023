"""Named positions, so that pairs of different lengths can be averaged."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby

from lesion.core.data.chats import BARE, Chat
from lesion.core.model.answers import Pair, Position
from lesion.core.model.tokens import Ids, Tokens

#: A template's slot: its name, and its first and end character in the prompt and then in the counterfactual.
Slot = tuple[str, int, int, int, int]
#: A name, and its tokens in the prompt and in the counterfactual.
_Stretch = tuple[str, range, range]
_MARK = "\U000f0000"  # a private character, which shows where a template puts the message


def _covering(tokens: Tokens, text: str, ids: Ids, characters: Sequence[tuple[int, int]]) -> list[range]:
    """For each range of characters, the tokens that hold some of it. The last token is left out."""
    framed = tokens.prompt(text)
    message = framed.find(text.strip(), max(0, tokens.prompt(_MARK).find(_MARK)))  # a template may trim it
    in_message = message - (len(text) - len(text.lstrip()))
    in_reply = len(framed) - len(tokens.prefill) - len(text)
    ends = tokens.encode_with_ends(framed)[1][: len(ids) - 1]
    found = []
    for start, end in characters:
        shift = in_message if start < len(text) else in_reply
        # The pieces of one character all end where it does.
        last = min((at for at in ends if at >= end + shift), default=len(framed))
        found.append(range(sum(at <= start + shift for at in ends), sum(at <= last for at in ends)))
    return found


def _differences(prompt: Ids, counterfactual: Ids) -> list[_Stretch]:
    ours, theirs = prompt[:-1], counterfactual[:-1]
    found = []
    if len(ours) == len(theirs):
        for differs, places in groupby(range(len(ours)), lambda n: ours[n] != theirs[n]):
            if differs and (run := list(places)):
                found.append((range(run[0], run[-1] + 1),) * 2)
    else:
        for tag, a, b, c, d in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
            if tag != "equal":
                # An insertion or a deletion takes in the next token, so that neither side is empty.
                more = 1 if tag != "replace" and b < len(ours) else 0
                found.append((range(a, b + more), range(c, d + more)))
    return [(f"difference {n}", own, other) for n, (own, other) in enumerate(found, start=1)]


def _position(name: str, own: range, other: range) -> Position:
    """Pair two stretches token by token. If their lengths differ, pair only their last tokens."""
    return (
        Position(name, tuple(own), tuple(other))
        if len(own) == len(other)
        else Position(name, (own[-1],), (other[-1],))
    )


def named_positions(
    tokens: Tokens, pair: Pair, texts: tuple[str, str], slots: Sequence[Slot] = (), chat: Chat | None = None
) -> tuple[Position, ...]:
    """Return a pair's named positions, in order.

    They are the template's slots (without one, the stretches that differ), the stretches between, and the last token.
    """
    if slots:
        names = [f"{{{slot[0]}}}" if slot[0] in ("all", "beginning", "last") else slot[0] for slot in slots]
        view, other_view = (tokens.within(*side) for side in chat or (BARE, BARE))
        own = _covering(view, texts[0], pair.prompt, [slot[1:3] for slot in slots])
        other = _covering(other_view, texts[1], pair.counterfactual, [slot[3:] for slot in slots])
        marked = sorted(zip(names, own, other, strict=True), key=lambda at: at[1].start)
    else:
        marked = _differences(pair.prompt, pair.counterfactual)
    last = [range(len(ids) - 1, len(ids)) for ids in (pair.prompt, pair.counterfactual)]
    stretches: list[_Stretch] = []
    between, done, other_done = "beginning", 0, 0
    for name, ours, theirs in [*marked, ("last", last[0], last[1])]:
        stretches.append((between, range(done, ours.start), range(other_done, theirs.start)))
        # Two slots can share a token, which goes to the first.
        stretches.append(
            (name, range(max(done, ours.start), ours.stop), range(max(other_done, theirs.start), theirs.stop))
        )
        between, done, other_done = f"after {name}", max(done, ours.stop), max(other_done, theirs.stop)
    return tuple(_position(*stretch) for stretch in stretches if stretch[1] and stretch[2])
