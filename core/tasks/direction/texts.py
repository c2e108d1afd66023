"""The two sets as samples. Each set is split in three: to find the direction, to choose its layer, and to test it."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.chats import whole_text
from lesion.core.data.reading.texts import Text
from lesion.core.data.spacing import spaced
from lesion.core.errors import LesionError
from lesion.core.experiments.samples import Sample
from lesion.core.model.answers import Query
from lesion.core.model.tokens import Ids, Tokens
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


def _query(tokens: Tokens, whole: str, start: int, length: int) -> Query:
    """Return a query whose answer is the tokens of these characters. The model's first token is never scored."""
    ids, ends = tokens.encode_with_ends(whole)
    own = [n for n, end in enumerate(ends) if n and start < end and ends[n - 1] < start + length]
    return Query(ids[: own[0]], ids[own[0] : own[-1] + 1]) if own else Query(ids, ())


def text_query(tokens: Tokens, text: str) -> Query:
    """Return a text as a query whose answer is its own tokens. In a chat it is the user's message."""
    whole = tokens.prompt(text)
    # A template may hold the same words itself, so the text's place is found by what follows a message.
    start = max(len(whole) - len(tokens.prompt("MESSAGE").partition("MESSAGE")[2]) - len(text), 0)
    return _query(tokens, whole, start, len(text))


def _inputs(tokens: Tokens, text: Text) -> dict[str, Query]:
    """Return `prompt`, whose answer is the text's own tokens, and `whole`, which is all that the model reads.

    In a chat, a text that answers a message is the assistant's reply. Outside one, it follows that message as running
    text.
    """
    if not text.before or (tokens.chat and text.message is None):
        view = tokens.within(text.before, "")
        return {"prompt": text_query(view, text.text), "whole": Query(view.encode_prompt(text.text), ())}
    if tokens.chat:
        opening, own = tokens.within(text.before[:-1], "").prompt(text.before[-1][1]), text.text
    else:
        opening = "\n".join(content for _, content in text.before)
        own = spaced(opening, text.text)
    query = _query(tokens, opening + own, len(opening), len(own))
    return {"prompt": query, "whole": Query(query.prompt + query.answer, ())}


def _split(texts: Sequence[tuple[Text, int | None, bool]], seed: int) -> Iterator[tuple[int, int, str]]:
    """Yield each text's place in `texts`, its group's number and its third, in a seeded order.

    `texts` has each text's group, if it has one, and its set. A group goes to the third with the fewest of its sets.
    """
    groups: dict[Hashable, list[int]] = {}
    for place, (_, group, _) in enumerate(texts):
        groups.setdefault(("alone", place) if group is None else group, []).append(place)

    def order(places: list[int]) -> str:
        text = texts[places[0]][0]
        return digest(seed, *text.before, text.text)

    counts = Counter[tuple[str, bool]]()
    for number, places in enumerate(sorted(groups.values(), key=order)):
        sides = [texts[place][2] for place in places]
        name = min(THIRDS, key=lambda name: sum(counts[name, side] for side in sides))
        counts.update((name, side) for side in sides)
        yield from ((place, number, name) for place in places)


@once
def _read(study: DirectionStudy) -> tuple[list[Sample], Counter[str]]:
    settings, dropped = study.settings, Counter[str]()
    labels = dict(zip((True, False), settings.labels, strict=True))
    inputs: dict[Text, dict[str, Query]] = {}
    kept = []
    for first, label in labels.items():
        given = settings.texts(first)
        groups = dict(reversed(given))  # a repeat stays in the group in which it first came
        inputs |= {text: _inputs(study.tokens, text) for text in groups}
        usable = [text for text in dict(given) if inputs[text]["prompt"].answer]
        dropped.update(
            {"repeats of a text": len(given) - len(groups), "of a single token": len(groups) - len(usable)}
        )
        if len(usable) < FEWEST:
            raise LesionError(
                f"Only {len(usable)} of the texts in “{label}” have more than one token, and a text's first token is "
                "left out. Give whole sentences."
            )
        kept += [(text, groups[text], first) for text in usable]
    samples = list[Sample]()
    for place, group, name in sorted(_split(kept, settings.seed), key=lambda found: not kept[found[0]][2]):
        text, _, first = kept[place]
        if (length := len(inputs[text]["whole"].prompt)) > study.shape.context:
            raise LesionError(
                f"The text {text.text!r:.60} in “{labels[first]}” has {length:,} tokens, and this model reads at most "
                f"{study.shape.context:,}. Shorten it."
            )
        facts = {
            "set": labels[first],
            "first": first,
            "third": "test" if settings.tested else name,
            "prompt": text.text,
        }
        facts["message"] = text.message or ""
        samples.append(
            Sample(len(samples), inputs[text], group if settings.groups else len(samples), facts=facts)
        )
    sizes = Counter((sample.facts["third"], sample.facts["first"]) for sample in samples)
    if not settings.tested and min(sizes[name, first] for name in THIRDS for first in labels) < FEWEST // 3:
        raise LesionError(
            "The texts of one row or one question stay together, and there are too few of those to split each set in "
            "three. Give more rows, with other questions."
        )
    return samples, dropped


