"""Routines for a habit of whole replies: writing until it shows, each unit's effect and cost, and a change's KL."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine import edits
from lesion.core.engine.attention import Place, Tap
from lesion.core.engine.batches import everywhere, gradient_costs, in_batches
from lesion.core.engine.generation import Sampling, write_replies
from lesion.core.engine.gradients import BACKWARD, Tape, first_order, taped
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack, Row, pack
from lesion.core.methods.habit_matching import Habit, Marked, Reply
from lesion.core.methods.joining import RowForEach
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind
from lesion.core.seeds import rng
from lesion.core.stats.intervals import Arrays


def growing_replies(
    model: Model,
    asked: Sequence[tuple[Query, Change]],
    length: int,
    until: Habit | None,
    temperature: float,
    seed: int,
) -> Iterator[list[Ids]]:
    """Yield one list of the replies so far, after each step. One that is sure to have the habit `until` stops."""
    written: list[Ids] = [() for _ in asked]
    stopped: set[int] = set()
    for step in write_replies(model, asked, length, None, Sampling(temperature, seed), stopped):
        for number, token in step.items():
            written[number] += (token,)
            if until and until.settled(Reply.of(model.tokens, written[number]).text):
                stopped.add(number)
        yield written


@RowForEach("queries")
def replies_until(
    model: Model,
    queries: Sequence[Query],
    changes: Sequence[Change],
    length: int,
    habit: Habit,
    temperature: float,
    seed: int,
) -> Arrays:
    """Return `tokens` as `ablation.replies` does, but stop each reply once it is sure to have the habit."""
    asked = [(query, change) for query in queries for change in changes]
    *_, written = growing_replies(model, asked, length, habit, temperature, seed)
    tokens = np.array([reply + (-1,) * (length - len(reply)) for reply in written], np.int32)
    return {"tokens": tokens.reshape(len(queries), len(changes), length)}


def _log_odds(logits: Float[Tensor, "n vocabulary"], tokens: Tensor) -> Float[Tensor, " n"]:
    """Unlike a log-probability, this still has a gradient where a token is nearly certain."""
    chosen = tokens.to(logits.device)[:, None]
    return logits.gather(1, chosen)[:, 0] - logits.scatter(1, chosen, -torch.inf).logsumexp(1)


def _drawn_logprob(logits: Float[Tensor, "n vocabulary"], ids: Ids, seed: int) -> Tensor:
    """Return the summed log-probability of one token for each place, drawn from the model's own prediction."""
    logprobs = logits.log_softmax(1)
    generator = torch.Generator().manual_seed(rng(seed, "cost", ids).getrandbits(32))
    cumulative = logprobs.detach().exp().cpu().cumsum(1)
    drawn = torch.searchsorted(
        cumulative, torch.rand(len(logits), 1, generator=generator) * cumulative[:, -1:]
    )
    return logprobs.gather(1, drawn.to(logprobs.device)).sum()


def _watch_edited(tape: Tape, place: Place, edit: Tap | None, values: Tensor) -> Tensor:
    edited = edit(values) if edit else None
    return tape.watch(place, values if edited is None else edited)


def _zeroing(model: Model, change: Change) -> dict[Place, Tap]:
    return edits.taps(edits.of_units(model.shape, change.units))


def _slopes(model: Model, kind: Kind, tape: Tape, tree: Pack, score: Tensor, again: bool) -> Tensor:
    """Return the gradient of a score at a multiplier on each unit in each row, as rows × units."""
    gradients, rows = tape.gradients(score, again), torch.zeros(len(tree.paths), len(tree.tokens))
    for row, path in enumerate(tree.paths):
        rows[row, path] = 1
    places = everywhere(model, kind)
    return torch.cat([rows @ first_order(model.shape, kind, gradients[p], tape.values[p]) for p in places], 1)


