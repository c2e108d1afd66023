"""The steering score: how much likelier a change makes the first set's tokens than the second's."""

import numpy as np

from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.spared_text import per_token
from lesion.core.model.changes import Change
from lesion.core.model.directions import Direction, Steering
from lesion.core.tasks.direction.texts import in_first


def adding(direction: Direction, strength: float) -> Change:
    return Change(directions=(Steering.of(direction, strength),))


def steering_scores(measured: Measurements) -> np.ndarray:
    """Return texts × arms, whose mean is each arm's change of the steering score."""
    first = in_first(measured.samples)
    return np.asarray(per_token(measured, first) - per_token(measured, ~first))
