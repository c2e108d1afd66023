"""Writing a study's replies under changes, and what can be wrong with a reply."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

from lesion.core.experiments.samples import Sample, ids_of
from lesion.core.methods import routines
from lesion.core.methods.habit_matching import Habit, Reply, Span, first_loop
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Ids
from lesion.core.runs.shards import stacked
from lesion.core.stages.study import Study
from lesion.core.stats.intervals import wilson
from lesion.core.tasks.replies.settings import ReplySettings

ReplyStudy = Study[ReplySettings]
#: How many replies make a shard, which is what a CPU writes in one batch.
AT_ONCE = 128
#: A reply is stunted if the model ends it at under this share of the intact reply's length.
_STUNTED = 1 / 3


class Judged(NamedTuple):
    """A reply, and where it first shows the habit."""

    reply: Reply
    span: Span | None

    @property
    def matched(self) -> bool:
        return self.span is not None

    @property
    def marked(self) -> str:
        return self.reply.text[slice(*self.span)] if self.span else ""

    def columns(self) -> dict[str, Any]:
        start, end = self.span or (-1, -1)
        return {"text": self.reply.text, "matched": self.matched, "start": start, "end": end}


JUDGED = {
    "text": "The reply",
    "matched": "Whether it has the habit",
    "start": "The first character of its first match, or -1",
    "end": "The character after that match, or -1",
}


def with_mark(row: Any) -> str:
    """Return the reply of a row that has the columns of `JUDGED`, with its first match between ⟦ and ⟧."""
    text, start, end = row["text"], row["start"], row["end"]
    return f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}" if row["matched"] else str(text)


def judged(study: ReplyStudy, written: Ids) -> Judged:
    reply = Reply.of(study.tokens, written)
    return Judged(reply, study.settings.habit.span(reply.text))


def written_tokens(
    study: ReplyStudy,
    label: str,
    queries: Sequence[Query],
    changes: Sequence[Change],
    length: int,
    until: Habit | None = None,
) -> list[list[Ids]]:
    """Return, for each change, the tokens of the reply to each query. Replies may stop at the habit `until`."""
    size, sampling = max(1, AT_ONCE // len(changes)), (float(study.settings.temperature), study.settings.seed)
    if until and until.settles:
        shards = study.map_shards(
            label, size, routines.habits.replies_until, queries, changes, length, until, *sampling
        )
    else:
        shards = study.map_shards(
            label, size, routines.ablation.replies, queries, changes, length, None, *sampling
        )
    tokens = stacked(shards, "tokens")["tokens"].swapaxes(0, 1)
    return [[ids_of(row[row >= 0]) for row in rows] for rows in tokens]


def prompts_of(samples: Sequence[Sample]) -> list[Query]:
    return [sample.inputs["prompt"] for sample in samples]


def until_habit(
    study: ReplyStudy, label: str, samples: Sequence[Sample], changes: Sequence[Change]
) -> list[list[Judged]]:
    """Return the replies under each change. One that has the habit may stop soon after it, which saves time."""
    settings = study.settings
    written = written_tokens(
        study, label, prompts_of(samples), changes, settings.reply_tokens, settings.habit
    )
    return [[judged(study, ids) for ids in replies] for replies in written]


def faults(reply: Reply, intact: Reply) -> dict[str, bool]:
    """Return what is wrong with a reply, beside the intact model's to the same prompt."""
    empty = not regex.search(r"\w", reply.text)
    return {
        "empty": empty,
        "looping": first_loop(reply.text) is not None,
        "stunted": not empty and reply.finished and len(reply.ids) < _STUNTED * len(intact.ids),
    }


def rate_columns(matched: Sequence[bool], name: str = "rate", prefix: str = "") -> dict[str, float]:
    """Return the share of replies that are marked, with Wilson's interval."""
    rate = float(np.mean(matched))
    low, high = wilson(rate, len(matched))
    return {name: rate, f"{prefix}low": float(low), f"{prefix}high": float(high)}
