"""Many token sequences as one prefix tree, so that no token is padding and a shared prefix runs once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from lesion.core.model.tokens import Ids


class Row(NamedTuple):
    """Tokens to run after `past`, a list of nodes whose keys and values are cached.

    Rows share a node only if they have the same tag, past, tokens and `marks` (one for each token, if
    any) up to it.
    """

    ids: Ids
    past: Ids = ()
    tag: Hashable = None
    marks: Ids = ()


@dataclass(frozen=True)
class Pack:
    """A tree of N new nodes, which the model reads as one sequence of N tokens.

    Only attention needs the tree's shape. There, each row that brings new nodes asks with those (`queries`)
    and looks at all of its nodes (`keys`, where the cached ones are numbered before the new).
    """

    tokens: Tensor  # N
    positions: Tensor  # N
    marks: list[int]  # N
    paths: list[list[int]]  # for each row, the new node of each of its tokens
    queries: Tensor  # rows × most new nodes
    real: Tensor  # N places of the flattened `queries` that are not filler
    keys: Tensor  # rows × longest row

    def nodes(self, starts: Sequence[int]) -> Tensor:
        """Return each row's nodes from its start on, one row after another."""
        tails = [node for path, start in zip(self.paths, starts, strict=True) for node in path[start:]]
        return torch.tensor(tails, dtype=torch.long)

    def averager(self, chosen: Sequence[Sequence[int]]) -> Tensor:
        """Return a rows × N matrix that takes each row's mean over its chosen positions."""
        weights = torch.zeros(len(self.paths), len(self.tokens))
        for row, (path, positions) in enumerate(zip(self.paths, chosen, strict=True)):
            weights[row, [path[p] for p in positions]] = 1 / len(positions)
        return weights


def filled(rows: list[list[int]]) -> Tensor:
    """Return rows of unequal length as one tensor, in which each repeats its last item."""
    longest = max(map(len, rows))
    return torch.tensor([row + row[-1:] * (longest - len(row)) for row in rows])


def pack(rows: Sequence[Row], cached: int = 0) -> Pack:
    """Lay rows out as a tree. `cached` is the number of nodes that their pasts refer to."""
    known: dict[tuple[Hashable, int, int, int], int] = {}
    tokens: list[int] = []
    positions: list[int] = []
    marks: list[int] = []
    paths, queries, keys = [], [], []
    for row in rows:
        before, path = len(tokens), []
        parent = row.past[-1] if row.past else -1
        for position, token, mark in zip(count(len(row.past)), row.ids, row.marks or repeat(0)):
            node = known.setdefault((row.tag, parent, token, mark), len(tokens))
            if node == len(tokens):
                tokens.append(token)
                positions.append(position)
                marks.append(mark)
            path.append(node)
            parent = cached + node
        paths.append(path)
        if len(tokens) > before:
            queries.append(list(range(before, len(tokens))))
            keys.append([*row.past, *(cached + node for node in path)])
    width = max(map(len, queries))
    real = [n * width + place for n, own in enumerate(queries) for place in range(len(own))]
    return Pack(
        torch.tensor(tokens),
        torch.tensor(positions),
        marks,
        paths,
        filled(queries),
        torch.tensor(real),
        filled(keys),
    )
