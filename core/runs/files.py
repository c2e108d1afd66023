"""Writing files so that a reader, or a crash, sees all of one or none of it."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lesion.core.errors import LesionError, NewerFormat, first_line

#: The layout of the store and of run.json. A newer one is refused, never guessed at.
FORMAT = 1
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def is_plain_name(name: object) -> bool:
    """Whether this can name a visible file within a folder, on any system."""
    return (
        isinstance(name, str) and 0 < len(name.encode(errors="replace")) <= 200 and not _UNSAFE.search(name)
    )


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink(missing_ok=True)


@contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LesionError(
            f"Could not write {place}: {error.strerror or first_line(error)}. Free some space or choose "
            "another folder, and run again: finished work is kept."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden path to write a file or a folder at, which then takes `path`'s place in one step.

    If another process finished the same folder first, that one stays: both hold the same result.
    """
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            for file in draft.rglob("*") if draft.is_dir() else [draft]:
                if file.is_file():
                    with file.open("rb+") as handle:
                        os.fsync(handle.fileno())
            try:
                draft.replace(path)
            except OSError:
                if not (draft.is_dir() and path.is_dir()):
                    raise
        finally:
            remove(draft)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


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
