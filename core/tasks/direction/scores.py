"""The steering score: how much likelier a change makes the first set's tokens than the second's."""

from collections.abc import Sequence

import numpy as np

from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.samples import Sample
from lesion.core.model.changes import Change
from lesion.core.model.directions import Direction
from lesion.core.tasks.direction.texts import in_first


def adding(direction: Direction, strength: float) -> Change:
    return Change(
        frozenset([direction.unit]), strengths=((direction.name, strength),), directions=(direction,)
    )


def lengths_of(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([len(sample.inputs["prompt"].answer) for sample in samples])


def per_token(measured: Measurements, chosen: np.ndarray | None = None) -> np.ndarray:
    """Return texts × arms, whose mean is the change of a token's mean log-probability in the chosen texts.

    Each text's value is that mean plus the text's own pull on it, so the usual intervals over texts hold.
    """
    lengths = lengths_of(measured.samples) * (True if chosen is None else chosen)
    gains = (measured.scores["logprob"].astype(float) - measured.intact["logprob"][:, None]) * (lengths > 0)[
        :, None
    ]
    mean = gains.sum(axis=0) / lengths.sum()
    return np.asarray(mean + (gains - np.outer(lengths, mean)) / lengths.mean())


def steering_scores(measured: Measurements) -> np.ndarray:
    """Return texts × arms, whose mean is each arm's change of the steering score."""
    first = in_first(measured.samples)
    return np.asarray(per_token(measured, first) - per_token(measured, ~first))
