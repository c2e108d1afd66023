"""The one verdict on a change. Every stage that tests one, and the live panel, gives this value."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import pandas as pd

from lesion.core.methods.metrics import metric_of
from lesion.core.model.changes import Change
from lesion.core.runs.run import Tables
from lesion.core.stages import flips
from lesion.core.stages.sentences import counted, interval, paragraphs, row_of, signed
from lesion.core.stages.settings import Settings
from lesion.core.stages.standing import MEASURE_WORDS, Standing, not_tested, standing
from lesion.core.stats.claims import amount, size
from lesion.core.stats.contrasts import WORTH, Estimate, difference
from lesion.core.stats.intervals import wilson

#: What a change does to the answer, compared with the intact model. `none` means that both harm and gain are ruled
#: out, and `mixed` that two measures clearly disagree.
Effect = Literal["harm", "gain", "mixed", "none", "unclear"]
#: Units that are kept alone keep "most" of the accuracy if they keep this share of it.
_MOST = 0.8
_MEAN = "Giving a unit its mean removes only what differs between prompts. Setting it to zero removes the rest too."
_RESAMPLING = "giving these units their values on the counterfactuals"


@dataclass(frozen=True)
class Verdict:
    effect: Effect
    #: What the change does, to follow its name, as in "makes the model worse".
    does: str
    #: The answer, in at most three sentences: what the change does, by how much, and whether other sets do the same.
    lead: tuple[str, ...]
    #: The other measures, the controls and the caveats, a paragraph each.
    evidence: tuple[str, ...] = ()
    #: A row for each prompt, which says whether it flipped. A run of an earlier release has none.
    prompts: pd.DataFrame | None = field(default=None, compare=False)

    def __str__(self) -> str:
        """Return it as a finding, whose first line is the answer."""
        return paragraphs(" ".join(self.lead), *self.evidence)


@dataclass(frozen=True)
class Tested:
    """One change's rows of a stage's tables."""

    tests: pd.DataFrame
    draws: pd.DataFrame
    prompts: pd.DataFrame | None = None
    #: The change of accuracy from the intact model, if a table other than `prompts` has it.
    gain: Estimate | None = None

    @classmethod
    def among(cls, tables: Tables, name: str, **labels: Any) -> Self | None:
        """Return the rows with these labels of the tables that begin with `name`, or `None` if it has no test."""

        def rows(ending: str) -> Any:
            table = tables.get(f"{name}_{ending}")
            for column, value in labels.items():
                table = None if table is None else table[table[column] == value]
            return table

        tests = rows("tests")
        return None if tests is None or tests.empty else cls(tests, rows("test_draws"), rows("prompts"))

    def paired(self, score: str) -> Estimate:
        """Return the mean change of a score of `prompts`."""
        assert self.prompts is not None
        after, before = (self.prompts[f"{score}_{when}"].to_numpy(float) for when in ("after", "before"))
        measure: Any = "accuracy" if score == "correct" else "logprob"
        return difference(after, before, measure, self.prompts["group"].to_numpy())


class _Move(NamedTuple):
    """How far one measure moves from the intact model's, and the least that is worth having."""

    measure: Literal["accuracy", "logprob", "metric"]
    by: Estimate
    worth: float

    @property
    def is_clear(self) -> bool:
        return self.by.low * self.by.high > 0 and abs(self.by.value) > 1e-4

    @property
    def is_large(self) -> bool:
        return abs(self.by.value) >= self.worth


