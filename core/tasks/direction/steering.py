"""The `steering` stage: the direction added at several strengths, on held-out texts, beside its controls."""

import math
from collections.abc import Sequence

import pandas as pd

from lesion.core.errors import listed_in_words
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.spared_text import per_token
from lesion.core.model.changes import INTACT, Change
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, paragraphs, row_of
from lesion.core.stages.set_tests import described_tests
from lesion.core.stages.side_effects import prose_words
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stats.claims import p_value
from lesion.core.stats.contrasts import FULL_DRAWS, contrast
from lesion.core.tasks.direction import replies, scores, wording
from lesion.core.tasks.direction.layers import at_own_lengths
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.direction.texts import DirectionStudy

STRENGTHS = (-2.0, -1.0, 0.0, 0.5, 1.0, 2.0)
#: The strengths that are tested. They are fixed, since the best of several would be picked for its result.
TESTED = (-1.0, 1.0)


def _at_strength_one(study: DirectionStudy) -> Change:
    if study.settings.tested:
        return study.settings.set_change.with_directions(study.direction)
    return scores.adding(at_own_lengths(study), 1.0)


def _test(measured: Measurements) -> pd.DataFrame:
    moved = scores.per_strength(measured)
    row = contrast(moved[:, 0], moved[:, 1:], "logprob", scores.groups_of(measured.samples), better=True)
    steers = row["verdict"] == "more" and row["set_low"] > 0
    return pd.DataFrame([{"control": "shuffled"} | row | {"steers": steers}])


def _compute(study: DirectionStudy) -> Tables:
    change, samples, prose = _at_strength_one(study), scores.scored_texts(study), scores.prose(study)

    def conditions(with_controls: Sequence[float]) -> list[Condition]:
        return [
            Condition(
                scores.times(change, x),
                {"strength": x},
                {"shuffled": FULL_DRAWS} if x in with_controls else {},
            )
            for x in STRENGTHS
        ]

    measured = study.measure("Steering held-out texts", samples, conditions(TESTED))
    spared = study.measure("Steering unrelated text", prose, conditions(()))
    draws = pd.DataFrame(arm.labels | {"draw": arm.draw} for arm in measured.arms)
    shown = {"Intact": INTACT} | {
        _strength(x, study.settings).capitalize(): scores.times(change, x) for x in (0.5, 1, 2)
    }
    return {
        "steering": measured.summary(**scores.score_columns(measured), n=len(samples)),
        "steering_draws": draws.assign(score=scores.steering_scores(measured).mean(axis=0)),
        "steering_tests": _test(measured),
        "steering_cost": spared.summary(
            **spared.levels(-per_token(spared), "logprob", "loss", ""), n=len(prose)
        ),
        "steering_replies": replies.replies_table(study, samples, False, 3, shown),
        **replies.own_replies_table(samples),
    }


def _strength(factor: float, settings: DirectionSettings) -> str:
    """Return a strength of the tables as the user knows it. The tables count in the strengths that were given."""
    given = [one.strength or 0.0 for one in settings.set_change.directions] or [1.0]
    numbers = listed_in_words([f"{factor * strength:g}".replace("-", "−") for strength in given])
    return f"strength{'s' if len(given) > 1 else ''} {numbers}"


def _is_earlier(tables: Tables) -> bool:
    """An earlier release tested at strength 1 alone, against controls of the same length, and wrote no replies."""
    return "steering_replies" not in tables


def _why_not(tables: Tables, beaten: int) -> str:
    """Return what to do about a direction that did not pass, if anything is known."""
    test, finding = tables["steering_tests"].iloc[0], tables["samples"].query("third == 'find'")["first"]
    if len(finding) and math.comb(len(finding), int(finding.sum())) <= FULL_DRAWS:
        return "With so few texts no direction could pass. Give each set 9 or more."
    if test["set_high"] < 0 and round(test["p"], 6) == 1:
        return "It does more than every control in the other direction, so try the opposite strength."
    return "Its lead is within the noise of so few texts. Add more." if beaten == test["draws"] else ""


def _answer(tables: Tables, settings: DirectionSettings) -> str:
    test, (first, second) = tables["steering_tests"].iloc[0], wording.scored(tables, settings)
    draws, moved = test["draws"], test["set_mean"]
    beaten = draws + 1 - round(test["p"] * (draws + 1))
    named = listed_in_words(list(map(str, settings.set_change.directions))) or f"d:{settings.name}"
    verdict = "steers the model" if test["steers"] else "is not shown to steer the model"
    how = "At strength 1 it" if _is_earlier(tables) else f"On average, a push of {_strength(1, settings)}"
    favoured = f"{first} over {second}" if moved >= 0 else f"{second} over {first}"
    return (
        f"Adding {named} {verdict} towards “{settings.labels[0]}”. {how} favours {favoured} by "
        f"{wording.size(test, 'set_mean', 'set_')} nats a token. It beats "
        f"{'all' if beaten == draws else f'{beaten} of'} {draws} control directions (p = {p_value(test['p'])}). "
        f"{'' if test['steers'] else _why_not(tables, beaten)}"
    )


