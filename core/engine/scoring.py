"""How well a model answers, with and without changes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import edits
from lesion.core.engine.batches import (
    FINAL,
    Trace,
    by_first_layer,
    everywhere,
    in_batches,
    record,
    tree_costs,
)
from lesion.core.engine.edits import Means
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Row, pack
from lesion.core.model.answers import UNCHANGED, Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.tokens import Ids

TOP = 5
#: The likeliest tokens are looked for in blocks of so many.
_BLOCK = 256
#: The most logits to hold at one time on a CPU. A larger block is fresh memory, which is slower to touch than to fill.
_CPU_LOGITS = 6_400_000


@dataclass(frozen=True)
class Scores:
    """For each query: whether greedy decoding gives its answer, that answer's log-probability, and the
    likeliest tokens after the prompt (one more axis). Under changes, they are the first axis."""

    correct: np.ndarray
    logprob: np.ndarray
    top: np.ndarray
    top_probability: np.ndarray

    def __getitem__(self, index: int | slice | np.ndarray | None) -> "Scores":
        return Scores(**{name: values[index] for name, values in vars(self).items()})

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        return Scores(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in vars(parts[0])})


class Branches:
    """Queries as rows for teacher-forced passes: one each, unless a set has answers of several tokens."""

    def __init__(self, queries: Sequence[Query]) -> None:
        by_query = [query.branches() if query.also else [query] for query in queries]
        self.rows = [branch for branches in by_query for branch in branches]
        #: Where each query's rows begin, and where the last one's end.
        self.bounds = [0, *accumulate(map(len, by_query))]

    def merged(self, scores: Scores) -> Scores:
        """Turn scores of rows into scores of queries. Any answer is right, and their probabilities add."""
        firsts = np.array(self.bounds[:-1])
        correct = np.logical_or.reduceat(scores.correct, firsts)
        return replace(scores[firsts], correct=correct, logprob=np.logaddexp.reduceat(scores.logprob, firsts))


def _allowed(query: Query) -> list[Ids]:
    """Return, for each scored position of a branch, the tokens that are right there."""
    last = tuple(answer[-1] for answer in (query.answer, *query.also))
    # The position after a whole word has no target. It is filled, and ignored.
    return [*((token,) for token in query.answer[:-1]), last, *([last] if query.whole_word else [])]


def logprob_of(
    logprobs: Float[Tensor, "*rows n vocabulary"], tokens: Sequence[Ids]
) -> Float[Tensor, "*rows n"]:
    """Return the log of the summed probability of each position's tokens."""
    width = max(map(len, tokens))
    cells = torch.tensor([some + some[:1] * (width - len(some)) for some in tokens])
    filler = torch.arange(width) >= torch.tensor([len(some) for some in tokens])[:, None]
    chosen = logprobs[..., torch.arange(len(tokens))[:, None], cells]
    return chosen.masked_fill(filler.to(chosen.device), -torch.inf).logsumexp(-1)


def answer_logprobs(
    model: Model, branches: Sequence[Query], final: Float[Tensor, "positions hidden"]
) -> Float[Tensor, " branches"]:
    """Return each branch's log-probability, with its gradient, from the final state before each answer token."""
    allowed = [tokens for query in branches for tokens in _allowed(query)[: len(query.answer)]]
    by_token = logprob_of(model.logits(final).log_softmax(-1), allowed)
    return torch.stack([part.sum() for part in by_token.split([len(query.answer) for query in branches])])


def _likeliest(logprobs: Float[Tensor, "rows vocabulary"]) -> tuple[Tensor, Tensor]:
    """Return `logprobs.topk(TOP)`. It is faster to look only in the blocks that have the largest maxima."""
    size = logprobs.shape[1]
    if size < 4 * TOP * _BLOCK:
        return logprobs.topk(TOP)
    tokens, whole = torch.arange(size, device=logprobs.device), size // _BLOCK * _BLOCK
    blocks = logprobs[:, :whole].unflatten(1, (-1, _BLOCK)).amax(-1).topk(TOP).indices
    candidates = torch.cat(
        [tokens[:whole].view(-1, _BLOCK)[blocks].flatten(1), tokens[whole:].expand(len(logprobs), -1)], dim=1
    )
    values, places = logprobs.gather(1, candidates).topk(TOP)
    return values, candidates.gather(1, places)