@dataclass(frozen=True)
class _Reading:
    """What one test shows, piece by piece."""

    tested: Tested
    change: Change
    settings: Settings
    noun: str

    @cached_property
    def _accuracy(self) -> pd.Series:
        return row_of(self.tested.tests, measure="accuracy")

    @cached_property
    def gain(self) -> Estimate | None:
        """The change of accuracy, paired by prompt, if the tables allow that."""
        return self.tested.gain if self.tested.prompts is None else self.tested.paired("correct")

    @cached_property
    def moves(self) -> dict[str, _Move]:
        """The measures that can decide. A metric is among them if it sets the right answer against a wrong one."""
        row, own = self._accuracy, row_of(self.tested.tests, measure="logprob")
        low, high = wilson(row["intact"], row["independent"])
        unpaired = Estimate(row["set_mean"] - row["intact"], row["set_low"] - high, row["set_high"] - low)
        moves = [
            _Move("accuracy", self.gain or unpaired, WORTH["accuracy"]),
            _Move("logprob", Estimate(own["set_mean"], own["set_low"], own["set_high"]), WORTH["logprob"]),
        ]
        if self._has_metric and (metric := metric_of(self.settings.metric_name)).needs == "wrong answer":
            worth = WORTH["logprob" if metric.unit else "accuracy"]
            moves.append(_Move("metric", self.tested.paired("metric"), worth))
        return {move.measure: move for move in moves}

    @property
    def _is_enough(self) -> bool:
        """Whether units that are kept alone keep most of the accuracy."""
        return bool(
            self.change.keep_only and self._accuracy["set_mean"] >= _MOST * self._accuracy["intact"] > 0
        )

    @property
    def _has_metric(self) -> bool:
        return self.tested.prompts is not None and "metric_after" in self.tested.prompts

    @cached_property
    def leading(self) -> _Move:
        """The measure that the answer rests on: the first that moves clearly and far, or else clearly."""
        moves = self.moves.values()
        clear = [move for move in moves if move.is_clear]
        return next(iter([move for move in clear if move.is_large] or clear), self.moves["logprob"])

    @cached_property
    def standing(self) -> Standing:
        move, keep_only = self.leading, self.change.keep_only
        better = move.by.value > 0 if (move.is_clear or move.is_large) and not keep_only else None
        first: Any = "accuracy" if move.measure == "accuracy" or self._is_enough else "logprob"
        return standing(self.tested.tests, self.tested.draws, better, first, keep_only)

    @cached_property
    def effect(self) -> Effect:
        moves, logprob = self.moves.values(), self.moves["logprob"]
        if len({move.by.value > 0 for move in moves if move.is_clear and move.is_large}) > 1:
            return "mixed"
        bounded = -logprob.worth < logprob.by.low and logprob.by.high < logprob.worth
        if bounded and not any(move.is_large for move in moves) and not self.standing.stands_out:
            return "none"
        if not self.leading.is_clear:
            return "unclear"
        return "gain" if self.leading.by.value > 0 else "harm"

    @property
    def does(self) -> str:
        """What the change does, to follow its name."""
        move, row = self.leading, self._accuracy
        rises, slightly = move.by.value > 0, "" if move.is_large else "slightly "
        likely = f"the right answer {slightly}{'more' if rises else 'less'} likely"
        if self._is_enough:
            return f"keeps {'most' if row['set_mean'] < row['intact'] else 'all'} of the model's accuracy"
        match self.effect, move.measure:
            case "none", _:
                return "makes almost no difference"
            case "mixed", _:
                return "makes the model better by one measure and worse by another"
            case "unclear", _ if move.is_large:
                few = f"one {self.noun} is" if row["independent"] == 1 else f"the {self.noun}s are"
                return f"seems to make {likely}, but {few} too few to be sure"
            case "unclear", _:
                return "has no clear effect"
            case _, "accuracy":
                return f"makes the model {slightly}{'better' if rises else 'worse'}"
            case _, "logprob":
                return f"makes {likely}"
        return f"moves the model {slightly}towards the {'right' if rises else 'wrong'} answer"

    def _said(self, measure: str) -> str:
        """Return a clause on one measure."""
        row = self._accuracy
        if measure == "logprob":
            return f"{MEASURE_WORDS[measure]} is {amount(*self.moves[measure].by, 'logprob')}"
        if measure == "accuracy":
            on_first = row.get("input", self.settings.inputs[0]) == self.settings.inputs[0]
            words = self.settings.accuracy_words if on_first else "accuracy"
            before, after = f"{row['intact']:.0%}", interval(row, "set_mean", prefix="set_")
            if after.split()[0] == before:
                return f"{words} stays at {after}"
            verb = (
                "goes"
                if not self.moves[measure].is_clear
                else "rises"
                if row["set_mean"] > row["intact"]
                else "falls"
            )
            return f"{words} {verb} from {before} to {after}"
        assert self.tested.prompts is not None
        metric = metric_of(self.settings.metric_name)
        before, after = (signed(self.tested.prompts[f"metric_{when}"].mean()) for when in ("before", "after"))
        by = amount(*self.tested.paired("metric"), "logprob", metric.unit)
        return f"{metric.words} goes from {before} to {after}, which is {by}"

    @cached_property
    def _first_measures(self) -> list[str]:
        """The measures of the answer itself: accuracy, after the leading one if that is another."""
        if self._is_enough:
            return ["accuracy"]
        if self.effect == "mixed":
            return [move.measure for move in self.moves.values() if move.is_clear and move.is_large]
        return list(dict.fromkeys([self.leading.measure, "accuracy"]))

    @property
    def size(self) -> str:
        """The sentence on how large the effect is. A prompt that is in several rows is counted once."""
        row, on = self._accuracy, counted(self._accuracy["n"], self.noun)
        if self.settings.given_rows and self.settings.metric_name and row["independent"] < row["n"]:
            on = f"{counted(row['independent'], self.noun)} (in {counted(row['n'], 'row')})"
        return f"On {on}, {', and '.join(map(self._said, self._first_measures))}."

    @property
    def other_measures(self) -> str:
        measures = ["accuracy", "logprob", "metric"] if self._has_metric else ["accuracy", "logprob"]
        clauses = [self._said(measure) for measure in measures if measure not in self._first_measures]
        said = [f"{clause[0].upper()}{clause[1:]}." for clause in clauses]
        if (
            self.gain
            and not self.gain.value
            and (missed := max(-self.gain.low, self.gain.high)) > WORTH["accuracy"]
        ):
            prompts = counted(self._accuracy["independent"], self.noun)
            said.append(
                f"Accuracy did not change, but with {prompts} a change of {size(missed, 'accuracy')} points could be "
                "missed."
            )
        return " ".join(said)


