"""The runner that computes an experiment now, on a stored run's samples, and keeps its passes for the next one."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np

from lesion.core.engine.model import Model
from lesion.core.engine.scoring import Baseline, Scores
from lesion.core.errors import LesionError
from lesion.core.experiments.runner import ExperimentRunner
from lesion.core.experiments.samples import Sample, read_targets, with_role
from lesion.core.methods import ablation
from lesion.core.methods.changed_metric import on_baseline
from lesion.core.methods.means import MeanPlan
from lesion.core.model.answers import LAST, Pair, Query
from lesion.core.model.changes import INTACT, Change
from lesion.core.model.directions import Steering
from lesion.core.model.names import made_with
from lesion.core.model.positions import Where, parse_positions
from lesion.core.model.units import KINDS, Unit
from lesion.core.requests.execute import store_for
from lesion.core.runs import upgrade
from lesion.core.runs.run import Run
from lesion.core.runs.runner import compute, shard_key
from lesion.core.runs.shards import chunks
from lesion.core.runs.store import Store
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.registry import from_record

Item = TypeVar("Item")
#: Plain passes before the last position are kept between toggles only if they take fewer bytes than this.
_KEPT_BYTES = 1e9
#: The scores of so many changes are kept for each step of an experiment.
_KEPT_SCORES = 256


class LiveRunner(ExperimentRunner):
    """The app's tabs share one, each from threads of its own. A lock guards what is computed once and kept."""

    def __init__(self, model: Model, run: Run, averaged: Sequence[str], store: Store) -> None:
        """The run gives the samples. It may be of another precision than the model."""
        super().__init__(model.info, averaged, store, from_record(run.record).bos)
        self.model, self.samples = model, read_targets(upgrade.targets_of(run))
        record, identity = run.record, model.info.identity
        same_weights = made_with(record, identity) and record["model"]["precision"] == identity.precision
        same_means = tuple(averaged) == from_record(record).averaged_inputs and not upgrade.pooled_means(
            record
        )
        # The stored means are of the last position, and do not serve where that is also the first.
        short = any(len(query.prompt) == 1 for sample in self.samples for query in sample.inputs.values())
        self._stored = run if "means" in run and same_weights and same_means and not short else None
        self._shards = store_for(model, store)
        self._averaging, self._recording, self._keeping = (
            threading.RLock(),
            threading.Lock(),
            threading.Lock(),
        )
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
        """The sums are a shard, so they are computed once for a model. A study of the same samples shares it."""
        routine, arguments = (
            ablation.activation_sums,
            {"rows": plan.averaged(), "where": plan.where, "width": plan.size},
        )
        key = shard_key(self.info.identity, routine, arguments)
        if not (shard := self._shards.read_shard(key)):
            shard = compute(self.model, routine, arguments)
            with suppress(LesionError):  # a store that cannot be written costs only this pass next time
                self._shards.write_shard(key, *shard)
        return shard[0]

    @cached_property
    def _stored_means(self) -> Arrays:
        groups = () if self._stored is None else self._stored["means"].groupby("kind")
        return {
            str(kind): np.stack([np.stack(list(rows["values"]))] * (LAST + 1), axis=1)
            for kind, rows in groups
        }

    def _computed_means(self, where: Where) -> Arrays:
        if where in self._means:  # so that nobody waits for another table than the one that they need
            return self._means[where]
        with self._averaging:
            return super().means_at(where)

    def means_at(self, where: Where) -> Arrays:
        return self._stored_means if where == "last" and self._stored_means else self._computed_means(where)

    def means_for(self, change: Change, short_prompt: bool = False) -> Arrays:
        """Return the means that a change takes, if it takes any. A `short_prompt` has one token."""
        if not change.takes_values or change.action != "mean":
            return {}
        return self._computed_means(change.where) if short_prompt else self.means_at(change.where)

    def samples_at_once(self, change: Change, inputs: int) -> int:
        return 2 * math.ceil(
            (16 if change.where == "last" else 8) / inputs
        )  # even, since the first step is half

    def advance(self, label: str, done: int, total: int) -> None:
        """The panel follows the steps themselves."""

    def _baseline(self, queries: tuple[Query, ...], sort: Change) -> Baseline:
        with self._keeping:
            others = list(self._baselines.values())
        baseline = Baseline(self.model, queries, [sort], self.means_for(sort), others)
        with self._keeping:
            self._baselines[id(baseline)] = baseline
        return baseline

    def scores(self, queries: Sequence[Query], changes: Sequence[Change], size: int) -> Iterator[Arrays]:
        sort = sort_of(next((change for change in changes if not change.is_empty), INTACT))
        passes, scores = self._passes(sort), self._scores(sort)
        # Each token keeps every layer's input, keys and values, in float32.
        tokens = sum(len(query.ids) for query in queries)
        keeps = sort.where == "last" or 3 * 4 * tokens * self.shape.layers * self.shape.hidden < _KEPT_BYTES
        for step in _steps(queries, size):
            known = scores[step] if 0 < len(scores.get(step, ())) < _KEPT_SCORES else {}
            if new := [change for change in dict.fromkeys(changes) if change not in known]:
                # With the plain pass kept, a change starts at its own layer and, at the last position, is one token.
                if (baseline := passes.get(step)) is None:
                    with self._recording:  # another thread may be at this very step
                        baseline = passes.get(step) or self._baseline(step, sort)
                        passes |= {step: baseline} if keeps else {}
                found = baseline.under(new)
                known = scores[step] = known | {
                    change: found[place : place + 1] for place, change in enumerate(new)
                }
            joined = Scores.join([known[change] for change in changes])
            yield {name: values.swapaxes(0, 1) for name, values in vars(joined).items()}

    def metric(self, rows: Sequence[tuple[Query, Pair]], change: Change, name: str) -> np.ndarray:
        """Return a metric as rows × (intact, changed), from the plain passes that scoring those rows has kept."""
        sort, parts = sort_of(change), []
        for step in _steps(rows, self.samples_at_once(change, 1)):
            queries = tuple(replace(query, also=()) for query, _ in step)
            baseline = self._passes(sort).get(queries) or self._baseline(queries, sort)
            parts.append(on_baseline(baseline, [pair for _, pair in step], change, name))
        return np.concatenate(parts)


def _steps(items: Sequence[Item], size: int) -> list[tuple[Item, ...]]:
    """Cut samples into steps of this size, after a first one of half as many."""
    return [tuple(step) for step in (items[: size // 2], *chunks(items[size // 2 :], size))]


def sort_of(change: Change) -> Change:
    """Return a change that stands for all with this one's action and positions, whatever they act on."""
    positions = parse_positions(",".join(part.positions for part in change.parts)) or change.positions
    sort = Change(frozenset(Unit(kind, 0) for kind in KINDS), "zero", positions)
    if not change.takes_values:
        return sort
    # A direction also acts on the shared tokens that a mean or a donor leaves alone.
    steering = [Steering("any", positions=positions)] if change.directions else []
    return replace(sort, action=change.action).steering(steering)
