"""Path patching to the logits, by replaying the last position with every other head frozen."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch

from lesion.core.engine.batches import FINAL, everywhere, in_batches, record
from lesion.core.engine.gradients import first_order, taped
from lesion.core.engine.model import Model
from lesion.core.engine.replay import Replay, Values
from lesion.core.methods.joining import RowForEach
from lesion.core.methods.metrics import Metric
from lesion.core.methods.pair_metric import PairMetric
from lesion.core.model.answers import Pair
from lesion.core.model.units import Kind, Unit
from lesion.core.stats.intervals import Arrays, largest

#: The most pairs whose passes are kept at one time.
_AT_ONCE = 64
#: The most tokens in a batch of replays on a CPU, with exact products and with rounded ones. With more, the MLPs'
#: values wait on fresh memory, which the faster products feel sooner.
_REPLAYED, _REPLAYED_ROUNDED = 800, 480


class _Patcher:
    """One reference and one counterfactual pass, kept at the positions that the metric reads."""

    def __init__(
        self,
        model: Model,
        pairs: Sequence[Pair],
        kind: Kind,
        metric: str | Metric,
        reverse: bool,
        may_round: bool,
    ) -> None:
        self.model, self.kind, self.measure = model, kind, PairMetric(model, pairs, metric)
        rows, slots = self.measure.prompts + self.measure.counterfactuals, len(self.measure.slots)
        places = everywhere(model, *{"resid", "head", "recurrent", kind})
        trace = record(model, rows, [len(row) - 1 for row in rows], places)
        halves: list[Values] = [trace.take(slice(slots)), trace.take(slice(slots, None))]
        self.measure.anchor(halves[0][FINAL], halves[1][FINAL])
        self.reference, self.donor = halves[::-1] if reverse else halves
        self.replay = Replay(model, self.reference, may_round=may_round)

    def exact(self, senders: Sequence[Unit]) -> Arrays:
        model, layers = self.model, self.model.shape.layers
        rows = [None, *sorted(senders)]  # the unpatched row is the reference: it shares the replay's rounding
        floor = 0.6 if self.measure.metric.dense else 0.25  # a late sender is cheap, but takes memory
        shares = [max(floor, 0.75 * (1 - (unit.layer if unit else 0) / layers)) for unit in rows]
        costs = [len(self.measure.slots) * share for share in shares]

        def work(batch: Sequence[Unit | None]) -> np.ndarray:
            return self.measure(model.normalise(self.replay.patched(batch, self.donor))).cpu().numpy()

        most = _REPLAYED_ROUNDED if self.replay.rounding else _REPLAYED
        values = np.concatenate(list(in_batches(model, rows, costs, work, on_cpu=most)))
        place = {unit: n for n, unit in enumerate(rows)}
        with model.locked():
            other = self.measure(self.donor[FINAL]).cpu().numpy()
        return {
            "reference": values[0],
            "other": other,
            "change": (values[[place[unit] for unit in senders]] - values[0]).T,
            "rounded": np.full(len(other), self.replay.rounding is not None),
            "senders": np.array([model.shape.flat(unit) for unit in senders]),
        }

    def estimate(self) -> Arrays:
        """Every unit's effect from one backward pass through the replay, summed over the pairs."""
        model, owners = self.model, torch.tensor([n for n, _ in self.measure.slots])
        with taped(model) as tape:
            final = model.normalise(self.replay.watched(tape, self.kind))
            gradients = tape.gradients(self.measure.differentiable(final))
        sums = []
        for place, gradient in gradients.items():
            by_slot = first_order(model.shape, self.kind, gradient, self.donor[place] - self.reference[place])
            by_pair = torch.zeros(len(self.measure.pairs), by_slot.shape[1]).index_add(0, owners, by_slot)
            sums.append(torch.stack([by_pair.sum(0), by_pair.abs().sum(0)]))
        estimate, magnitude = torch.cat(sums, dim=1).numpy()
        return {"estimate": estimate, "magnitude": magnitude}


def both_sides(model: Model, pairs: Sequence[Pair], metrics: Sequence[str]) -> Arrays:
    """Metrics of first tokens on the plain runs, each as pairs × (the prompt, the counterfactual)."""
    rows = [pair.prompt for pair in pairs] + [pair.counterfactual for pair in pairs]
    final = record(model, rows, [len(row) - 1 for row in rows], [])[FINAL].unflatten(0, (2, -1))
    with model.locked():
        return {name: PairMetric(model, pairs, name)(final).T.cpu().numpy() for name in metrics}


def _joined(first: Arrays, second: Arrays) -> Arrays:
    sums = {name: first[name] + second[name] for name in ("estimate", "magnitude")}
    return (
        first
        | sums
        | {
            name: np.concatenate([first[name], second[name]])
            for name in ("reference", "other", "change", "rounded")
        }
    )


@RowForEach(
    "pairs", shared=("senders",), when=lambda given: given["exact"] is None and given["kind"] != "neuron"
)
def patch_to_logits(
    model: Model,
    pairs: Sequence[Pair],
    kind: Kind = "head",
    metric: str | Metric = "logit",
    reverse: bool = False,
    exact: int | Sequence[Unit] | None = None,
    may_round: bool = True,
) -> Arrays:
    """Each sender's change of the metric, for each pair, and whether its differences were `rounded`.

    `exact` is `None` for all units of the kind. Otherwise all are estimated, and it names those to compute
    exactly, or how many of the largest by mean absolute estimate.
    """
    if len(pairs) > _AT_ONCE and isinstance(exact, Sequence):
        starts = range(0, len(pairs), _AT_ONCE)
        parts = (
            patch_to_logits(model, pairs[n : n + _AT_ONCE], kind, metric, reverse, exact, may_round)
            for n in starts
        )
        return reduce(_joined, parts)
    patcher = _Patcher(model, pairs, kind, metric, reverse, may_round)
    if exact is None:
        return patcher.exact(model.shape.units(kind))
    estimates = patcher.estimate()
    if isinstance(exact, int):
        exact = [model.shape.unit(kind, flat) for flat in largest(estimates["magnitude"], exact)]
    return estimates | patcher.exact(exact)
