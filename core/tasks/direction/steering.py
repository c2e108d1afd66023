"""The `steering` stage: the direction added at several strengths, on held-out texts, beside its controls."""

from typing import Any

import numpy as np
import pandas as pd

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import per_token, whole_lines
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, paragraphs, row_of
from lesion.core.stages.set_tests import described_tests
from lesion.core.stages.side_effects import prose_words
from lesion.core.stages.stage import Stage, Table
from lesion.core.stats.claims import amount, p_value
from lesion.core.stats.contrasts import FULL_DRAWS, contrast
from lesion.core.tasks.direction.layers import chosen_direction
from lesion.core.tasks.direction.scores import adding, steering_scores
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.direction.texts import DirectionStudy, in_first, third

STRENGTHS = (-2.0, -1.0, 0.0, 0.5, 1.0, 2.0)
#: The strength that is tested. It is fixed, since the best of several would be picked for its result.
TESTED = 1.0


def _prose(study: DirectionStudy) -> list[Sample]:
    return whole_lines(study.info, study.settings.side_text, study.settings.bos)


def _test(measured: Measurements, scores: np.ndarray) -> pd.DataFrame:
    own, *controls = [n for n, arm in enumerate(measured.arms) if arm.labels["strength"] == TESTED]
    row = contrast(scores[:, own], scores[:, controls], "logprob", better=True)
    steers = row["verdict"] == "more" and row["set_low"] > 0
    return pd.DataFrame([{"control": "shuffled"} | row | {"steers": steers}])


def _compute(study: DirectionStudy) -> Tables:
    direction, samples, prose = chosen_direction(study), third(study, "test"), _prose(study)

    def conditions(with_controls: tuple[float, ...]) -> list[Condition]:
        return [
            Condition(
                adding(direction, x), {"strength": x}, {"shuffled": FULL_DRAWS} if x in with_controls else {}
            )
            for x in STRENGTHS
        ]

    measured = study.measure("Steering held-out texts", samples, conditions(STRENGTHS))
    spared = study.measure("Steering unrelated text", prose, conditions((TESTED,)))
    scores, first = steering_scores(measured), in_first(samples)
    sides = {
        name: measured.levels(per_token(measured, chosen), "logprob", name)[name]
        for name, chosen in (("first", first), ("second", ~first))
    }
    draws = pd.DataFrame(arm.labels | {"draw": arm.draw} for arm in measured.arms)
    return {
        "steering": measured.summary(
            **measured.levels(scores, "logprob", "score", ""), **sides, n=len(samples)
        ),
        "steering_draws": draws.assign(score=scores.mean(axis=0)),
        "steering_tests": _test(measured, scores),
        "steering_cost": spared.summary(
            **spared.levels(-per_token(spared), "logprob", "loss", ""), n=len(prose)
        ),
    }


def _moved(row: Any, value: str, sign: int = 1) -> str:
    low, high = sorted([sign * row["low"], sign * row["high"]])
    return amount(sign * row[value], low, high, "logprob")


def _finding(tables: Tables, settings: DirectionSettings) -> str:
    test, (first, second) = tables["steering_tests"].iloc[0], settings.labels
    own, cost = (
        row_of(tables[name], choice="top", strength=TESTED) for name in ("steering", "steering_cost")
    )
    beaten = test["draws"] + 1 - round(test["p"] * (test["draws"] + 1))
    controls = f"{'all' if beaten == test['draws'] else f'{beaten} of'} {test['draws']} control directions"
    lowest = f", the lowest that {test['draws']} can give" if beaten == test["draws"] else ""
    verdict = "steers the model" if test["steers"] else "is not shown to steer the model"
    narrow_lead = beaten == test["draws"] and not test["steers"]
    wide = " Its lead is within the noise of so few texts: add more." if narrow_lead else ""
    sides = (amount(own[side], np.nan, np.nan, "logprob") for side in ("first", "second"))
    return paragraphs(
        f"Adding d:{settings.name} {verdict} towards “{first}”. At strength {TESTED:g} it moves the steering score "
        f"further than {controls} (p = {p_value(test['p'])}{lowest}).{wide}",
        f"On {counted(test['n'], 'held-out text')} that score is {_moved(own, 'score')}. A token's log-probability is "
        f"{next(sides)} in “{first}”, and {next(sides)} in “{second}”.",
        f"On {prose_words(settings)}, the same push leaves a token's log-probability {_moved(cost, 'loss', -1)}. Any "
        "push that is strong enough breaks the model.",
    )


def _methods(tables: Tables, settings: DirectionSettings) -> str:
    return (
        f"The direction was added at every position but the first, with strengths from {STRENGTHS[0]:g} to "
        f"{STRENGTHS[-1]:g}, where 1 is the gap between the sets. The steering score is a token's mean "
        f"log-probability in the first set's test texts, less that in the second's. At strength {TESTED:g} its "
        f"change was ranked among those of {FULL_DRAWS} directions that were found at the same layer with the "
        "labels shuffled, and scaled to the same length. Its intervals are 95% t intervals over texts."
    )


_ARM = {
    "choice": "The direction (`top`), or its label-`shuffled` controls",
    "strength": "1 is the gap between the sets",
}
_SCORE = "The change of the steering score from the intact model, in nats a token"
_TESTS = dict(described_tests("steering", "")["steering_tests"].columns)
del _TESTS["intact"]
STEERING = Stage(
    name="steering",
    question="Does adding it steer the model?",
    compute=_compute,
    check=_prose,
    tables={
        "steering": Table(
            "The test texts at each strength",
            _ARM
            | c.bounded("score", _SCORE, "")
            | {
                "first": "The change of a token's mean log-probability in the first set",
                "second": "And in the second",
            }
            | c.N,
        ),
        "steering_draws": Table("Each direction by itself", _ARM | c.DRAW | {"score": _SCORE}),
        "steering_tests": Table(
            "The steering score at strength 1, tested against the controls",
            _TESTS | {"steers": "Whether the verdict is `more`, and the score itself rises"},
        ),
        "steering_cost": Table(
            "The same push on unrelated text",
            _ARM | c.bounded("loss", "A token's log-probability lost, in nats", "") | c.N,
        ),
    },
    cost=lambda settings, sizes: 50 * sizes.identify * sizes.length + 6000,
    finding=_finding,
    methods=_methods,
)
