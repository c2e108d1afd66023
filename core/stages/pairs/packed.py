"""Pairs as a table of token ids, from which they can be tried again without their texts."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from lesion.core.model.answers import Pair, Position
from lesion.core.stages.columns import ROLE, SAMPLE
from lesion.core.stages.stage import Table

if TYPE_CHECKING:
    from lesion.core.stages.pairs.study import Sample

PAIRS = Table(
    "The pairs that were used, as token ids",
    SAMPLE
    | ROLE
    | {
        "group": "Pairs of one group count as one sample in an interval",
        "prompt_ids": "The prompt",
        "counterfactual_ids": "The counterfactual",
        "right_ids": "Each right answer, as JSON",
        "wrong_ids": "The first token of each wrong answer",
        "shared": "How many of the prompt's last tokens begin both the right and the wrong answer",
        "positions": "Each named position with its tokens in the prompt and in the counterfactual, as JSON",
    },
)


def pairs_table(samples: Sequence["Sample"]) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            "sample": sample.number,
            "role": sample.role,
            "group": sample.group,
            "prompt_ids": list(sample.pair.prompt),
            "counterfactual_ids": list(sample.pair.counterfactual),
            "right_ids": json.dumps(sample.pair.target.right),
            "wrong_ids": [token for (token,) in sample.pair.target.wrong],
            "shared": sample.pair.shared,
            "positions": json.dumps(sample.pair.positions),
        }
        for sample in samples
    )
    return table.assign(group=pd.factorize(table["group"])[0])


def pair_of(row: pd.Series) -> Pair:
    answer, *also = map(tuple, json.loads(row["right_ids"]))
    prompt, counterfactual, wrong = (
        tuple(map(int, row[f"{name}_ids"])) for name in ("prompt", "counterfactual", "wrong")
    )
    first = wrong[0] if wrong else None
    return Pair(
        prompt,
        counterfactual,
        answer,
        first,
        also_right=tuple(also),
        also_wrong=wrong[1:],
        shared=int(row["shared"]),
        positions=tuple(
            Position(name, tuple(own), tuple(other))
            for name, own, other in json.loads(row.get("positions", "[]"))
        ),
    )