def _finding(tables: Tables, settings: DirectionSettings) -> str:
    test, cost = tables["steering_tests"].iloc[0], row_of(tables["steering_cost"], choice="top", strength=1)
    rows = {x: row_of(tables["steering"], choice="top", strength=x) for x in (1, -1)}
    moves = [f"At {_strength(x, settings)}, {wording.what_moved(rows[x], tables, settings)}" for x in rows]
    takes = "strength 1 alone" if _is_earlier(tables) else "half the distance between those two"
    return paragraphs(
        _answer(tables, settings),
        *moves,
        f"The test is of {takes}, on {counted(test['n'], 'held-out text')}. With {test['draws']} controls, no p can be "
        f"below {p_value(1 / (test['draws'] + 1))}. {wording.own_replies(tables)}",
        f"At {_strength(1, settings)}, {prose_words(settings)} becomes "
        f"{wording.likelier(-cost['loss'], amount=wording.size(cost, 'loss'))}. Any push that is strong "
        "enough breaks the model.",
    )


def _methods(tables: Tables, settings: DirectionSettings) -> str:
    curve = f"{STRENGTHS[0]:g} to {STRENGTHS[-1]:g}"
    added = (
        f"The direction was added at every position but the first, with strengths from {curve}, where 1 is the gap "
        "between the sets."
    )
    tested = "Half the difference of that score at strength 1 and at -1"
    controls = "directions that were found at the same layer with the labels shuffled, each at its own length"
    if settings.tested:
        added = f"The change {settings.tested} was made, with its strengths multiplied by {curve}."
        tested = "Half the difference of that score at 1 and at -1 times those strengths"
        controls = (
            "control directions of the same length. Those of a vector from a file had the signs of its coordinates "
            "drawn at random, and those of a direction from texts were found with the labels shuffled"
        )
    elif _is_earlier(tables):
        tested, controls = (
            "Its change at strength 1",
            controls.replace("each at its own", "and scaled to the same"),
        )
    parts = (
        added,
        "The steering score is a token's mean log-probability in the first set's test texts, less that in the "
        "second's.",
        wording.own_replies(tables),
        f"{tested} was ranked among those of {FULL_DRAWS} {controls}. Its intervals are 95% t intervals over texts.",
    )
    return " ".join(filter(None, parts))


def _cost(settings: DirectionSettings, sizes: Sizes) -> float:
    """A changed pass resumes, on average, a little under halfway up."""
    texts = min(sizes.samples if settings.tested else sizes.identify, 2 * scores.MOST_TESTED)
    length = sizes.length + (replies.LENGTH if settings.chat and not settings.before else 0)
    return 0.65 * (2 * FULL_DRAWS + len(STRENGTHS)) * texts * length + 2500


_ARM = {
    "choice": "The direction (`top`), or its controls (`shuffled`)",
    "strength": "1 is the gap between the sets. For a direction that was given, 1 is the strength that was given",
}
_TESTS = dict(described_tests("steering", "")["steering_tests"].columns)
del _TESTS["intact"]
STEERING = Stage(
    name="steering",
    question="Does adding it steer the model?",
    compute=_compute,
    check=scores.prose,
    tables={
        "steering": Table(
            "The test texts at each strength",
            _ARM | c.bounded("score", wording.SCORE, "") | wording.SIDES | c.N,
        ),
        "steering_draws": Table("Each direction by itself", _ARM | c.DRAW | {"score": wording.SCORE}),
        "steering_tests": Table(
            "Half the difference of the steering score at strength 1 and at −1, tested against the controls",
            _TESTS | {"steers": "Whether the verdict is `more`, and the direction's own interval is above 0"},
        ),
        "steering_cost": Table(
            "The same push on unrelated text",
            _ARM | c.bounded("loss", "A token's log-probability lost, in nats", "") | c.N,
        ),
        "steering_replies": replies.described("A few steered replies, to held-out texts of the second set"),
        "own_replies": Table(
            "In a chat, the replies that were scored for messages that came with none",
            c.SAMPLE | {"prompt": "The message", "reply": "The intact model's greedy reply"},
        ),
    },
    cost=_cost,
    finding=_finding,
    cases=lambda tables, settings: replies.as_lines(tables.get("steering_replies")),
    methods=_methods,
    changes=(
        "An earlier Lesion tested this direction against controls that were scaled up to its length, which can miss a "
        "direction that does steer. In a chat it scored the user's messages, and no reply. Run it again.",
    ),
)
