"""The user's own pairs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, repeat
from typing import Any

import numpy as np

from lesion.core.data.chats import BARE, whole_text
from lesion.core.data.holdout import split_pairs
from lesion.core.data.pairs import Tokenised, tokenise_pairs
from lesion.core.data.positions import named_positions
from lesion.core.data.reading.cells import Cell, as_cell, members, shown
from lesion.core.data.reading.layouts import PAIRS
from lesion.core.errors import LesionError, listed
from lesion.core.experiments.samples import Sample
from lesion.core.methods.metrics import OWN, metric_of
from lesion.core.model.answers import Pair
from lesion.core.model.units import parse_receivers
from lesion.core.seeds import digest
from lesion.core.stages.pairs.ranking import both_sides
from lesion.core.stages.stage import Sizes
from lesion.core.stages.study import Study, once
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.pairs.settings import PairSettings

OwnPairsStudy = Study[PairSettings]


def sizes(settings: PairSettings, heads: float) -> Sizes:
    count, characters = len(settings.rows), sum(len(row[0]) for row in settings.rows)
    return Sizes(count, count // 2 if settings.hold_out else count, heads, 2 + characters / count / 4)


@once
def tokenised(study: OwnPairsStudy) -> list[Tokenised]:
    settings, metric = study.settings, metric_of(study.settings.metric)
    rows = tokenise_pairs(
        study.info, settings.rows, settings.lines, settings.add_spaces, study.tokens, settings.chats
    )
    if metric.needs != "nothing" and (bare := [row.line for row in rows if not row.pair.answer]):
        problems = [f"row {line}, column answer: it is empty or missing" for line in bare]
        raise LesionError(listed(f"The metric {metric.name} needs an answer. Add them, or use kl.", problems))
    if metric.needs == "wrong answer" and (bare := [row.line for row in rows if row.pair.wrong is None]):
        problems = [f"row {line}, column wrong_answer: it is empty or missing" for line in bare]
        sentence = f"The metric {metric.name} needs a wrong answer. Add them, or use the metric logprob."
        raise LesionError(listed(sentence, problems))
    if settings.receiver:
        study.shape.require(receiver.unit for receiver in parse_receivers(settings.receiver))
    return rows


def fingerprint(study: OwnPairsStudy) -> str:
    """Return a digest of the rows' tokens. Bad rows are refused here, before the weights are loaded."""
    return digest([row.pair for row in tokenised(study)])


def _scored(study: OwnPairsStudy, pairs: Sequence[Pair]) -> Arrays:
    return study.answers("Scoring prompts", [pair.query for pair in pairs], 64)


@once
def _pairs(study: OwnPairsStudy) -> list[Pair]:
    """Return the rows as pairs. A row with no answer takes the intact model's next token as its answer."""
    pairs = [row.pair for row in tokenised(study)]
    if bare := [n for n, pair in enumerate(pairs) if not pair.answer]:
        likeliest = _scored(study, [replace(pairs[n], answer=(0,)) for n in bare])["top"][:, 0]
        for n, token in zip(bare, likeliest.tolist(), strict=True):
            pairs[n] = replace(pairs[n], answer=(token,))
    return pairs


@once
def prompt_scores(study: OwnPairsStudy) -> Arrays:
    return _scored(study, _pairs(study))


@once
def all_samples(study: OwnPairsStudy) -> list[Sample]:
    """Return a sample for each row, whether or not the model answers it."""
    settings, made = study.settings, []
    for n, (pair, row) in enumerate(zip(_pairs(study), settings.rows, strict=True)):
        cells = dict(zip(PAIRS.columns, row, strict=True))
        if settings.metric.startswith(OWN):
            pair = replace(pair, cells=(*cells.items(), *(settings.extras[n] if settings.extras else ())))
        facts: dict[str, Any] = {name: _shown(study, cell) for name, cell in cells.items()}
        facts |= {"row": settings.lines[n]} | {
            name: prompt_scores(study)[name][n] for name in ("correct", "logprob")
        }
        spans = settings.spans[n] if settings.spans else ()
        chat = settings.chats[n] if settings.chats else None
        positions = named_positions(
            study.tokens, pair, (facts["prompt"], facts["counterfactual"]), spans, chat
        )
        made.append(Sample.of_pair(n, pair, digest(pair.prompt), positions, facts))
    return made


