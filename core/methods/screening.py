"""Which arithmetic prompts a model answers, and which of their counterfactuals leak the answer."""

from collections.abc import Sequence

import numpy as np

from lesion.core.engine.batches import FINAL, record
from lesion.core.engine.model import Model
from lesion.core.engine.scoring import judge, score
from lesion.core.model.answers import Query
from lesion.core.model.tokens import Ids
from lesion.core.stats.intervals import Arrays


def screen(model: Model, queries: Sequence[Query], counterfactuals: Sequence[Sequence[Ids]]) -> Arrays:
    """Score one-token answers. For each that is correct, `choice` is its counterfactual that gives that
    answer the least probability, among those that do not `leak` it if any; otherwise -1."""
    if not queries:
        return {"correct": np.zeros(0)}
    final = record(model, [q.prompt for q in queries], [len(q.prompt) - 1 for q in queries], [])[FINAL]
    scores = judge(model, queries, final)
    spellings = [f"{space}{digit}".encode() for digit in range(1, 10) for space in ("", " ")]
    digits = [model.tokens.by_piece[piece] for piece in spellings if piece in model.tokens.by_piece]
    with model.locked():
        on_digits = model.logits(final).softmax(-1)[:, digits].sum(-1).cpu().numpy()

    choice, leak = np.full(len(queries), -1), np.zeros(len(queries), dtype=bool)
    tries = [(n, k) for n in np.flatnonzero(scores.correct).tolist() for k in range(len(counterfactuals[n]))]
    if tries:
        tried = score(model, [Query(counterfactuals[n][k], queries[n].answer) for n, k in tries])
        for best_last in np.lexsort((tried.logprob, tried.correct))[::-1]:
            n, k = tries[best_last]
            choice[n], leak[n] = k, tried.correct[best_last]
    return {
        "correct": scores.correct,
        "logprob": scores.logprob,
        "digits": on_digits,
        "choice": choice,
        "leak": leak,
    }
