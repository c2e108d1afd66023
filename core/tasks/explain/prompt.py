"""The one prompt as tokens, with the token that is explained, and the model's own reply to it."""

from collections import Counter
from typing import NamedTuple

import pandas as pd

from lesion.core.data.pairs import require_in_model, tokenise_pair
from lesion.core.data.spacing import ending_space
from lesion.core.errors import LesionError
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.model.answers import Pair, Query, shared_length
from lesion.core.model.tokens import Ids, Tokens
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import SUGGEST_CHAT, counted, framing
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stages.study import Study, once
from lesion.core.stages.tables import dropped_table
from lesion.core.tasks.explain.settings import ExplainSettings

ExplainStudy = Study[ExplainSettings]
#: A reply is written in steps of so many tokens, and goes on a few past the one that is explained.
_REPLY, _BEYOND = 24, 4
#: A message by which to see where a chat template puts one.
_MARK = "TheMessageGoesHere"


class Asked(NamedTuple):
    """The tokens that the model reads, the one that is explained, and the one that it is contrasted with."""

    ids: Ids
    #: `None` for the model's own next token.
    answer: int | None = None
    versus: int | None = None
    notes: tuple[str, ...] = ()


def _tokens(study: ExplainStudy) -> Tokens:
    settings = study.settings
    return study.tokens.framed(**settings.framing, prefill=settings.prefill)


def _plain_ids(study: ExplainStudy) -> Ids:
    if not (ids := _tokens(study).encode_prompt(study.settings.prompt)):
        raise LesionError("The prompt has no token for this model. Type some text for it to continue.")
    study.info.require_length(len(ids))
    return ids


def _pair(study: ExplainStudy, tokens: Tokens, prompt: str, answer: str, versus: str = "") -> Pair:
    try:
        pair = tokenise_pair(tokens, study.shape.context, (prompt, prompt, answer, versus), True)[0]
        require_in_model(study.info, pair.prompt, pair.answer, *pair.target.wrong)
    except LesionError as error:
        raise LesionError(f"This cannot be explained: {error}.") from error
    return pair


