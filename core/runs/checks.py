"""Remembering a passed self-check, so that a model is checked once and not at every start."""

from contextlib import suppress
from importlib.metadata import version

import torch

from lesion.core.engine.model import Model
from lesion.core.loading import loading
from lesion.core.loading.self_check import settle_arithmetic
from lesion.core.model.info import ModelInfo
from lesion.core.runs.store import PACKAGE, Store
from lesion.core.seeds import digest

#: Read once: a lookup walks `sys.path`, which another thread may be changing while a study runs.
_LIBRARIES = [version(name) for name in ("torch", "transformers", "bitsandbytes", "peft")]


def _key(info: ModelInfo) -> str:
    """Return a digest of all that the self-check depends on, which includes Lesion's own source code."""
    folders = [PACKAGE / "core" / name for name in ("model", "engine", "loading")]
    code = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py"))]
    gpus = (
        [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
        if "cuda" in info.device
        else []
    )
    return digest(info.identity, info.device, gpus, torch.backends.cpu.get_cpu_capability(), _LIBRARIES, code)


def load_checked(info: ModelInfo, store: Store) -> Model:
    passed = store.root / "checks" / _key(info)
    if passed.exists():
        settle_arithmetic(model := loading.load_weights(info))
        return model
    model = loading.load(info)
    with suppress(OSError):  # a store that cannot be written costs only the check next time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return model
