"""Keeping the path of a local model out of what is made to be sent: a report, an archive or a model card."""

import re
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

#: The settings that name a second model.
_OTHER_MODELS = ("samples_from", "importance_from")


def is_path(name: str) -> bool:
    """Return whether a model's name is a folder's whole path. The run may have been made on another system."""
    return PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()


def short_name(name: str) -> str:
    """Return a hub id as it is, and of a path only the folder's own name."""
    return PureWindowsPath(name).name if is_path(name) else name


def text_without_paths(text: str, record: dict[str, Any]) -> str:
    """Return a text about a run, with each of that run's local models called by its folder's name."""
    names = [record["model"]["name"], *(record["settings"].get(key) or "" for key in _OTHER_MODELS)]
    for name in sorted(filter(is_path, names), key=len, reverse=True):
        short = short_name(name).replace("\\", r"\\")
        text = re.sub(rf"(?<![\w/]){re.escape(name)}(?![\w/-])", short, text)
    return text


def record_without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """Return a run's record with each local model named as ./NAME, which cannot be taken for a hub id."""

    def relative(name: str) -> str:
        return f"./{short_name(name)}" if is_path(name) else name

    settings = record["settings"]
    return record | {
        "model": record["model"] | {"name": relative(record["model"]["name"])},
        "settings": settings | {key: relative(settings[key]) for key in _OTHER_MODELS if settings.get(key)},
    }
