"""Where a circuit's nodes go: by depth, and sideways so that edges are short and miss the other nodes."""

from functools import lru_cache

import numpy as np

from lesion.core.model.graph import INPUT, Edge, Node
from lesion.core.model.units import Unit

#: In pixels, and the width that the places are chosen for.
NODE_WIDTH, NODE_HEIGHT, _WIDTH = 36, 15, 620
_COLUMNS = 15
_SWEEPS = 5
#: What it costs for an edge to run behind a node, where an edge across the whole width costs 1.
_HIDDEN = 0.25


def depth(node: Node) -> float:
    """Return a node's depth in layers. An MLP comes half a layer after its heads."""
    if isinstance(node, Unit):
        return node.layer + (0.5 if node.kind == "mlp" else 0)
    return -1 if node == INPUT else np.inf


def _behind(
    x1: np.ndarray, y1: np.ndarray, x2: np.ndarray, y2: np.ndarray, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """Whether the line from (x1, y1) up to (x2, y2) runs behind a node at (x, y). The arguments broadcast."""
    slope = (x2 - x1) / (y2 - y1)
    apart = np.abs(x1 + slope * (y - y1) - x)
    return (y1 < y) & (y < y2) & (apart < (NODE_WIDTH + np.abs(slope) * NODE_HEIGHT) / 2 + 2)


def _heights(depths: np.ndarray, tails: np.ndarray, tips: np.ndarray) -> np.ndarray:
    """Return each depth's height, from 0 to 1. Two depths that many short edges join stand further apart."""
    level = np.unique(depths, return_inverse=True)[1]
    gaps = np.arange(level.max())[:, None]
    crossing = (level[tails] <= gaps) & (gaps < level[tips])
    room = 1 + np.sqrt(crossing @ (level[tips] - level[tails]) ** -2.0)
    return np.asarray(np.append(0, np.cumsum(room))[level] / room.sum())


@lru_cache(maxsize=32)
def laid_out(edges: tuple[Edge, ...], height: int) -> dict[Node, tuple[float, float]]:
    """Each node's place, from 0 to 1 rightwards and upwards. Edges come best first, and count for more so.

    Nodes stand in columns. Each in turn moves to its cheapest free column, for a few sweeps.
    """
    nodes = list(dict.fromkeys(node for edge in edges for node in edge[:2]))
    tails, tips = np.array([[nodes.index(node) for node in edge[:2]] for edge in edges]).T
    up = _heights(np.array([depth(node) for node in nodes]), tails, tips)
    y = up * (height - 2 * NODE_HEIGHT)
    neighbours = np.abs(y[:, None] - y) <= NODE_HEIGHT
    count = max(_COLUMNS, int(neighbours.sum(axis=1).max()))
    columns = (np.arange(count) + 0.5) * _WIDTH / count
    weights = np.arange(1, len(edges) + 1) ** -0.3
    x = np.full(len(nodes), np.nan)  # until it is placed

    def costs(node: int) -> np.ndarray:
        own = (tails == node) | (tips == node)
        tried = np.where(np.arange(len(nodes)) == node, columns[:, None], x)  # columns × nodes
        x1, x2 = tried[:, tails[own]], tried[:, tips[own]]
        lengths = np.nan_to_num((x2 - x1) / _WIDTH) ** 2
        crossed = _behind(x1[..., None], y[tails[own], None], x2[..., None], y[tips[own], None], x, y).sum(
            axis=2
        )
        hides = _behind(x[tails], y[tails], x[tips], y[tips], columns[:, None], y[node])
        taken = np.isin(columns, x[neighbours[node] & (np.arange(len(nodes)) != node)])
        centre = 0.05 * (columns / _WIDTH - 0.5) ** 2
        return (lengths + _HIDDEN * crossed) @ weights[own] + _HIDDEN * hides @ weights + centre + 1e6 * taken

    for _ in range(_SWEEPS):
        for node in range(len(nodes)):
            x[node] = columns[costs(node).argmin()]
    return {node: (float(x[n] / _WIDTH), float(up[n])) for n, node in enumerate(nodes)}
