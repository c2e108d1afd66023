"""The orders of a model's edges: EAP-IG's, and those that are learned from it, in shards that resume."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lesion.core.methods import routines
from lesion.core.runs.shards import summed
from lesion.core.seeds import rng
from lesion.core.stages.edges.evaluator import SHARD, CircuitEvaluator
from lesion.core.stats.intervals import Arrays

RATE = 0.1
PAIRS_A_STEP = 2
#: Steps whose gradients share a pass. Two pairs are so few tokens that their pass mostly waits for the weights.
STEPS_AT_ONCE = 5
#: Steps in a shard. It records the plain runs of at most as many pairs.
_STEPS = 20
#: The sizes that are trained on GPT-2, which has this many edges.
_SMALLEST, _LARGEST, _GPT2 = 16, 1000, 32_491


def trained_sizes(edges: int) -> tuple[float, float]:
    """The smallest grows with the number of nodes. The largest is 3% of the edges, or more in a small graph."""
    scale = edges / _GPT2
    return max(_SMALLEST * scale**0.5, 1), min(_LARGEST * max(scale, scale**0.5), edges / 2)


def hard_steps(steps: int) -> int:
    """How many steps, at the end of a search, have a hard mask."""
    return steps // 2


def ranked(scores: np.ndarray) -> np.ndarray:
    """The edges' numbers, by falling score."""
    return np.argsort(-scores, kind="stable")


def _metric(trial: CircuitEvaluator) -> Any:
    """What the search follows: KL, where the run's metric cannot tell prompts from counterfactuals."""
    return "kl" if trial.alike else trial.study.settings.metric


def attribute(trial: CircuitEvaluator) -> np.ndarray:
    """Each edge's EAP-IG score, as a mean over the pairs."""
    label, routine = "Scoring edges by EAP-IG", routines.search.eap_ig
    totals = summed(trial.study.map_shards(label, SHARD, routine, trial.pairs, _metric(trial)))
    return totals["scores"] / len(trial.pairs)


def _plan(trial: CircuitEvaluator, seed: int, steps: int) -> Iterator[dict[str, Any]]:
    """Each shard's pairs and steps. Sizes are log-uniform, one from each of as many strata as it has steps."""
    generator = np.random.default_rng(rng(seed, "edge steps").getrandbits(64))
    low, high = trained_sizes(len(trial.graph))
    deck: list[int] = []
    for first in range(0, steps, _STEPS):
        count = min(_STEPS, steps - first)
        while len(deck) < count:
            deck += generator.permutation(len(trial.pairs)).tolist()
        dealt, deck = deck[:count], deck[count:]
        numbers, places = np.unique(dealt, return_inverse=True)
        draws = np.stack([generator.permutation(places) for _ in range(PAIRS_A_STEP)], axis=1)
        sizes = low * (high / low) ** ((generator.permutation(count) + generator.random(count)) / count)
        done = (first + np.arange(count)) / steps
        rates = RATE * np.minimum(1, 2.05 - 2 * done)
        yield {
            "pairs": [trial.pairs[number] for number in numbers],
            "steps": [
                (sorted(set(draw)), round(size, 3), round(rate, 6), step >= steps - hard_steps(steps))
                for step, (draw, size, rate) in enumerate(
                    zip(draws.tolist(), sizes.tolist(), rates.tolist(), strict=True), start=first
                )
            ],
        }


def learn(trial: CircuitEvaluator, start: np.ndarray, seeds: Sequence[int]) -> list[np.ndarray]:
    """Each seed's scores, from the order `start`. The seeds go side by side, so that workers can share them."""
    study, steps = trial.study, trial.study.settings.edge_steps
    kl, (whole, empty) = trial.ends["kl"][:, 1].mean(), trial.ends["metric"].mean(axis=0)
    scales = (float(kl), float(kl if trial.alike else abs(whole - empty)))
    states: list[Arrays] = [{"scores": -np.log1p(np.argsort(start)).astype(np.float32)}] * len(seeds)
    label, done = "Learning the order of the edges", 0
    study.progress.advance(label, 0, steps * len(seeds))
    for plans in zip(*(_plan(trial, seed, steps) for seed in seeds), strict=True):
        shards = [
            plan | {"metric": _metric(trial), "state": state, "scales": scales, "at_once": STEPS_AT_ONCE}
            for plan, state in zip(plans, states, strict=True)
        ]
        states = []
        for state in study.runner.map(routines.search.learn_order, shards):
            states.append(state)
            done += len(plans[0]["steps"])
            study.progress.advance(label, done, steps * len(seeds))
    return [state["scores"] for state in states]
