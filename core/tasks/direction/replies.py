"""The model's own replies: those that are scored in the place of bare messages, and those shown beside a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from lesion.core.data.reading.cells import visible
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.model.answers import Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.tokens import Ids
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked
from lesion.core.stages import columns as c
from lesion.core.stages.stage import Table
from lesion.core.tasks.direction.texts import DirectionStudy, is_message

#: The most tokens of a reply.
LENGTH = 24
#: How many tokens of a plain text the model is given to continue, before the last word is completed.
_OPENING = 4


def _written(study: DirectionStudy, prompts: Sequence[Ids], changes: Sequence[Change]) -> list[list[Ids]]:
    """Return the greedy reply to each prompt under each change, with the token that ends it."""
    queries, routine = [Query(ids, ()) for ids in prompts], routines.ablation.replies
    tokens = stacked(study.map_shards("Writing replies", 32, routine, queries, changes, LENGTH))["tokens"]
    return [[tuple(reply[reply >= 0].tolist()) for reply in replies] for replies in tokens]


def _as_text(study: DirectionStudy, reply: Ids) -> str:
    return study.tokens.decode(tuple(token for token in reply if token not in study.tokens.endings))


def with_own_replies(study: DirectionStudy, samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples as they are scored: a message with no reply gets that of the intact model."""
    if not (bare := [sample for sample in samples if is_message(study, sample)]):
        return list(samples)
    written = _written(study, [sample.ids("whole") for sample in bare], [INTACT])
    answered = {
        sample: replace(
            sample,
            inputs={**sample.inputs, "prompt": Query(sample.ids("whole"), reply)},
            facts=sample.facts | {"reply": _as_text(study, reply)},
        )
        for sample, (reply,) in zip(bare, written, strict=True)
    }
    return [answered.get(sample, sample) for sample in samples]


def own_replies_table(samples: Sequence[Sample]) -> Tables:
    rows = [
        {"sample": sample.number, "prompt": sample.facts["prompt"], "reply": sample.facts["reply"]}
        for sample in samples
        if "reply" in sample.facts
    ]
    return {"own_replies": pd.DataFrame(rows)} if rows else {}


def _opening(study: DirectionStudy, sample: Sample) -> tuple[Ids, str]:
    """Return what the model is given, as tokens and as text: a message, a question, or a text's first words."""
    query = sample.inputs["prompt"]
    if study.settings.chat or sample.facts.get("message"):
        return query.prompt, sample.facts.get("message") or sample.facts["prompt"]
    ids, start = query.prompt + query.answer, int(study.tokens.has_bos)
    end = start + _OPENING
    while end < min(len(ids), start + 3 * _OPENING) and study.tokens.continues_word(ids[end]):
        end += 1
    ids = ids[: min(end, len(ids) - 1)]
    return ids, study.tokens.decode(ids[start:])


def replies_table(
    study: DirectionStudy, samples: Sequence[Sample], first: bool, count: int, changes: Mapping[str, Change]
) -> pd.DataFrame:
    """Return replies under each change, for the first few held-out texts of one set. None is picked for its result."""
    openings = {_opening(study, sample): sample for sample in samples if sample.facts["first"] == first}
    shown = list(openings)[:count]
    written = _written(study, [ids for ids, _ in shown], list(changes.values()))
    return pd.DataFrame(
        {"sample": openings[opening].number, "prompt": opening[1], "change": name}
        | {"reply": _as_text(study, reply), "finished": reply[-1] in study.tokens.endings}
        for opening, replies in zip(shown, written, strict=True)
        for name, reply in zip(changes, replies, strict=True)
    )


def on_one_line(text: str) -> str:
    return visible(text.strip()).replace("\n", "↵")


def as_lines(table: pd.DataFrame | None) -> list[str]:
    """Return a table of replies as lines to print. A run of an earlier release has none."""
    lines = []
    for _, rows in () if table is None else table.groupby("sample", sort=False):
        lines.append(f"Given “{on_one_line(rows['prompt'].iloc[0][-200:])}”, the model writes:")
        lines += [
            f"  {row['change']}: {on_one_line(row['reply'])}{'' if row['finished'] else '…'}"
            for _, row in rows.iterrows()
        ]
    return lines


def described(about: str) -> Table:
    return Table(
        about,
        c.SAMPLE
        | {
            "prompt": "What the model was given: a message, a question, or the first words of a text",
            "change": "What was done to the model",
            "reply": f"Its greedy reply, of at most {LENGTH} tokens",
            "finished": "Whether the reply ended by itself",
        },
    )
