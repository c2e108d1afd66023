"""The `samples` stage of the user's own pairs: how they were read, and how the model does on them."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from lesion.core.data.builtin import TASKS
from lesion.core.data.cells import hidden_characters, members
from lesion.core.methods.metrics import METRICS, metric_of
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.pairs import packed
from lesion.core.studies.pairs.own import OwnPairsStudy
from lesion.core.studies.pairs.study import PAIR
from lesion.core.studies.sentences import SUGGEST_CHAT, counted, framing
from lesion.core.studies.settings import PairSettings
from lesion.core.studies.stage import Stage, Table
from lesion.core.studies.tables import dropped_table


def _notes(study: OwnPairsStudy) -> Iterator[str]:
    """Whatever was added, cut, assumed or left unused."""
    settings, metric, pairs = (
        study.settings,
        metric_of(study.settings.metric),
        [row.pair for row in study.rows],
    )
    of_all, answered = f"of {len(pairs):,} rows", study.scores["correct"].sum()
    yield from settings.reading
    yield from hidden_characters(settings.rows, answer_column=2)
    if spaced := sum(row.spaced for row in study.rows):
        yield (
            f"A space was put between prompt and answer in {spaced:,} {of_all}. To keep the text as it is, turn "
            "that off (--no-space)."
        )
    texts = [
        (prompt, answer)
        for prompt, _, answer, _ in settings.rows
        if isinstance(answer, str) and not settings.chat
    ]
    if joined := [
        prompt + answer for prompt, answer in texts if (prompt[-1:] + answer[:1]).isdigit() and answer
    ]:
        yield (
            f"In {len(joined):,} {of_all} the answer's digits join the prompt's, as in “…{joined[0][-30:]}”. If the "
            "answer is a number of its own, begin it with a space."
        )
    if ids := [m for row in settings.rows for m in members(row[2]) if isinstance(m, int)]:
        decoded = ", ".join(
            f"{token} is {study.tokens.text(token)!r}" for token in list(dict.fromkeys(ids))[:4]
        )
        yield f"For this model, the id {decoded}."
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
    if (distinct := len({pair.prompt for pair in pairs})) < len(pairs):
        yield (
            f"The {len(pairs):,} rows have {counted(distinct, 'different prompt')}, and each counts once in "
            "an interval."
        )
    if study.tokens.has_template and not settings.chat:
        yield SUGGEST_CHAT
    if answered < len(pairs) and not settings.only_correct:
        yield f"The model answers {answered:,} of {len(pairs):,} prompts. All of them are used."


def sample_tables(study: OwnPairsStudy) -> Tables:
    study.notes += _notes(study)
    return {
        "samples": study.samples_table(),
        "targets": packed.pairs_table(study.samples),
        "screening": pd.DataFrame([study.bootstrap(study.all_samples).accuracy(study.scores["correct"])]),
        "dropped": dropped_table(Counter({"answered wrongly": len(study.rows) - len(study.samples)})),
    }


def _methods(tables: Tables, settings: PairSettings) -> str:
    answered = " that the model answers greedily" if settings.only_correct else ""
    source = (
        f"from Lesion's model-written template “{settings.task}”" if settings.task else "supplied by the user"
    )
    credit = f", which follows {TASKS[settings.task].credit}" if settings.task in TASKS else ""
    pairs = counted(len(tables["samples"]), "pair")
    return f"We used {pairs} of a prompt and a counterfactual{answered}, {source}{credit}.{framing(settings)}"


SAMPLES = Stage(
    name="samples",
    question="Does the model answer these prompts?",
    compute=sample_tables,
    tables={
        "samples": Table(
            "The pairs used. It is a pairs file", PAIR | {"row": "Its row in the file"} | c.SCORE
        ),
        "targets": packed.PAIRS,
        "screening": Table("All rows", c.ACCURACY),
        "dropped": Table("Why rows were not used", c.DROPPED),
    },
    cost=lambda settings, sizes: sizes.length * sizes.samples,
    methods=_methods,
)
