"""Cutting samples into shards, and putting the shards' results together again."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from lesion.core.stats.intervals import Arrays

Item = TypeVar("Item")


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    source = iter(items)
    while chunk := list(islice(source, size)):
        yield chunk


def stacked(parts: Iterable[Arrays], *names: str) -> Arrays:
    """Return the shards' rows, one after another: of these arrays, or else of all."""
    parts = list(parts)
    return {name: np.concatenate([part[name] for part in parts]) for name in names or parts[0]}


def summed(parts: Iterable[Arrays]) -> Arrays:
    """Add up the results of a routine that returns sums over its samples."""
    totals: Arrays = {}
    for part in parts:
        totals |= {name: totals.get(name, 0) + values.astype(float) for name, values in part.items()}
    return totals
