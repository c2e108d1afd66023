"""A pair's two plain runs, kept at every position where they can differ, for methods that patch there."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lesion.core.engine.attention import Place
from lesion.core.engine.batches import FINAL, everywhere, record
from lesion.core.engine.model import Model
from lesion.core.engine.packing import Pack, Row, pack
from lesion.core.methods.metrics import Metric
from lesion.core.methods.pair_metric import PairMetric
from lesion.core.model.answers import Pair, Position, shared_length


class PairedRuns:
    """The reference run, which is patched, and the donor run, which gives the values.

    Their common beginning is cached, and never run again. The reference's other tokens are its nodes,
    numbered from 0: the prompt's first, and then any of the answer's that the metric reads.
    """

    def __init__(
        self, model: Model, pair: Pair, metric: str | Metric, reverse: bool, sites: Sequence[str]
    ) -> None:
        self.model, self.pair, self._reverse = model, pair, reverse
        self.measure = PairMetric(model, [pair], metric)
        sides = [self.measure.prompts, self.measure.counterfactuals]
        self._rows, donors = sides[::-1] if reverse else sides
        self._length, self._count = len(self._rows[0]), len(self._rows)
        self.start = min(shared_length(self._rows[0], donors[0]), self._length - 1, len(donors[0]) - 1)
        rows = self._rows + donors
        self.trace = record(model, rows, [self.start] * len(rows), everywhere(model, "resid", *sites), True)
        lasts = [self.trace.slot(n, len(row) - 1) for n, row in enumerate(rows)]
        self._donor_lasts = lasts[self._count :]
        nodes = torch.tensor([*range(lasts[0]), *lasts[: self._count]])
        self.nodes = len(nodes)
        self.reference = {place: values[nodes] for place, values in self.trace.values.items()}
        finals = self.trace[FINAL][lasts].unflatten(0, (2, -1))
        self.measure.anchor(*(finals.flip(0) if reverse else finals))
        with model.locked():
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
        """The nodes at a position that a patch can change, and their partners' slots in `trace`.

        The answer's tokens go with the prompt's last, as each of them predicts an answer token too.
        """
        sides = (position.prompt, position.counterfactual)
        own, other = sides[::-1] if self._reverse else sides
        links = [
            (at - self.start, self.trace.slot(self._count, partner))
            for at, partner in zip(own, other, strict=True)
            if min(at, partner) >= self.start
        ]
        if self._length - 1 in own:
            links += enumerate(self._donor_lasts[1:], start=self._length - self.start)
        nodes, slots = torch.tensor(links, dtype=torch.long).view(-1, 2).T
        return nodes, slots

    def donor(self, place: Place) -> Float[Tensor, "nodes columns"]:
        """The donor's values at every node that has a partner, and the reference's at any other."""
        nodes, slots = self.links(self.everywhere)
        values = self.reference[place].clone()
        values[nodes] = self.trace[place][slots]
        return values

    def copies(self, firsts: Sequence[int]) -> tuple[Pack, Int[Tensor, "copies slots"]]:
        """Copies of the nodes, each from its own first on, and the places in them that the metric reads."""
        cuts = [self.start + first for first in firsts]
        past = self.trace.paths[0]
        rows = [Row(row[cut:], past[:cut], tag) for tag, cut in enumerate(cuts) for row in self._rows]
        tree = pack(rows, self.trace.cached)
        return tree, torch.tensor([path[-1] for path in tree.paths]).view(len(cuts), -1)
