"""Writing replies in batches: many prompts, each under a change of its own."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import ceil, isfinite
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import edits
from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import everywhere, in_batches, tree_costs
from lesion.core.engine.edits import Marker, Means
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.reply_cache import ReplyCache
from lesion.core.errors import LesionError
from lesion.core.model.answers import Query, shared_length
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Ids
from lesion.core.seeds import rng

#: The most replies in a batch on a CPU. More would take more memory, and hardly less time.
_CPU_REPLIES = 128
#: A shorter beginning is not worth a pass of its own.
_SHARED = 8


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen: the likeliest one or, at a temperature above 0, one that is drawn.

    The random numbers depend on the seed and the prompt alone. So a reply does not depend on its batch, and the
    replies to one prompt differ only as far as their changes make them.
    """

    temperature: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (
            isinstance(self.temperature, int | float) and isfinite(self.temperature) and self.temperature >= 0
        ):
            raise LesionError(
                f"The temperature is {self.temperature!r:.60}. Give 0 for the likeliest tokens, or a number above 0 "
                "to sample."
            )
        if type(self.seed) is not int:
            raise LesionError(f"The seed is {self.seed!r:.60}. Give a whole number.")


GREEDY = Sampling()


class _Chooser:
    """Chooses tokens for one batch of replies, a step at a time."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._generators = sampling, dict[Ids, torch.Generator]()

    def _noise(self, prompt: Ids, size: int) -> Tensor:
        if prompt not in self._generators:
            seed = rng(self._sampling.seed, "reply", prompt).getrandbits(32)
            self._generators[prompt] = torch.Generator().manual_seed(seed)
        return torch.rand(size, generator=self._generators[prompt]).log_().neg_().log_().neg_()

    def __call__(self, logits: Float[Tensor, "rows vocabulary"], prompts: Sequence[Ids]) -> list[int]:
        if self._sampling.temperature:
            # Adding Gumbel noise draws from the softmax. Unlike a cumulative sum, it is not swayed by rounding.
            noise = {prompt: self._noise(prompt, logits.shape[1]) for prompt in dict.fromkeys(prompts)}
            by_row = torch.stack([noise[prompt] for prompt in prompts]).to(logits.device)
            logits = by_row.mul_(self._sampling.temperature).add_(logits)
        return logits.max(-1).indices.tolist()


class _Reply(NamedTuple):
    """A reply to write."""

    number: int
    prompt: Ids
    #: What its change does at each token, of the prompt and then of the reply.
    marks: Ids
    #: The most tokens that it may have.
    length: int
    #: The first tokens of its prompt, which it shares with other replies.
    beginning: Row = Row(())

    @property
    def rest(self) -> slice:
        return slice(len(self.beginning.ids), len(self.prompt))


def _with_beginnings(replies: Sequence[_Reply]) -> list[_Reply]:
    """Return the replies under one change, with the beginning that all of their prompts share, if it is long."""
    first = replies[0]
    count = min(
        min(shared_length(first.prompt, reply.prompt[:-1]), shared_length(first.marks, reply.marks))
        for reply in replies
    )
    if len(replies) == 1 or count < _SHARED:
        return list(replies)
    beginning = Row(first.prompt[:count], marks=first.marks[:count])
    return [reply._replace(beginning=beginning) for reply in sorted(replies, key=lambda reply: reply.prompt)]


def _batches(model: Model, replies: Sequence[_Reply]) -> Iterator[Sequence[_Reply]]:
    """Cut the replies into batches of about equal size, whose keys and values fit the memory."""

    def tokens_kept(batch: Sequence[_Reply]) -> int:
        own = max(len(reply.prompt[reply.rest]) for reply in batch) + max(reply.length for reply in batch)
        beginnings = {reply.beginning for reply in batch}
        return len(batch) * own + len(beginnings) * max(len(row.ids) for row in beginnings)

    most = min(model.budget, _CPU_REPLIES) if model.device.type == "cpu" else model.budget
    while replies:
        count = ceil(len(replies) / ceil(len(replies) / most))
        while count > 1 and tokens_kept(replies[:count]) > model.reply_budget:
            count = count * 3 // 4
        yield replies[:count]
        replies = replies[count:]


class _Writer:
    """Writes one batch of replies after another."""

    def __init__(self, model: Model, marker: Marker, means: Means | None) -> None:
        self._model, self._marker, self._means = model, marker, means

    def _taps(self, marks: Sequence[int], positions: Tensor) -> dict[Place, Tap]:
        return edits.taps(
            edits.of_changes(self._model.shape, self._marker.reached(marks), positions, self._means)
        )

    def _read(
        self,
        rows: Sequence[Row],
        cache: dict[Place, Tensor],
        keep: Callable[[slice, list[list[int]], Place, Tensor], None],
    ) -> Float[Tensor, "rows hidden"]:
        """Run rows of prompts after the nodes in `cache`, and return each one's last state.

        `keep` gets each batch's rows, their nodes, and the nodes' keys or values at a place.
        """
        model = self._model

        def work(numbers: Sequence[int]) -> Tensor:
            some = slice(numbers[0], numbers[-1] + 1)
            tree = pack(rows[some], len(cache["k", 0]) if cache else 0)
            kept = {place: partial(keep, some, tree.paths, place) for place in everywhere(model, "k", "v")}
            last = tree.nodes([-1] * len(numbers))
            return model.run(tree, self._taps(tree.marks, tree.positions) | kept, cache=cache, read=last)

        costs = tree_costs([tuple(map(hash, zip(row.ids, row.marks, strict=True))) for row in rows])
        return torch.cat(list(in_batches(model, range(len(rows)), costs, work)))

    def _read_beginnings(self, rows: Sequence[Row]) -> dict[Place, Tensor]:
        """Return the keys and values of each beginning, as beginnings × tokens × heads × width."""
        kept: dict[Place, Tensor] = {}

        def keep(some: slice, paths: list[list[int]], place: Place, nodes: Tensor) -> None:
            if place not in kept:
                kept[place] = nodes.new_zeros(len(rows), len(rows[0].ids), *nodes.shape[1:])
            for row, path in enumerate(paths, some.start):
                kept[place][row, : len(path)] = nodes[path]

        if rows[0].ids:
            self._read([row for row in rows if row.ids], {}, keep)
        return kept

    def _read_prompts(self, replies: Sequence[_Reply]) -> tuple[ReplyCache, Float[Tensor, "rows hidden"]]:
        beginnings = sorted(
            dict.fromkeys(reply.beginning for reply in replies), key=lambda row: -len(row.ids)
        )
        kept, longest = self._read_beginnings(beginnings), len(beginnings[0].ids)
        groups = [beginnings.index(reply.beginning) for reply in replies]
        rows = [
            Row(
                r.prompt[r.rest], tuple(range(n * longest, n * longest + r.rest.start)), marks=r.marks[r.rest]
            )
            for r, n in zip(replies, groups, strict=True)
        ]
        shared, own = [len(row.ids) for row in beginnings], [len(row.ids) for row in rows]
        cache = ReplyCache(shared, groups, own, max(reply.length for reply in replies))
        final = self._read(rows, {place: values.flatten(0, 1) for place, values in kept.items()}, cache.fill)
        for place in list(kept):  # one at a time, so that there are never two copies of them all
            cache.share(place, kept.pop(place))
        return cache, final

    def write(
        self, replies: Sequence[_Reply], choose: _Chooser, stopped: Container[int]
    ) -> Iterator[dict[int, int]]:
        model, (cache, final) = self._model, self._read_prompts(replies)
        # Edits tell only the first position from the others, so a reply's are made again only if its marks change.
        taps = lru_cache(1)(lambda marks: self._taps(marks, torch.ones(len(marks), dtype=torch.long)))
        for written in range(1, max(reply.length for reply in replies) + 1):
            with model.locked():
                tokens = choose(model.logits(final), [reply.prompt for reply in replies])
            yield {reply.number: token for reply, token in zip(replies, tokens, strict=True)}
            going = [
                row
                for row, (reply, token) in enumerate(zip(replies, tokens, strict=True))
                if written < reply.length
                and token not in model.tokens.endings
                and reply.number not in stopped
            ]
            if not going:
                return
            if len(going) < len(replies):
                order = cache.keep(going)
                replies, tokens = [replies[row] for row in order], [tokens[row] for row in order]
            marks = tuple(reply.marks[len(reply.prompt) + written - 1] for reply in replies)
            final = model.step(torch.tensor(tokens), cache.advance(), cache, taps(marks))


def write_replies(
    model: Model,
    asked: Sequence[tuple[Query, Change]],
    length: int,
    means: Means | None = None,
    sampling: Sampling = GREEDY,
    stopped: Container[int] = (),
) -> Iterator[dict[int, int]]:
    """Write a reply to each query's prompt under its change. Each step yields a new token for some, by their number.

    A reply stops after a token that ends it, after `length` tokens, when the context is full, or once the caller has
    put its number into `stopped`. Its tokens are changed as an answer's are when that is scored. A query's own answer
    is ignored.
    """
    marker, by_change = Marker(), defaultdict[Change, list[_Reply]](list)
    for number, (query, change) in enumerate(asked):
        model.info.require_length(len(query.prompt))
        most = min(length, model.shape.context - len(query.prompt) + 1)
        whole = replace(query, answer=(0,) * most, whole_word=False)
        marks = marker.marks({part: part.sources(whole) for part in change.parts}, range(len(whole.ids)))
        by_change[change].append(_Reply(number, query.prompt, marks, most))
    model.shape.require(unit for change in by_change for unit in change.units)
    writer = _Writer(model, marker, means)
    for batch in _batches(model, [reply for some in by_change.values() for reply in _with_beginnings(some)]):
        yield from writer.write(batch, _Chooser(sampling), stopped)
