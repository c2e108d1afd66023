"""The arithmetic study's samples: problems that the model answers, each with a counterfactual."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, tee
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.holdout import choose_part
from lesion.core.data.papers import arithmetic
from lesion.core.data.papers.arithmetic import Problem, Template
from lesion.core.data.positions import named_positions
from lesion.core.errors import LesionError
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.metrics import metric_of
from lesion.core.model.answers import Pair, Query
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import chunks
from lesion.core.seeds import digest
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import patch_units, scaling_of
from lesion.core.stages.stage import Sizes
from lesion.core.stages.study import GLIMPSED, Study, once
from lesion.core.stats.intervals import Bootstrap
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings

ArithmeticStudy = Study[ArithmeticSettings]
_FEWEST = 6
_SHARD = 20
LEAK = c.bounded("leak", "The share of counterfactuals on which the model gives the prompt's answer") | {
    "leak_n": "Counterfactuals tried"
}
#: The columns of `screening_summary`.
SUMMARY = (
    c.ACCURACY
    | c.bounded("probability", "The answer's mean probability")
    | c.bounded("digits", "The mean probability of any digit")
    | LEAK
)


@dataclass
class Screened:
    """The samples kept, their problems, a row for each problem tried, and why the others were dropped."""

    samples: list[Sample] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    tried: list[dict[str, Any]] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Candidate:
    problem: Problem
    query: Query | None
    options: list[tuple[Problem, Query]]


def sizes(settings: ArithmeticSettings, heads: float) -> Sizes:
    return Sizes(settings.samples, settings.samples // 2, heads, length=18)


@once
def word_pools(study: ArithmeticStudy) -> dict[str, list[str]]:
    return arithmetic.pools(study.tokens)


def fingerprint(study: ArithmeticStudy) -> str:
    return digest(arithmetic.definitions(), arithmetic.unrelated_sentences())


def _candidate(study: ArithmeticStudy, problem: Problem, kind: str) -> _Candidate:
    """A problem with its counterfactuals of the same token count: every swap, or the first other sum."""
    query = problem.query(study.tokens)
    others = (
        (other, other.query(study.tokens)) for other in problem.counterfactuals(kind, study.settings.seed)
    )
    fitting = (
        (other, made) for other, made in others if query and made and len(made.prompt) == len(query.prompt)
    )
    return _Candidate(problem, query, list(islice(fitting, None if kind == "words" else 1)) if query else [])


def _sample(
    study: ArithmeticStudy, number: int, problem: Problem, query: Query, other: tuple[Problem, Query]
) -> Sample:
    rivals = [other[0], *problem.counterfactuals("operands", study.settings.seed)]
    wrong = next(rival.answer for rival in rivals if rival.answer != problem.answer)
    made = replace(problem, fills={**problem.fills, "C": wrong}).query(study.tokens)
    a, b = problem.fills["A"], problem.fills["B"]
    facts = {"prompt": problem.prompt, "counterfactual": other[0].prompt, "answer": problem.answer}
    facts |= {"wrong_answer": wrong, "template": problem.template.name, "a": a, "b": b}
    pair = Pair(query.prompt, other[1].prompt, query.answer, made.answer[0] if made else None)
    spans = [
        (*own, *theirs[1:]) for own, theirs in zip(problem.operands(), other[0].operands(), strict=False)
    ]
    positions = named_positions(study.tokens, pair, (problem.prompt, other[0].prompt), spans)
    return Sample.of_pair(number, pair, _group(study, problem), positions, facts)


def _group(study: ArithmeticStudy, problem: Problem) -> str:
    operands = " ".join(sorted([problem.fills["A"], problem.fills["B"]]))
    return {"prompt": problem.prompt, "template": problem.template.name, "operands": operands}[
        study.settings.group
    ]


def unscreened(study: ArithmeticStudy) -> list[Sample]:
    """As many new sums as are held out, from groups that chose no unit. They have no counterfactuals."""
    drawn = arithmetic.drawn_evenly(arithmetic.templates("addition"), word_pools(study), study.settings.seed)
    tried, used = (
        len(screened_sums(study).samples) + screened_sums(study).dropped.total(),
        {s.group for s in study.identify},
    )
    fresh = (
        Sample(0, {"prompt": query}, _group(study, problem), "evaluate")
        for problem in islice(drawn, tried, None)
        if _group(study, problem) not in used and (query := problem.query(study.tokens))
    )
    return list(islice(fresh, len(study.evaluate)))


def screen(
    study: ArithmeticStudy, label: str, templates: Sequence[Template], wanted: int, kind: str
) -> Screened:
    """Try problems until `wanted` are kept, they run out, or thirty have been tried for each."""
    settings, found = study.settings, Screened()
    drawn = islice(
        arithmetic.drawn_evenly(templates, word_pools(study), settings.seed), max(400, 30 * wanted)
    )
    ahead, behind = tee(chunks((_candidate(study, problem, kind) for problem in drawn), _SHARD))
    shards = (
        {
            "queries": [c.query for c in chunk if c.query],
            "counterfactuals": [[query.prompt for _, query in c.options] for c in chunk if c.query],
        }
        for chunk in ahead
    )
    for chunk, arrays in zip(behind, study.runner.map(routines.screening.screen, shards), strict=True):
        results = iter(pd.DataFrame(arrays).to_dict("records"))
        for candidate in chunk:
            if reason := _judge(study, found, candidate, next(results) if candidate.query else {}):
                found.dropped[reason] += 1
            if len(found.samples) == wanted:
                return found
        study.progress.advance(label, len(found.samples), wanted)
    return found


def _judge(
    study: ArithmeticStudy, found: Screened, candidate: _Candidate, result: dict[Any, Any]
) -> str | None:
    """Keep a candidate, or say why not."""
    if candidate.query is None:
        return "the answer digit has no token of its own"
    found.tried.append({"template": candidate.problem.template.name, **result})
    if not result["correct"]:
        return "answered wrongly"
    if result["choice"] < 0:
        return "no counterfactual has the same token count"
    if result["leak"] and not study.settings.keep_leaks:
        return "the counterfactual leaks the answer"
    sample = _sample(
        study, len(found.samples), candidate.problem, candidate.query, candidate.options[result["choice"]]
    )
    if metric_of(study.settings.metric).needs == "wrong answer" and sample.pair.wrong is None:
        return "the wrong answer has no token of its own"
    sample.facts.update(
        probability=float(np.exp(result["logprob"])), digits=result["digits"], leak=result["leak"]
    )
    found.samples.append(sample)
    found.problems.append(candidate.problem)
    return None


@once
def screened_sums(study: ArithmeticStudy) -> Screened:
    settings = study.settings
    return screen(
        study, "Screening sums", arithmetic.templates("addition"), settings.samples, settings.counterfactual
    )


def first_look(study: ArithmeticStudy) -> Tables:
    label, templates = "Taking a first look", arithmetic.templates("addition")
    if not (few := screen(study, label, templates, GLIMPSED, study.settings.counterfactual).samples):
        return {}
    patched, units = patch_units(study, label, few, "head", estimate=True), unit_columns(study.shape, "head")
    metric, scaling = study.settings.metric, scaling_of(study, few)
    return {"heads": effect_table(units, patched["senders"], patched, metric, study.bootstrap(few), scaling)}


def shortage(study: ArithmeticStudy) -> str | None:
    """What to tell the user if screening left too few samples."""
    kept = len(screened_sums(study).samples)
    if kept >= min(_FEWEST, study.settings.samples):
        return None
    reasons = ", ".join(f"{n} {reason}" for reason, n in screened_sums(study).dropped.most_common())
    return (
        f"Too few samples: {study.info.identity.name} left {kept} usable sums (dropped: {reasons}). "
        f"Try a stronger model such as {DEFAULT_MODEL}, or the other kind of counterfactual."
    )


@once
def build(study: ArithmeticStudy) -> list[Sample]:
    if too_few := shortage(study):
        raise LesionError(too_few)
    kept = screened_sums(study).samples
    held_out = choose_part([str(sample.group) for sample in kept], len(kept) // 2, study.settings.seed)
    return [replace(s, role="evaluate") if out else s for s, out in zip(kept, held_out, strict=True)]


def screening_summary(study: ArithmeticStudy, tried: pd.DataFrame) -> dict[str, Any]:
    """Accuracy, the probability of the answer and of any digit (Appendix E), and the leak."""
    bootstrap, leaks = Bootstrap(len(tried), study.settings.seed), tried.loc[tried["choice"] >= 0, "leak"]
    row = bootstrap.accuracy(tried["correct"].to_numpy())
    row |= bootstrap.mean(np.exp(tried["logprob"].to_numpy()), "probability_", share=True)
    row |= bootstrap.mean(tried["digits"].to_numpy(), "digits_", share=True)
    if len(leaks):
        leak = Bootstrap(len(leaks), 0).accuracy(leaks.to_numpy())
        row |= {
            "leak": leak["accuracy"],
            "leak_low": leak["low"],
            "leak_high": leak["high"],
            "leak_n": leak["n"],
        }
    return row
