"""The `growth` stage: rank the units by effect over cost, and grow a set until it removes the habit."""

from collections.abc import Sequence
from itertools import chain, count, takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lesion.core.errors import Unavailable, keyword
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.methods.effects import unit_columns
from lesion.core.methods.habit_matching import Marked
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.units import Kind
from lesion.core.runs.run import Run, Tables
from lesion.core.runs.shards import summed
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, paragraphs
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.study import once
from lesion.core.tasks.replies import prose
from lesion.core.tasks.replies.prompts import intact, reply_cost, require_common, third
from lesion.core.tasks.replies.settings import FEWEST_MATCHES, ReplySettings
from lesion.core.tasks.replies.writing import Judged, ReplyStudy, faults, rate_columns, until_habit

#: A set is enough if it leaves this share of the habit. That is half of what the test allows, as a margin.
_LEFT = 0.1
#: The replies are marked again once a set has changed this share of the matches.
_REWORDED = 0.25
_TEXTS_IN_SHARD = 16


def _set_sizes(most: int) -> list[int]:
    """Return 1, 3, 10, 20, 40 and so on, and last `most`."""
    return [*takewhile(lambda size: size < most, chain((1, 3), (10 * 2**n for n in count()))), most]


def _marked(sample: Sample, own: Judged, with_spared: bool) -> Marked:
    """Return a reply up to the end of its first match. What comes before that match should be spared."""
    prompt, marks = sample.ids("prompt"), own.reply.tokens_in(own.span) if own.span else []
    before = marks[0] if marks else len(own.reply.ids)
    return Marked(
        prompt + own.reply.ids[: marks[-1] + 1 if marks else before],
        tuple(len(prompt) + place for place in marks),
        tuple(range(len(prompt), len(prompt) + before)) if with_spared else (),
    )


def _means(
    study: ReplyStudy, label: str, texts: Sequence[Marked], off: Change
) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's effect on a marked text, and its cost to a spared token."""
    texts, kind = [text for text in texts if text.marks or text.spared], study.settings.unit_kind
    if not texts:
        return np.zeros(study.shape.count(kind)), np.zeros(study.shape.count(kind))
    routine, seed = routines.habits.effects_and_costs, study.settings.seed
    sums = summed(study.map_shards(label, _TEXTS_IN_SHARD, routine, texts, kind, off, seed))
    marked, spared = sum(bool(text.marks) for text in texts), sum(len(text.spared) for text in texts)
    return sums["effect"] / max(marked, 1), sums["cost"] / max(spared, 1)


def _effect_and_cost(study: ReplyStudy) -> tuple[np.ndarray, np.ndarray]:
    samples = third(study, "find")
    replies = [_marked(*pair, True) for pair in zip(samples, intact(study, samples), strict=True)]
    effect, in_replies = _means(study, "Ranking units by their effect", replies, INTACT)
    queries = [sample.inputs["prompt"] for sample in prose.ranking_prose(study)]
    lines = [Marked(ids := q.prompt + q.answer, (), tuple(range(1, len(ids)))) for q in queries]
    return effect, (in_replies + _means(study, "Estimating what each unit costs", lines, INTACT)[1]) / 2


def _effect_without(study: ReplyStudy, off: Change) -> np.ndarray | None:
    """Return each unit's effect on the habit that a set leaves, or `None` if it leaves too little to go by."""
    samples = third(study, "find")
    (replies,) = until_habit(study, "Marking the habit that is left", samples, [off])
    texts = [_marked(*pair, False) for pair in zip(samples, replies, strict=True)]
    if sum(bool(text.marks) for text in texts) < FEWEST_MATCHES:
        return None
    return _means(study, "Ranking units again", texts, off)[0]


