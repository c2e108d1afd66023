"""Computing shards on Ray actors that each hold the model."""

import logging
import math
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lesion.core.engine import hardware
from lesion.core.engine.model import Model
from lesion.core.errors import LesionError, first_line
from lesion.core.loading.loading import describe, load
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import GB, ModelSpec
from lesion.core.runs.runner import Pending, Routine, compute
from lesion.core.stats.intervals import Arrays

_RETRIES = 3


class Worker:
    """An actor. Ray starts it again if it dies, and it then loads the model again."""

    def __init__(self, spec: ModelSpec, threads: int) -> None:
        self._spec = spec
        self._model: Model | None = None
        torch.set_num_threads(threads)

    def compute(self, routine: Routine, arguments: dict[str, Any]) -> tuple[Arrays, int] | LesionError:
        try:
            return compute(self._loaded(), routine, arguments)
        except LesionError as error:
            return LesionError(str(error))  # returned, or Ray would wrap it in a traceback

    def _loaded(self) -> Model:
        self._model = self._model or load(describe(self._spec))
        return self._model


def _gpu_bytes(ray: Any, info: ModelInfo) -> int:
    """Return the memory of one of the cluster's GPUs, or 0 if the model is to run on the CPU."""
    if info.device == "cpu" or not ray.cluster_resources().get("GPU"):
        return 0
    return int(ray.get(ray.remote(hardware.capacity).options(num_cpus=0, num_gpus=0.001).remote("cuda:0")))


def placement(
    info: ModelInfo, nodes: list[dict[str, Any]], workers: int | None, gpu_bytes: int
) -> tuple[int, float]:
    """How many actors to start, and how many GPUs each takes. One actor's GPUs are all on one node."""
    alive = [node["Resources"] for node in nodes if node["Alive"]]
    needs = f"{info.identity.name} needs about {info.memory / GB:.0f} GB in {info.identity.precision}"
    remedy = f"Choose {hardware.smaller(info.identity.precision)}"
    if not gpu_bytes:
        return workers or len(alive), 0
    gpus, each = [int(node.get("GPU", 0)) for node in alive], math.ceil(info.memory / gpu_bytes)
    whole = sum(count // each for count in gpus)
    if not whole:
        raise LesionError(
            f"{needs}, which is {each} of this cluster's GPUs, and no node has more than {max(gpus)}. {remedy}."
        )
    most = whole * max(1, int(gpu_bytes // info.memory))
    if (count := workers or whole) > most:
        raise LesionError(
            f"{needs}, so this cluster's GPUs hold at most {most} workers. Ask for fewer. {remedy}."
        )
    return count, each if count <= whole else 1 / math.ceil(count / whole)


class RayPool:
    def __init__(
        self, ray: Any, info: ModelInfo, workers: int | None, local: bool, wait: Callable[[], None]
    ) -> None:
        self._ray, self._wait = ray, wait
        count, share = placement(info, ray.nodes(), workers, _gpu_bytes(ray, info))
        need = count * info.memory
        if local and need > (room := hardware.capacity(info.device)):
            raise LesionError(
                f"{count} workers each hold the model, and need about {need / GB:.0f} GB of this machine's "
                f"{room / GB:.0f}. Use fewer workers, or a lower precision."
            )
        cores = torch.get_num_threads() if local else ray.cluster_resources().get("CPU", 1)
        threads = max(1, int(cores // count))
        actor = ray.remote(Worker).options(
            num_cpus=0,
            num_gpus=share,
            max_restarts=-1,
            max_task_retries=_RETRIES,
            scheduling_strategy="SPREAD",
        )
        spec = info.spec
        if spec.device.startswith("cuda"):  # Ray shows each actor only its own GPUs
            spec = ModelSpec(spec.name, spec.precision, "cuda", spec.revision)
        self._actors = [actor.remote(spec, threads) for _ in range(count)]
        self._jobs: list[list[Any]] = [[] for _ in range(count)]
        self._turn = 0
        self.lookahead = 2 * count

    def submit(self, routine: Routine, arguments: dict[str, Any]) -> Pending:
        for jobs in self._jobs:
            jobs[:] = self._ray.wait(jobs, num_returns=len(jobs), timeout=0)[1] if jobs else []
        count = len(self._actors)
        self._turn = min(range(count), key=lambda n: (len(self._jobs[n]), (n - self._turn - 1) % count))
        job = self._actors[self._turn].compute.remote(routine, arguments)
        self._jobs[self._turn].append(job)
        return lambda: self._result(job)

    def _result(self, job: Any) -> tuple[Arrays, int]:
        while not self._ray.wait([job], timeout=0.5)[0]:
            self._wait()
        try:
            result = self._ray.get(job)
        except self._ray.exceptions.RayError as error:
            raise LesionError(
                f"A Ray worker failed on the same shard {_RETRIES + 1} times or could not start "
                f"({first_line(getattr(error, 'cause', None) or error)}). Check that every node has this "
                "Lesion and enough memory, or use fewer workers, and run again: finished shards are kept."
            ) from error
        if isinstance(result, LesionError):
            raise result
        return result

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)


def _require_listening(address: str) -> None:
    """Refuse an address at which nothing listens. Ray itself would go on trying it for many minutes."""
    if found := re.fullmatch(r"(?:ray://)?(.+):(\d+)", address):
        try:
            socket.create_connection((found[1].strip("[]"), int(found[2])), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise LesionError(
                f"Nothing answers at {address} ({first_line(error)}). Give the address that `ray start` printed."
            ) from error


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Yield Ray, joined at `address`. With no address it is started here, on loopback and with no dashboard."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # read at import; it selects loopback
    try:
        import ray
    except ImportError as error:
        raise LesionError('Workers need Ray. Install it with `pip install "ray>=2.61,<3"`.') from error
    if ray.is_initialized():
        yield ray
        return
    if address:
        _require_listening(address)
    options = {"address": address} if address else {"address": "local", "include_dashboard": False}
    try:
        ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise LesionError(
            f"Ray could not start at {address or 'this machine'}: {first_line(error)}. Check the address "
            "with `ray status`, or run without workers."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()