def _reply(study: ExplainStudy) -> Ids:
    study.advance("Writing the reply", 0, 0)
    length = _REPLY * ((study.settings.token + _BEYOND) // _REPLY + 1)
    return tuple(
        study.runner.call(routines.explaining.greedy_reply, _plain_ids(study), length)["ids"].tolist()
    )


def _require_token(number: int, tokens: Ids, what: str) -> None:
    if number >= len(tokens):
        raise LesionError(
            f"The {what} has {counted(len(tokens), 'token')}, counted from 0, so it has no token {number}. Choose an "
            "earlier one."
        )


def _named(study: ExplainStudy) -> Asked:
    settings = study.settings
    pair = _pair(study, _tokens(study), settings.prompt, settings.answer, settings.versus)
    _require_token(settings.token, pair.answer, "answer")
    notes = []
    if pair.shared:
        start = study.tokens.decode(pair.prompt[-pair.shared :])
        notes.append(f"Both answers begin with “{start}”, so that was added to the prompt.")
    if len(pair.answer) > 1:
        labels = ", ".join(f"“{label}”" for label in study.tokens.labels(pair.answer))
        notes.append(
            f"The answer is {len(pair.answer)} tokens ({labels}), and a graph explains one. This is of token "
            f"{settings.token}, counted from 0. For another, end the prompt with the tokens before it."
        )
    return Asked(
        pair.prompt + pair.answer[: settings.token], pair.answer[settings.token], pair.wrong, tuple(notes)
    )


def _rival(study: ExplainStudy, tokens: Tokens, text: str) -> int | None:
    """Return the token that the model's own is contrasted with, after a text."""
    if not (versus := study.settings.versus):
        return None
    if (pair := _pair(study, tokens, text, versus)).prompt != tokens.encode_prompt(text):
        raise LesionError(
            f"“{versus}” does not begin a token of its own at this place, so it cannot be contrasted with the "
            "model's token. Name the answer too, with all that comes before it in the prompt."
        )
    return pair.answer[0]


def _before_the_model(study: ExplainStudy) -> Asked:
    """Return all that is known of the question without a pass, or refuse it."""
    settings, ids = study.settings, _plain_ids(study)
    if settings.answer:
        return _named(study)
    try:
        require_in_model(study.info, ids)
    except LesionError as error:
        raise LesionError(f"This cannot be explained: {error}.") from error
    notes = tuple(filter(None, [ending_space(_tokens(study), settings.prompt)]))
    return Asked(ids, None, None if settings.token else _rival(study, _tokens(study), settings.prompt), notes)


@once
def asked(study: ExplainStudy) -> Asked:
    found, number = _before_the_model(study), study.settings.token
    if study.settings.answer or not number:
        return found
    _require_token(number, reply := _reply(study), "model's reply")
    # The rival continues the reply so far, as it would any plain text.
    rival = _rival(study, study.info.tokens.framed(False), study.tokens.decode(reply[:number]))
    return Asked(found.ids + reply[:number], reply[number], rival)


@once
def template(study: ExplainStudy) -> Ids:
    """Return the positions of BOS and of a chat's template, which are no words of the user's or of the reply."""
    tokens, settings = _tokens(study), study.settings
    whole, spans = tokens.prompt(settings.prompt), []
    if settings.chat:
        message = len(tokens.prompt(_MARK).partition(_MARK)[0])
        for text, after in ((settings.system or "", 0), (settings.prompt, message)):
            if (start := whole.find(text.strip(), after)) >= 0:
                spans.append((start, start + len(text.strip())))
    spans.append((len(whole) - len(tokens.before_answer(settings.prompt)), len(whole)))
    ends = tokens.encode_with_ends(whole)[1][: len(asked(study).ids)]
    return tuple(
        position
        for position, (start, end) in enumerate(zip((0, *ends), ends, strict=False))
        if not any(first < end and min(start, end - 1) < last and first < last for first, last in spans)
    )


def _continued(study: ExplainStudy) -> str:
    """Return the running text that the token continues: the prompt, or in a chat the reply so far."""
    typed, read = study.tokens.decode(_plain_ids(study)), study.tokens.decode(asked(study).ids)
    # A last space may have gone to the answer, and earlier tokens of the answer or the reply may have been added.
    same = shared_length(tuple(map(ord, typed)), tuple(map(ord, read)))
    text = _tokens(study).before_answer(study.settings.prompt)
    return text[: max(0, len(text) - len(typed) + same)] + read[same:]


def build(study: ExplainStudy) -> list[Sample]:
    ids, answer, *_ = asked(study)
    return [Sample(0, {"prompt": Query(ids, () if answer is None else (answer,))}, group=0)]


def sizes(settings: ExplainSettings, heads: float) -> Sizes:
    characters = len(settings.prompt) + len(settings.system or "") + len(settings.prefill)
    return Sizes(1, 1, heads, length=characters / 4 + settings.token + 30 * settings.chat)


def _samples(study: ExplainStudy) -> Tables:
    ids = study.samples[0].ids("prompt")
    for note in (
        *asked(study).notes,
        *([SUGGEST_CHAT] if study.tokens.has_template and not study.settings.chat else []),
    ):
        study.note(note)
    row = {"sample": 0, "prompt": study.tokens.decode(ids), "prompt_tokens": study.tokens.labels(ids)}
    row |= {
        "prompt_ids": list(ids),
        "template": [position in template(study) for position in range(len(ids))],
    }
    return {
        "samples": pd.DataFrame([row | {"continued": _continued(study)}]),
        "dropped": dropped_table(Counter()),
    }


def _reply_table(study: ExplainStudy) -> Tables:
    ids = _reply(study)
    return {"reply": pd.DataFrame({"number": range(len(ids)), "id": ids, "token": study.tokens.labels(ids)})}


SAMPLES = Stage(
    name="samples",
    question="What does the model read?",
    compute=_samples,
    check=_before_the_model,
    tables={
        "samples": Table(
            "The one prompt, with any earlier tokens of the reply",
            c.SAMPLE
            | {"prompt": "Its text", "prompt_tokens": "Its tokens", "prompt_ids": "Their ids"}
            | {"template": "For each, whether it is BOS or belongs to a chat's template"}
            | {"continued": "The text that the token continues: the prompt, or in a chat the reply so far"},
        ),
        "dropped": Table("It is empty, since nothing is dropped", c.DROPPED),
    },
    cost=lambda settings, sizes: 20 * settings.token,
    methods=lambda tables, settings: (
        f"We explained one token, after a prompt of {counted(len(tables['samples']['prompt_ids'][0]), 'token')}."
        + framing(settings)
    ),
)
REPLY = Stage(
    name="reply",
    question="What does the model go on to say?",
    compute=_reply_table,
    tables={
        "reply": Table(
            "The start of the intact model's greedy reply",
            {"number": "The token's place in the reply, from 0", "id": "Its id", "token": "Its text"},
        )
    },
    cost=lambda settings, sizes: 20 * _REPLY,  # one token at a time waits on memory
    finding=lambda tables, settings: (
        f"The model's own reply begins “{''.join(tables['reply']['token']).replace('␣', ' ')}”."
    ),
    methods=lambda tables, settings: "The reply was decoded greedily.",
)
