"""How many nodes and links an explanation has, and how its arrays list them. This does not import torch."""

import numpy as np

from lesion.core.model.nodes import Node, node_kinds
from lesion.core.model.units import Shape, Unit
from lesion.core.stats.intervals import Arrays

#: With nothing to contrast the answer with, its score is against so many of the likeliest other tokens.
RIVALS = 10
#: The estimates of so many nodes of each kind are kept, and only those can be measured.
CANDIDATES = 256
#: How many of each kind are measured whatever their estimates.
FIRST_MEASURED = {"head": 24, "neuron": 40, "mlp": 40}
#: The most nodes that a graph has, and the most links between them.
SHOWN, LINKS = 40, 60


def listed_nodes(shape: Shape, estimated: Arrays) -> tuple[list[Node], np.ndarray]:
    """Return the nodes that `estimate_nodes` kept and their estimates, one kind after another, strongest first."""
    kinds = node_kinds(shape)
    nodes = [
        Node(Unit(kind, layer, number), position)
        for kind in kinds
        for layer, number, position in estimated[f"{kind}_nodes"].tolist()
    ]
    return nodes, np.concatenate([estimated[f"{kind}_estimates"] for kind in kinds])
