"""The prose that a set should spare. Units are ranked on one part, and their damage is measured on another."""

import numpy as np

from lesion.core.data.papers.words import packaged_lines
from lesion.core.errors import LesionError
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import per_token, whole_lines
from lesion.core.model.changes import Change
from lesion.core.stats.contrasts import Estimate, level
from lesion.core.tasks.replies.writing import ReplyStudy


def _lines(study: ReplyStudy, text: str) -> list[Sample]:
    return whole_lines(study.info, text, study.settings.bos)


def ranking_prose(study: ReplyStudy) -> list[Sample]:
    """Return every other line of the user's own text, and some packaged sentences."""
    # As many characters as the model reads tokens: a longer line of the packaged text could be refused.
    packaged = [line[: study.shape.context - 1] for line in packaged_lines("examples/english.txt")]
    own = _lines(study, study.settings.side_text)[1::2] if study.settings.side_text else []
    return _lines(study, "\n".join(packaged)) + own


def measured_prose(study: ReplyStudy) -> list[Sample]:
    """Return the other lines of the user's own text, or else the unrelated sentences."""
    lines = _lines(study, study.settings.side_text)
    if not study.settings.side_text:
        return lines
    if len(lines) < 4:
        raise LesionError(
            "The text that should be spared needs at least 4 lines: half of them help to rank the units, and the "
            "damage is measured on the others."
        )
    return lines[::2]


def loss(study: ReplyStudy, change: Change) -> Estimate:
    """Return how much of its log-probability a token of the measured prose loses."""
    measured = study.measure("Measuring the damage to other text", measured_prose(study), [Condition(change)])
    return level(np.negative(per_token(measured)), "logprob")
