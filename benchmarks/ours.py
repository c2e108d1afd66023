"""Each piece of work through the tasks that Lesion's studies run, in shards of the studies' sizes."""

import numpy as np

from lesion.core.data.papers.typos import Span, TypoInputs
from lesion.core.engine.edits import Means
from lesion.core.engine.model import Model
from lesion.core.engine.scoring import Baseline
from lesion.core.methods import deltas as method
from lesion.core.methods.ablation import ablate, answer
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import LAST, Pair, Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.runs.shards import chunks
from lesion.core.stages.pairs.ranking import EXACT_UNITS
from lesion.core.tasks.typos.blocks import delta

from .clock import Clock
from .scores import Job


def _pairs(job: Job) -> list[Pair]:
    rows = zip(job["prompts"], job["counterfactuals"], job["answers"], strict=True)
    return [Pair(tuple(prompt), tuple(other), (token,)) for prompt, other, token in rows]


def _knockouts(job: Job) -> tuple[list[Change], Means]:
    sets = [frozenset(Unit("head", *head) for head in heads) for heads in job["conditions"]]
    conditions = [Change(units, "mean", "last") for units in sets]
    return conditions, {"head": np.array(job["means"], np.float32)[:, None].repeat(LAST + 1, axis=1)}


def sweep(model: Model, job: Job, clock: Clock) -> np.ndarray:
    return np.concatenate([patch_to_logits(model, shard)["change"] for shard in chunks(_pairs(job), 8)]).mean(
        0
    )


def estimate(model: Model, job: Job, clock: Clock) -> np.ndarray:
    patched, changes = (
        patch_to_logits(model, _pairs(job), exact=EXACT_UNITS),
        np.full(model.shape.count("head"), np.nan),
    )
    changes[patched["senders"]] = patched["change"].mean(0)
    return changes


def knockout(model: Model, job: Job, clock: Clock) -> np.ndarray:
    conditions, means = _knockouts(job)
    shards = chunks((pair.query for pair in _pairs(job)), 32)
    return np.concatenate([ablate(model, shard, conditions, means)["logprob"] for shard in shards]).T


def toggle(model: Model, job: Job, clock: Clock) -> np.ndarray:
    conditions, means = _knockouts(job)
    baseline = Baseline(model, [pair.query for pair in _pairs(job)], conditions, means)
    clock.start()
    return baseline.under(conditions).logprob


def deltas(model: Model, job: Job, clock: Clock) -> np.ndarray:
    samples = [
        TypoInputs(tuple(clean), tuple(typo), tuple(split), (), tuple(Span(*span) for span in spans))
        for (clean, typo, split), spans in zip(chunks(job["rows"], 3), job["spans"], strict=True)
    ]
    sums = method.delta_sums(model, samples)
    return np.concatenate([delta(sums[kind][:3] / len(samples)) for kind in ("neuron", "head")])


def screening(model: Model, job: Job, clock: Clock) -> np.ndarray:
    words = zip(job["prompts"], job["answers"], strict=True)
    parts = [
        answer(model, shard) for shard in chunks((Query(tuple(p), tuple(a), True) for p, a in words), 32)
    ]
    return np.concatenate([np.stack([part["logprob"], part["correct"]], axis=1) for part in parts])
