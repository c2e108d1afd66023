"""Time and peak memory of a piece of work. Memory is read from /proc, so this needs Linux."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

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
        """Yield every `stride`th item with its place, and charge the others at the mean time of those that ran."""
        chosen, began = list(enumerate(items))[:: 1 if self._whole else stride], time.perf_counter()
        yield from chosen
        self._skipped += (time.perf_counter() - began) * (len(items) / len(chosen) - 1)

    def read(self) -> dict[str, float]:
        return {
            "seconds": time.perf_counter() - self._began + self._skipped,
            "megabytes": megabytes("VmHWM") - self._before,
        }


def in_turn(rounds: int, entries: Mapping[str, Callable[[Clock], object]]) -> list[dict[str, Any]]:
    """Time some entries in an order that rotates. Return a row for each, with its ratio to its round's first entry."""
    names, rows = list(entries), []
    for number in range(rounds):
        found = {}
        for name in names[number % len(names) :] + names[: number % len(names)]:
            clock = Clock()
            entries[name](clock)
            found[name] = clock.read()
        first = found[names[0]]["seconds"]
        rows += [{"entry": name, **found[name], "ratio": found[name]["seconds"] / first} for name in names]
    return rows
