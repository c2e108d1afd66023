"""A sample of any task, and the table of token ids in which a run stores its samples."""

import json
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from lesion.core.errors import LesionError, Unavailable
from lesion.core.model.answers import Pair, Position, Query
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Ids


@dataclass(frozen=True, eq=False)
class Sample:
    """One question for the model, in one or more wordings that have the same answer."""

    number: int
    #: Each wording by name: `prompt` and `counterfactual`, say, or `typo`, `clean` and `split`.
    inputs: Mapping[str, Query]
    #: Samples of one group are held out together, and count as one in an interval.
    group: Hashable
    #: Whether it chooses the units, or is held out to test them.
    role: Literal["identify", "evaluate"] = "identify"
    #: For each named position, its tokens in each input.
    positions: Mapping[str, Mapping[str, Ids]] = field(default_factory=dict)
    #: The first token of each wrong answer, and how many tokens before it the right and the wrong answer share.
    wrong: Ids = ()
    shared: int = 0
    #: The row that a metric of the user's own reads.
    cells: tuple[tuple[str, Any], ...] = ()
    #: The first columns of its row in the `samples` table.
    facts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_pair(
        cls, number: int, pair: Pair, group: Hashable, positions: Sequence[Position], facts: dict[str, Any]
    ) -> "Sample":
        return cls(
            number,
            {"prompt": pair.query, "counterfactual": pair.other},
            group,
            positions={name: {"prompt": own, "counterfactual": other} for name, own, other in positions},
            wrong=tuple(token for (token,) in pair.target.wrong),
            shared=pair.shared,
            cells=pair.cells,
            facts=facts,
        )

    @property
    def is_pair(self) -> bool:
        return "counterfactual" in self.inputs

    def ids(self, name: str) -> Ids:
        """Return an input's tokens, up to the first that tells the right answer from a wrong one."""
        return self.inputs[name].prompt + self.inputs[name].answer[: self.shared]

    @property
    def answers(self) -> list[Ids]:
        """The right answers, from that token on."""
        query = next(iter(self.inputs.values()))
        return [answer[self.shared :] for answer in (query.answer, *query.also)]

    @cached_property
    def pair(self) -> Pair:
        """The prompt and its counterfactual, as patching takes them. A prompt that has none stands for both."""
        answer, *also = self.answers
        return Pair(
            self.ids("prompt"),
            self.ids("counterfactual" if self.is_pair else "prompt"),
            answer,
            self.wrong[0] if self.wrong else None,
            also_right=tuple(also),
            also_wrong=self.wrong[1:],
            shared=self.shared,
            cells=self.cells,
        )

    @property
    def positioned(self) -> Pair:
        """The pair with its named positions."""
        named = (Position(name, at["prompt"], at["counterfactual"]) for name, at in self.positions.items())
        return replace(self.pair, positions=tuple(named))


def of_queries(queries: Sequence[Query], groups: Sequence[Hashable] = ()) -> list[Sample]:
    """Return a held-out sample with one input for each query. By default each is a group of its own."""
    return [
        Sample(number, {"prompt": query}, groups[number] if groups else number, "evaluate")
        for number, query in enumerate(queries)
    ]


def with_role(samples: Sequence[Sample], role: str) -> list[Sample]:
    return [sample for sample in samples if sample.role == role]


def ids_of(cell: Collection[int]) -> Ids:
    """Return a table's cell as token ids."""
    return tuple(map(int, cell))


def targets_table(samples: Sequence[Sample]) -> pd.DataFrame:
    """Return all that is needed to try the samples again without their texts."""
    table = pd.DataFrame(
        {"sample": sample.number, "role": sample.role, "group": sample.group}
        | {f"{name}_ids": list(sample.ids(name)) for name in sample.inputs}
        | {
            "right_ids": json.dumps(sample.answers),
            "wrong_ids": list(sample.wrong),
            "shared": sample.shared,
            "positions": json.dumps(
                [[name, *(at[which] for which in sample.inputs)] for name, at in sample.positions.items()]
            ),
            "whole_word": next(iter(sample.inputs.values())).whole_word,
        }
        for sample in samples
    )
    return table.assign(group=pd.factorize(table["group"])[0])


def read_targets(table: pd.DataFrame) -> list[Sample]:
    """Return the samples of a table that `targets_table` made."""
    names = [name[:-4] for name in table.columns.drop(["right_ids", "wrong_ids"]) if name.endswith("_ids")]

    def sample(row: Mapping[Any, Any]) -> Sample:
        inputs = {}
        for name in names:
            ids = ids_of(row[f"{name}_ids"])
            end = len(ids) - row["shared"]
            answer, *also = (ids[end:] + tuple(right) for right in json.loads(row["right_ids"]))
            inputs[name] = Query(ids[:end], answer, row["whole_word"], also=tuple(also))
        positions = {
            name: dict(zip(names, map(tuple, tokens), strict=True))
            for name, *tokens in json.loads(row["positions"])
        }
        wrong = ids_of(row["wrong_ids"])
        return Sample(row["sample"], inputs, row["group"], row["role"], positions, wrong, row["shared"])

    return list(map(sample, table.to_dict("records")))


def require_positions(samples: Sequence[Sample], change: Change) -> None:
    """Refuse a change at a position that no sample names."""
    known = dict.fromkeys(["all", "last", *(name for sample in samples for name in sample.positions)])
    if unknown := [name for name in change.named_positions if name not in known]:
        raise LesionError(f"These samples have no position “{unknown[0]}”. Choose from: {', '.join(known)}.")


def unseen(
    held_out: Sequence[Sample], identify: Sequence[Sample], note: Callable[[str], None]
) -> list[Sample]:
    """Return the held-out samples that a test may use: none whose prompt helped to choose the units."""
    seen = {sample.ids("counterfactual") for sample in identify if sample.is_pair}
    kept = [sample for sample in held_out if not seen or sample.ids("prompt") not in seen]
    if lost := len(held_out) - len(kept):
        prompts = "prompts" if len(held_out) > 1 else "prompt"
        note(
            f"The test leaves out {lost:,} of {len(held_out):,} held-out {prompts}. The same "
            "text served as a counterfactual when the units were chosen, so it would not be a fair test."
        )
    return kept


def changeable(samples: Sequence[Sample], change: Change, note: Callable[[str], None]) -> list[Sample]:
    """Return the samples that have every position that a change names."""
    names = set(change.named_positions)
    if not (kept := [sample for sample in samples if names <= set(sample.positions)]):
        raise Unavailable(f"None of these samples can be changed {change.at()}. Choose other positions.")
    if lost := len(samples) - len(kept):
        note(f"{lost:,} of {len(samples):,} samples were left out, as they cannot be changed {change.at()}.")
    return kept
