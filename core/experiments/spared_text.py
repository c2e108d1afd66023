"""The text on which a change's side effects are measured: unrelated prose, and the user's related prompts."""

from collections.abc import Sequence

import numpy as np

from lesion.core.data.pairs import tokenise_pairs
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.data.reading import side_texts
from lesion.core.errors import LesionError
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.samples import Sample, of_queries
from lesion.core.model.answers import BETWEEN, FIRST, Query
from lesion.core.model.info import ModelInfo
from lesion.core.model.positions import Where
from lesion.core.model.tokens import Ids, Tokens


def _lines(info: ModelInfo, side_text: str, bos: bool | None, most: int | None = None) -> list[Ids]:
    tokens = info.tokens.framed(bos=bos)
    lines = [tokens.encode(line) for line in side_texts.lines(side_text) or unrelated_sentences()[:most]]
    if side_text:
        info.require_length(max(map(len, lines)))
    if not (lines := [ids[: info.shape.context] for ids in lines if len(ids) > 1]):
        raise LesionError("The text that should be spared has no line of two tokens. Give whole sentences.")
    return lines


def _prose_query(ids: Ids, start: int, end: int, where: Where = "all") -> Query:
    """Prose has no last position of its own, so every token but the first takes the mean of those between."""
    rows = (FIRST, *[BETWEEN] * (end - 2)) if where == "all" else ()
    return Query(ids[:start], ids[start:end], mean_rows=rows)


def whole_lines(info: ModelInfo, side_text: str = "", bos: bool | None = None) -> list[Sample]:
    """Return a sample for each line of the prose, with every token but its first as the answer."""
    return of_queries([_prose_query(ids, 1, len(ids)) for ids in _lines(info, side_text, bos)])


def last_tokens(
    info: ModelInfo, side_text: str, bos: bool | None, where: Where, lines: int, tokens: int
) -> list[Sample]:
    """Return a sample for each of the last `tokens` of each line. Those of one line are a group.

    Each token is then the last of its own prompt, as a change at the last position needs. Of the packaged prose, only
    so many `lines` are used.
    """
    ends = [
        (number, ids, end)
        for number, ids in enumerate(_lines(info, side_text, bos, lines))
        for end in range(max(1, len(ids) - tokens), len(ids))
    ]
    return of_queries(
        [_prose_query(ids, end, end + 1, where) for _, ids, end in ends], [number for number, *_ in ends]
    )


def related_prompts(
    info: ModelInfo, tokens: Tokens, related: str
) -> tuple[list[tuple[str, str]], list[Sample]]:
    """Return each related prompt with its answer, as texts and as a sample."""
    texts = side_texts.related(related)
    rows = [(prompt, prompt, answer, "") for prompt, answer in texts]
    try:
        made = tokenise_pairs(info, rows, range(1, len(rows) + 1), True, tokens)
    except LesionError as error:
        raise LesionError(f"Among the related prompts: {error}") from error
    return texts, of_queries([row.pair.query for row in made])


def lengths_of(samples: Sequence[Sample]) -> np.ndarray:
    """Return how many tokens each sample's answer has."""
    return np.array([len(sample.inputs["prompt"].answer) for sample in samples])


def per_token(measured: Measurements, chosen: np.ndarray | None = None) -> np.ndarray:
    """Return texts × arms, whose mean is the change of a token's mean log-probability in the chosen texts.

    That mean is a ratio of two sums over texts. The ratio is linearised, so that each text has one value and an
    interval over texts applies.
    """
    lengths = lengths_of(measured.samples) * (True if chosen is None else chosen)
    gains = measured.scores["logprob"].astype(float) - measured.intact["logprob"][:, None]
    gains *= (lengths > 0)[:, None]
    mean = gains.sum(axis=0) / lengths.sum()
    return np.asarray(mean + (gains - np.outer(lengths, mean)) / lengths.mean())
