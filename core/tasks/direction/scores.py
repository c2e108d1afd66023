"""The steering score: how much likelier a change makes the first set's tokens than the second's."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import per_token, whole_lines
from lesion.core.model.changes import Change
from lesion.core.model.directions import Direction, Steering, Strength
from lesion.core.stages.study import once
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.direction.replies import with_own_replies
from lesion.core.tasks.direction.texts import DirectionStudy, at_most, in_first, third

#: The most texts of each set that are scored. Each is run under more than forty changes.
MOST_TESTED = 100


def adding(direction: Direction, strength: Strength | None) -> Change:
    """Return the change that adds a direction, or sets it to its mean, or with `None` zeroes it."""
    return Change(directions=(Steering.of(direction, strength),))


def times(change: Change, factor: float) -> Change:
    """Return a change with every strength multiplied."""
    return change.steering(replace(one, strength=factor * (one.strength or 0)) for one in change.directions)


@once
def _with_replies(study: DirectionStudy) -> dict[int, Sample]:
    return {sample.number: sample for sample in with_own_replies(study, _held_out(study))}


def _held_out(study: DirectionStudy) -> list[Sample]:
    return at_most(study, third(study, "test"), MOST_TESTED, "This was measured")


def scored_texts(study: DirectionStudy) -> list[Sample]:
    """Return the held-out texts as they are scored."""
    return [_with_replies(study)[sample.number] for sample in _held_out(study)]


def prose(study: DirectionStudy) -> list[Sample]:
    return whole_lines(study.info, study.settings.side_text, study.settings.bos)


def groups_of(samples: Sequence[Sample]) -> list[Hashable]:
    return [sample.group for sample in samples]


def steering_scores(measured: Measurements) -> np.ndarray:
    """Return texts × arms, whose mean is each arm's change of the steering score."""
    first = in_first(measured.samples)
    return np.asarray(per_token(measured, first) - per_token(measured, ~first))


def score_columns(measured: Measurements) -> Arrays:
    """Return columns for a summary: the change of the steering score, and of each set's log-probability."""
    first = in_first(measured.samples)
    sides = {
        name: measured.levels(per_token(measured, chosen), "logprob", name)[name]
        for name, chosen in (("first", first), ("second", ~first))
    }
    return measured.levels(steering_scores(measured), "logprob", "score", "") | sides


def per_strength(measured: Measurements) -> np.ndarray:
    """Return half the difference of the steering score at strength 1 and at −1, as texts × the arms of each.

    A push that only breaks the model does the same both ways, and so has none of this.
    """
    strengths = np.array([arm.labels["strength"] for arm in measured.arms])
    scores = steering_scores(measured)
    return np.asarray(scores[:, strengths == 1] - scores[:, strengths == -1]) / 2
