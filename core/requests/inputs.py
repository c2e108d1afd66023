"""From the user's data and choices to a study's settings, in the same way for every interface."""

import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from lesion.core.data import sources
from lesion.core.data.reading import decoding, files, graphs, side_texts
from lesion.core.data.reading.layouts import PROMPTS
from lesion.core.data.reading.rows import Rows
from lesion.core.errors import LesionError, keyword
from lesion.core.stages.settings import Settings
from lesion.core.stages.task import Task
from lesion.core.tasks.pairs.reading import settings_for
from lesion.core.tasks.pairs.settings import PairSettings
from lesion.core.tasks.registry import OWN_PAIRS, TASKS


def read_graph(given: dict[str, Any]) -> None:
    """Put the contents of a `graph.json` in the place of its path."""
    if (path := given.pop("graph", None)) is not None:
        if not isinstance(path, str | PathLike):
            raise LesionError(
                f"The setting {keyword('graph')} is {path!r:.60}. It must be the path of a graph.json."
            )
        given |= {"graph": graphs.read(Path(path)), "graph_file": Path(path).name}


def read_side_texts(given: dict[str, Any]) -> None:
    """Make the texts for side effects, given as a file or as a list, the lines that the settings hold."""
    for name in ("side_text", "related"):
        value = given.get(name)
        # One word is no text, so it is taken for a file's name, and a mistyped name gets an error.
        named = isinstance(value, str) and (len(value.split()) == 1 or os.path.isfile(value))  # noqa: PTH113
        if isinstance(value, PathLike) or (isinstance(value, str) and named):
            given[name] = _side_file(Path(value), name)
        elif isinstance(value, list | tuple):
            given[name] = "\n".join(map(_side_line, value))


def _side_line(item: Any) -> str:
    """A text, or a prompt with its answer, on one line."""
    if isinstance(item, list | tuple):
        return f" {side_texts.ARROW} ".join(str(part).replace("\n", "↵") for part in item[:2])
    return " ".join(str(item).splitlines())


def _side_file(path: Path, name: str) -> str:
    if name == "related" and path.suffix.lower() != ".txt":
        return "\n".join(map(_side_line, sources.load(path, PROMPTS).rows))
    if not (text := decoding.decode(files.read_bytes(path), None)[0]).strip():
        raise LesionError(f"{path} is empty. Write one text on each line.")
    return text


def _hold_out_for(task: Task, stages: Sequence[str] | None, given: dict[str, Any]) -> None:
    """Hold half of the rows out if a named stage needs that, unless the user said whether to."""
    named = [stages] if isinstance(stages, str) else stages if isinstance(stages, list | tuple | set) else ()
    if "hold_out" in task.settings.options():
        given.setdefault(
            "hold_out", any(task.stages[name].holds_out for name in named if name in task.stages)
        )


def pair_settings(found: Rows, preset: str, stages: Sequence[str] | None, **given: Any) -> PairSettings:
    """Return the settings for pairs that are already read."""
    _hold_out_for(OWN_PAIRS, stages, given)
    return settings_for(found, preset, given)


def read_settings(
    name: str, source: sources.Source | None, preset: str, stages: Sequence[str] | None, given: dict[str, Any]
) -> tuple[Settings, Rows | None]:
    """Return a task's settings from what the user gave, and the rows that were read for them, if any were."""
    if name not in TASKS:
        raise LesionError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    task = TASKS[name]
    if source is not None and task.read is None:
        readers = ", ".join(other for other in TASKS if TASKS[other].read)
        raise LesionError(
            f"The task {name} reads no data. Leave out {keyword('data')}, or choose a task that does: {readers}."
        )
    read_graph(given)
    read_side_texts(given)
    _hold_out_for(task, stages, given)
    return task.read(source, preset, given) if task.read else (task.settings.preset(preset, **given), None)
