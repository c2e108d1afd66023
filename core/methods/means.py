"""Which prompts a unit's mean comes from, and which of their tokens are averaged together. This imports no torch.

A unit does different things at different tokens, and at the first, the attention sink, its values can be a hundred
times their usual size. One mean over all tokens would write that into every position. So there is a mean for the
first token, one for the last, one for each token of a named position, and one for all those between.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from lesion.core.model.answers import (
    BETWEEN,
    FIRST,
    LAST,
    UNCHANGED,
    Pair,
    Query,
    plain_mean_rows,
    shared_length,
)
from lesion.core.model.positions import Where
from lesion.core.model.tokens import Ids
from lesion.core.model.units import KINDS
from lesion.core.stats.intervals import Arrays

#: Means before the last position come from at most so many pairs, and so many named tokens have one of their own.
MOST_PAIRS, MOST_NAMED = 32, 48
#: For some tokens of a prompt, by their places: the name of their position, and how far they are from its end.
Labels = dict[int, tuple[str, int]]


def labels_of(pair: Pair, counterfactual: bool = False) -> Labels:
    return {
        place: (position.name, back)
        for position in pair.positions
        for back, place in enumerate(reversed(position.counterfactual if counterfactual else position.prompt))
    }


class MeanPlan:
    """The prompts that are averaged, and the row of the table of means that each token belongs to."""

    def __init__(
        self, prompts: Sequence[Ids], where: Where, labels: Sequence[Labels] = (), beside: Sequence[Ids] = ()
    ) -> None:
        """`beside` are prompts that are not averaged, but say where the averaged ones begin to matter."""
        self.where, self._prompts = where, prompts
        self._labels = labels or [{}] * len(prompts)
        # Tokens that all of the prompts begin with have one value, which is their mean.
        lowest, highest = min([*prompts, *beside]), max([*prompts, *beside])
        self._prefix = lowest[: shared_length(lowest, highest)]
        counts = Counter(
            label
            for prompt, own in zip(prompts, labels, strict=False)
            for place, label in own.items()
            if max(1, len(self._prefix)) <= place < len(prompt) - 1
        )
        self._rows = {label: LAST + n for n, (label, _) in enumerate(counts.most_common(MOST_NAMED), start=1)}
        #: Whether some pairs were left out.
        self.capped = False
        self.size = LAST + 1 + len(self._rows)

    @classmethod
    def of_pairs(cls, count: int, pair_at: Callable[[int], Pair], where: Where, both: bool) -> Self:
        """Over the counterfactuals of `count` pairs and, with `both`, their prompts.

        At every position the pairs need their named positions. Those that are used are spread evenly over all,
        since a file may be sorted.
        """
        most = min(count, MOST_PAIRS) if where == "all" else count
        used = [pair_at(n * count // most) for n in range(most)]
        sides = [(pair, side) for pair in used for side in ((False, True) if both else (True,))]
        prompts = [pair.counterfactual if side else pair.prompt for pair, side in sides]
        labels = [labels_of(pair, side) for pair, side in sides] if where == "all" else []
        plan = cls(prompts, where, labels, [pair.prompt for pair in used])
        plan.capped = most < count
        return plan

    def _mean_rows(self, ids: Ids, labels: Labels) -> Ids:
        return tuple(
            self._rows.get(labels[place], row) if row == BETWEEN and place in labels else row
            for place, row in enumerate(plain_mean_rows(len(ids)))
        )

    def _shared(self, ids: Ids) -> int:
        """How many of a prompt's tokens, short of its last, all of the averaged prompts begin with."""
        return min(shared_length(ids, self._prefix), len(ids) - 1)

    def averaged(self) -> list[tuple[Ids, Ids]]:
        """Each prompt with the rows of its last tokens, which are the ones that are averaged; and its first token.

        A shared beginning, such as a chat template's, is left out: it can have attention sinks of its own.
        """
        found = []
        for ids, own in zip(self._prompts, self._labels, strict=True):
            start = len(ids) - 1 if self.where == "last" else self._shared(ids)
            found.append((ids, self._mean_rows(ids, own)[start:]))
            if start:
                found.append((ids[:1], (FIRST,)))
        return found

    def placed(self, query: Query, pair: Pair | None = None) -> Query:
        """The query with its tokens' rows, by the named positions of its pair if it has one."""
        if self.where == "last" or query.mean_rows:
            return query
        rows = self._mean_rows(pair.prompt, labels_of(pair)) if pair else plain_mean_rows(len(query.prompt))
        same = self._shared(query.prompt)
        return replace(query, mean_rows=(UNCHANGED,) * same + rows[same:])


def from_sums(sums: Arrays) -> Arrays:
    """The table of means, from `activation_sums`. A row that no token belongs to takes the last position's mean."""
    counts = sums["count"]
    rows = np.where(counts > 0, np.arange(len(counts)), LAST if counts[LAST] else counts.argmax())
    return {kind: (sums[kind][:, rows] / counts[rows, None]).astype(np.float32) for kind in KINDS}


def with_last(means: Mapping[str, np.ndarray], last: Mapping[str, np.ndarray]) -> Arrays:
    """Means at every position, with the last position's taken from a table over all pairs, not only some."""
    return {
        kind: np.concatenate([rows[:, :LAST], last[kind][:, LAST, None], rows[:, LAST + 1 :]], axis=1)
        for kind, rows in means.items()
    }
