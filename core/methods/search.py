"""Ordering a model's edges: by EAP-IG, and by learning an order in which every beginning is a good circuit."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.edge_pass import EMBEDDING, Watched, as_mask, is_edge
from lesion.core.engine.gradients import taped
from lesion.core.engine.model import Model
from lesion.core.engine.wiring import Parts
from lesion.core.methods.circuits import Batch, Recorded
from lesion.core.methods.metrics import Metric
from lesion.core.model.answers import Pair
from lesion.core.stats.intervals import Arrays

_INTEGRATION_STEPS = 5
_TEMPERATURE = 0.25
#: The weight of the metric's error, beside KL. Each is a share of its value with no edges.
_METRIC_WEIGHT = 0.8


def eap_ig(model: Model, pairs: Sequence[Pair], metric: str | Metric) -> Arrays:
    """Edge attribution patching with integrated gradients (Hanna et al. 2024), summed over the pairs.

    An edge's score is its sender's (counterfactual − prompt) output times the gradient at its receiver,
    averaged over five steps from the counterfactual's embeddings to the prompt's.
    """
    recorded, parts = Recorded(model, pairs, metric), Parts(model)

    def work(batch: Batch) -> Tensor:
        own, other = batch.values(counterfactual=False), batch.values(counterfactual=True)
        sums: dict[int, Tensor] = {}
        for step in range(1, _INTEGRATION_STEPS + 1):
            embedding = other[EMBEDDING].lerp(own[EMBEDDING], step / _INTEGRATION_STEPS)
            with taped(model) as tape:
                final = batch.run(Watched(model, embedding, tape), grad=True)
                gradients = tape.gradients(batch.measure.differentiable(final))
            sums = {first: gradient + sums.get(first, 0) for first, gradient in gradients.items()}
        changes = [parts.outputs(place, other[place]) - parts.outputs(place, own[place]) for place in own]
        senders = torch.cat([change.to(model.device) for change in changes]).flatten(1)
        scores = senders.new_zeros(recorded.graph.receivers, len(senders))
        for first, gradient in sums.items():
            last = first + len(gradient)
            reach = recorded.graph.reach[last - 1]
            scores[first:last, :reach] = gradient.flatten(1) @ senders[:reach].T
        return scores.cpu() / _INTEGRATION_STEPS

    scores = torch.stack(recorded.each(work, grad=True)).sum(0)
    return {"scores": scores[is_edge(recorded.graph)].numpy()}


def soft_top(scores: Float[Tensor, " edges"], size: float) -> Float[Tensor, " edges"]:
    """sigmoid((score − τ) / temperature), with τ such that it sums to `size`. Gradients pass through τ too."""
    with torch.no_grad():
        low, high = scores.min() - 5, scores.max() + 5
        for _ in range(24):
            middle = (low + high) / 2
            too_many = torch.sigmoid((scores - middle) / _TEMPERATURE).sum() > size
            low, high = torch.where(too_many, middle, low), torch.where(too_many, high, middle)
        mask = torch.sigmoid((scores - low) / _TEMPERATURE)
        slopes = mask * (1 - mask)
    # To keep the sum, τ follows the mean of the scores, weighted by the mask's slopes.
    followed = (scores * slopes).sum() / slopes.sum().clamp(min=1e-12)
    return torch.sigmoid((scores - low - (followed - followed.detach())) / _TEMPERATURE)


def hard_top(scores: Float[Tensor, " edges"], size: float) -> Float[Tensor, " edges"]:
    """1 for the best `size` edges and 0 for the others, with the gradient of `soft_top` (straight through).

    Soft masks can spend their sum on many half-open edges, which no circuit can.
    """
    soft = soft_top(scores, size)
    return torch.zeros_like(soft).index_fill(0, scores.topk(round(size)).indices, 1) + soft - soft.detach()


def learn_order(
    model: Model,
    pairs: Sequence[Pair],
    metric: str | Metric,
    state: Arrays,
    steps: Sequence[tuple[Sequence[int], float, float, bool]],
    scales: tuple[float, float],
    at_once: int = 1,
) -> Arrays:
    """Some steps of Adam on the edges' scores. `state` is the result of the steps before, or `scores` alone.

    Each step has the numbers of its pairs, a size of circuit, a learning rate, and whether its mask is hard. It
    descends on KL and on the metric's distance from the prompt's, each divided by its entry of `scales`.

    The gradients of `at_once` steps are all taken at the scores from before the first of them, in one pass.
    """
    recorded = Recorded(model, pairs, metric)
    scores = torch.tensor(state["scores"], dtype=torch.float32, device=model.device)
    optimiser = torch.optim.Adam([scores])
    for name in set(state) - {"scores"}:
        optimiser.state[scores][name] = torch.tensor(
            state[name], device="cpu" if name == "step" else model.device
        )

    def gradients(drawn: Sequence[tuple[int, int]], places: Sequence[int]) -> dict[int, Tensor]:
        """Return each step's gradient, summed over those of its pairs that are at these places in `drawn`."""
        counts = Counter(drawn[place][0] for place in places)
        batch = Batch(recorded, [drawn[place][1] for place in places])
        with taped(model) as tape:
            masks = []
            for step in counts:
                _, size, _, hard = steps[step]
                top = hard_top if hard else soft_top
                masks.append(as_mask(recorded.graph, top(tape.watch(step, scores), size)))
            kl, error = batch.distances(batch.masked_apart(masks, list(counts.values())))
            return tape.gradients(kl / scales[0] + _METRIC_WEIGHT * error / scales[1])

    for first in range(0, len(steps), at_once):
        together = range(first, min(first + at_once, len(steps)))
        drawn = [(step, pair) for step in together for pair in steps[step][0]]
        parts = recorded.in_batches([pair for _, pair in drawn], partial(gradients, drawn), grad=True)
        for step in together:
            which, _, rate, _ = steps[step]
            scores.grad = torch.stack([part[step] for part in parts if step in part]).sum(0) / len(which)
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
    return {
        name: values.cpu().numpy() for name, values in (optimiser.state[scores] | {"scores": scores}).items()
    }
