"""Trying a stored circuit at any size, with the edges and nodes that the user cuts."""

from collections.abc import Collection, Iterator
from functools import cache, lru_cache

import numpy as np
import pandas as pd

from lesion.core.engine.model import Model
from lesion.core.methods.circuits import Recorded, circuit_scores, plain_scores
from lesion.core.methods.faithfulness import judged
from lesion.core.methods.metrics import OWN
from lesion.core.runs.run import Run
from lesion.core.runs.shards import chunks, stacked
from lesion.core.seeds import rng
from lesion.core.stages.edges.stored import CONDITIONS, Stored, cut_from, edges_of, is_cut
from lesion.core.stats.intervals import Arrays, Bootstrap

#: At most this many pairs are tried, so many at a time.
_MOST, _CHUNK = 64, 10


class LiveCircuit:
    """Keeps the plain runs of the pairs that a circuit was measured on, so that a cut costs only its own passes."""

    def __init__(self, model: Model, run: Run, circuit: Stored) -> None:
        self.model, self._circuit, self._seed = model, circuit, run.record["settings"]["seed"]
        rows, pairs = circuit.tested()
        self._groups = rows["group"].tolist()
        metric = run.record["settings"]["metric"]
        metric = "kl" if metric.startswith(OWN) else metric  # a user's function is not stored
        parts = list(chunks(pairs[:_MOST], _CHUNK))
        self._parts = len(parts)
        self._recorded = cache(lambda part: Recorded(model, parts[part], metric))
        self._plain = cache(lambda part: plain_scores(self._recorded(part)))
        self._scores = lru_cache(maxsize=32 * len(parts))(self._measure)

    def _measure(self, part: int, edges: frozenset[int], cut_out: bool) -> Arrays:
        return circuit_scores(self._recorded(part), np.array(sorted(edges), dtype=np.int64), cut_out)

    def _circuits(self, size: int | None, cut: Collection[str]) -> list[tuple[frozenset[int], bool]]:
        """The edges of each condition after the first two, and whether they are cut out of the whole model."""
        table = self._circuit.at(size)
        numbers = self._circuit.graph.numbers(edges_of(table))
        kept, gone = frozenset(numbers.tolist()), frozenset(numbers[is_cut(table, cut)].tolist())
        everywhere = frozenset(cut_from(self._circuit.graph, cut).tolist())
        if not everywhere:
            return [(kept, False)]
        control = rng(self._seed, "random cuts", len(gone)).sample(sorted(kept), len(gone))
        return [(kept, False), (kept - gone, False), (kept.difference(control), False), (everywhere, True)]

    def measured(self, size: int | None, cut: Collection[str]) -> Iterator[pd.DataFrame]:
        """A row for each of `CONDITIONS` that applies, over more of the pairs each time."""
        circuits, parts = self._circuits(size, cut), []
        for part in range(self._parts):
            with self.model.locked(urgent=True):
                columns = [*self._plain(part), *(self._scores(part, *circuit) for circuit in circuits)]
            parts.append({name: np.stack([column[name] for column in columns], 1) for name in columns[0]})
            scores = stacked(parts)
            table = judged(scores, Bootstrap(self._groups[: len(scores["metric"])], self._seed))
            yield table.assign(
                condition=CONDITIONS[: len(table)], probability=scores["probability"].mean(axis=0)
            )
