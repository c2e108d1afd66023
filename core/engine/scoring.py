"""How well a model answers, with and without changes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import edits
from lesion.core.engine.batches import FINAL, Trace, everywhere, in_batches, record, tree_costs
from lesion.core.engine.edits import Means
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Row, pack
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Ids

TOP = 5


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
        """From a score for each row to one for each query: any answer is right, and their probabilities add."""
        firsts = np.array(self.bounds[:-1])
        correct = np.logical_or.reduceat(scores.correct, firsts)
        return replace(scores[firsts], correct=correct, logprob=np.logaddexp.reduceat(scores.logprob, firsts))


def _allowed(query: Query) -> list[Ids]:
    """For each scored position of a branch, the tokens that are right there."""
    last = tuple(answer[-1] for answer in (query.answer, *query.also))
    # The position after a whole word has no target. It is filled, and ignored.
    return [*((token,) for token in query.answer[:-1]), last, *([last] if query.whole_word else [])]


def logprob_of(
    logprobs: Float[Tensor, "*rows n vocabulary"], tokens: Sequence[Ids]
) -> Float[Tensor, "*rows n"]:
    """The log of the summed probability of each position's tokens."""
    width = max(map(len, tokens))
    cells = torch.tensor([some + some[:1] * (width - len(some)) for some in tokens])
    filler = torch.arange(width) >= torch.tensor([len(some) for some in tokens])[:, None]
    chosen = logprobs[..., torch.arange(len(tokens))[:, None], cells]
    return chosen.masked_fill(filler.to(chosen.device), -torch.inf).logsumexp(-1)


def answer_logprobs(
    model: Model, branches: Sequence[Query], final: Float[Tensor, "positions hidden"]
) -> Float[Tensor, " branches"]:
    """Each branch's log-probability, with its gradient, from the final state before each answer token."""
    allowed = [tokens for query in branches for tokens in _allowed(query)[: len(query.answer)]]
    by_token = logprob_of(model.logits(final).log_softmax(-1), allowed)
    return torch.stack([part.sum() for part in by_token.split([len(query.answer) for query in branches])])


def judge(model: Model, branches: Sequence[Query], final: Float[Tensor, "positions hidden"]) -> Scores:
    """Score branches from their final states, from each prompt's last token on."""
    allowed = [tokens for query in branches for tokens in _allowed(query)]

    def work(slots: Sequence[int]) -> list[np.ndarray]:
        span = slice(slots[0], slots[-1] + 1)
        logprobs = model.logits(final[span]).log_softmax(-1)
        return [part.cpu().numpy() for part in (logprob_of(logprobs, allowed[span]), *logprobs.topk(TOP))]

    parts = list(in_batches(model, range(len(allowed)), [1] * len(allowed), work))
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


def _start(query: Query, change: Change) -> int:
    """The first position that an change changes, or the first that is scored."""
    last = len(query.prompt) - 1
    if change.positions == "last":
        return last
    if change.action == "resample" and query.donor is not None:
        return min([last, *(n for n, source in enumerate(query.donor.positions) if source >= 0)])
    return query.first_averaged() if change.action == "mean" else 0


