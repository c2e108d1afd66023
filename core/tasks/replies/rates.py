"""The `rates` stage: the chosen set on held-out prompts, beside its controls, with all that it damages."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import regex

from lesion.core.experiments.controls import control_changes, control_read
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.methods.habit_matching import Habit
from lesion.core.model.answers import Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import chunks, stacked
from lesion.core.stages import columns as c
from lesion.core.stages.stage import Stage, Table
from lesion.core.stats.contrasts import FULL_DRAWS, contrast
from lesion.core.stats.intervals import Bootstrap
from lesion.core.tasks.replies import prose, verdict
from lesion.core.tasks.replies.growth import chosen_change
from lesion.core.tasks.replies.prompts import ROLE, intact, query_of, reply_cost, sample_columns, third
from lesion.core.tasks.replies.writing import (
    AT_ONCE,
    JUDGED,
    Judged,
    ReplyStudy,
    faults,
    judged,
    prompts_of,
    rate_columns,
    until_habit,
    written_tokens,
)

#: Each set of replies to the test prompts, by its choice and its draw.
Replies = Mapping[tuple[str, int], Sequence[Judged]]
#: The choices whose replies are written to their end, and are as long as the intact ones may be.
_WHOLE = ("intact", "top", "instruction")
#: A reply is garbled if the intact model finds its median token this much less likely than in its own replies, in
#: nats. A mean would not do: the one token that avoids the habit can be very unlikely.
GARBLED = 2.0


def _instructed(study: ReplyStudy, samples: Sequence[Sample]) -> list[Query]:
    """Return the prompts with the instruction at the end of their system message."""
    settings, queries = study.settings, []
    for sample in samples:
        text = sample.facts["whole"]
        system = [
            settings.system,
            *(said for role, said in text.before if role == "system"),
            settings.instruction,
        ]
        tokens = study.tokens.framed(True, " ".join(filter(None, system)), settings.bos)
        queries.append(
            query_of(tokens, text._replace(before=tuple(t for t in text.before if t[0] != "system")))
        )
    return queries


def _check(study: ReplyStudy) -> None:
    if study.settings.instruction:
        study.info.require_length(
            max(len(query.prompt) for query in _instructed(study, third(study, "test")))
        )


def _replies(
    study: ReplyStudy, samples: Sequence[Sample], change: Change, controls: Sequence[Change]
) -> Replies:
    settings, length = study.settings, study.settings.reply_tokens
    (long,) = written_tokens(study, "Writing held-out replies", prompts_of(samples), [change], 2 * length)
    found = {
        ("intact", 0): intact(study, samples),
        ("top", 0): [judged(study, ids[:length]) for ids in long],
        ("longer", 0): [judged(study, ids) for ids in long],
    }
    if settings.instruction:
        label = "Writing replies after the instruction"
        (told,) = written_tokens(study, label, _instructed(study, samples), [INTACT], length)
        found["instruction", 0] = [judged(study, ids) for ids in told]
    others: dict[tuple[str, int], Change] = {
        (control_read(study.shape, change), draw): other for draw, other in enumerate(controls)
    }
    arms = {
        ("strengthened", 0): replace(change, action="scale", amount=float(settings.strengthen_by)),
        **others,
    }
    batches = list(chunks(arms, max(1, AT_ONCE // len(samples))))
    for number, some in enumerate(batches, start=1):
        label = f"Writing replies under the controls, part {number} of {len(batches)}"
        found |= zip(some, until_habit(study, label, samples, [arms[key] for key in some]), strict=True)
    return found


def _answered(samples: Sequence[Sample], replies: Sequence[Judged]) -> dict[int, Query]:
    """Return each prompt with its reply as the answer, by its place. Replies of no tokens are left out."""
    pairs = enumerate(zip(samples, replies, strict=True))
    return {n: Query(sample.ids("prompt"), own.reply.ids) for n, (sample, own) in pairs if own.reply.ids}


def _surprisals(study: ReplyStudy, samples: Sequence[Sample], replies: Sequence[Judged]) -> np.ndarray:
    """Return how unlikely the intact model finds the median token of each reply, in nats."""
    queries, found = _answered(samples, replies), np.zeros(len(samples))
    if queries:
        label, routine = "Reading the replies with the intact model", routines.habits.surprisals
        found[list(queries)] = stacked(study.map_shards(label, 32, routine, list(queries.values())))["median"]
    return found


def _replies_table(study: ReplyStudy, samples: Sequence[Sample], replies: Replies) -> pd.DataFrame:
    original, wider = replies["intact", 0], Habit(study.settings.also)
    surprisals = {key[0]: _surprisals(study, samples, replies[key]) for key in replies if key[0] in _WHOLE}
    rows = []
    for (choice, draw), some in replies.items():
        for n, (sample, own) in enumerate(zip(samples, some, strict=True)):
            row = sample_columns(sample) | {"choice": choice, "draw": draw} | own.columns()
            if choice in _WHOLE:
                row |= faults(own.reply, original[n].reply) | {"cut_off": not own.reply.finished}
                row["garbled"] = bool(surprisals[choice][n] > surprisals["intact"].mean() + GARBLED)
                row["also"] = own.matched or bool(wider.span(own.reply.text)) if wider.pattern else None
            rows.append(row)
    return pd.DataFrame(rows).astype(dict.fromkeys([*verdict.FAULTS, "cut_off", "also"], "boolean"))


def _rates(replies: Replies, size: int) -> pd.DataFrame:
    return pd.DataFrame(
        {"choice": choice, "draw": draw, "k": 0 if choice in ("intact", "instruction") else size}
        | rate_columns([own.matched for own in some])
        | {"matches": sum(own.matched for own in some), "n": len(some)}
        for (choice, draw), some in replies.items()
    )


def _faults(table: pd.DataFrame) -> pd.DataFrame:
    whole = table[table["choice"].isin(_WHOLE)]
    flags = whole.assign(spoilt=whole[list(verdict.FAULTS)].any(axis=1)).groupby("choice", sort=False)
    counts = flags[[*verdict.FAULTS, "spoilt", "cut_off", "also"]].sum(min_count=1)
    return counts.assign(n=flags.size()).reset_index()


def _damage(study: ReplyStudy, samples: Sequence[Sample], change: Change) -> pd.DataFrame:
    lines = prompts_of(prose.measured_prose(study))
    rows: list[tuple[Any, ...]] = [("prose", "loss", *prose.loss(study, change), len(lines))]
    for text, queries in (
        ("prose", lines),
        ("replies", list(_answered(samples, intact(study, samples)).values())),
    ):
        if queries:
            shards = study.map_shards("Measuring the KL", 32, routines.habits.divergences, queries, change)
            kl, lengths = stacked(shards)["kl"], np.array([len(query.answer) for query in queries])
            low, high = Bootstrap(len(kl), study.settings.seed).ratio(kl, lengths)
            rows.append((text, "kl", kl.sum() / lengths.sum(), max(float(low), 0.0), float(high), len(kl)))
    return pd.DataFrame(rows, columns=["text", "measure", "nats", "low", "high", "n"])


def _new_words(replies: Replies, most: int = 20) -> pd.DataFrame:
    """Return the words and signs that far more of the changed replies have. A reworded habit shows among them."""

    def having(choice: str) -> Counter[str]:
        texts = (own.reply.text.casefold() for own in replies[choice, 0])
        return Counter(
            word for text in texts for word in sorted(set(regex.findall(r"[\w'’]+|[^\w\s]+", text)))
        )

    before, after, least = having("intact"), having("top"), max(3, len(replies["top", 0]) / 5)
    rows = [
        (word, before[word], after[word])
        for word, gain in (after - before).most_common()
        if gain >= least and gain >= 2 * before[word]
    ]
    return pd.DataFrame(rows[:most], columns=["word", "intact", "top"]).astype(
        {"word": str, "intact": int, "top": int}
    )


_TEST = (
    c.bounded("difference", "The set's rate less the controls' mean rate, paired by prompt", "")
    | {"p": "(1 + the controls with a rate as low) / (draws + 1)", "draws": "How many controls were drawn"}
    | c.bounded("control_mean", "The controls' mean rate", "control_")
    | c.N
    | {"verdict": "Whether the set lowers the rate `more` than they do, `no more`, `undecided` or `untested`"}
)


def _compute(study: ReplyStudy) -> Tables:
    change, samples = chosen_change(study), third(study, "test")
    control = control_read(study.shape, change)
    drawn = control_changes(study.shape, change, control, study.settings.seed, FULL_DRAWS)
    replies = _replies(study, samples, change, drawn.changes)
    matched = {key: [own.matched for own in some] for key, some in replies.items()}
    draws = np.array([matched[key] for key in matched if key[0] == control], float).reshape(-1, len(samples))
    row = contrast(np.array(matched["top", 0]), draws.T, "accuracy", complete=drawn.complete)
    table = _replies_table(study, samples, replies)
    tables = {
        "rates": _rates(replies, len(change.units)),
        "replies": table,
        "faults": _faults(table),
        "damage": _damage(study, samples, change),
        "new_words": _new_words(replies),
        "rates_test": pd.DataFrame([{"control": control} | {name: row[name] for name in _TEST}]),
    }
    tables["rates_test"]["outcome"] = verdict.outcome(tables, study.settings)
    return tables


_CHOICE = {
    "choice": "The `intact` model, the chosen set zeroed (`top`), a layer-`matched` control, the set multiplied "
    "(`strengthened`), the set zeroed in replies twice as long (`longer`), or the intact model after the `instruction`"
}
_FLAGS = {
    "empty": "no letter or digit",
    "looping": "a loop",
    "stunted": "an end of the model's own at under a third of the intact reply's length",
    "garbled": f"a median token that the intact model finds {GARBLED:g} nats less likely than in its own replies",
    "cut_off": "no end within the limit of tokens",
    "also": "the habit or the wider pattern, if one was given",
}
RATES = Stage(
    name="rates",
    question="Does switching them off remove the habit?",
    compute=_compute,
    check=_check,
    tables={
        "rates": Table(
            "The habit in the replies to the test prompts",
            _CHOICE
            | c.DRAW
            | {"k": "How many units are changed"}
            | c.bounded("rate", "The share of replies with the habit", "")
            | {"matches": "How many have it"}
            | c.N,
        ),
        "replies": Table(
            "Those replies. A `matched` or `strengthened` one may stop soon after its first match. Only `intact`, "
            "`top` and `instruction` have the last six columns",
            c.SAMPLE
            | {"prompt": "The prompt"}
            | ROLE
            | _CHOICE
            | c.DRAW
            | JUDGED
            | {name: f"Whether it has {what}" for name, what in _FLAGS.items()},
        ),
        "faults": Table(
            "What is wrong with the replies",
            _CHOICE
            | {name: f"How many have {what}" for name, what in _FLAGS.items()}
            | {"spoilt": "How many are empty, looping, stunted or garbled"}
            | c.N,
        ),
        "damage": Table(
            "What the set does to text that it should spare",
            {
                "text": "Other `prose`, or the intact model's whole `replies` to the test prompts, habit included",
                "measure": "The `loss` of log-probability, or the `kl` from the intact model",
            }
            | c.bounded("nats", "Its mean for a token", "")
            | c.N,
        ),
        "new_words": Table(
            "Words and signs that far more replies have without the set",
            {
                "word": "In lower case",
                "intact": "How many intact replies have it",
                "top": "How many changed ones",
            },
        ),
        "rates_test": Table(
            "The set's rate, tested against its controls",
            {"control": "Layer-`matched`, or `random` if the set fills its layers"}
            | _TEST
            | {"outcome": "`removed`, `removed with side effects`, `reduced` or `not shown`"},
        ),
    },
    cost=lambda settings, sizes: 22 * reply_cost(settings, sizes) + 1000,
    finding=verdict.finding,
    cases=verdict.cases,
    methods=verdict.methods,
    holds_out=True,
)
