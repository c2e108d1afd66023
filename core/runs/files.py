"""Writing files so that a reader, or a crash, sees all of one or none of it."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lesion.core.errors import LesionError, NewerFormat, first_line
from lesion.core.runs.drafts import draft_in

#: The layout of the store and of run.json. A newer one is refused, never guessed at.
FORMAT = 1
_RESTORE = "Restore it, or run again."
_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def is_plain_name(name: object) -> bool:
    """Whether this can name a visible file within a folder, on any system."""
    return (
        isinstance(name, str) and 0 < len(name.encode(errors="replace")) <= 200 and not _UNSAFE.search(name)
    )


def is_refused_write(error: BaseException) -> bool:
    """Return whether an error says that the disk is full or read-only."""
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


def flush(path: Path) -> None:
    """Put a file, or every file of a folder, on the disk."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path at which to write a file or a folder. That then takes the place of `path` in one step.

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
    """Return a value as JSON in UTF-8. A lone surrogate, which UTF-8 cannot hold, is written as its escape."""
    return (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_bytes(json_bytes(value))


class _Versioned(BaseModel, strict=True):
    format: int


def read_versioned(
    path: Path, fields: type[BaseModel] = _Versioned, remedy: str = _RESTORE
) -> dict[str, Any]:
    """Return a JSON object of ours that has these fields. One that a newer Lesion wrote is refused."""
    try:
        value: dict[str, Any] = json.loads(path.read_bytes())
        if (written := _Versioned.model_validate(value).format) > FORMAT:
            raise NewerFormat(
                f"{path} has format {written}, and this Lesion reads up to {FORMAT}. Upgrade Lesion."
            )
        fields.model_validate(value)
    except ValidationError as error:
        field = next(iter(error.errors()[0]["loc"]), "format")
        raise LesionError(f"{path} is damaged or not Lesion's: it has no valid {field}. {remedy}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise LesionError(
            f"{path} is missing, damaged or not Lesion's ({first_line(error)}). {remedy}"
        ) from error
    return value
