"""Time and peak memory of a piece of work. Memory is read from /proc, so this needs Linux."""

import ctypes
import gc
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


class Clock:
    """Measures from its creation, or from the last `start`. With `whole`, no loop is sampled."""

    def __init__(self, whole: bool = False) -> None:
        self._whole = whole
        self.start()

    def start(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._before, self._skipped, self._began = megabytes("VmRSS"), 0.0, time.perf_counter()

    def sampled(self, items: Sequence[Item], stride: int) -> Iterator[tuple[int, Item]]:
        """Every `stride`th item with its place, for a loop whose turns cost the same. The rest are charged
        at the mean time of those that ran."""
        chosen, began = list(enumerate(items))[:: 1 if self._whole else stride], time.perf_counter()
        yield from chosen
        self._skipped += (time.perf_counter() - began) * (len(items) / len(chosen) - 1)

    def read(self) -> dict[str, float]:
        return {
            "seconds": time.perf_counter() - self._began + self._skipped,
            "megabytes": megabytes("VmHWM") - self._before,
        }
