"""The `removal` stage: the part along the direction set to the second set's mean, or to zero, on held-out texts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import per_token
from lesion.core.methods import routines
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.directions import zero_in_words
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, interval, paragraphs, row_of, signed
from lesion.core.stages.side_effects import prose_words
from lesion.core.stages.stage import Stage, Table
from lesion.core.stats.contrasts import level
from lesion.core.tasks.direction import replies, scores, wording
from lesion.core.tasks.direction.layers import chosen_direction
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.direction.texts import DirectionStudy, as_read, at_most, in_first, third

WAYS = {"mean": "Set to the second set's mean", "zero": "Zeroed"}


def _final_states(study: DirectionStudy, samples: Sequence[Sample], changes: Sequence[Change]) -> np.ndarray:
    rows, routine = [as_read(study, sample) for sample in samples], routines.states.final_states
    return stacked(study.map_shards("Reading the last states", 32, routine, rows, changes))["states"]


def _places(study: DirectionStudy, samples: Sequence[Sample], changes: Sequence[Change]) -> np.ndarray:
    """Return where each text's last state lies, intact and under each change.

    The finding texts give the scale: their second set's mean is 0, and their first set's is 1.
    """
    finding = at_most(study, third(study, "find"), scores.MOST_TESTED, "The sets' last states were found")
    states, first = _final_states(study, finding, [INTACT])[:, 0].astype(float), in_first(finding)
    origin = states[~first].mean(axis=0)
    gap = states[first].mean(axis=0) - origin
    return np.asarray((_final_states(study, samples, [INTACT, *changes]) - origin) @ gap / (gap @ gap))


def _moves(study: DirectionStudy, samples: Sequence[Sample], changes: Sequence[Change]) -> pd.DataFrame:
    places, first = _places(study, samples, changes), in_first(samples)
    groups = scores.groups_of([sample for sample in samples if sample.facts["first"]])
    moves = [level(after - places[first, 0], "logprob", groups) for after in places[first, 1:].T]
    return pd.DataFrame(moves, columns=["move", "move_low", "move_high"]).assign(
        first_place=places[first, 0].mean(), second_place=places[~first, 0].mean()
    )


def _compute(study: DirectionStudy) -> Tables:
    direction, samples = chosen_direction(study), scores.scored_texts(study)
    changes = {"mean": scores.adding(direction, "mean"), "zero": scores.adding(direction, None)}
    conditions = [Condition(change, {"to": name}) for name, change in changes.items()]
    measured = study.measure("Removing it from held-out texts", samples, conditions)
    spared = study.measure("Removing it from unrelated text", scores.prose(study), conditions)
    table = measured.summary(
        **scores.score_columns(measured),
        **spared.levels(-per_token(spared), "logprob", "loss"),
        n=len(samples),
    )
    table = table.drop(columns="choice").join(_moves(study, samples, list(changes.values())))
    shown = {"Intact": INTACT} | {WAYS[name]: change for name, change in changes.items()}
    return {
        "removal": table.assign(removes=(table["high"] < 0) & (table["move_high"] < 0)),
        "removal_replies": replies.replies_table(study, samples, True, 2, shown),
    }


def _finding(tables: Tables, settings: DirectionSettings) -> str:
    mean, zero = (row_of(tables["removal"], to=name) for name in WAYS)
    first, second = (f"“{label}”" for label in settings.labels)
    moves = "moves" if mean["removes"] else "is not shown to move"
    start, end = (signed(mean[name]) for name in ("first_place", "second_place"))
    after, zeroed = (signed(row["first_place"] + row["move"]) for row in (mean, zero))
    return paragraphs(
        f"Setting d:{settings.name} to the mean of {second} {moves} held-out {first} texts towards {second}. "
        f"{prose_words(settings).capitalize()} then becomes {wording.likelier(-mean['loss'])}, and with the direction "
        f"zeroed {wording.likelier(-zero['loss'], '')}.",
        f"At the model's last layer, on a scale from {second} (0) to {first} (1), held-out {first} texts go from "
        f"{start} to {after}, a move of {interval(mean, 'move', '.2f', 'move_')}. "
        f"Held-out {second} texts lie at {end}.",
        f"With the direction at that mean, {wording.what_moved(mean, tables, settings)}",
        f"Zero is seldom neutral. Here it lies {zero_in_words(tables['direction']['second_mean'][0], first, second)}. "
        f"Zeroing the direction in every layer takes the {first} texts to {zeroed}.",
        f"With the direction zeroed, {wording.what_moved(zero, tables, settings)}",
        f"This was measured on {counted(mean['n'], 'held-out text')}, with no controls. {wording.own_replies(tables)}",
    )


def _methods(tables: Tables, settings: DirectionSettings) -> str:
    return (
        "The direction was removed in two ways. The stream's part along it was set to its mean on the second set's "
        "finding texts, at the direction's layer and at every position but the first; or it was projected out of the "
        "embeddings and of every sublayer's output. Each was judged on the test texts by the steering score, and by "
        "how far the first set's last hidden states moved along the difference between the sets' finding texts there."
    )


REMOVAL = Stage(
    name="removal",
    question="Does removing it take the difference away?",
    compute=_compute,
    check=scores.prose,
    tables={
        "removal": Table(
            "The test texts with the direction removed",
            {"to": "Whether the part along it was set to the second set's `mean`, or to `zero`"}
            | c.bounded("score", wording.SCORE, "")
            | wording.SIDES
            | c.bounded("loss", "A token's log-probability lost on unrelated text, in nats", "loss_")
            | c.N
            | c.bounded(
                "move", "How far the first set's last states move. −1 is the whole gap to the second", "move_"
            )
            | {
                "first_place": "Where they lie in the intact model, from the second set (0) to the first (1)",
                "second_place": "Where the second set's test texts lie",
                "removes": "Whether the intervals of both the score and the move are below 0",
            },
        ),
        "removal_replies": replies.described("A few replies without it, to held-out texts of the first set"),
    },
    cost=lambda settings, sizes: 7 * min(sizes.identify, 2 * scores.MOST_TESTED) * sizes.length + 1500,
    finding=_finding,
    cases=lambda tables, settings: replies.as_lines(tables["removal_replies"]),
    methods=_methods,
)
