"""How much memory this machine and its NVIDIA GPUs have, without importing torch."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil

from lesion.core.model.spec import GB


class Room(NamedTuple):
    bytes: int
    words: str  # such as "48 GB on 2 GPUs"


def ram() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is lower."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    total = int(psutil.virtual_memory().total)
    return min(total, int(text)) if text.isdigit() else total


def installed_gpus() -> list[tuple[str, int]]:
    """Return each GPU's UUID and its memory in bytes. The list is empty without a working driver."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    cells = [line.partition(", ") for line in lines.splitlines()]
    return [(uuid, int(size) * 2**20) for uuid, _, size in cells if size.isdigit()]


def _visible_gpus() -> list[int]:
    gpus, chosen = installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [size for _, size in gpus]
    names = [name.strip() for name in chosen.split(",") if name.strip()]
    return [
        size
        for name in names
        for n, (uuid, size) in enumerate(gpus)
        if name == str(n) or uuid.startswith(name)
    ]


def room(device: str = "auto") -> Room:
    """The memory that a model on this device would have."""
    gpus = [] if device in ("cpu", "mps") else _visible_gpus()
    if (number := device.removeprefix("cuda:")).isdigit():
        gpus = gpus[int(number) : int(number) + 1]
    if not gpus:
        return Room(ram(), f"{ram() / GB:.0f} GB of RAM")
    where = "its GPU" if len(gpus) == 1 else f"{len(gpus)} GPUs"
    return Room(sum(gpus), f"{sum(gpus) / GB:.0f} GB on {where}")
