"""Swapping a finished export for the one before it, in a folder that may hold the user's files too.

No system replaces several files in one step, so the swap only renames, in an order that can be undone:
the old files out, `run.json` first, and then the new ones in, `run.json` last. A folder thus never mixes two
exports, and has a `run.json` only while it is whole. An error undoes the swap at once. After a kill, both
exports lie whole in and under the folder, and the next export to it puts the old one back before it begins.
"""

import json
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from lesion.core.errors import LesionError
from lesion.core.export.ownership import checksum
from lesion.core.runs import drafts
from lesion.core.runs.files import flush, remove

_SWAP = ".lesion-swap"  # holds `new/`, `old/`, and an empty file with the name of its owner's draft
_lock = threading.RLock()


def _names(folder: Path) -> list[str]:
    """A folder's files, with `run.json` last."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return sorted(names, key=lambda name: (name == "run.json", name))


def _move(name: str, source: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)


def _settle(folder: Path) -> None:
    """Undo a swap that did not reach its last step, and remove what is left of it."""
    new, old = folder / _SWAP / "new", folder / _SWAP / "old"
    if (new / "run.json").exists():
        for name, written in json.loads((new / "run.json").read_bytes())["sha256"].items():
            if not (new / name).exists() and checksum(folder / name) == written:
                _move(name, folder, new)
        for name in _names(old):
            if not (folder / name).exists():
                _move(name, old, folder)
    remove(folder / _SWAP)


def recover(folder: Path) -> None:
    """Settle a swap whose process was killed."""
    with _lock:
        for owner in (folder / _SWAP).glob(".*.draft"):
            if not drafts.is_abandoned(folder / owner.name):
                raise LesionError(
                    f"Another process is exporting to {folder}. Try again when it has finished."
                )
            _settle(folder)


def swap_in(draft: Path, folder: Path, to_replace: Callable[[], Collection[str]]) -> None:
    """Move the files of `draft/new` into the folder, in the place of those that `to_replace` names.

    That is asked once no other export can change the folder, and may raise to call the swap off.
    """
    swap = folder / _SWAP
    (draft / draft.name).touch()
    flush(draft)
    with _lock:
        recover(folder)
        draft.rename(swap)  # fails if another process got there first
        try:
            for name in sorted(to_replace(), key=lambda name: name != "run.json"):
                _move(name, folder, swap / "old")
            for name in _names(swap / "new"):
                _move(name, swap / "new", folder)
        finally:
            with suppress(OSError, LesionError):  # the next export tries again
                _settle(folder)
