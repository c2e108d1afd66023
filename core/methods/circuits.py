"""Running pairs through a circuit of edges, and measuring what the model then does."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import FINAL, in_batches, record
from lesion.core.engine.edge_pass import Flow, Masked, as_mask, sender_places
from lesion.core.engine.gradients import BACKWARD
from lesion.core.engine.hardware import gradient_cost
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Row, pack
from lesion.core.errors import LesionError
from lesion.core.loading.self_check import tolerance_for
from lesion.core.methods.metrics import METRICS, Metric
from lesion.core.methods.pair_metric import PairMetric, Readout
from lesion.core.model.answers import Pair, shared_length
from lesion.core.model.graph import graph_of
from lesion.core.stats.intervals import Arrays

Result = TypeVar("Result")

#: What a token of the edge pass costs, in tokens of a plain pass. It takes more memory than time.
COST = 3
#: The largest root-mean-square error of the self-check, as a share of the logits' standard deviation.
_TOLERANCE = {"float32": 1e-3}
_ROUGH = 0.2


class Recorded:
    """The plain runs of some pairs of equal length.

    Before a pair's first difference every edge carries the same value either way. Those tokens are cached,
    and no circuit runs them again.
    """

    def __init__(self, model: Model, pairs: Sequence[Pair], metric: str | Metric) -> None:
        self.model, self.pairs, self.metric, self.graph = model, pairs, metric, graph_of(model.info)
        measure = PairMetric(model, pairs, metric)
        self.rows = measure.prompts + measure.counterfactuals
        #: Each pair's prompts among `rows`. Their counterfactuals follow by `half`.
        self.rows_of: list[list[int]] = [[] for _ in pairs]
        self.half = len(measure.slots)
        for row, (n, _) in enumerate(measure.slots):
            self.rows_of[n].append(row)
        firsts = [min(shared_length(p.prompt, p.counterfactual), len(p.prompt) - 1) for p in pairs]
        starts = [firsts[n] for n, _ in measure.slots] * 2
        self.trace = record(model, self.rows, starts, sender_places(model), cache=True)
        self._tokens = [
            len(pair.prompt) - first + len(rows) - 1
            for pair, first, rows in zip(pairs, firsts, self.rows_of, strict=True)
        ]
        self._batches: dict[tuple[int, ...], Batch] = {}

    def each(self, work: Callable[["Batch"], Result], grad: bool = False) -> list[Result]:
        """Apply `work` to all the pairs, in batches that fit the model."""

        def kept(numbers: Sequence[int]) -> Result:
            key = tuple(numbers)
            if key not in self._batches:
                self._batches[key] = Batch(self, key)
            return work(self._batches[key])

        return self.in_batches(range(len(self.pairs)), kept, grad)

    def in_batches(
        self, numbers: Sequence[int], work: Callable[[Sequence[int]], Result], grad: bool
    ) -> list[Result]:
        """Apply `work` to runs of places in `numbers` whose pairs fit the model together."""
        costs = [COST * (BACKWARD if grad else 1) * self._tokens[n] for n in numbers]
        # Without gradients a pass still keeps every sender's output, which is about a fifth as much.
        shape, share = self.model.shape, 1 if grad else 0.2
        kept = [
            share * gradient_cost(shape, self._tokens[n], len(self.pairs[n].prompt), True) for n in numbers
        ]
        return list(in_batches(self.model, range(len(numbers)), costs, work, kept))

    def mask(self, edges: np.ndarray, cut_out: bool = False) -> Float[Tensor, "receivers senders"]:
        """The mask of the circuit with these edges or, if it is `cut_out`, of all the others."""
        weights = np.full(len(self.graph), cut_out, dtype=np.float32)
        weights[edges] = not cut_out
        return as_mask(self.graph, torch.from_numpy(weights)).to(self.model.device)


class Batch:
    """Some recorded pairs as one pack of nodes, with the plain runs' values there."""

    def __init__(self, recorded: Recorded, numbers: Sequence[int]) -> None:
        self.model, self._trace = recorded.model, recorded.trace
        self.measure = PairMetric(self.model, [recorded.pairs[n] for n in numbers], recorded.metric)
        trace, half = recorded.trace, recorded.half
        rows, tails = [], []
        for place, n in enumerate(numbers):
            own = recorded.rows_of[n]
            start = trace.starts[own[0]]
            rows += own
            tails += [Row(recorded.rows[row][start:], trace.paths[own[0]][:start], place) for row in own]
        self._pack = pack(tails, trace.cached)
        firsts = {tail.tag: path[0] for tail, path in zip(tails, self._pack.paths, strict=True)}
        #: Where each pair's nodes begin, and where the last one's end.
        self._bounds = np.array([*firsts.values(), len(self._pack.tokens)])
        self._slots = torch.empty(2, len(self._pack.tokens), dtype=torch.long)  # in the trace, for each side
        for row, path in zip(rows, self._pack.paths, strict=True):
            offsets = torch.tensor([[trace.offsets[row]], [trace.offsets[half + row]]])
            self._slots[:, path] = offsets + torch.arange(len(path))
        self._read = torch.tensor([path[-1] for path in self._pack.paths])
        #: The final states of the plain prompts and counterfactuals, where the metric reads them.
        self.plain = trace[FINAL][self._slots[:, self._read]]
        self.measure.anchor(*self.plain)
        self._firsts = [slot for slot, (_, begun) in enumerate(self.measure.slots) if not begun]

    def values(self, counterfactual: bool) -> dict[Place, Tensor]:
        """The senders' values in one of the plain runs."""
        slots = self._slots[int(counterfactual)]
        return {place: self._trace[place][slots] for place in sender_places(self.model)}

    @cached_property
    def _counterfactual(self) -> dict[Place, Tensor]:
        return self.values(counterfactual=True)

    @cached_property
    def whole(self) -> dict[str, Tensor]:
        """What `judge` gives for the plain prompts."""
        return self.judge(self.plain[0])

    def run(self, flow: Flow, grad: bool = False) -> Float[Tensor, "slots hidden"]:
        return flow.run(self._pack, self._trace.cache, grad)[self._read]

    def masked(self, mask: Float[Tensor, "receivers senders"]) -> Float[Tensor, "slots hidden"]:
        """The final states under a mask, with gradients if it wants them."""
        return self.masked_apart([mask], [len(self._bounds) - 1])

    def masked_apart(self, masks: Sequence[Tensor], pairs: Sequence[int]) -> Float[Tensor, "slots hidden"]:
        """The final states when each mask serves so many `pairs`, one after another."""
        nodes = np.diff(self._bounds[np.cumsum([0, *pairs])]).tolist()
        return self.run(Masked(self.model, self._counterfactual, masks, nodes), masks[0].requires_grad)

    def _kl(self, read: Readout) -> Tensor:
        return -METRICS["kl"].value(read)[self._firsts]

    def distances(self, final: Float[Tensor, "slots hidden"]) -> tuple[Tensor, Tensor]:
        """For each pair: KL from the prompt's next token, and the metric's absolute difference from the prompt's."""
        read, whole = Readout(self.measure, final), self.measure(self.plain[0])
        return self._kl(read), (self.measure.metric.value(read) - whole).abs()

    def judge(self, final: Float[Tensor, "slots hidden"]) -> dict[str, Tensor]:
        """For each pair: the metric, KL from the prompt's next token, and how a right first token fares."""
        read = Readout(self.measure, final)
        logprobs = read.logprobs[self._firsts]
        right = torch.zeros(logprobs.shape, dtype=torch.bool)
        for n, tokens in enumerate(read.right):
            right[n, list(tokens)] = True
        right = right.to(logprobs.device)
        return {
            "metric": self.measure.metric.value(read),
            "kl": self._kl(read),
            "correct": right.gather(1, logprobs.argmax(1, keepdim=True))[:, 0],
            "probability": (logprobs.exp() * right).sum(1),
        }