def effects_and_costs(model: Model, texts: Sequence[Marked], kind: Kind, off: Change, seed: int) -> Arrays:
    """Return two sums over texts for each unit, in the model in which the units of `off` are zeroed everywhere.

    `effect` is the gradient of the marked tokens' mean log-odds at a multiplier on the unit. `cost` is the KL that
    zeroing the unit would add to the spared tokens, to second order: half the squared gradient of drawn tokens.
    """
    edited = _zeroing(model, off)

    def work(batch: Sequence[Marked]) -> Arrays:
        # Rows share no node, since each row's gradient is squared by itself.
        tree = pack([Row(text.ids[:-1], tag=n) for n, text in enumerate(batch)])
        sums = {name: np.zeros(model.shape.count(kind), np.float32) for name in ("effect", "cost")}
        with taped(model) as tape:
            taps: dict[Place, Tap] = {
                place: partial(_watch_edited, tape, place, edited.get(place))
                for place in everywhere(model, kind)
            }
            final = model.run(tree, edited | taps, grad=True)

            def logits(places: Sequence[Ids]) -> list[Tensor]:
                nodes = [
                    path[place - 1] for path, own in zip(tree.paths, places, strict=True) for place in own
                ]
                return list(model.logits(final[nodes]).split(list(map(len, places))))

            any_spared = any(text.spared for text in batch)
            if any(text.marks for text in batch):
                odds = [
                    _log_odds(own, torch.tensor([text.ids[place] for place in text.marks])).mean()
                    for text, own in zip(batch, logits([text.marks for text in batch]), strict=True)
                    if text.marks
                ]
                sums["effect"] = (
                    _slopes(model, kind, tape, tree, torch.stack(odds), any_spared).sum(0).numpy()
                )
            if any_spared:
                drawn = [
                    _drawn_logprob(own, text.ids, seed)
                    for text, own in zip(batch, logits([text.spared for text in batch]), strict=True)
                    if text.spared
                ]
                slopes = _slopes(model, kind, tape, tree, torch.stack(drawn), False)
                sums["cost"] = slopes.square().sum(0).numpy() / 2
        return sums

    costs = [BACKWARD * len(text.ids) for text in texts]
    parts = list(in_batches(model, texts, costs, work, gradient_costs(model, (text.ids for text in texts))))
    return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}


def _predictions(
    model: Model, queries: Sequence[Query], taps: dict[Place, Tap]
) -> Float[Tensor, "n vocabulary"]:
    """Return the log-probabilities before each token of each answer."""
    tree = pack([Row(query.ids) for query in queries])
    final = model.run(tree, taps, read=tree.nodes([len(query.prompt) - 1 for query in queries]))
    return model.logits(final).log_softmax(1)


@RowForEach("queries")
def divergences(model: Model, queries: Sequence[Query], off: Change) -> Arrays:
    """Return `kl`, summed over each answer's tokens, from the intact model to one with some units zeroed everywhere."""

    def work(batch: Sequence[Query]) -> np.ndarray:
        intact, changed = (_predictions(model, batch, taps) for taps in ({}, _zeroing(model, off)))
        by_token = changed.sub_(intact).mul_(intact.exp_()).sum(1).neg().cpu()
        return np.array([float(own.sum()) for own in by_token.split([len(query.answer) for query in batch])])

    costs = [2 * len(query.ids) for query in queries]
    return {"kl": np.concatenate(list(in_batches(model, queries, costs, work)))}


@RowForEach("queries")
def surprisals(model: Model, queries: Sequence[Query]) -> Arrays:
    """Return the `median` of minus the log-probability of each answer's tokens, in the intact model."""

    def work(batch: Sequence[Query]) -> np.ndarray:
        logprobs = _predictions(model, batch, {})
        tokens = torch.tensor([token for query in batch for token in query.answer], device=logprobs.device)
        by_token = logprobs.gather(1, tokens[:, None])[:, 0].neg().cpu()
        return np.array(
            [float(own.median()) for own in by_token.split([len(query.answer) for query in batch])]
        )

    costs = [len(query.ids) for query in queries]
    return {"median": np.concatenate(list(in_batches(model, queries, costs, work)))}