class Baseline:
    """One plain pass over some queries, kept so that changes redo only what they change.

    An intervened pass starts at its first changed layer and position, and reads earlier keys and values
    from the cache. At the last position that is one token a query.

    `like` tells what to keep: later changes may have any units of the same kinds, but may not start
    at an earlier position.
    """

    def __init__(
        self, model: Model, queries: Sequence[Query], like: Sequence[Change], means: Means | None = None
    ) -> None:
        self.model, self.means, self._branches = model, means or {}, Branches(queries)
        self.queries = queries = self._branches.rows
        starts = [min(_start(query, change) for change in like) for query in queries]
        rows = [query.ids for query in queries]
        cache = any(_start(query, change) for query in queries for change in like)
        self._trace = record(model, rows, starts, everywhere(model, "resid"), cache)
        self._donors = self._record_donors({u.kind for i in like if i.action == "resample" for u in i.units})
        scored = [
            self._trace.slot(n, position)
            for n, query in enumerate(queries)
            for position in range(len(query.prompt) - 1, len(query.ids))
        ]
        self._intact = judge(model, queries, self._trace[FINAL][scored])

    def _record_donors(self, kinds: set[str]) -> Trace | None:
        if not kinds:
            return None
        donors = [query.donor for query in self.queries if query.donor is not None]
        if len(donors) < len(self.queries):
            raise ValueError("resampling needs a donor for every query")
        starts = [min(p for p in donor.positions if p >= 0) for donor in donors]
        return record(self.model, [d.ids for d in donors], starts, everywhere(self.model, *sorted(kinds)))

    def under(self, changes: Sequence[Change]) -> Scores:
        """Scores as changes × queries."""
        distinct = sorted(dict.fromkeys(i for i in changes if i.units), key=lambda i: i.first_layer)
        self.model.shape.require(unit for change in distinct for unit in change.units)
        count = len(self.queries)
        # In reverse, a row comes before those that it begins with, which then add nothing to the tree.
        order = sorted(range(count), key=lambda n: self.queries[n].ids, reverse=True)
        rows = [self.queries[n] for n in order]
        shared = {"zero": tree_costs([row.ids for row in rows])}
        shared["scale"] = shared["zero"]
        if any(change.action == "mean" and change.positions == "all" for change in distinct):
            # Two rows share a token only if they give it the same mean.
            shared["mean"] = tree_costs(
                [tuple(map(hash, zip(r.ids, r.means_taken(), strict=True))) for r in rows]
            )
        branches, costs = [], []
        for change in distinct:
            whole = shared.get(change.action) if change.positions == "all" else None
            for place, (n, row) in enumerate(zip(order, rows, strict=True)):
                tail = len(row.ids) - _start(row, change)
                branches.append((change, n))
                costs.append(min(whole[place], tail) if whole else tail)
        scores = Scores.join([self._intact, *in_batches(self.model, branches, costs, self._run)])
        first = {change: count * (n + 1) for n, change in enumerate(distinct)}
        rank = np.argsort(order)
        parts = [scores[first[i] + rank if i.units else np.arange(count)] for i in changes]
        return Scores.join([self._branches.merged(part)[None] for part in parts])

    def _run(self, branches: Sequence[tuple[Change, int]]) -> Scores:
        return judge(self.model, [self.queries[n] for _, n in branches], self.finals(branches))

    def finals(self, branches: Sequence[tuple[Change, int]]) -> Float[Tensor, "positions hidden"]:
        """For each change and row of `queries`, the final states from the prompt's last token on."""
        trace, rows = self._trace, []
        numbers = {i: n for n, i in enumerate(dict.fromkeys(i for i, _ in branches))}
        for change, n in branches:
            start = _start(self.queries[n], change)
            if start < trace.starts[n] or (start and not trace.cache):
                raise ValueError("this baseline was not kept for such an change")
            tag = (numbers[change], n if change.action == "resample" else None)
            marks = self.queries[n].means_taken()[start:] if change.action == "mean" else ()
            rows.append(Row(self.queries[n].ids[start:], trace.paths[n][:start], tag, marks))
        tree = pack(rows, trace.cached)

        slots = [0] * len(tree.tokens)
        sources: dict[Change, dict[int, int]] = defaultdict(dict)  # node → donor's slot, or mean's row
        for (change, n), row, path in zip(branches, rows, tree.paths, strict=True):
            donor = self.queries[n].donor
            for position, node in enumerate(path, start=len(row.past)):
                slots[node] = trace.slot(n, position)
                if change.action != "resample":
                    sources[change][node] = row.marks[position - len(row.past)] if row.marks else 0
                elif (
                    donor
                    and self._donors
                    and position < len(donor.positions)
                    and donor.positions[position] >= 0
                ):
                    sources[change][node] = self._donors.slot(n, donor.positions[position])

        layer = min(change.first_layer for change in numbers)
        taps = edits.taps(edit for item in sources.items() for edit in self._edits(*item))
        final = self.model.run(tree, taps, cache=trace.cache, resume=(layer, trace["resid", layer][slots]))
        queries = [self.queries[n] for _, n in branches]
        scored = tree.nodes([len(q.prompt) - 1 - len(row.past) for q, row in zip(queries, rows, strict=True)])
        return final[scored.to(final.device)]

    def _edits(self, change: Change, sources: dict[int, int]) -> list[edits.Edit]:
        nodes, slots = torch.tensor(list(sources.items())).T

        shape, units, donors = self.model.shape, change.units, self._donors
        if change.action == "mean":
            return edits.of_means(shape, units, nodes, self.means, slots)
        if change.action == "resample" and donors:
            return edits.of_units(
                shape, units, nodes, source=lambda place, columns: donors[place][slots][:, columns]
            )
        return edits.of_units(shape, units, nodes, change.amount if change.action == "scale" else 0.0)


def score_under(
    model: Model, queries: Sequence[Query], changes: Sequence[Change], means: Means | None = None
) -> Scores:
    """Scores as changes × queries. An change without units is the intact model."""
    like = [i for i in changes if i.units] or [Change(positions="last")]
    return Baseline(model, queries, like, means).under(changes)