def _cleared(reading: _Reading) -> str:
    """Return what follows from a change that makes no difference."""
    change, positions = reading.change, reading.tested.tests["where"].iloc[0]
    if positions != "all":
        return not_tested(positions)
    if change.keep_only or change.action == "scale" or change.added:
        return ""
    what = "this direction" if change.directions else "these units"
    return f"Both harm and gain are ruled out, so this test finds no part for {what} on these prompts."


def verdict(
    done: str, change: Change, tested: Tested, settings: Settings, noun: str, resampled: Tested | None = None
) -> Verdict:
    """Return the verdict on a change, which `done` names as the subject of a sentence. `noun` is one sample.

    Units that were given their means and were also `resampled` are cleared only if neither test finds an effect.
    """
    reading, prompts = _Reading(tested, change, settings, noun), tested.prompts
    idle, short_noun = reading.effect == "none", noun.split()[-1]
    third = _cleared(reading) if idle else reading.standing.answer
    controls = [] if idle else [reading.standing.evidence]
    caveats = (
        [_MEAN]
        if idle and change.takes_values and change.action == "mean" and settings.averaged_inputs
        else []
    )
    if resampled:
        again = _Reading(resampled, replace(change, action="resample"), settings, noun)
        if (idle and again.effect != "none") or (
            again.standing.stands_out and not reading.standing.stands_out
        ):
            controls[:0] = [] if idle else [third]
            third = f"{'But' if idle else 'A second test,'} {_RESAMPLING}{'' if idle else ','} {again.does}."
            caveats.insert(0, f"In that second test, o{again.size[1:]} {again.standing.answer}")
        else:
            caveats.insert(0, f"A second test, {_RESAMPLING}, {again.does}. {again.size}")
    by_prompt = ""
    if prompts is not None:
        lost, gained = (int((prompts["flip"] == way).sum()) for way in ("to wrong", "to right"))
        by_prompt = f"{flips.flipped(lost, gained, short_noun)} {flips.guessing(prompts)}"
        if collapsed := flips.collapse(prompts, short_noun):
            controls, third = [third, *controls], collapsed
    lead = (f"{done} {reading.does}.", reading.size, third)
    evidence = paragraphs(by_prompt, reading.other_measures, " ".join(controls), *caveats)
    return Verdict(
        reading.effect, reading.does, tuple(filter(None, lead)), tuple(evidence.splitlines()), prompts
    )


def no_change(done: str) -> Verdict:
    """Return the verdict on a change that leaves the model as it is, such as a factor of 1."""
    does = "leaves the model exactly as it is"
    return Verdict("none", does, (f"{done} {does}, so there is nothing to test.",))
