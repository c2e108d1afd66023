"""The prompts as samples, and the intact model's replies. They are split in three: to find, to choose, and to test."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from lesion.core.data.chats import whole_text
from lesion.core.data.pairs import require_in_model
from lesion.core.data.reading.texts import Text
from lesion.core.errors import LesionError, Unavailable, keyword
from lesion.core.experiments.samples import Sample
from lesion.core.methods.habit_matching import LOOP
from lesion.core.model.answers import Query
from lesion.core.model.changes import INTACT
from lesion.core.model.tokens import Tokens
from lesion.core.runs.run import Tables
from lesion.core.seeds import digest
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import SUGGEST_CHAT, counted, framing, interval, paragraphs
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stages.study import once
from lesion.core.stages.tables import dropped_table
from lesion.core.tasks.replies.settings import FEWEST_MATCHES, ReplySettings
from lesion.core.tasks.replies.writing import (
    JUDGED,
    Judged,
    ReplyStudy,
    judged,
    prompts_of,
    rate_columns,
    with_mark,
    written_tokens,
)

THIRDS = ("find", "test", "choose")
ROLE = {"role": "Whether the prompt serves to `find` units, to `choose` the set's size, or to `test` it"}


def query_of(tokens: Tokens, text: Text) -> Query:
    """Return a prompt with its earlier turns. Outside a chat they come before it as running text."""
    if tokens.chat:
        return Query(tokens.within(text.before, "").encode_prompt(text.text), ())
    return Query(tokens.encode("\n".join([*(content for _, content in text.before), text.text])), ())


def build(study: ReplyStudy) -> list[Sample]:
    settings, texts = study.settings, list(dict.fromkeys(study.settings.texts))
    shuffled = sorted(texts, key=lambda text: digest(settings.seed, text))
    roles = {text: THIRDS[place % 3] for place, text in enumerate(shuffled)}
    samples = []
    for number, text in enumerate(texts):
        try:
            query = query_of(study.tokens, text)
            require_in_model(study.info, query.prompt)
        except LesionError as error:
            raise LesionError(f"The prompt {text.text!r:.60} cannot be used: {error}") from error
        if len(query.prompt) + settings.reply_tokens > study.shape.context:
            raise LesionError(
                f"The prompt {text.text!r:.60} has {len(query.prompt):,} tokens, and its reply up to "
                f"{settings.reply_tokens:,}, but this model reads at most {study.shape.context:,}. Shorten the prompt, "
                f"or lower {keyword('reply_tokens')}."
            )
        facts = {"role": roles[text], "prompt": text.text, "whole": text}
        samples.append(Sample(number, {"prompt": query}, number, facts=facts))
    return samples


def third(study: ReplyStudy, role: str) -> list[Sample]:
    return [sample for sample in study.samples if sample.facts["role"] == role]


def sample_columns(sample: Sample) -> dict[str, object]:
    return {"sample": sample.number, "prompt": sample.facts["prompt"], "role": sample.facts["role"]}


@once
def _intact(study: ReplyStudy) -> list[Judged]:
    queries, length = prompts_of(study.samples), study.settings.reply_tokens
    return [
        judged(study, ids) for ids in written_tokens(study, "Writing replies", queries, [INTACT], length)[0]
    ]


def intact(study: ReplyStudy, samples: Sequence[Sample]) -> list[Judged]:
    """Return the intact model's replies to these prompts."""
    return [_intact(study)[sample.number] for sample in samples]


def _table(study: ReplyStudy) -> pd.DataFrame:
    return pd.DataFrame(
        sample_columns(sample) | own.columns() | {"finished": own.reply.finished}
        for sample, own in zip(study.samples, _intact(study), strict=True)
    )


def too_rare(samples: pd.DataFrame) -> bool:
    return bool(samples.groupby("role")["matched"].sum()[["find", "choose"]].min() < FEWEST_MATCHES)


def require_common(study: ReplyStudy) -> None:
    if too_rare(_table(study)):
        raise Unavailable("The habit is too rare in these replies, so no units were looked for.")


