"""Path patching from earlier heads into heads' queries, keys or values, and into MLPs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.core.engine.attention import Place, Tap, spread
from lesion.core.engine.batches import everywhere, in_batches
from lesion.core.engine.edits import EVERY, Edit, edited
from lesion.core.engine.gradients import first_order, taped
from lesion.core.engine.model import Model, remember
from lesion.core.engine.replay import Replay
from lesion.core.methods.metrics import Metric
from lesion.core.methods.paired_runs import PairedRuns, run_together
from lesion.core.model.answers import Pair
from lesion.core.model.units import Receiver, Unit
from lesion.core.stats.intervals import Arrays


class _Paths:
    """One pair's paths into groups of receivers. The receivers of a group are patched together.

    A replay with every head frozen gives what each receiver would read, and an ordinary pass then gets that.
    """

    def __init__(self, paired: PairedRuns, groups: Sequence[Sequence[Receiver]]) -> None:
        self.model, self.paired, self.groups = paired.model, paired, groups
        self.receivers = sorted({receiver for group in groups for receiver in group})
        self.end = max(receiver.depth for receiver in self.receivers)
        self.replay = Replay(self.model, paired.reference, end=self.end)
        self.donor = {
            place: paired.donor(place) for place in everywhere(self.model, "head") if place[1] < self.end
        }

    def _replayed(self, replay: Callable[[], Tensor], count: int, grad: bool) -> dict[Place, Tensor]:
        """For `count` copies of the nodes, each receiving layer's input and each receiving MLP's output."""
        places = {("mlp" if site == "mlp" else "resid", unit.layer) for unit, site in self.receivers}
        seen: dict[Place, Tensor] = {}
        with self.model.hooked({place: partial(remember, seen, place) for place in places}, grad):
            seen["resid", self.end] = replay().flatten(0, -2)

        def filled(place: Place) -> Tensor:
            """Senders that come after a place had not joined the replay there, and leave it as it was."""
            plain = self.paired.reference[place].repeat(count, 1)
            return torch.cat([seen[place], plain[len(seen[place]) :]]) if place in seen else plain

        return {place: filled(place) for place in places}

    def _through(self, replay: Callable[[], Tensor], count: int, grad: bool = False) -> list[Tensor]:
        """For each group, the final states that the metric reads: copies × slots × hidden."""
        model, shape, cache = self.model, self.model.shape, self.paired.trace.cache
        tree, read = self.paired.copies([0] * count)
        received = self._replayed(replay, count, grad)
        for layer in sorted({unit.layer for unit, site in self.receivers if site != "mlp"}):
            reads = {(site, layer): partial(remember, received, (site, layer)) for site in "qkv"}
            state = received["resid", layer]
            model.run(tree, reads, cache=cache, resume=(layer, state), through=layer, grad=grad)

        def tap(place: Place, units: list[Unit]) -> Tap:
            if place[0] == "mlp":
                return partial(edited, [Edit(place, new=received[place])])
            # Each query head gets its own keys and values, so that its group is left alone.
            new = spread(received[place], shape.heads).flatten(1)
            width = new.shape[1] // shape.heads
            parts = [slice(unit.number * width, (unit.number + 1) * width) for unit in units]
            edits = [Edit(place, EVERY, part, new=new[:, part]) for part in parts]
            return lambda states: edited(edits, spread(states, shape.heads))

        finals = []
        for group in self.groups:
            units: dict[Place, list[Unit]] = {}
            for unit, site in group:
                units.setdefault((site, unit.layer), []).append(unit)
            first = min(layer for _, layer in units)
            plain = (first, self.paired.reference["resid", first].repeat(count, 1))
            taps = {place: tap(place, some) for place, some in units.items()}
            finals.append(model.run(tree, taps, cache=cache, resume=plain, grad=grad)[read])
        return finals

    def exact(self, senders: Sequence[Unit]) -> np.ndarray:
        """The metric as groups × (unpatched, then each sender)."""
        rows = [None, *sorted(senders)]
        later = 1 - min(unit.layer for unit, _ in self.receivers) / self.model.shape.layers
        cost = self.paired.nodes * (0.4 + len(self.groups) * later)

        def work(batch: Sequence[Unit | None]) -> np.ndarray:
            finals = self._through(partial(self.replay.patched, batch, self.donor), len(batch))
            return self.paired.measure(torch.stack(finals))[..., 0].cpu().numpy()

        values = np.concatenate(list(in_batches(self.model, rows, [cost] * len(rows), work)), axis=1)
        return values[:, [0, *(rows.index(unit) for unit in senders)]]

    def estimate(self) -> np.ndarray:
        """Groups × earlier heads."""
        estimates = []
        with taped(self.model) as tape:
            for final in self._through(partial(self.replay.watched, tape, "head"), 1, grad=True):
                gradients = tape.gradients(self.paired.measure.differentiable(final), again=True)
                layers = [
                    first_order(
                        self.model.shape, "head", gradient, self.donor[at] - self.paired.reference[at]
                    )
                    for at, gradient in gradients.items()
                ]
                estimates.append(torch.cat(layers, dim=1).sum(0).numpy())
        return np.array(estimates)


def _paths(
    model: Model, pair: Pair, groups: Sequence[Sequence[Receiver]], metric: str | Metric, reverse: bool
) -> _Paths:
    sites = {"head", "recurrent"} | {site for group in groups for _, site in group if site == "mlp"}
    return _Paths(run_together(model, [pair], metric, reverse, sorted(sites))[0], groups)


def estimate_to_receiver(
    model: Model,
    pairs: Sequence[Pair],
    receiver: Unit,
    inputs: Sequence[str],
    metric: str | Metric,
    reverse: bool,
    *,
    together: Sequence[Receiver] = (),
) -> Arrays:
    """First-order effects of all earlier heads, as inputs × heads, summed over the pairs."""
    groups = [[Receiver(receiver, site), *together] for site in inputs]
    estimates = np.array([_paths(model, pair, groups, metric, reverse).estimate() for pair in pairs])
    return {"estimate": estimates.sum(0), "magnitude": np.abs(estimates).sum(0)}


def patch_to_receiver(
    model: Model,
    pairs: Sequence[Pair],
    receiver: Unit,
    inputs: Sequence[str],
    senders: Sequence[Unit],
    metric: str | Metric,
    reverse: bool,
    *,
    together: Sequence[Receiver] = (),
) -> Arrays:
    """Each sender's change of the metric, as pairs × inputs × senders.

    Each of the receiver's `inputs` is patched in turn, and those in `together` are patched with it.
    """
    groups = [[Receiver(receiver, site), *together] for site in inputs]
    values, others = [], []
    for pair in pairs:
        paths = _paths(model, pair, groups, metric, reverse)
        values.append(paths.exact(senders))
        others.append(paths.paired.ends[1])
    metrics = np.array(values)
    return {
        "reference": metrics[:, 0, 0],
        "other": np.array(others),
        "change": metrics[..., 1:] - metrics[..., :1],
        "rounded": np.full(len(pairs), model.rounding is not None),
    }
