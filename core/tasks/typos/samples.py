"""The typo study's `samples` stage: the words that were kept, with their three inputs."""

import json
from collections import Counter

import pandas as pd

from lesion.core.data.papers.typos import INPUTS
from lesion.core.data.reading.cells import hidden_characters
from lesion.core.experiments.samples import targets_table
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import SUGGEST_CHAT, counted, framing
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stages.tables import described_targets, dropped_table
from lesion.core.stats.intervals import wilson
from lesion.core.tasks.typos.build import (
    TypoStudy,
    first_look,
    kept_words,
    listed_count,
    screening_of,
    typos_made,
    usual_identify,
)
from lesion.core.tasks.typos.screening import noun_of
from lesion.core.tasks.typos.settings import TypoSettings


def sample_tables(study: TypoStudy) -> Tables:
    study.progress.partial(lambda: first_look(study))
    rows = []
    for sample in kept_words(study):
        word, inputs = sample.question.word, sample.inputs
        row = {
            "sample": sample.number,
            "word": word.word,
            "definition": word.definition,
            "role": sample.role,
        }
        row |= {"logprob": sample.logprob, "answer_ids": list(inputs.answer)}
        for name in INPUTS:
            row[f"{name}_ids"], row[f"{name}_marked"] = list(inputs.ids(name)), inputs.marked(name)
            row[f"{name}_tokens"] = study.tokens.labels(inputs.ids(name))
        rows.append(row)
    study.notes += study.settings.reading
    study.notes += hidden_characters(study.settings.rows, answer_column=0)
    study.notes += hidden_characters(study.settings.prompts, answer_column=1)
    if any(sample.question.word.misspelt for sample in kept_words(study)):
        study.notes.append(
            "Your misspelt versions are used, except in curve, many and kinds, which draw their own typos."
        )
    elif (
        made := min(typos_made(study, s, study.settings.typos) for s in kept_words(study))
    ) < study.settings.typos:
        study.notes.append(
            f"Short texts take fewer than {study.settings.typos} typos: the shortest takes {made}."
        )
    if study.tokens.has_template and not study.settings.chat:
        study.notes.append(SUGGEST_CHAT)
    tried, correct, noun = screening_of(study).tried, screening_of(study).correct, noun_of(study.settings)
    if not study.settings.identify and len(study.identify) > usual_identify(len(rows)):
        study.notes.append(
            f"{len(study.identify):,} of the {len(rows):,} samples choose the units, which is more than usual, so "
            "that they share no answer with those that are held out. They all have one answer."
        )
    if len(rows) < study.settings.samples:
        study.notes.append(
            f"Only {len(rows):,} of the {noun}s could be used, since the model must know the answer and a typo "
            f"must fit. So there are {counted(len(rows), 'sample')} and not {study.settings.samples:,}."
        )
    if correct < 0.06 * tried:
        study.notes.append(
            f"This model can hardly do the task: it got {correct} of {tried} {noun}s right, so the samples may be "
            f"lucky guesses. Try easier {noun}s, or a stronger model such as {DEFAULT_MODEL}."
        )
    low, high = wilson(correct / tried, tried)
    return {
        "samples": pd.DataFrame(rows),
        "targets": targets_table(study.samples),
        "screening": pd.DataFrame({"accuracy": [correct / tried], "low": low, "high": high, "n": tried}),
        "dropped": dropped_table(Counter(screening_of(study).dropped)),
    }


def _methods(tables: Tables, settings: TypoSettings) -> str:
    count, judge = (
        len(tables["samples"]),
        f" in {settings.importance_from}" if settings.importance_from else "",
    )
    if settings.prompts:
        kept = f"{count:,} of the user's prompts that the model answers greedily"
    else:
        sources = {"starter": "Lesion's model-written starter list", "wordnet": "Princeton WordNet"}
        source = "a list supplied by the user" if settings.rows else sources[settings.words]
        copies = "" if settings.keep_copies else ", less those whose definition contains the word"
        kept = (
            f"{count:,} word and definition pairs that the model answers greedily, from {source}{copies}, with the "
            f"prompt {settings.prompt!r}"
        )
    tokens = "the token" if settings.typos == 1 else f"each of up to {settings.typos} tokens"
    typos = f"One typo of the kind “{settings.kind}” went into {tokens} of largest gradient norm{judge}"
    given = {bool(misspelt) for _, _, misspelt in settings.prompts}
    if True in given:
        typos = "The misspelt versions were the user's own" + (
            f". {typos}, in rows without one" if False in given else ""
        )
    return (
        f"Following Tsuji et al., we kept {kept}.{framing(settings)} {typos}; a split input cut the clean text into "
        "the same number of tokens."
    )


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    listed, answered = listed_count(settings), 0.15 if settings.words == "wordnet" else 0.6
    tried = listed if settings.screen_all else min(listed, sizes.samples / answered)
    return sizes.length * tried + 65 * sizes.samples


def _json_lines(run: Tables) -> bytes:
    """Return the samples as JSON Lines, with an object for each of the three inputs."""
    lines = []
    for _, row in run["samples"].iterrows():
        line = {name: row[name] for name in ("word", "definition", "role", "sample", "logprob")}
        line["answer_ids"] = row["answer_ids"].tolist()
        for name in INPUTS:
            line[name] = {part: row[f"{name}_{part}"].tolist() for part in ("ids", "marked", "tokens")}
        lines.append(json.dumps(line) + "\n")
    return "".join(lines).encode()


SAMPLES = Stage(
    name="samples",
    question="Which prompts does the model answer rightly?",
    compute=sample_tables,
    tables={
        "samples": Table(
            "The words or prompts that were kept",
            {
                "sample": "Its number, from 0",
                "word": "The answer",
                "definition": "The text that takes the typos",
            }
            | c.ROLE
            | {"logprob": "The answer's, on the clean input", "answer_ids": "The answer as token ids"}
            | {f"{name}_ids": f"The {name} input as token ids" for name in INPUTS}
            | {f"{name}_tokens": f"The {name} input as labels of tokens" for name in INPUTS}
            | {f"{name}_marked": f"The {name} input's changed positions, and its last" for name in INPUTS},
        ),
        "targets": described_targets(*TypoSettings.inputs),
        "screening": Table("All that were tried", c.ACCURACY),
        "dropped": Table("Why the others were not kept", c.DROPPED),
    },
    cost=_cost,
    methods=_methods,
    files={"samples.jsonl": _json_lines},
)
