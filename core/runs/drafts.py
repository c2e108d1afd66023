"""Drafts: hidden files and folders that are being written or removed.

A draft's owner holds a lock on an empty file beside it. The system releases that lock if the owner is killed.
"""

import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_NAME = re.compile(r"\.(?P<host>[0-9a-f-]+)-[0-9a-f]{32}\.(draft|lock)")
_LONGEST_WRITE = 24 * 3600  # seconds


def _lock_of(draft: Path) -> Path:
    return draft.with_suffix(".lock")


def _drop(path: Path) -> None:
    """Remove a file or a folder if that is possible now. If not, a later sweep does."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _claim(path: Path, held: ExitStack) -> bool:
    """Return whether a draft, or a draft's lock, is abandoned. If so, `held` takes its lock."""
    if not (found := _NAME.fullmatch(path.name)):
        return False
    try:
        if (
            found["host"] != _HOST
        ):  # many shared disks keep a lock within one machine, so only the age can tell
            changed = [file.lstat().st_mtime for file in (path, _lock_of(path)) if file.exists()]
            return time.time() - max(changed, default=0) > _LONGEST_WRITE
        if _lock_of(path).exists():
            held.enter_context(FileLock(_lock_of(path), blocking=False))
    except OSError:  # the lock is held, or is another user's
        return False
    return True


def is_abandoned(path: Path) -> bool:
    """Return whether this is a draft that no process is working on."""
    with ExitStack() as held:
        return _claim(path, held)


def abandoned(folder: Path) -> list[Path]:
    return [path for path in folder.glob(".*.draft") if is_abandoned(path)]


def sweep(folder: Path) -> None:
    """Remove what killed processes left in a folder."""
    for path in list(folder.glob(".*")):
        with ExitStack() as held:
            if _claim(path, held):
                _drop(path)
                _drop(_lock_of(path))


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a hidden path in this folder. It is removed afterwards, or after a kill by the next writer there."""
    folder.mkdir(parents=True, exist_ok=True)
    sweep(folder)
    while True:
        draft = folder / f".{_HOST}-{uuid.uuid4().hex}.draft"
        try:
            with FileLock(_lock_of(draft)):
                if _lock_of(draft).exists():  # another's sweep can take the file before it is locked
                    yield draft
                    return
        finally:
            _drop(draft)
            _drop(_lock_of(draft))