def _joined(parts: Sequence[dict[str, Tensor]]) -> Arrays:
    return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}


def plain_scores(recorded: Recorded) -> tuple[Arrays, Arrays]:
    """What `Batch.judge` gives for the prompts, and for the counterfactuals."""
    whole = recorded.each(lambda batch: batch.whole)
    return _joined(whole), _joined(recorded.each(lambda batch: batch.judge(batch.plain[1])))


def circuit_scores(recorded: Recorded, edges: np.ndarray, cut_out: bool = False) -> Arrays:
    """What `Batch.judge` gives with these edges alone or, if they are `cut_out`, with all the others."""
    mask = recorded.mask(edges, cut_out)
    return _joined(recorded.each(lambda batch: batch.judge(batch.masked(mask))))


def measure_circuits(
    model: Model,
    pairs: Sequence[Pair],
    metric: str | Metric,
    kept: Sequence[np.ndarray],
    cut_out: Sequence[np.ndarray],
) -> Arrays:
    """Scores as pairs × (all edges, no edges, each circuit that is `kept`, each that is `cut_out`).

    All edges and none are the plain runs, which `check_edges` holds the pass to. A circuit that has no path
    from the embedding to the logits is none.
    """
    recorded = Recorded(model, pairs, metric)
    whole, empty = plain_scores(recorded)
    columns = [whole, empty]
    for edges in kept:
        if len(edges) == len(recorded.graph):
            columns.append(whole)
        else:
            columns.append(
                circuit_scores(recorded, edges) if recorded.graph.connected(edges).any() else empty
            )
    columns += [circuit_scores(recorded, edges, cut_out=True) for edges in cut_out]
    return {name: np.stack([column[name] for column in columns], axis=1) for name in whole}


def check_edges(model: Model, pairs: Sequence[Pair]) -> Arrays:
    """The self-check: with every edge in, the logits are the prompt's, and with none the counterfactual's."""
    recorded, none = Recorded(model, pairs, "logit"), np.empty(0, int)
    masks = [recorded.mask(none, cut_out=True), recorded.mask(none)]

    def errors(batch: Batch) -> list[float]:
        theirs = model.logits(batch.plain)
        difference = model.logits(torch.stack([batch.masked(mask) for mask in masks])) - theirs
        return (difference.std(-1) / theirs.std(-1)).amax(1).tolist()

    name, precision = model.info.identity.name, model.info.identity.precision
    try:
        found = np.max(recorded.each(errors), axis=0)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise LesionError(
            f"The edge pass cannot take {name}'s layers apart ({error}). Choose a model of a listed family."
        ) from error
    if found.max() > (
        tolerance := tolerance_for(model, float(found.max()), _TOLERANCE.get(precision, _ROUGH))
    ):
        raise LesionError(
            f"{name} failed the edge pass's self-check in {precision}, so its circuits could not be trusted: with "
            f"every edge in, the logits are off the prompt's by {found[0]:.2g}, and with none off the "
            f"counterfactual's by {found[1]:.2g}, above {tolerance:g}. Try float32, or a model of a listed family."
        )
    return {"error": found}
