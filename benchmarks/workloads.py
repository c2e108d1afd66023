"""The samples of each piece of work, as token ids, so that every library reads the same ones."""

from itertools import accumulate, islice

from lesion.core.data.papers import arithmetic
from lesion.core.data.papers.typos import INPUTS, Question
from lesion.core.data.papers.words import DEFAULT_PROMPT, starter_words
from lesion.core.engine.model import Model
from lesion.core.experiments.controls import random_order
from lesion.core.methods.ablation import unit_means
from lesion.core.methods.attribution import importance
from lesion.core.methods.means import MeanPlan
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import LAST, Pair
from lesion.core.seeds import digest

from .scores import Job

#: How many samples each piece of work has.
SIZES = {"sweep": 8, "estimate": 8, "knockout": 32, "toggle": 64, "deltas": 16, "screening": 64}


def years(model: Model, count: int) -> list[Pair]:
    """Return sums from the first years template, all of one length, with other operands as counterfactuals."""
    tokens, pairs = model.tokens, list[Pair]()
    for problem in arithmetic.problems(arithmetic.templates("addition")[0], arithmetic.pools(tokens), 0):
        query, other = problem.query(tokens), problem.counterfactuals("operands", 0)[0].query(tokens)
        lengths = {len(pair.prompt) for pair in pairs}
        if query and other and len(lengths | {len(query.prompt), len(other.prompt)}) == 1:
            pairs.append(Pair(query.prompt, other.prompt, query.answer))
        if len(pairs) == count:
            break
    return pairs


def _arithmetic(model: Model, sizes: dict[str, int]) -> dict[str, Job]:
    pairs, shape = years(model, max(sizes.values())), model.shape
    effects = patch_to_logits(model, pairs[:8])["change"].mean(0)
    ranked = [shape.unit("head", flat) for flat in effects.argsort()]
    curves = [order[:k] for order in (ranked, random_order(shape, "head", 10, 0, 0)) for k in range(1, 11)]
    # With a head of layer 0, a toggle can skip no layer: its slowest case.
    conditions = {"knockout": curves, "toggle": [[shape.unit("head", 0), ranked[0]]]}
    means = unit_means(model, MeanPlan([pair.counterfactual for pair in pairs[:8]], "last"))
    return {
        work: {
            "prompts": [pair.prompt for pair in pairs[: sizes[work]]],
            "counterfactuals": [pair.counterfactual for pair in pairs[: sizes[work]]],
            "answers": [pair.answer[0] for pair in pairs[: sizes[work]]],
            "conditions": [[unit[1:3] for unit in units] for units in conditions.get(work, [])],
            "effects": effects.tolist(),  # of the exact sweep, with which an estimate is compared
            "means": means["head"][:, LAST].tolist(),
        }
        for work in ("sweep", "estimate", "knockout", "toggle")
        if work in sizes
    }


def _typos(model: Model, sizes: dict[str, int]) -> dict[str, Job]:
    chosen = sorted(starter_words(), key=digest)[: max(sizes["screening"], 2 * sizes["deltas"])]
    questions = [Question(model.tokens, DEFAULT_PROMPT, word) for word in chosen]
    some = questions[: sizes["deltas"] + 2]
    weights = importance(model, [question.query for question in some])["importance"].tolist()
    starts = accumulate((len(question.ids) for question in some), initial=0)
    made = (
        q.with_typos(weights[at : at + len(q.ids)], 1, "insert", 0)
        for q, at in zip(some, starts, strict=False)
    )
    samples = list(islice(filter(None, made), sizes["deltas"]))
    return {
        "deltas": {
            "rows": [sample.ids(name) for sample in samples for name in INPUTS],
            "marked": [sample.marked(name) for sample in samples for name in INPUTS],
            "spans": [sample.spans for sample in samples],
        },
        "screening": {
            "prompts": [question.ids for question in questions[: sizes["screening"]]],
            "answers": [question.answer for question in questions[: sizes["screening"]]],
            "continuing": list(filter(model.tokens.continues_word, range(model.net.config.vocab_size))),
        },
    }


def jobs(model: Model, sizes: dict[str, int] = SIZES) -> dict[str, Job]:
    return _arithmetic(model, sizes) | _typos(model, sizes)