def judge(model: Model, branches: Sequence[Query], final: Float[Tensor, "positions hidden"]) -> Scores:
    """Score branches from their final states, from each prompt's last token on."""
    allowed = [tokens for query in branches for tokens in _allowed(query)]

    def work(slots: Sequence[int]) -> list[np.ndarray]:
        span = slice(slots[0], slots[-1] + 1)
        logits = model.logits(final[span])
        logprobs = torch.log_softmax(logits, -1, out=logits)
        return [part.cpu().numpy() for part in (logprob_of(logprobs, allowed[span]), *_likeliest(logprobs))]

    rows = _CPU_LOGITS / model.info.config.vocab_size
    parts = list(in_batches(model, range(len(allowed)), [1] * len(allowed), work, on_cpu=rows))
    logprobs, top_logprobs, top = (np.concatenate(column) for column in zip(*parts, strict=True))
    correct, total, firsts, at = [], [], [], 0
    for query in branches:
        end = at + len(query.answer)
        goes_on = query.whole_word and model.tokens.continues_word(int(top[end, 0]))
        correct.append(tuple(top[at:end, 0]) in (query.answer, *query.also) and not goes_on)
        total.append(logprobs[at:end].sum())
        firsts.append(at)
        at = end + query.whole_word
    return Scores(np.array(correct), np.array(total), top[firsts], np.exp(top_logprobs[firsts]))


def score(model: Model, queries: Sequence[Query]) -> Scores:
    """Score queries on the intact model, by one teacher-forced pass."""
    branches = Branches(queries)
    trace = record(model, [q.ids for q in branches.rows], [len(q.prompt) - 1 for q in branches.rows], [])
    return branches.merged(judge(model, branches.rows, trace[FINAL]))


