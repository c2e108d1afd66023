"""Writing files so that a reader, or a crash, sees all of one or none of it."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lesion.core.errors import LesionError, NewerFormat, first_line
from lesion.core.runs import drafts

#: The layout of the store and of run.json. A newer one is refused, never guessed at.
FORMAT = 1
_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def is_plain_name(name: object) -> bool:
    """Whether this can name a visible file within a folder, on any system."""
    return (
        isinstance(name, str) and 0 < len(name.encode(errors="replace")) <= 200 and not _UNSAFE.search(name)
    )


def is_refused_write(error: BaseException) -> bool:
    """Whether the disk, and not the data, is at fault."""
    return isinstance(error, OSError) and error.errno in (*_FULL, *_READ_ONLY)


@contextmanager
def writing(place: Path, action: str = "write") -> Iterator[None]:
    """Turn a failed write into a sentence that tells a full disk from a read-only one."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else first_line(error)
        elsewhere = "choose another folder (for the store, with LESION_CACHE)"
        if error.errno in _FULL:
            cause = (
                f"the disk is full ({reason}). Free some space, as `lesion runs clean` does, or {elsewhere}"
            )
        elif error.errno in _READ_ONLY:
            cause = f"the folder is read-only ({reason}). Get permission to write there, or {elsewhere}"
        else:
            cause = f"{reason}. Check that path, or {elsewhere}"
        raise LesionError(
            f"Could not {action} {place}: {cause}. Then try again: finished work is kept."
        ) from error


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A hidden path in this folder, which is removed afterwards, or by the next writer there after a kill."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts.sweep(folder)
    draft = folder / drafts.new_name()
    try:
        yield draft
    finally:
        drafts.drop(draft)


def flush(path: Path) -> None:
    """Put a file, or every file of a folder, on the disk."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden path to write a file or a folder at, which then takes `path`'s place in one step.

    If another process finished the same folder first, that one stays: both hold the same result.
    """
    with writing(path), draft_in(path.parent) as draft:
        yield draft
        flush(draft)
        try:
            draft.replace(path)
        except OSError:
            if not (draft.is_dir() and path.is_dir()):
                raise


def remove(path: Path) -> None:
    """Delete a file or a folder in one step, or say why it cannot be."""
    with writing(path, "delete"), suppress(FileNotFoundError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        if not all(os.access(folder, os.W_OK) for folder, _, _ in os.walk(path)):
            raise OSError(errno.EACCES, "Permission denied")
        with draft_in(path.parent) as draft:
            path.rename(draft)


def json_bytes(value: Any) -> bytes:
    """Half a character, as a badly encoded argument gives, is written as its JSON escape."""
    return (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_bytes(json_bytes(value))


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON object of ours, refused if a newer Lesion wrote it."""
    try:
        value = json.loads(path.read_bytes())
        newer = value["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise LesionError(
            f"{path} is missing, damaged or not Lesion's ({first_line(error)}). Restore it, or run again."
        ) from error
    if newer:
        raise NewerFormat(
            f"{path} has format {value['format']}, and this Lesion reads up to {FORMAT}. Upgrade Lesion."
        )
    return dict(value)
