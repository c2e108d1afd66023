"""The two sets as samples. Each set is split in three: to find the direction, to choose its layer, and to test it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.errors import LesionError
from lesion.core.experiments.samples import Sample
from lesion.core.model.answers import Query
from lesion.core.model.tokens import Tokens
from lesion.core.runs import directions
from lesion.core.runs.run import Tables
from lesion.core.seeds import digest
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import SUGGEST_CHAT, counted, framing
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stages.study import Study, once
from lesion.core.stages.tables import dropped_table
from lesion.core.tasks.direction.settings import FEWEST, DirectionSettings

DirectionStudy = Study[DirectionSettings]
THIRDS = ("find", "test", "choose")


def text_query(tokens: Tokens, text: str) -> Query:
    """Return a text as a query whose answer is its own tokens. The first token that the model reads is never scored."""
    whole = tokens.prompt(text)
    ids, ends = tokens.encode_with_ends(whole)
    # A template may hold the same words itself, so the text's place is found by what follows a message.
    start = max(len(whole) - len(tokens.prompt("MESSAGE").partition("MESSAGE")[2]) - len(text), 0)
    own = [n for n, end in enumerate(ends) if n and start < end and ends[n - 1] < start + len(text)]
    return Query(ids[: own[0]], ids[own[0] : own[-1] + 1]) if own else Query(ids, ())


@once
def _read(study: DirectionStudy) -> tuple[list[Sample], Counter[str]]:
    settings, samples, dropped = study.settings, list[Sample](), Counter[str]()
    for label, texts, first in zip(
        settings.labels, (settings.first, settings.second), (True, False), strict=True
    ):
        queries = {text: text_query(study.tokens, text) for text in texts}
        kept = sorted(
            (text for text in queries if queries[text].answer), key=lambda text: digest(settings.seed, text)
        )
        dropped.update(
            {"repeats of a text": len(texts) - len(queries), "of a single token": len(queries) - len(kept)}
        )
        if len(kept) < FEWEST:
            raise LesionError(
                f"Only {len(kept)} of the texts in “{label}” have more than one token, and a text's first token is "
                "left out. Give whole sentences."
            )
        for place, text in enumerate(kept):
            ids = study.tokens.encode_prompt(text)
            if len(ids) > study.shape.context:
                raise LesionError(
                    f"The text {text!r:.60} in “{label}” has {len(ids):,} tokens, and this model reads at most "
                    f"{study.shape.context:,}. Shorten it."
                )
            facts = {"set": label, "first": first, "third": THIRDS[place % 3], "prompt": text}
            inputs = {"prompt": queries[text], "whole": Query(ids, ())}
            samples.append(Sample(len(samples), inputs, len(samples), facts=facts))
    return samples, dropped


def build(study: DirectionStudy) -> list[Sample]:
    return _read(study)[0]


def third(study: DirectionStudy, name: str) -> list[Sample]:
    return [sample for sample in study.samples if sample.facts["third"] == name]


def in_first(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.facts["first"] for sample in samples])


def sizes(settings: DirectionSettings, heads: float) -> Sizes:
    texts = settings.first + settings.second
    return Sizes(
        len(texts), len(texts) // 3, heads, sum(map(len, texts)) / len(texts) / 4 + 10 * settings.chat
    )


def _check(study: DirectionStudy) -> None:
    """Refuse a name that means another direction of this model, so that no saved set changes its meaning."""
    identity, settings = study.info.identity, study.settings
    for run in directions.runs_named(study.runner.store, settings.name):
        same = (DirectionSettings(**run.record["settings"]).key(), run.record["model"]["precision"])
        if directions.is_of(run, identity) and same != (settings.key(), identity.precision):
            raise LesionError(
                f"This model already has a direction d:{settings.name}, from other texts or settings. Choose another "
                f"name, or first delete the run {run.id}."
            )
    _read(study)


def _tables(study: DirectionStudy) -> Tables:
    if study.tokens.has_template and not study.settings.chat:
        study.note(SUGGEST_CHAT.replace("To ask as a chat would", "If the texts are users' messages"))
    rows: list[dict[str, Any]] = [{"sample": sample.number} | sample.facts for sample in study.samples]
    return {"samples": pd.DataFrame(rows), "dropped": dropped_table(_read(study)[1])}


def _methods(tables: Tables, settings: DirectionSettings) -> str:
    first, second = (
        counted(int((tables["samples"]["first"] == side).sum()), "text") for side in (True, False)
    )
    return (
        f"The set “{settings.labels[0]}” had {first}, and “{settings.labels[1]}” had {second}. Each was split at "
        f"random in three: to find the direction, to choose its layer, and to test it.{framing(settings)}"
    )


SAMPLES = Stage(
    name="samples",
    question="Which texts were used?",
    compute=_tables,
    check=_check,
    tables={
        "samples": Table(
            "The texts",
            c.SAMPLE
            | {"set": "The name of its set", "first": "Whether that is the first set"}
            | {"third": "Whether it serves to `find` the direction, to `choose` its layer, or to `test` it"}
            | {"prompt": "The text"},
        ),
        "dropped": Table("Texts that were left out", c.DROPPED),
    },
    cost=lambda settings, sizes: 0,
    methods=_methods,
)
