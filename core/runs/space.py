"""How much room the store takes, and freeing the part of it that can be computed again."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from lesion.core.errors import LesionError
from lesion.core.runs import drafts
from lesion.core.runs.files import remove
from lesion.core.runs.store import Store


def readable(size: int) -> str:
    """Return a number of bytes as a text such as `1.25 GB`."""
    return f"{size} B" if size < 1000 else re.sub("(?=[a-zA-Z])", " ", tqdm.format_sizeof(size, "B"), count=1)


def bytes_in(paths: Iterable[Path]) -> int:
    """The size of these files and folders together."""
    total = 0
    for path in paths:
        for file in path.rglob("*") if path.is_dir() else [path]:
            with suppress(OSError):  # removed since it was listed
                total += file.stat().st_size if file.is_file() else 0
    return total


@dataclass(frozen=True)
class Usage:
    """Bytes in the store. Its text is a sentence for the user."""

    runs: int  # with the named sets
    shards: int
    leftovers: int  # of writes that were killed

    @property
    def freeable(self) -> int:
        return self.shards + self.leftovers

    def __str__(self) -> str:
        left = f", {readable(self.leftovers)} left by stopped writes" if self.leftovers else ""
        return (
            f"The store holds {readable(self.runs + self.freeable)}: {readable(self.runs)} of runs{left} and "
            f"{readable(self.shards)} of shards, which are intermediate results and can be computed again."
        )


def _shards(store: Store) -> list[Path]:
    """Return the shards' files. They are told by their names, since the folder may hold other files too."""
    found = store.root.glob("shards/??/*.parquet")
    return [path for path in found if re.fullmatch("[0-9a-f]{64}", path.stem)]


def _folders(store: Store) -> list[Path]:
    """Return the folders in which Lesion writes."""
    places = ("shards/??/", "runs/", "runs/[!.]*/", "sets/", "graphs/", "uploads/", "vectors/")
    return [store.root, *(folder for place in places for folder in store.root.glob(place))]


def _leftovers(store: Store) -> list[Path]:
    return [draft for folder in _folders(store) for draft in drafts.abandoned(folder)]


def usage(store: Store) -> Usage:
    kept = [
        path
        for place in ("runs/[!.]*/[!.]*", "sets/*.json", "graphs/[!.]*", "uploads/[!.]*", "vectors/[!.]*")
        for path in store.root.glob(place)
    ]
    return Usage(bytes_in(kept), bytes_in(_shards(store)), bytes_in(_leftovers(store)))


def free(store: Store, older_than: float = 0) -> int:
    """Delete the shards that are older than so many days, and what killed writes left. Returns the bytes."""
    if not older_than >= 0:
        raise LesionError(f"Shards cannot be {older_than} days old. Give 0 or more.")
    freed, latest = 0, time.time() - older_than * 86400
    for path in _shards(store):
        with suppress(FileNotFoundError):
            facts = path.stat()
            if not older_than or facts.st_mtime < latest:
                remove(path)
                freed += facts.st_size
    for draft in _leftovers(store):
        freed += bytes_in([draft])
        remove(draft)
    for folder in _folders(store):
        drafts.sweep(folder)
    return freed