class Baseline:
    """One plain pass over some queries, kept so that changes redo only what they change.

    A changed pass starts at its first changed layer and position, and reads earlier keys and values
    from the cache. At the last position that is one token a query.

    `like` tells what to keep: later changes may have any units of the same kinds, but may not start
    at an earlier position. If one of `others` has the plain pass that this needs, it is not run again.
    """

    def __init__(
        self,
        model: Model,
        queries: Sequence[Query],
        like: Sequence[Change],
        means: Means | None = None,
        others: Iterable["Baseline"] = (),
    ) -> None:
        self.model, self.means, self._branches = model, means or {}, Branches(queries)
        self.queries = queries = self._branches.rows
        self._plans: dict[tuple[str, str, int], tuple[int, Ids]] = {}
        starts = [[self._start(change, n) for change in like] for n in range(len(queries))]
        rows, cache = [query.ids for query in queries], any(map(any, starts))
        firsts = list(map(min, starts))
        known = next((other._trace for other in others if other._holds(rows, firsts, cache)), None)
        self._trace: Trace = known or record(model, rows, firsts, everywhere(model, "resid"), cache)
        self._donors = self._record_donors({u.kind for i in like if i.action == "resample" for u in i.units})
        scored = [
            self._trace.slot(n, position)
            for n, query in enumerate(queries)
            for position in range(len(query.prompt) - 1, len(query.ids))
        ]
        #: Each row's final states in the plain pass, from its prompt's last token on.
        self.intact_finals = self._trace[FINAL][scored]
        self._intact = judge(model, queries, self.intact_finals)

    def _holds(self, rows: Sequence[Ids], starts: Sequence[int], cache: bool) -> bool:
        """Return whether its plain pass has these rows from these starts on, and their keys if those are wanted."""
        return (
            rows == [query.ids for query in self.queries]
            and all(own <= start for own, start in zip(self._trace.starts, starts, strict=True))
            and (bool(self._trace.cache) or not cache)
        )

    def _plan(self, part: Change, n: int) -> tuple[int, Ids]:
        """Return the first token of a row that a change's part alters or that is scored, and the part's sources."""
        key, query = (part.action, part.positions, n), self.queries[n]
        if key not in self._plans:
            sources, last = part.sources(query), len(query.prompt) - 1
            start = next((token for token in range(last) if sources[token] != UNCHANGED), last)
            self._plans[key] = start, sources
        return self._plans[key]

    def _sources(self, part: Change, n: int) -> Ids:
        """Return where each token of a row takes its new values from: a row of means, or a donor's slot."""
        sources, donors = self._plan(part, n)[1], self._donors
        if part.action != "resample" or not donors:
            return sources
        return tuple(source if source == UNCHANGED else donors.slot(n, source) for source in sources)

    def _start(self, change: Change, n: int) -> int:
        """Return the token at which a change's pass over a row starts."""
        last = len(self.queries[n].prompt) - 1
        return min((self._plan(part, n)[0] for part in change.parts), default=last)

    def _record_donors(self, kinds: set[str]) -> Trace | None:
        if not kinds:
            return None
        donors = [query.donor for query in self.queries if query.donor is not None]
        starts = [min(p for p in donor.positions if p >= 0) for donor in donors]
        return record(self.model, [d.ids for d in donors], starts, everywhere(self.model, *sorted(kinds)))

    def under(self, changes: Sequence[Change]) -> Scores:
        """Return scores as changes × queries."""
        distinct = sorted(
            dict.fromkeys(c for c in changes if not c.does_nothing), key=lambda c: c.first_layer
        )
        self.model.shape.require(unit for change in distinct for unit in change.units)
        count = len(self.queries)
        # In reverse, a row comes before those that it begins with, which then add nothing to the tree.
        order = sorted(range(count), key=lambda n: self.queries[n].ids, reverse=True)
        rows = [self.queries[n] for n in order]
        shared = {"zero": tree_costs([row.ids for row in rows])}
        shared["scale"] = shared["zero"]
        if any(change.action == "mean" and change.common_positions == "all" for change in distinct):
            # Two rows share a token only if they give it the same mean.
            shared["mean"] = tree_costs(
                [tuple(map(hash, zip(r.ids, r.means_taken(), strict=True))) for r in rows]
            )
        branches, costs = [], []
        for change in distinct:
            whole = shared.get(change.action) if change.common_positions == "all" else None
            for place, n in enumerate(order):
                tail = len(self.queries[n].ids) - self._start(change, n)
                branches.append((change, n))
                costs.append(min(whole[place], tail) if whole else tail)
        layers = [layer for change in distinct for layer in [change.first_layer] * count]
        scores = Scores.join([self._intact, *by_first_layer(self.model, branches, costs, layers, self._run)])
        first = {change: count * (n + 1) for n, change in enumerate(distinct)}
        rank = np.argsort(order)
        parts = [scores[first[c] + rank if c in first else np.arange(count)] for c in changes]
        return Scores.join([self._branches.merged(part)[None] for part in parts])

    def _run(self, branches: Sequence[tuple[Change, int]]) -> Scores:
        return judge(self.model, [self.queries[n] for _, n in branches], self.finals(branches))

    def finals_under(self, change: Change, count: int) -> Float[Tensor, "positions hidden"]:
        """Return `finals` for one change and the first so many rows, in batches that fit."""
        costs = [len(self.queries[n].ids) - self._start(change, n) for n in range(count)]
        return torch.cat(
            list(in_batches(self.model, [(change, n) for n in range(count)], costs, self.finals))
        )

    def finals(self, branches: Sequence[tuple[Change, int]]) -> Float[Tensor, "positions hidden"]:
        """Return, for each change and row of `queries`, the final states from the prompt's last token on."""
        trace, rows, marker = self._trace, [], edits.Marker()
        for change, n in branches:
            start, ids = self._start(change, n) if change.parts else trace.starts[n], self.queries[n].ids
            if start < trace.starts[n] or (start and not trace.cache):
                raise ValueError("this baseline was not kept for such a change")
            marks = marker.marks(
                {part: self._sources(part, n) for part in change.parts}, range(start, len(ids))
            )
            rows.append(Row(ids[start:], trace.paths[n][:start], marks=marks))
        tree = pack(rows, trace.cached)

        slots = [0] * len(tree.tokens)
        for (_, n), row, path in zip(branches, rows, tree.paths, strict=True):
            for slot, node in enumerate(path, start=trace.slot(n, len(row.past))):
                slots[node] = slot

        layer = min(change.first_layer for change in dict.fromkeys(change for change, _ in branches))
        donors = self._donors.__getitem__ if self._donors else None
        made = edits.of_changes(
            self.model.shape, marker.reached(tree.marks), tree.positions, self.means, donors
        )
        queries = [self.queries[n] for _, n in branches]
        scored = tree.nodes([len(q.prompt) - 1 - len(row.past) for q, row in zip(queries, rows, strict=True)])
        resume = layer, trace["resid", layer][slots]
        return self.model.run(tree, edits.taps(made), cache=trace.cache, resume=resume, read=scored)


def score_under(
    model: Model, queries: Sequence[Query], changes: Sequence[Change], means: Means | None = None
) -> Scores:
    """Return scores as changes × queries. A change without units is the intact model."""
    like = [change for change in changes if not change.does_nothing] or [INTACT]
    return Baseline(model, queries, like, means).under(changes)
