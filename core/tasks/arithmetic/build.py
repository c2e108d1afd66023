"""The arithmetic study's samples: problems that the model answers, each with a counterfactual."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, tee
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data import arithmetic
from lesion.core.data.arithmetic import Problem, Template
from lesion.core.data.holdout import choose_part
from lesion.core.errors import LesionError
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.metrics import metric_of
from lesion.core.model.answers import Pair, Query
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.runs.run import Tables
from lesion.core.seeds import digest
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.study import PairStudy, Sample
from lesion.core.stages.settings import ArithmeticSettings
from lesion.core.stages.stage import Sizes
from lesion.core.stages.study import GLIMPSED, chunks
from lesion.core.stats.intervals import Bootstrap

_FEWEST = 6
_SHARD = 20
LEAK = c.bounded("leak", "The share of counterfactuals on which the model gives the prompt's answer") | {
    "leak_n": "Counterfactuals tried"
}
#: The columns of `ArithmeticStudy.summary`.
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


class ArithmeticStudy(PairStudy[ArithmeticSettings]):
    @staticmethod
    def sizes(settings: ArithmeticSettings, heads: float) -> Sizes:
        return Sizes(settings.samples, settings.samples // 2, heads, length=18)

    @cached_property
    def words(self) -> dict[str, list[str]]:
        return arithmetic.pools(self.tokens)

    def fingerprint(self) -> str:
        return digest(arithmetic.definitions(), arithmetic.unrelated_sentences())

    def _candidate(self, problem: Problem, kind: str) -> _Candidate:
        """A problem with its counterfactuals of the same token count: every swap, or the first other sum."""
        query = problem.query(self.tokens)
        others = (
            (other, other.query(self.tokens)) for other in problem.counterfactuals(kind, self.settings.seed)
        )
        fitting = (
            (other, made)
            for other, made in others
            if query and made and len(made.prompt) == len(query.prompt)
        )
        return _Candidate(
            problem, query, list(islice(fitting, None if kind == "words" else 1)) if query else []
        )

    def _sample(self, number: int, problem: Problem, query: Query, other: tuple[Problem, Query]) -> Sample:
        rivals = [other[0], *problem.counterfactuals("operands", self.settings.seed)]
        wrong = next(rival.answer for rival in rivals if rival.answer != problem.answer)
        made = replace(problem, fills={**problem.fills, "C": wrong}).query(self.tokens)
        a, b = problem.fills["A"], problem.fills["B"]
        facts = {"prompt": problem.prompt, "counterfactual": other[0].prompt, "answer": problem.answer}
        facts |= {"wrong_answer": wrong, "template": problem.template.name, "a": a, "b": b}
        pair = Pair(query.prompt, other[1].prompt, query.answer, made.answer[0] if made else None)
        spans = [
            (*own, *theirs[1:]) for own, theirs in zip(problem.operands(), other[0].operands(), strict=False)
        ]
        return Sample(number, pair, self._group(problem), facts=facts, spans=spans)

    def _group(self, problem: Problem) -> str:
        operands = " ".join(sorted([problem.fills["A"], problem.fills["B"]]))
        return {"prompt": problem.prompt, "template": problem.template.name, "operands": operands}[
            self.settings.group
        ]

    def unscreened(self) -> list[Sample]:
        """As many new sums as are held out, from groups that chose no unit. They have no counterfactuals."""
        drawn = arithmetic.drawn_evenly(arithmetic.templates("addition"), self.words, self.settings.seed)
        tried, used = (
            len(self.addition.samples) + self.addition.dropped.total(),
            {s.group for s in self.identify},
        )
        fresh = (
            Sample(0, Pair(query.prompt, query.prompt, query.answer), self._group(problem))
            for problem in islice(drawn, tried, None)
            if self._group(problem) not in used and (query := problem.query(self.tokens))
        )
        return list(islice(fresh, len(self.evaluate)))

    def screened(self, label: str, templates: Sequence[Template], wanted: int, kind: str) -> Screened:
        """Try problems until `wanted` are kept, they run out, or thirty have been tried for each."""
        settings, found = self.settings, Screened()
        drawn = islice(arithmetic.drawn_evenly(templates, self.words, settings.seed), max(400, 30 * wanted))
        ahead, behind = tee(chunks((self._candidate(problem, kind) for problem in drawn), _SHARD))
        shards = (
            {
                "queries": [c.query for c in chunk if c.query],
                "counterfactuals": [[query.prompt for _, query in c.options] for c in chunk if c.query],
            }
            for chunk in ahead
        )
        for chunk, arrays in zip(behind, self.runner.map("screening.screen", shards), strict=True):
            results = iter(pd.DataFrame(arrays).to_dict("records"))
            for candidate in chunk:
                if reason := self._judge(found, candidate, next(results) if candidate.query else {}):
                    found.dropped[reason] += 1
                if len(found.samples) == wanted:
                    return found
            self.progress.advance(label, len(found.samples), wanted)
        return found

    def _judge(self, found: Screened, candidate: _Candidate, result: dict[Any, Any]) -> str | None:
        """Keep a candidate, or say why not."""
        if candidate.query is None:
            return "the answer digit has no token of its own"
        found.tried.append({"template": candidate.problem.template.name, **result})
        if not result["correct"]:
            return "answered wrongly"
        if result["choice"] < 0:
            return "no counterfactual has the same token count"
        if result["leak"] and not self.settings.keep_leaks:
            return "the counterfactual leaks the answer"
        sample = self._sample(
            len(found.samples), candidate.problem, candidate.query, candidate.options[result["choice"]]
        )
        if metric_of(self.settings.metric).needs == "wrong answer" and sample.pair.wrong is None:
            return "the wrong answer has no token of its own"
        sample.facts.update(
            probability=float(np.exp(result["logprob"])), digits=result["digits"], leak=result["leak"]
        )
        found.samples.append(sample)
        found.problems.append(candidate.problem)
        return None

    @cached_property
    def addition(self) -> Screened:
        settings = self.settings
        return self.screened(
            "Screening sums", arithmetic.templates("addition"), settings.samples, settings.counterfactual
        )

    def first_look(self) -> Tables:
        label, templates = "Taking a first look", arithmetic.templates("addition")
        if not (few := self.screened(label, templates, GLIMPSED, self.settings.counterfactual).samples):
            return {}
        patched, units = self.patched(label, few, "head", estimate=True), unit_columns(self.shape, "head")
        metric, scaling = self.settings.metric, self.scaling_of(few)
        return {
            "heads": effect_table(units, patched["senders"], patched, metric, self.bootstrap(few), scaling)
        }

    def shortage(self) -> str | None:
        """What to tell the user if screening left too few samples."""
        kept = len(self.addition.samples)
        if kept >= min(_FEWEST, self.settings.samples):
            return None
        reasons = ", ".join(f"{n} {reason}" for reason, n in self.addition.dropped.most_common())
        return (
            f"Too few samples: {self.info.identity.name} left {kept} usable sums (dropped: {reasons}). "
            f"Try a stronger model such as {DEFAULT_MODEL}, or the other kind of counterfactual."
        )

    @cached_property
    def samples(self) -> list[Sample]:
        if shortage := self.shortage():
            raise LesionError(shortage)
        kept = self.addition.samples
        held_out = choose_part([sample.group for sample in kept], len(kept) // 2, self.settings.seed)
        return [replace(s, role="evaluate") if out else s for s, out in zip(kept, held_out, strict=True)]

    def summary(self, tried: pd.DataFrame) -> dict[str, Any]:
        """Accuracy, the probability of the answer and of any digit (Appendix E), and the leak."""
        bootstrap, leaks = Bootstrap(len(tried), self.settings.seed), tried.loc[tried["choice"] >= 0, "leak"]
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
