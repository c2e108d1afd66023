"""One library with its model, in a process of its own, doing the work that it is sent a line at a time."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import torch

from .clock import Clock
from .peers import PEERS
from .scores import Job

ROOT = Path(__file__).parents[1]
#: Lesion's entries in the precisions that round differences.
NARROW = {"Lesion, 8bit": "8bit", "Lesion, bfloat16": "bfloat16"}


class Worker(Protocol):
    def __call__(self, way: str, work: str, job: Job, whole: bool = False) -> dict[str, Any]:
        """`way` names a module of entries. Returns the `seconds`, `megabytes` and flat `values`."""


@contextmanager
def started(python: str, library: str, model: str, root: Path = ROOT) -> Iterator[Worker]:
    """Start a worker. `root` is the checkout whose worker and whose Lesion it is."""
    path = {} if root == ROOT else {"PYTHONPATH": str(root.parent)}
    command, pipe = [python, "-m", __spec__.name, library, model], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd=root, env=os.environ | path
    ) as process:

        def reply() -> Any:
            if not (process.stdout and (line := process.stdout.readline())):
                raise SystemExit(f"The {library} worker stopped. Its error is above.")
            return json.loads(line)

        def ask(way: str, work: str, job: Job, whole: bool = False) -> dict[str, Any]:
            print(json.dumps([way, work, job, whole]), file=process.stdin, flush=True)
            return reply()

        reply()  # loaded
        yield ask


@cache
def _kernels() -> ModuleType:
    """Load the one file of Lesion's that a peer uses, since Lesion is not installed beside the peers."""
    kernels = ModuleType("kernels")
    SourceFileLoader("kernels", str(ROOT / "core/engine/kernels.py")).exec_module(kernels)
    return kernels


def _lesions_kernels(hidden: int) -> AbstractContextManager[Any]:
    """Return Lesion's choice of float32 matmul. It is open to any program, so a peer's fastest entry has it too."""
    return _kernels().fastest(torch.device("cpu"), hidden**2)


def serve(library: str, name: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries may print
    if library in ("Lesion", *NARROW):
        precision = NARROW.get(library, "float32")
        model = import_module("lesion.core").load_model(name, precision=precision, device="cpu")
    else:
        torch.set_grad_enabled(False)
        model = PEERS[library](name)
        model.logits(torch.arange(32).view(2, -1), {})  # warm, as Lesion is from its self-check
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        way, work, job, whole = json.loads(line)
        entry = getattr(import_module(f".{way}", __package__), work)
        with _lesions_kernels(model.net.config.hidden_size) if way == "fastest" else nullcontext():
            clock = Clock(whole)
            values = entry(model, job, clock)
        print(json.dumps(clock.read() | {"values": values.flatten().tolist()}), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
