"""The `samples` stage of the user's own pairs: how they were read, and how the model does on them."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lesion.core.data.pairs import Tokenised, pair_notes
from lesion.core.data.reading.cells import hidden_characters, members
from lesion.core.data.templates.builtin import TEMPLATES
from lesion.core.errors import keyword, listed_in_words
from lesion.core.experiments.samples import targets_table
from lesion.core.methods.metrics import METRICS, metric_of
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.pairs import baseline
from lesion.core.stages.pairs.ranking import PAIR, pairs_table
from lesion.core.stages.sentences import SUGGEST_CHAT, counted, framing
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.study import Study
from lesion.core.stages.tables import PAIR_TARGETS, dropped_table
from lesion.core.tasks.pairs.build import (
    OwnPairsStudy,
    all_samples,
    dropped_rows,
    prompt_scores,
    side_scores,
    tokenised,
)
from lesion.core.tasks.pairs.settings import PairSettings

#: The methods paragraph quotes so many wordings.
_WORDINGS = 4


def reading_notes(study: Study[Any], rows: Sequence[Tokenised]) -> Iterator[str]:
    """Yield whatever was added, cut or assumed while the user's rows became tokens."""
    settings = study.settings
    yield from settings.reading
    yield from hidden_characters(settings.rows, answer_column=2)
    if spaced := sum(row.spaced for row in rows):
        yield (
            f"A space was put between prompt and answer in {spaced:,} of {len(rows):,} rows. To keep the text as it "
            f"is, run with {keyword('add_spaces', False)}."
        )
    yield from pair_notes(study.tokens, rows)
    if ids := [m for row in settings.rows for m in members(row[2]) if isinstance(m, int)]:
        decoded = ", ".join(
            f"{token} is {study.tokens.text(token)!r}" for token in list(dict.fromkeys(ids))[:4]
        )
        yield f"For this model, the id {decoded}."
    if (distinct := len({row.pair.prompt for row in rows})) < len(rows):
        yield (
            f"The {len(rows):,} rows have {counted(distinct, 'different prompt')}, and each counts once in "
            "an interval."
        )
    if study.tokens.has_template and not settings.chat:
        yield SUGGEST_CHAT


def _notes(study: OwnPairsStudy) -> Iterator[str]:
    """Yield those notes, and whatever the metric leaves unused."""
    metric, pairs = metric_of(study.settings.metric), [row.pair for row in tokenised(study)]
    of_all = f"of {len(pairs):,} rows"
    yield from reading_notes(study, tokenised(study))
    if bare := sum(not pair.answer for pair in pairs):
        yield f"{bare:,} {of_all} have no answer, so accuracy there is that of the intact model's own next token."
    long = sum(any(len(answer) > 1 for answer in pair.target.right) for pair in pairs)
    if long and not metric.whole and metric.needs != "nothing":
        yield (
            f"In {long:,} {of_all} an answer has several tokens, and the metric reads only the first. The metric "
            "answer-logprob reads them all."
        )
    if (
        any(pair.wrong is not None for pair in pairs)
        and metric.needs != "wrong answer"
        and metric.name in METRICS
    ):
        yield f"The metric {metric.name} does not use the wrong answers. The metrics logit-diff and prob-diff do."


def sample_tables(study: OwnPairsStudy) -> Tables:
    study.notes += _notes(study)
    bootstrap, (correct, scores) = study.bootstrap(all_samples(study)), side_scores(study)
    screening = bootstrap.accuracy(prompt_scores(study)["correct"])
    if study.settings.only_correct and (used := correct[:, 0]).any():
        bootstrap = study.bootstrap([sample for sample in all_samples(study) if sample.facts["correct"]])
        correct, scores = correct[used], scores[used]
    screening |= baseline.judged(correct, scores, bootstrap, study.settings, study.info.identity.name)
    return {
        "samples": pairs_table(study),
        "targets": targets_table(study.samples),
        "screening": pd.DataFrame([screening]),
        "dropped": dropped_table(dropped_rows(study)),
    }


def _prompt_templates(settings: PairSettings) -> list[str]:
    """The different prompts, with each slot's name in the place of its value."""
    found: dict[str, None] = {}
    for (prompt, *_), spans in zip(settings.rows, settings.spans, strict=False):
        spans = tuple(span for span in spans if span[1] < len(prompt))  # any others are in a chat's reply
        for name, start, end, *_ in sorted(spans, key=lambda span: -span[1]):
            prompt = f"{prompt[:start]}{{{name.partition(' #')[0]}}}{prompt[end:]}"
        found[prompt] = None
    return list(found)


def _methods(tables: Tables, settings: PairSettings) -> str:
    samples, screening = tables["samples"], tables["screening"].iloc[0]
    source = "supplied by the user"
    if settings.task:
        credit = f", which follows {TEMPLATES[settings.task].credit}" if settings.task in TEMPLATES else ""
        source = f"from Lesion's model-written template “{settings.task}”{credit}"
    first = samples.iloc[0]
    said = [
        f"We used {counted(len(samples), 'pair')} of a prompt and a counterfactual, with "
        f"{counted(samples['prompt_ids'].map(tuple).nunique(), 'different prompt')}, {source}."
    ]
    if wordings := _prompt_templates(settings):
        more = [counted(len(wordings) - _WORDINGS, "other")] if len(wordings) > _WORDINGS else []
        said.append(
            f"The prompts were worded as {listed_in_words([*map(repr, wordings[:_WORDINGS]), *more])}."
        )
    said.append(
        f"The first prompt was {first['prompt']!r}, its counterfactual {first['counterfactual']!r}, and its answer "
        f"{first['answer']!r:.80}.{framing(settings)} Greedy decoding gave the answer for "
        f"{round(screening['accuracy'] * screening['n']):,} of {counted(screening['n'], 'row')}."
    )
    if settings.chats and (start := settings.chats[0][0][1]):
        said.append(f"Each side's reply was begun for the model, the first with {start!r}.")
    if held_out := (samples["role"] == "evaluate").sum():
        said.append(
            f"Units were chosen on {counted(len(samples) - held_out, 'pair')}, and tested on the other {held_out:,}."
        )
    else:
        said.append("No pair was held out.")
    dropped = [
        f"{counted(count, 'row')} ({reason})"
        for reason, count in tables["dropped"][["reason", "count"]].to_numpy()
    ]
    said.append(f"We left out {listed_in_words(dropped)}." if dropped else "No row was left out.")
    return " ".join(said)


SAMPLES = Stage(
    name="samples",
    question="Does the model answer these prompts?",
    compute=sample_tables,
    tables={
        "samples": Table(
            "The pairs used. It is a pairs file", PAIR | {"row": "Its row in the file"} | c.SCORE
        ),
        "targets": PAIR_TARGETS,
        "screening": Table(
            "Accuracy on all rows, and how far their counterfactuals undo it", c.ACCURACY | baseline.COLUMNS
        ),
        "dropped": Table("Why rows were not used", c.DROPPED),
    },
    cost=lambda settings, sizes: 3 * sizes.length * sizes.samples,
    finding=baseline.finding,
    methods=_methods,
)