def sizes(settings: ReplySettings, heads: float) -> Sizes:
    letters = [len(whole_text(text.text, (text.before, ""))) for text in settings.texts]
    return Sizes(len(letters), len(letters) // 3, heads, sum(letters) / len(letters) / 4 + 6 * settings.chat)


def reply_cost(settings: ReplySettings, sizes: Sizes) -> float:
    """Return what one whole reply to each prompt of a third costs."""
    return sizes.identify * (sizes.length + settings.reply_tokens)


def some_replies(samples: pd.DataFrame, count: int = 4) -> pd.DataFrame:
    """Return a few replies with the habit and one without. None is of the test third, which stays unseen."""
    seen = samples[samples["role"] != "test"]
    having = seen[seen["matched"]].head(count - (not seen["matched"].all()))
    return pd.concat([having, seen[~seen["matched"]].head(count - len(having))])


def _preview(samples: pd.DataFrame) -> str:
    lines = ["Some replies, with the first match of each between ⟦ and ⟧:"]
    for row in some_replies(samples).to_dict("records"):
        shown = with_mark(row) if row["matched"] else f"(no match) {row['text']}"
        lines += [f"  > {row['prompt']:.200}".replace("\n", "↵"), f"    {shown}".replace("\n", "↵")]
    return "\n".join(lines)


def _check(study: ReplyStudy) -> None:
    if not study.shape.per_layer(study.settings.unit_kind):
        raise LesionError(
            f"This model is a mixture of experts, whose neurons cannot be ranked. Use {keyword('unit_kind', 'head')}."
        )
    third(study, "find")


def _tables(study: ReplyStudy) -> Tables:
    settings = study.settings
    for note in settings.reading:
        study.note(note)
    if study.tokens.has_template and not settings.chat:
        study.note(SUGGEST_CHAT)
    tables = {
        "samples": _table(study),
        "dropped": dropped_table(
            Counter({"repeats of a prompt": len(settings.prompts) - len(study.samples)})
        ),
    }
    study.progress.say(f"{_preview(tables['samples'])}\n{_finding(tables, settings)}")
    return tables


def _finding(tables: Tables, settings: ReplySettings) -> str:
    samples = tables["samples"]
    count, cut = int(samples["matched"].sum()), int((~samples["finished"] & ~samples["matched"]).sum())
    rate = f"{count:,} of {len(samples):,} replies, or {interval(rate_columns(list(samples['matched'])), 'rate')}"
    told = f"A reply counts if it {settings.has_habit}." if not settings.function else ""
    late = (
        f" Of the others, {cut:,} {'was' if cut == 1 else 'were'} cut off after {settings.reply_tokens:,} tokens, and "
        "might have shown it later."
    )
    if not too_rare(samples):
        return paragraphs(f"The habit shows in {rate}.", told + (late if cut else ""))
    return paragraphs(
        f"The habit is too rare to study: it shows in {rate}.",
        f"The prompts are split in three, and the two parts that choose the units need {FEWEST_MATCHES} such replies "
        f"each. Give more prompts, or prompts that bring the habit out. {told}{late if cut else ''}",
    )


def _methods(tables: Tables, settings: ReplySettings) -> str:
    how = f"sampled at temperature {settings.temperature:g}" if settings.temperature else "greedy"
    loop = f" A reply loops if {LOOP} characters in a row have come before in it, all digits counting as one."
    return (
        f"We split {counted(len(tables['samples']), 'prompt')} at random in three: to find units, to choose their "
        f"number, and to test them.{framing(settings)} Replies were {how}, of at most {settings.reply_tokens:,} "
        f"tokens. A reply with the habit is one that {settings.has_habit}.{loop}"
    )


SAMPLES = Stage(
    name="samples",
    question="How often do the replies have the habit?",
    compute=_tables,
    check=_check,
    tables={
        "samples": Table(
            "The prompts, with the intact model's replies",
            c.SAMPLE
            | {"prompt": "The prompt"}
            | ROLE
            | JUDGED
            | {"finished": "Whether the model ended the reply, which was otherwise cut off"},
        ),
        "dropped": Table("Prompts that were left out", c.DROPPED),
    },
    cost=lambda settings, sizes: 3 * reply_cost(settings, sizes),
    finding=_finding,
    methods=_methods,
)