def _score(effect: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The mean cost is added so that no unit comes first only because the texts never used it."""
    return np.asarray(effect / np.maximum(cost + cost.mean(), 1e-30))


def _reworded(before: Sequence[Judged], after: Sequence[Judged]) -> bool:
    changed = [one.marked != other.marked for one, other in zip(before, after, strict=True) if one.matched]
    return bool(changed) and float(np.mean(changed)) >= _REWORDED


def _tally(replies: Sequence[Judged], original: Sequence[Judged]) -> dict[str, Any]:
    spoilt = sum(
        not own.matched and any(faults(own.reply, first.reply).values())
        for own, first in zip(replies, original, strict=True)
    )
    matched = [own.matched for own in replies]
    return rate_columns(matched) | {"matches": sum(matched), "spoilt": spoilt, "n": len(replies)}


class Grown(NamedTuple):
    #: The flat indices of all units: those that joined the set in their order, and then the others by their score.
    order: np.ndarray
    effect: np.ndarray
    cost: np.ndarray
    growth: pd.DataFrame


def _change(study: ReplyStudy, flats: Sequence[int] | np.ndarray) -> Change:
    return study.settings.change([study.shape.unit(study.settings.unit_kind, flat) for flat in flats])


@once
def _grown(study: ReplyStudy) -> Grown:
    require_common(study)
    samples, (effect, cost) = third(study, "choose"), _effect_and_cost(study)
    most = study.settings.most_units or max(20, len(effect) // 50)
    original = at_ranking = intact(study, samples)
    rows = [
        {"k": 0, "ranking": 0, "loss": 0.0, "loss_low": 0.0, "loss_high": 0.0} | _tally(original, original)
    ]
    # A set that spoils replies has not cured them. Those that were spoilt already are not held against it.
    already = sum(any(faults(own.reply, own.reply).values()) for own in original if not own.matched)
    score, ranking, members, failures = _score(effect, cost), 1, list[int](), list[float]()
    for size in _set_sizes(most):
        order = np.argsort(-score, kind="stable")
        if not len(joining := order[(score[order] > 0) & ~np.isin(order, members)][: size - len(members)]):
            break
        members += joining.tolist()
        change = _change(study, members)
        label = f"Writing replies without {counted(len(members), study.settings.unit_kind)}"
        (replies,) = until_habit(study, label, samples, [change])
        damage = dict(zip(("loss", "loss_low", "loss_high"), prose.loss(study, change), strict=True))
        rows.append({"k": len(members), "ranking": ranking} | damage | _tally(replies, original))
        failures.append(rows[-1]["matches"] + max(0, rows[-1]["spoilt"] - already))
        if failures[-1] <= _LEFT * rows[0]["matches"] or size == most:
            break
        if _reworded(at_ranking, replies) and (again := _effect_without(study, change)) is not None:
            score, ranking, at_ranking = _score(again, cost), ranking + 1, replies
    if not members:
        raise Unavailable("No unit makes the habit likelier, so there is no set to test.")
    growth = pd.DataFrame(rows).assign(
        enough=[False, *(left <= _LEFT * rows[0]["matches"] for left in failures)],
        chosen=np.arange(len(rows)) == 1 + np.argmin(failures),
    )
    others = np.argsort(-_score(effect, cost), kind="stable")
    return Grown(np.concatenate([members, others[~np.isin(others, members)]]), effect, cost, growth)


def chosen_row(tables: Tables) -> Any:
    return tables["growth"].query("chosen").to_dict("records")[0]


def chosen_change(study: ReplyStudy) -> Change:
    grown = _grown(study)
    return _change(study, grown.order[: chosen_row({"growth": grown.growth})["k"]])


def chosen(run: Run) -> tuple[Kind, int]:
    return run.record["settings"]["unit_kind"], chosen_row(run)["k"] if "growth" in run else 0


def _compute(study: ReplyStudy) -> Tables:
    (order, effect, cost, growth), kind = _grown(study), study.settings.unit_kind
    rank = np.argsort(order) + 1
    values = {"effect": effect, "cost": cost, "score": _score(effect, cost)}
    units = unit_columns(study.shape, kind).assign(
        **{name: column.astype(np.float32) for name, column in values.items()},
        rank=rank,
        top=rank <= chosen_row({"growth": growth})["k"],
    )
    return {"growth": growth, f"{kind}s": units}


def _finding(tables: Tables, settings: ReplySettings) -> str:
    growth, row, kind = tables["growth"], chosen_row(tables), settings.unit_kind
    units, before = counted(row["k"], kind), int(growth["matches"].iloc[0])
    moved = f"takes the habit from {before} to {row['matches']} of the {row['n']} replies that chose the set's size"
    largest = int(growth["k"].max())
    if row["enough"]:
        answer = f"Switching off {units} {moved}. That is the smallest set tried that is enough."
    else:
        answer = (
            f"No set of up to {counted(largest, kind)} removes the habit without spoiling replies. The best has "
            f"{units}, and {moved}. To try larger sets, raise {keyword('most_units')}."
        )
    again = int(row["ranking"]) - 1
    times = {1: "once", 2: "twice"}.get(again, f"{again} times")
    return paragraphs(
        answer,
        f"The {kind}s are ranked by how much they raise the habit, divided by what other text would lose without them."
        + (
            f" As the set grew, the habit that was left was marked and ranked again, {times}."
            if again
            else ""
        ),
        "These replies helped to choose the set, so they flatter it. The rate to report is that of the test.",
    )


def _methods(tables: Tables, settings: ReplySettings) -> str:
    kind = settings.unit_kind
    return (
        f"On the first third, a {kind}'s effect was the gradient of the first match's mean log-odds at a multiplier "
        "on it at every position. Its cost was the KL that zeroing it would add, to second order, averaged between "
        f"the replies before their matches and other prose. We ranked {kind}s by effect ÷ (cost + the mean cost), and "
        f"zeroed growing sets until the habit, with any newly spoilt replies, was at most {_LEFT:.0%} of the habit's "
        f"count on the second third. When a set changed {_REWORDED:.0%} of the matches there, effects were taken again "
        "with that set zeroed."
    )


_RANKED = {
    "effect": "The gradient of the first match's mean log-odds at a multiplier on the unit, in the intact model",
    "cost": "The KL that zeroing it would add to other text, to second order, in nats a token",
    "score": "`effect` ÷ (`cost` + the mean cost)",
    "rank": "From 1, the order of joining the set. It departs from `score` where the habit was marked again",
    "top": "Whether it is in the chosen set",
}
GROWTH = Stage(
    name="growth",
    question="Which units cause the habit?",
    compute=_compute,
    check=prose.measured_prose,
    tables={
        "growth": Table(
            "Each size of the set, on the prompts that choose it",
            {"k": "How many units are zeroed", "ranking": "Which ranking gave the newest of them, from 1"}
            | c.bounded("loss", "A token's log-probability lost on other text, in nats")
            | c.bounded("rate", "The share of replies with the habit", "")
            | {"matches": "How many have it", "spoilt": "How many others are empty, stunted or looping"}
            | c.N
            | {
                "enough": "Whether the set removes the habit here",
                "chosen": "Whether it is the set that is tested",
            },
        ),
        "neurons": Table("Every neuron, if neurons were ranked", c.NEURON | _RANKED),
        "heads": Table("Every head, if heads were ranked", c.HEAD | _RANKED),
    },
    cost=lambda settings, sizes: 14 * reply_cost(settings, sizes) + 8000,
    finding=_finding,
    methods=_methods,
)
