"""Running routines on shards of samples, each at most once.

A routine is a function in `core/methods` of a model and plain arguments that returns arrays. Its result is
stored under a digest of the model, the routine and those arguments, and of nothing else. That gives resuming,
and reuse between runs whose settings differ only in what the routine does not see.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from inspect import signature
from typing import Any, Concatenate, ParamSpec, Protocol

import numpy as np

from lesion.core.engine import hardware
from lesion.core.engine.model import Model
from lesion.core.errors import LesionError
from lesion.core.methods.joining import rows_of
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import Identity
from lesion.core.runs import versions
from lesion.core.runs.store import Store
from lesion.core.seeds import digest
from lesion.core.stats.intervals import Arrays

Routine = Callable[..., Arrays]
Arguments = ParamSpec("Arguments")
#: Waits for a shard's arrays and the id of the process that computed them.
Pending = Callable[[], tuple[Arrays, int]]


def shard_key(identity: Identity, routine: Routine, arguments: dict[str, Any]) -> str:
    version = versions.of_routine(routine.__name__, identity.precision)
    return digest(version, identity, routine.__name__, arguments)


class Pool(Protocol):
    """Where one model's shards are computed."""

    #: How many shards to hand over before waiting for the first.
    lookahead: int

    def submit(self, routine: Routine, arguments: dict[str, Any]) -> Pending: ...


def compute(model: Model, routine: Routine, arguments: dict[str, Any]) -> tuple[Arrays, int]:
    try:
        arrays = {name: np.asarray(values) for name, values in routine(model, **arguments).items()}
    except (MemoryError, RuntimeError) as error:  # what a shard keeps between its batches cannot be halved
        if not hardware.out_of_memory(error):
            raise
        raise LesionError(hardware.no_room(model.info.identity.precision)) from None
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise LesionError("A result overflowed. Check the model's weights, and any metric of your own.")
    return arrays, os.getpid()


#: How many shards one call serves on a GPU, which shards that suit two cores would leave idle.
GPU_SHARDS = 16


class LocalPool:
    """Computes shards in this process. The model is loaded only if a shard is missing.

    Up to `together` shards that differ only in their samples are computed in one call, and cut apart again.
    """

    def __init__(self, load: Callable[[], Model], together: int = 1) -> None:
        self._load, self.lookahead = load, together
        #: The shards that wait to be computed together, by all that they have in common.
        self._open: dict[str, tuple[list[dict[str, Any]], Pending]] = {}

    @cached_property
    def model(self) -> Model:
        return self._load()

    def submit(self, routine: Routine, arguments: dict[str, Any]) -> Pending:
        if self.lookahead == 1 or not (declared := rows_of(routine, arguments)):
            return lambda: compute(self.model, routine, arguments)
        name = declared.argument
        others = digest(routine.__name__, arguments | {name: None})
        if others not in self._open:
            shards: list[dict[str, Any]] = []

            @cache
            def together() -> tuple[Arrays, int]:
                self._open.pop(others, None)
                return compute(
                    self.model, routine, arguments | {name: [item for some in shards for item in some[name]]}
                )

            self._open[others] = shards, together
        joined, result = self._open[others]
        first = sum(len(shard[name]) for shard in joined)
        joined.append(arguments)

        def own() -> tuple[Arrays, int]:
            (arrays, worker), rows = result(), slice(first, first + len(arguments[name]))
            return {
                key: values if key in declared.shared else values[rows] for key, values in arrays.items()
            }, worker

        return own


class Runner:
    def __init__(self, info: ModelInfo, pool: Pool, store: Store, workers: set[int]) -> None:
        self.info, self._pool, self.store, self._workers = info, pool, store, workers

    def map(self, routine: Routine, shards: Iterable[dict[str, Any]]) -> Iterator[Arrays]:
        """Each shard's result, in order, whoever computes it. `shards` is read only as far as needed."""
        waiting: deque[Pending] = deque()
        for arguments in shards:
            waiting.append(self._start(routine, arguments))
            if len(waiting) >= self._pool.lookahead:
                yield self._finish(waiting.popleft())
        while waiting:
            yield self._finish(waiting.popleft())

    def call(
        self,
        routine: Callable[Concatenate[Model, Arguments], Arrays],
        *given: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Arrays:
        """Return the result of work that is one shard."""
        _, *arguments = signature(routine).bind(None, *given, **named).arguments.items()
        return self._finish(self._start(routine, dict(arguments)))

    def _start(self, routine: Routine, arguments: dict[str, Any]) -> Pending:
        key = shard_key(self.info.identity, routine, arguments)
        if stored := self.store.read_shard(key):
            return lambda: stored
        pending = self._pool.submit(routine, arguments)

        def keep() -> tuple[Arrays, int]:
            result = pending()
            self.store.write_shard(key, *result)
            return result

        return keep

    def _finish(self, pending: Pending) -> Arrays:
        arrays, worker = pending()
        self._workers.add(worker)
        return arrays
