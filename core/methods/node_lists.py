"""How many nodes and links an explanation has, and how its arrays list them. This does not import torch."""

from collections import Counter

import numpy as np

from lesion.core.model.nodes import Node, node_kinds
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Shape, Unit
from lesion.core.stats.intervals import Arrays

#: With nothing to contrast the answer with, its score is against so many of the likeliest other tokens.
RIVALS = 10
#: The estimates of so many nodes of each kind are kept, and only those can be measured.
CANDIDATES = 256
#: How many of each kind are measured whatever their estimates.
FIRST_MEASURED = {"head": 28, "neuron": 32, "mlp": 32}
#: The most nodes that a graph has, and the most links between them.
SHOWN, LINKS = 40, 50
#: So many of those places go to the heads that take most from another of the user's tokens.
READERS = 12
#: How many of the tokens that a node raises most are kept.
WRITTEN = 5
#: In the place of the position that a node reads, if it reads none.
SINK = -1


class Listed:
    """The nodes that `estimate_graph` kept, heads first, with an entry for each in every array."""

    def __init__(self, shape: Shape, estimated: Arrays, template: Ids) -> None:
        kinds = node_kinds(shape)
        self.nodes = [
            Node(Unit(kind, layer, number), position)
            for kind in kinds
            for layer, number, position in estimated[f"{kind}_nodes"].tolist()
        ]
        self.estimates, self.directs = (
            np.concatenate([estimated[f"{kind}_{name}"] for kind in kinds]).astype(float)
            for name in ("estimates", "directs")
        )
        reads, others = estimated["head_reads"], (0, len(estimated[f"{kinds[1]}_nodes"]))
        self.reads = np.pad(reads, others, constant_values=SINK)
        #: The share of each node's effect that comes from what it reads.
        self.shares = np.pad(estimated["head_shares"][np.arange(len(reads)), reads], others)
        self._reads_a_word = ~np.isin(self.reads, [SINK, *template])
        self._reads_a_word &= self.reads != [node.position for node in self.nodes]

    def readers(self, effects: np.ndarray, directs: np.ndarray) -> list[int]:
        """Return the heads that read another of the user's tokens, by how much they take from it.

        Each further reader of one token counts for less, so that other tokens get theirs.
        """
        taken = np.maximum(np.abs(effects), np.abs(directs)) * self.shares
        found = [n for n in np.argsort(-taken, kind="stable").tolist() if self._reads_a_word[n]]
        ahead = Counter[int]()
        for n in found:
            ahead[self.reads[n]] += 1
            taken[n] /= ahead[self.reads[n]]
        return sorted(found, key=lambda n: -taken[n])

    def shown(self, effects: np.ndarray, directs: np.ndarray, count: int = SHOWN) -> list[int]:
        """Return the nodes that a graph can show, strongest first: by the larger of the total and the direct effect."""
        strongest = np.argsort(-np.maximum(np.abs(effects), np.abs(directs)), kind="stable").tolist()
        readers = self.readers(effects, directs)[: READERS * count // SHOWN]
        chosen = set(list(dict.fromkeys(readers + strongest))[:count])
        return [n for n in strongest if n in chosen]