def _shown(study: OwnPairsStudy, cell: Cell) -> str:
    """Token ids are shown as their texts, so that the table reads back as the same answers."""
    return shown(as_cell([study.tokens.text(m) if isinstance(m, int) else m for m in members(cell)]))


@once
def side_scores(study: OwnPairsStudy) -> tuple[np.ndarray, np.ndarray]:
    """Whether the answer is given, and its score, each as all rows × (the prompt, the counterfactual)."""
    queries = [pair.other for pair in _pairs(study)]
    others = study.answers("Scoring counterfactuals", queries, 64)
    correct, logprob = (
        np.stack([prompt_scores(study)[name], others[name]], 1) for name in ("correct", "logprob")
    )
    by_difference = metric_of(study.settings.metric).needs == "wrong answer"
    return correct, both_sides(study, _pairs(study))["logit-diff"] if by_difference else logprob


def _split(settings: PairSettings) -> tuple[str, ...]:
    """Return each row's part. A row that would choose units with a held-out prompt is left out, and gets ""."""
    texts = [
        (whole_text(row[0], own), whole_text(row[1], other))
        for row, (own, other) in zip(settings.rows, settings.chats or repeat((BARE, BARE)), strict=False)
    ]
    held_out = settings.held_out or split_pairs(texts, settings.seed)
    tested = {prompt for (prompt, _), out in zip(texts, held_out, strict=True) if out}
    return tuple(
        "evaluate" if out else "" if tested.intersection(pair) else "identify"
        for pair, out in zip(texts, held_out, strict=True)
    )


def parts(settings: PairSettings) -> tuple[str, ...]:
    """Return each row's part: `identify`, `evaluate`, or "" if it is left out. A rerun keeps its run's parts."""
    if not settings.hold_out:
        return ()
    if len(settings.parts) not in (0, len(settings.rows)):
        raise LesionError("The run's record does not have one part for each row. Restore its run.json.")
    found = settings.parts or _split(settings)
    return found if "identify" in found else ("identify",) * len(found)


@once
def _halves(study: OwnPairsStudy) -> list[Sample]:
    """Return the samples that have a part, each with that part as its role."""
    settings, samples = study.settings, all_samples(study)
    if not settings.hold_out:
        return samples
    used = [sample.facts["correct"] or not settings.only_correct for sample in samples]
    # The tables of an earlier run give no part to the rows that it answered wrongly.
    roles = [
        part if is_used else part or usual
        for part, usual, is_used in zip(parts(settings), _split(settings), used, strict=True)
    ]
    if "identify" not in compress(roles, used):
        return samples
    return [
        replace(sample, role="evaluate") if role == "evaluate" else sample
        for sample, role in zip(samples, roles, strict=True)
        if role
    ]


def dropped_rows(study: OwnPairsStudy) -> Counter[str]:
    return Counter(
        {
            "answered wrongly": len(_halves(study)) - len(study.samples),
            "would have chosen units on a held-out prompt": len(tokenised(study)) - len(_halves(study)),
        }
    )


@once
def build(study: OwnPairsStudy) -> list[Sample]:
    answered = [s for s in _halves(study) if s.facts["correct"] or not study.settings.only_correct]
    if not answered:
        raise LesionError(
            f"{study.info.identity.name} answers none of the {len(tokenised(study))} prompts. Keep the wrong ones "
            "too, or try a stronger model."
        )
    return [replace(sample, number=number) for number, sample in enumerate(answered)]


def unscreened(study: OwnPairsStudy) -> list[Sample]:
    """The held-out half, with those of its rows that were dropped for being answered wrongly."""
    return [sample for sample in _halves(study) if sample.role == "evaluate"]
