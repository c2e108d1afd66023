"""What a study should cost, from operation counts. These are estimates, for a button or a plan."""

import shutil
from collections.abc import Sequence

import psutil

from lesion.core.stages.settings import Settings
from lesion.core.tasks.registry import TASKS

#: Operations a second in float32: of one AVX2 core, and of an NVIDIA GPU (an A100's peak is 19.5e12).
CORE_RATE = 60e9
GPU_RATE = 15e12


def operations(
    settings: Settings, stages: Sequence[str], parameters: float, heads: float | None = None
) -> float:
    """Floating-point operations: each token through the whole model takes two a parameter."""
    heads = heads or 480 * (parameters / 362e6) ** 0.33  # roughly, over the listed models
    kind = TASKS[settings.study]
    sizes = kind.sizes(settings, heads)
    return 2 * parameters * sum(kind.stages[name].cost(settings, sizes) for name in stages)


def machine_rate(device: str) -> float:
    """Operations a second. It is assumed, not measured: a brief measurement on a busy machine is far off."""
    if device.startswith("cuda") or (device == "auto" and shutil.which("nvidia-smi")):
        return GPU_RATE
    return CORE_RATE * (psutil.cpu_count(logical=False) or 1)


def duration(seconds: float) -> str:
    """A time, with no more precision than an estimate has."""
    for unit, length, limit in (("minute", 60, 90), ("hour", 3600, 48), ("day", 86400, float("inf"))):
        if seconds < limit * length:
            count = max(1, round(float(f"{seconds / length:.2g}")))
            return f"{count:,} {unit}{'s' if count != 1 else ''}"
    raise AssertionError
