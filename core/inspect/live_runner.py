"""The runner that computes an experiment now, on a stored run's samples, and keeps its passes for the next one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

import numpy as np

from lesion.core.engine.model import Model
from lesion.core.engine.scoring import Baseline, Scores
from lesion.core.errors import LesionError
from lesion.core.experiments.runner import ExperimentRunner
from lesion.core.experiments.samples import Sample, read_targets, with_role
from lesion.core.methods import ablation
from lesion.core.methods.means import MeanPlan
from lesion.core.methods.prompting import Applied
from lesion.core.model.answers import LAST, Query
from lesion.core.model.changes import INTACT, Change, Where
from lesion.core.model.info import ModelInfo
from lesion.core.model.tokens import Ids
from lesion.core.model.units import KINDS, Unit
from lesion.core.runs import upgrade
from lesion.core.runs.run import Run
from lesion.core.runs.shards import chunks
from lesion.core.runs.store import Store
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.ranking import top_units
from lesion.core.tasks.registry import TASKS, from_record

#: Plain passes before the last position are kept between toggles only if they take fewer bytes than this.
_KEPT_BYTES = 1e9
#: The scores of so many changes are kept for each step of an experiment.
_KEPT_SCORES = 256


class LiveRunner(ExperimentRunner):
    def __init__(self, model: Model, run: Run, averaged: Sequence[str], short_prompt: bool = False) -> None:
        """`short_prompt` says that a prompt of one token will be tried, besides the run's own."""
        super().__init__(model.info, averaged, Store())
        self.model, self.samples = model, read_targets(upgrade.targets_of(run))
        # The stored means are of the last position, and do not serve where that is also the first.
        short = short_prompt or any(
            len(q.prompt) == 1 for sample in self.samples for q in sample.inputs.values()
        )
        same = tuple(averaged) == from_record(run.record).averaged_inputs and not upgrade.pooled_means(
            run.record
        )
        self._stored = run if "means" in run and same and not short else None
        #: The plain passes and the scores of each step, for the last two sorts of change that were tried.
        self._passes = lru_cache(maxsize=2)(lambda sort: dict[tuple[Query, ...], Baseline]())
        self._scores = lru_cache(maxsize=2)(lambda sort: dict[tuple[Query, ...], dict[Change, Scores]]())
        #: Those that are still kept, so that another sort of change can share their plain pass.
        self._baselines: WeakValueDictionary[int, Baseline] = WeakValueDictionary()
        self.one_pass = lru_cache(maxsize=4)(self._baseline)

    @cached_property
    def identify(self) -> list[Sample]:
        return with_role(self.samples, "identify")

    def activation_sums(self, plan: MeanPlan) -> Arrays:
        return ablation.activation_sums(self.model, plan.averaged(), plan.where, plan.size)

    def means_at(self, where: Where) -> Arrays:
        if where == "last" and self._stored is not None and where not in self._means:
            stored = {
                str(kind): np.stack(list(rows["values"]))
                for kind, rows in self._stored["means"].groupby("kind")
            }
            self._means[where] = {
                kind: np.stack([rows] * (LAST + 1), axis=1) for kind, rows in stored.items()
            }
        return super().means_at(where)

    def samples_at_once(self, change: Change, inputs: int) -> int:
        return (32 if change.where == "last" else 16) // inputs

    def advance(self, label: str, done: int, total: int) -> None:
        """The panel follows the steps themselves."""

    def _means_for(self, sort: Change) -> Arrays:
        return self.means_at(sort.where) if sort.action == "mean" else {}

    def _baseline(self, queries: tuple[Query, ...], sort: Change) -> Baseline:
        others = [other for reference in self._baselines.valuerefs() if (other := reference())]
        baseline = Baseline(self.model, queries, [sort], self._means_for(sort), others)
        self._baselines[id(baseline)] = baseline
        return baseline

    def scores(self, queries: Sequence[Query], changes: Sequence[Change], size: int) -> Iterator[Arrays]:
        sort = sort_of(next((change for change in changes if change.units), INTACT))
        passes, scores = self._passes(sort), self._scores(sort)
        # Each token keeps every layer's input, keys and values, in float32.
        tokens = sum(len(query.ids) for query in queries)
        keeps = sort.where == "last" or 3 * 4 * tokens * self.shape.layers * self.shape.hidden < _KEPT_BYTES
        for step in map(tuple, chunks(queries, size)):
            known = scores[step] if 0 < len(scores.get(step, ())) < _KEPT_SCORES else {}
            if new := [change for change in dict.fromkeys(changes) if change not in known]:
                # With the plain pass kept, a change starts at its own layer and, at the last position, is one token.
                baseline = passes.get(step) or self._baseline(step, sort)
                passes |= {step: baseline} if keeps else {}
                found = baseline.under(new)
                known = scores[step] = known | {
                    change: found[place : place + 1] for place, change in enumerate(new)
                }
            joined = Scores.join([known[change] for change in changes])
            yield {name: values.swapaxes(0, 1) for name, values in vars(joined).items()}


def sort_of(change: Change) -> Change:
    """Return a change that stands for all with this one's action and positions, whatever their units."""
    action = "zero" if change.action == "scale" else change.action
    return Change(frozenset(Unit(kind, 0) for kind in KINDS), action, change.positions)


def change_of_run(info: ModelInfo, run: Run, units: frozenset[Unit]) -> Change:
    """Return the change that a stored run tested: of these units, or else of its set or of those that it found."""
    settings, made = from_record(run.record), run.record["model"]
    if (made["name"], made["revision"]) != (info.identity.name, info.identity.revision):
        raise LesionError(
            f"The run {run.id} was made with {made['name']} at revision {made['revision'][:10]}. Give that model."
        )
    if not TASKS[run.study].tests_sets:
        raise LesionError(
            f"The run {run.id} tests no set of units. Name units, or a direction, in its place."
        )
    change = settings.set_change.of(units or settings.set_change.units)
    change.require_consistent()
    if not change.units:
        change = settings.change(top_units(run, *TASKS[run.study].chosen(run)))
    if not change.units:
        raise LesionError(
            f"The run {run.id} has no set and has found no units. Run its first stage, or name some."
        )
    return change


def as_run_changes(model: Model, run: Run, ids: Ids, units: frozenset[Unit]) -> Applied:
    """Return `change_of_run`, ready for any one prompt."""
    settings, change = from_record(run.record), change_of_run(model.info, run, units)
    if change.action == "resample":
        raise LesionError(
            "That run resamples from each prompt's counterfactual, and one prompt has none. Give a run that "
            "ablates by the mean or by zero."
        )
    if not ids or (change.action != "mean" and not change.named_positions):
        return Applied(change)
    runner, name = LiveRunner(model, run, settings.averaged_inputs, len(ids) == 1), settings.inputs[0]
    known = (sample for sample in runner.samples if sample.ids(name) == ids)
    sample = next(known, None) or Sample(0, {name: Query(ids, (0,))}, 0)
    if not set(change.named_positions) <= set(sample.positions):
        raise LesionError(
            f"That run changes its units {change.at()}, which only its own prompts name. Give one of those."
        )
    query = runner.query(sample, name, change)
    means = runner.means_at(change.where) if change.action == "mean" else None
    return Applied(change, means, change.sources(replace(query, prompt=ids, answer=(0,), whole_word=False)))
