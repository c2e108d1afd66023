"""What a saved model's card reports of its change: side effects, and a stored run's test of that very change."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lesion.core.engine.model import Model
from lesion.core.errors import LesionError
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.experiment import Experiment, measure
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.runner import ExperimentRunner
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import lengths_of, per_token
from lesion.core.experiments.unrelated import unrelated_plan
from lesion.core.export.local_paths import text_without_paths
from lesion.core.methods import ablation
from lesion.core.methods.means import MeanPlan
from lesion.core.model.answers import BETWEEN, Query
from lesion.core.model.changes import Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.names import made_with
from lesion.core.model.positions import Where
from lesion.core.model.tokens import Tokens
from lesion.core.requests.asked_change import change_of_run
from lesion.core.runs import directions
from lesion.core.runs.run import Run
from lesion.core.runs.shards import chunks
from lesion.core.runs.store import Store
from lesion.core.stages.sentences import counted
from lesion.core.stats.claims import amount
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.registry import TASKS, findings


class OneMeanRunner(ExperimentRunner):
    """Scores a change as weights hold it: a unit's mean is one for all positions, over unrelated sentences."""

    def __init__(self, model: Model, store: Store, tell: Callable[[str], None]) -> None:
        super().__init__(model.info, (), store)
        self._model, self._tell = model, tell

    @property
    def identify(self) -> list[Sample]:
        return []

    def mean_plan(self, where: Where) -> MeanPlan:
        return unrelated_plan(self.info, None)

    def activation_sums(self, plan: MeanPlan) -> Arrays:
        return ablation.activation_sums(self._model, plan.averaged(), plan.where, plan.size)

    def means_for(self, change: Change) -> Arrays:
        means = self.means_at("all") if change.takes_values else {}
        return {kind: rows[:, [BETWEEN] * rows.shape[1]] for kind, rows in means.items()}

    def scores(self, queries: Sequence[Query], changes: Sequence[Change], size: int) -> Iterator[Arrays]:
        means = self.means_for(changes[-1])
        return (ablation.ablate(self._model, some, changes, means) for some in chunks(queries, size))

    def samples_at_once(self, change: Change, inputs: int) -> int:
        return 16

    def advance(self, label: str, done: int, total: int) -> None:
        self._tell(f"{label}: {done} of {total}")


def _measured(runner: OneMeanRunner, change: Change, samples: Sequence[Sample], label: str) -> Measurements:
    return measure(Experiment(samples, [Condition(change)], seed=0), runner, label)["prompt"]


def on_prose(runner: OneMeanRunner, change: Change, prose: Sequence[Sample], own: bool) -> str:
    measured = _measured(runner, change, prose, "Measuring side effects on lines of text")
    row = measured.summary(**measured.levels(per_token(measured), "logprob", "gain", "")).iloc[0]
    text = "text that was given to be spared" if own else "unrelated, model-written prose"
    before = -measured.intact["logprob"].sum() / lengths_of(prose).sum()
    said = (
        f"On {counted(len(prose), 'line')} of {text}, a token's log-probability is "
        f"{amount(row['gain'], row['low'], row['high'], 'logprob')}. In the original, its mean is −{before:.2f}."
    )
    return f"{said} Brackets are a 95% interval." if "[" in said else said


def _how_asked(tokens: Tokens, system: str | None) -> list[str]:
    if not tokens.chat:
        plain = "The related prompts were given as plain text, outside the model's chat template."
        return [plain] if tokens.has_template else []
    after = f", after the system message “{system}”" if system else ""
    begun = f" Each reply began “{tokens.prefill}”." if tokens.prefill else " The answer opened the reply."
    return [f"Each related prompt was the user's message in the model's chat template{after}.{begun}"]


def on_related(
    runner: OneMeanRunner,
    change: Change,
    related: tuple[list[tuple[str, str]], list[Sample]],
    tokens: Tokens,
    system: str | None,
) -> list[str]:
    """Return how the related prompts were asked, and a sentence on each."""
    texts, samples = related
    if not texts:
        return []
    measured = _measured(runner, change, samples, "Measuring side effects on related prompts")
    chances = np.exp(np.stack([measured.intact["logprob"], measured.scores["logprob"][:, 0]], 1), dtype=float)
    return _how_asked(tokens, system) + [
        f"After “{prompt}”, the probability of “{answer}” goes from {before:.2g} to {after:.2g}."
        for (prompt, answer), (before, after) in zip(texts, chances, strict=True)
    ]


def why_not_quoted(run: Run, info: ModelInfo, change: Change, store: Store) -> str:
    """Return why a run is no test of this change on this model, to follow the run's name, or "" if it is one."""
    if not made_with(run.record, info.identity):
        return "is of another model"
    if TASKS[run.study].test_stage not in findings(run):
        return "has no test of one chosen change"
    try:
        tested = change_of_run(run).with_directions(
            lambda name, digest: directions.as_used_by(store, run, info.identity, name, digest)
        )
    except LesionError:
        return "used another direction"
    # A run's means are those of its own samples, which no saved model holds.
    return "" if tested.parts == change.parts and not change.takes_values else "tested another change"


def quoted(run: Run) -> str:
    finding = findings(run)[TASKS[run.study].test_stage]
    said = text_without_paths(" ".join(finding.splitlines()), run.record)
    return f"The run {run.id} tested this change, in {run.record['model']['precision']}. {said}"
