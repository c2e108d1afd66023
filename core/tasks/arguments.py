"""The arguments that come with a user's data, and that are not settings."""

from os import PathLike
from pathlib import Path
from typing import Any

#: The choices that say how a file is read. They shape the rows.
READING = ("columns", "encoding", "lists_as_text", "pair_rows", "prefill")


def taken(given: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove these arguments from `given`, and return those that were there."""
    return {name: given.pop(name) for name in names if name in given}


def file_name(source: Any) -> dict[str, str]:
    """Return the setting that names the user's file, or nothing if the data was no file."""
    return {"source": Path(source).name} if isinstance(source, str | PathLike) else {}
