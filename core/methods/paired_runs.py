"""A pair's two plain runs, kept at every position where they can differ, for methods that patch there."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import FINAL, Result, Trace, everywhere, in_batches, record, tree_costs
from lesion.core.engine.hardware import gradient_cost
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack, Row, pack
from lesion.core.methods.metrics import Metric
from lesion.core.methods.pair_metric import PairMetric
from lesion.core.model.answers import Pair, Position, shared_length
from lesion.core.model.tokens import Ids

#: On a CPU, pairs run together until they have so many tokens. More would take more memory, and hardly less time.
_TOGETHER = 256


def _rows(measure: PairMetric, reverse: bool) -> list[Ids]:
    """Return a pair's rows: those of the run that is patched, and then as many of the donor's."""
    return measure.counterfactuals + measure.prompts if reverse else measure.prompts + measure.counterfactuals


def _start(pair: Pair) -> int:
    """Return the first position at which a pair's two runs differ, or else their last."""
    return shared_length(pair.prompt[:-1], pair.counterfactual[:-1])


class PairedRuns:
    """The reference run, which is patched, and the donor run, which gives the values.

    Their common beginning is cached, and never run again. The reference's other tokens are its nodes,
    numbered from 0: the prompt's first, and then any of the answer's that the metric reads.
    """

    def __init__(self, measure: PairMetric, reverse: bool, trace: Trace, first: int) -> None:
        """`trace` may hold other pairs too. From its row `first` on it has this pair's `_rows`."""
        self.model, [self.pair], self._reverse = measure.model, measure.pairs, reverse
        self.measure, self.trace, self.start = measure, trace, trace.starts[first]
        rows = _rows(measure, reverse)
        self._rows, self._past = rows[: len(rows) // 2], trace.paths[first]
        self._length, self._donor = len(rows[0]), first + len(self._rows)
        lasts = [trace.slot(n, len(row) - 1) for n, row in enumerate(rows, first)]
        self._donor_lasts = lasts[len(self._rows) :]
        nodes = torch.tensor([*range(trace.offsets[first], lasts[0]), *lasts[: len(self._rows)]])
        self.nodes = len(nodes)
        self.reference = {place: values[nodes] for place, values in trace.values.items()}
        finals = trace[FINAL][lasts].unflatten(0, (2, -1))
        self.measure.anchor(*(finals.flip(0) if reverse else finals))
        with self.model.locked():
            #: The metric on the reference run, and on the donor run.
            self.ends: np.ndarray = self.measure(finals)[:, 0].cpu().numpy()

    @property
    def everywhere(self) -> Position:
        """Pair every token with its counterpart. If the two lengths differ, only named positions are paired."""
        pair = self.pair
        if len(pair.prompt) == len(pair.counterfactual):
            return Position("all", tuple(range(len(pair.prompt))), tuple(range(len(pair.prompt))))
        prompt = tuple(n for position in pair.positions for n in position.prompt)
        return Position(
            "all", prompt, tuple(n for position in pair.positions for n in position.counterfactual)
        )

    def links(self, position: Position) -> tuple[Int[Tensor, " linked"], Int[Tensor, " linked"]]:
        """Return the nodes at a position that a patch can change, and their partners' slots in `trace`.

        The answer's tokens go with the prompt's last, as each of them predicts an answer token too.
        """
        sides = (position.prompt, position.counterfactual)
        own, other = sides[::-1] if self._reverse else sides
        links = [
            (at - self.start, self.trace.slot(self._donor, partner))
            for at, partner in zip(own, other, strict=True)
            if min(at, partner) >= self.start
        ]
        if self._length - 1 in own:
            links += enumerate(self._donor_lasts[1:], start=self._length - self.start)
        nodes, slots = torch.tensor(links, dtype=torch.long).view(-1, 2).T
        return nodes, slots

    def donor(self, place: Place) -> Float[Tensor, "nodes columns"]:
        """Return the donor's values at every node that has a partner, and the reference's at any other."""
        nodes, slots = self.links(self.everywhere)
        values = self.reference[place].clone()
        values[nodes] = self.trace[place][slots]
        return values

    def copies(self, firsts: Sequence[int]) -> tuple[Pack, Int[Tensor, "copies slots"]]:
        """Return copies of the nodes, each from its own first on, and the places in them that the metric reads."""
        tree = pack(
            [row for tag, first in enumerate(firsts) for row in self.copy(first, tag)], self.trace.cached
        )
        return tree, tree.nodes([-1] * len(tree.paths)).view(len(firsts), -1)

    def copy(self, first: int, tag: int) -> list[Row]:
        """Return the rows of one copy of the nodes from `first` on. It shares no node with a copy of another tag."""
        cut = self.start + first
        return [Row(row[cut:], self._past[:cut], tag) for row in self._rows]


def run_together(
    model: Model, pairs: Sequence[Pair], metric: str | Metric, reverse: bool, sites: Sequence[str]
) -> list[PairedRuns]:
    """Run some pairs in one pass, and keep their values at these sites."""
    measures = [PairMetric(model, [pair], metric) for pair in pairs]
    by_pair = [_rows(measure, reverse) for measure in measures]
    starts = [_start(pair) for pair, rows in zip(pairs, by_pair, strict=True) for _ in rows]
    trace = record(
        model, [row for rows in by_pair for row in rows], starts, everywhere(model, "resid", *sites), True
    )
    firsts = accumulate(map(len, by_pair), initial=0)
    return [
        PairedRuns(measure, reverse, trace, first) for measure, first in zip(measures, firsts, strict=False)
    ]


def in_groups(
    model: Model, pairs: Sequence[Pair], work: Callable[[Sequence[Pair]], Result], grad: bool = False
) -> Iterator[Result]:
    """Apply `work` to as many pairs at a time as should `run_together`, and with `grad` be differentiated together."""
    rows = [row for pair in pairs for row in (pair.prompt, pair.counterfactual)]
    own = tree_costs(rows, past=shared_length(min(rows), max(rows)))
    costs = [first + second for first, second in zip(own[::2], own[1::2], strict=True)]
    lengths = [max(len(pair.prompt), len(pair.counterfactual)) for pair in pairs]
    kept = [
        gradient_cost(model.shape, length - _start(pair), length)
        for pair, length in zip(pairs, lengths, strict=True)
    ]
    return in_batches(model, pairs, costs, work, kept if grad else None, on_cpu=_TOGETHER)