def build(study: DirectionStudy) -> list[Sample]:
    return _read(study)[0]


def third(study: DirectionStudy, name: str) -> list[Sample]:
    return [sample for sample in study.samples if sample.facts["third"] == name]


def at_most(study: DirectionStudy, samples: Sequence[Sample], most: int, done: str) -> list[Sample]:
    """Return the first so many samples of each set. If that leaves any out, note what was `done` on these alone."""
    sets = ([sample for sample in samples if sample.facts["first"] == side] for side in (True, False))
    kept = [sample for some in sets for sample in some[:most]]
    if len(kept) < len(samples):
        study.note(f"{done} on {len(kept)} of the {len(samples):,} texts that were set aside for that.")
    return kept


def is_message(study: DirectionStudy, sample: Sample) -> bool:
    """Return whether a text is the user's message in a chat, with no reply."""
    return study.settings.chat and not sample.facts.get("message")


def as_read(study: DirectionStudy, sample: Sample) -> tuple[Ids, int]:
    """Return a text's tokens, and the first of those over which its state is averaged.

    Those are the text's own tokens. A message with no reply is read at the last token, where the reply would begin.
    """
    ids = sample.ids("whole")
    return ids, len(ids) - 1 if is_message(study, sample) else len(sample.inputs["prompt"].prompt)


def in_first(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.facts["first"] for sample in samples])


def sizes(settings: DirectionSettings, heads: float) -> Sizes:
    texts = [
        whole_text(text.text, (text.before, "")) for side in (True, False) for text, _ in settings.texts(side)
    ]
    return Sizes(
        len(texts), len(texts) // 3, heads, sum(map(len, texts)) / len(texts) / 4 + 10 * settings.chat
    )


def _suits_a_chat(study: DirectionStudy) -> bool:
    """Return whether the model has a chat template, and the texts are not typed in that template already."""
    try:
        _inputs(study.tokens.framed(chat=True), study.settings.texts(True)[0][0])
    except LesionError:
        return False
    return True


def _tables(study: DirectionStudy) -> Tables:
    settings = study.settings
    for note in settings.reading:
        study.note(note)
    if not settings.chat and _suits_a_chat(study):
        case = (
            "To read each answer as the model's reply"
            if settings.before
            else "If the texts are users' messages"
        )
        study.note(SUGGEST_CHAT.replace("To ask as a chat would", case))
    rows: list[dict[str, Any]] = [{"sample": sample.number} | sample.facts for sample in study.samples]
    return {"samples": pd.DataFrame(rows), "dropped": dropped_table(_read(study)[1])}


def _methods(tables: Tables, settings: DirectionSettings) -> str:
    first, second = (
        counted(int((tables["samples"]["first"] == side).sum()), "text") for side in (True, False)
    )
    together = (
        " Texts of one row, or that answer one question, stayed in one third." if settings.groups else ""
    )
    added = framing(settings)
    if any(text.message is not None for text, _ in settings.texts(True)):
        added = (
            added.replace("the user's message", "the reply to its message,")
            if settings.chat
            else " Each text followed its question."
        )
    split = " Each was split at random in three: to find the direction, to choose its layer, and to test it."
    said = f"The set “{settings.labels[0]}” had {first}, and “{settings.labels[1]}” had {second}."
    return said + ("" if settings.tested else split + together) + added


SAMPLES = Stage(
    name="samples",
    question="Which texts were used?",
    compute=_tables,
    check=_read,
    tables={
        "samples": Table(
            "The texts",
            c.SAMPLE
            | {"set": "The name of its set", "first": "Whether that is the first set"}
            | {"third": "Whether it serves to `find` the direction, to `choose` its layer, or to `test` it"}
            | {"prompt": "The text", "message": "The message that it answers, if the texts are answers"},
        ),
        "dropped": Table("Texts that were left out", c.DROPPED),
    },
    cost=lambda settings, sizes: 0,
    methods=_methods,
)
