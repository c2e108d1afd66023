"""Cutting text into a given number of vocabulary tokens."""

import random
from collections.abc import Mapping

from lesion.core.model.tokens import Ids


def random_cut(
    text: bytes, count: int, vocabulary: Mapping[bytes, int], generator: random.Random
) -> Ids | None:
    """One of all the cuts of `text` into `count` tokens, each as likely as any other; `None` if none exists."""
    size = len(text)
    ends = [[end for end in range(at + 1, size + 1) if text[at:end] in vocabulary] for at in range(size)]
    ways = [[0] * size + [1]]  # ways[k][at]: the cuts of text[at:] into k tokens
    for _ in range(count):
        ways.append([sum(ways[-1][end] for end in options) for options in ends] + [0])
    if not ways[count][0]:
        return None
    ids, at, rank = [], 0, generator.randrange(ways[count][0])
    for left in reversed(range(count)):
        for end in ends[at]:
            if rank < ways[left][end]:
                break
            rank -= ways[left][end]
        ids.append(vocabulary[text[at:end]])
        at = end
    return tuple(ids)
