"""The `behaviour` stage: where the key heads look, and what they write (Figures 4, 5 and 9)."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import pandas as pd

from lesion.core.data.papers import arithmetic
from lesion.core.data.papers.arithmetic import Problem
from lesion.core.errors import listed_in_words
from lesion.core.methods import routines
from lesion.core.methods.effects import unit_columns
from lesion.core.model.tokens import Ids, Tokens
from lesion.core.model.units import Shape, Unit
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import key_heads
from lesion.core.stages.sentences import interval, unit_names
from lesion.core.stages.stage import NARROW_INTERVALS, Stage, Table
from lesion.core.stages.tables import labelled
from lesion.core.stats.intervals import Arrays, Bootstrap
from lesion.core.tasks.arithmetic.build import ArithmeticStudy, screened_sums, word_pools
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings


def _token_table(tokens: Tokens, sets: Mapping[str, Iterable[Problem]], count: int) -> pd.DataFrame:
    """A row for each token of the first sentences of each set."""
    rows = []
    for name, problems in sets.items():
        usable = ((problem, query) for problem in problems if (query := problem.query(tokens)))
        for sentence, (problem, query) in enumerate(islice(usable, count)):
            operands = problem.operand_positions(tokens)
            for position, token in enumerate(query.prompt):
                place = {"sentences": name, "sentence": sentence, "position": position, "id": token}
                number = tokens.text(token).strip().isdigit()
                rows.append(
                    place | {"token": tokens.label(token), "number": number, "operand": position in operands}
                )
    return pd.DataFrame(rows)


def sentence_ids(token_table: pd.DataFrame) -> list[Ids]:
    return [
        tuple(map(int, ids)) for _, ids in token_table.groupby(["sentences", "sentence"], sort=False)["id"]
    ]


def head_tokens(
    token_table: pd.DataFrame, arrays: Arrays, heads: Sequence[Unit], shape: Shape
) -> pd.DataFrame:
    """Each head's attention to each token, and what it writes in that token's direction."""
    frames = [
        token_table.assign(
            layer=head.layer,
            head=head.number,
            attention=arrays["attention"][:, shape.flat(head)],
            writes=arrays["writes"][:, n],
        )
        for n, head in enumerate(heads)
    ]
    return pd.concat(frames, ignore_index=True)


def behaviour(study: ArithmeticStudy) -> Tables:
    settings, heads = study.settings, key_heads(study)
    count = max(settings.side_samples, 20)
    sets = {
        "addition": [screened_sums(study).problems[sample.number] for sample in study.evaluate],
        "subtraction": islice(
            arithmetic.drawn_evenly(arithmetic.templates("subtraction"), word_pools(study), settings.seed),
            30 * count,
        ),
        "meaningless": arithmetic.meaningless(word_pools(study), count, settings.seed),
    }
    table = _token_table(study.tokens, sets, count)
    arrays = stacked(
        study.map_shards("Reading attention", 16, routines.behaviour.last_rows, sentence_ids(table), heads)
    )

    shares, sorts = {}, []
    for name, rows in table.groupby("sentences", sort=False):
        member = (rows["sentence"].to_numpy() == rows["sentence"].unique()[:, None]).astype(float)
        bootstrap, attention = Bootstrap(len(member), settings.seed), arrays["attention"][rows.index]
        shares[name] = unit_columns(study.shape, "head").assign(
            **bootstrap.mean(member * rows["number"].to_numpy() @ attention, name="numbers"),
            **bootstrap.mean(member * rows["operand"].to_numpy() @ attention, "operands_"),
            n=len(member),
        )
        for sort, chosen in (("numbers", rows["number"]), ("other", ~rows["number"])):
            weights = member * chosen.to_numpy()
            weights /= weights.sum(axis=1, keepdims=True).clip(1)
            columns = bootstrap.mean(
                weights @ attention[:, [study.shape.flat(head) for head in heads]], "attention_"
            )
            columns |= bootstrap.mean(weights @ arrays["writes"][rows.index], "writes_")
            place = pd.DataFrame([head[1:3] for head in heads], columns=["layer", "head"])
            sorts.append(place.assign(sentences=name, tokens=sort, **columns, n=len(member)))
    return {
        "attention_share": labelled("sentences", shares),
        "behaviour": pd.concat(sorts, ignore_index=True),
        "behaviour_sentences": table,
        "behaviour_tokens": head_tokens(table, arrays, heads, study.shape),
    }


def _finding(tables: Tables, settings: ArithmeticSettings) -> str:
    first = tables["behaviour_tokens"].iloc[0]
    shares = tables["attention_share"]
    rows = shares[(shares["layer"] == first["layer"]) & (shares["head"] == first["head"])]
    parts = [f"{interval(row, 'numbers')} on {row['sentences']} sentences" for _, row in rows.iterrows()]
    return (
        f"From the last position, the share of its attention that the strongest head, {unit_names(rows).iloc[0]}, "
        f"gives to numbers is {listed_in_words(parts)}."
    )


def _methods(tables: Tables, settings: ArithmeticSettings) -> str:
    counts = tables["attention_share"].groupby("sentences", sort=False)["n"].first()
    sets = ", ".join(f"{n:,} {name}" for name, n in counts.items())
    return f"Attention was read from the last position of sentences of three sorts ({sets})."


_SENTENCES = {"sentences": "`addition`, `subtraction` or `meaningless`"}
_TOKEN = _SENTENCES | {
    "sentence": "Its number among those",
    "position": "Counted from 0",
    "id": "The token's id",
    "token": "Its text",
    "number": "Whether it is digits",
    "operand": "Whether it holds A or B",
}
_ATTENTION = "The head's attention to it, from the last position"
_WRITES = "What the head writes in its direction of the unembedding"
BEHAVIOUR = Stage(
    name="behaviour",
    question="What do the key heads look at, and what do they write?",
    compute=behaviour,
    tables={
        "attention_share": Table(
            "Every head's attention from the last position",
            _SENTENCES
            | c.HEAD
            | c.bounded("numbers", "The share that goes to numbers", "")
            | c.bounded("operands", "The share that goes to A and B")
            | c.N,
        ),
        "behaviour": Table(
            "The key heads, on the mean token of each sort",
            c.HEAD
            | _SENTENCES
            | {"tokens": "`numbers` or `other`"}
            | c.bounded("attention", _ATTENTION)
            | c.bounded("writes", _WRITES)
            | c.N,
        ),
        "behaviour_sentences": Table("The sentences' tokens", _TOKEN),
        "behaviour_tokens": Table(
            "The key heads, on each token", _TOKEN | c.HEAD | {"attention": _ATTENTION, "writes": _WRITES}
        ),
    },
    cost=lambda settings, sizes: 3 * max(settings.side_samples, 20) * sizes.length,
    finding=_finding,
    methods=_methods,
    holds_out=True,
    changes=(NARROW_INTERVALS,),
)
