"""From the user's data and choices to a study's settings, in the same way for every interface."""

import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from lesion.core.data.reading import decoding, files, graphs, side_texts, sources, texts
from lesion.core.data.reading.layouts import PAIRS, PROMPTS, WORDS
from lesion.core.data.reading.rows import Rows
from lesion.core.data.templates import builtin
from lesion.core.errors import LesionError, keyword
from lesion.core.methods.metrics import METRICS, OWN
from lesion.core.stages.settings import Settings
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.pairs.settings import PairSettings
from lesion.core.tasks.registry import TASKS
from lesion.core.tasks.typos.settings import TypoSettings

#: The choices that say how a file is read. They shape the rows, and are not settings themselves.
READING = ("columns", "encoding", "lists_as_text", "pair_rows", "prefill")


def _taken(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: given.pop(name) for name in names if name in given}


def read_graph(given: dict[str, Any]) -> None:
    """Put the contents of a `graph.json` in the place of its path."""
    if (path := given.pop("graph", None)) is not None:
        if not isinstance(path, str | PathLike):
            raise LesionError(
                f"The setting {keyword('graph')} is {path!r:.60}. It must be the path of a graph.json."
            )
        given["graph"] = graphs.read(Path(path))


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
        return f" {side_texts.ARROW} ".join(str(part).replace("\n", "\\n") for part in item[:2])
    return " ".join(str(item).splitlines())


def _side_file(path: Path, name: str) -> str:
    if name == "related" and path.suffix.lower() != ".txt":
        return "\n".join(map(_side_line, sources.load(path, PROMPTS).rows))
    if not (text := decoding.decode(files.read_bytes(path), None)[0]).strip():
        raise LesionError(f"{path} is empty. Write one text on each line.")
    return text


def holds_out(stages: Sequence[str] | None, given: dict[str, Any]) -> Any:
    """Half of the rows are held out if a stage needs that, unless `hold_out` is given."""
    known = TASKS["pairs"].stages
    named = [stages] if isinstance(stages, str) else stages if isinstance(stages, list | tuple | set) else ()
    return given.get("hold_out", any(known[name].holds_out for name in named if name in known))


def read_pairs(
    source: sources.Source | None, given: dict[str, Any], stages: Sequence[str] | None = None
) -> Rows:
    """The rows of a source or of a built-in task. What `given` says of reading them is taken out of it."""
    reading, task = _taken(given, "samples", *READING), given.get("task")
    seed = PairSettings.options()["seed"].checked(given.get("seed", 0))
    halved = holds_out(stages, given) is True
    if (source is None) == (task is None):
        raise LesionError(f"Give either your pairs or a built-in task: {', '.join(builtin.TEMPLATES)}.")
    if task is not None:
        samples, prefill = reading.pop("samples", None), reading.pop("prefill", None)
        if reading:
            raise LesionError(
                f"A built-in task has no file to read. Leave out {', '.join(map(keyword, reading))}."
            )
        given.setdefault("metric", builtin.find(task).metric)
        return builtin.find(task).rows(samples, seed, halved, prefill=prefill)
    assert source is not None
    metric = METRICS.get(str(given.get("metric")))
    layout = PAIRS.allowing("answer") if metric and metric.needs == "nothing" else PAIRS
    return sources.load(source, layout, seed=seed, hold_out=halved, **reading)


def pair_data(found: Rows) -> dict[str, Any]:
    names = {"rows": found.rows, "lines": found.lines, "spans": found.spans, "held_out": found.held_out}
    return names | {"chats": found.chats, "reading": found.notes}


def pair_settings(found: Rows, preset: str, stages: Sequence[str] | None, **given: Any) -> PairSettings:
    given["hold_out"] = holds_out(stages, given)
    if str(given.get("metric")).startswith(OWN):
        given["extras"] = [tuple(cells.items()) for cells in found.extras]
    return PairSettings.preset(preset, **pair_data(found) | given)


def read_words(words: sources.Source | None, given: dict[str, Any]) -> Rows | None:
    """The user's own rows for the typo study, or `None` if `words` names a list or nothing."""
    reading = _taken(given, *READING)
    if (task := given.pop("task", None)) is not None:
        if words is not None or reading:
            raise LesionError("Give either your own rows or a built-in task, and not both.")
        seed = TypoSettings.options()["seed"].checked(given.get("seed", 0))
        return sources.as_prompts(builtin.find(task).rows(None, seed))
    if words is not None and not (isinstance(words, str) and words in ("starter", "wordnet")):
        given["words"] = "starter"  # a preset's list would only be named, and not used
        return sources.load_for_typos(words, **reading)
    if reading:
        raise LesionError(
            f"Only a file is read with {', '.join(map(keyword, reading))}. Give one, or leave that out."
        )
    if words is not None:
        given["words"] = words
    return None


def typo_data(found: Rows) -> dict[str, Any]:
    return {"rows" if found.layout == WORDS else "prompts": found.rows, "reading": found.notes}


def direction_settings(source: Any, given: dict[str, Any]) -> DirectionSettings:
    """Return the settings for the first set of texts, with the `second`, or with its own column of classes."""
    second, name = given.pop("second", None), given.pop("name", None)
    if (example := given.pop("example", None)) is not None:
        if source is not None or example not in texts.EXAMPLES:
            raise LesionError(f"Give either your own texts or an example: {', '.join(texts.EXAMPLES)}.")
        (source, second), name = map(texts.example_set, texts.EXAMPLES[example]), name or example
    if source is None:
        raise LesionError(f"Give two sets of texts, or an example: {', '.join(texts.EXAMPLES)}.")
    sets = texts.read_two_sets(source, second, str(name), **_taken(given, "toward", "columns", "encoding"))
    return DirectionSettings(**sets._asdict() | given | {"name": name})


def read_settings(
    task: str, source: sources.Source | None, preset: str, stages: Sequence[str] | None, given: dict[str, Any]
) -> tuple[Settings, Rows | None]:
    """Return a task's settings from what the user gave, and the rows that were read for them, if any were."""
    if task not in TASKS:
        raise LesionError(f"There is no task {task!r}. Choose from {', '.join(TASKS)}.")
    read_graph(given)
    read_side_texts(given)
    if task == "direction":
        return direction_settings(source, given), None
    if isinstance(source, str | PathLike) and source not in ("starter", "wordnet"):
        given["source"] = Path(source).name
    if task == "pairs":
        rows = read_pairs(source, given, stages)
        return pair_settings(rows, preset, stages, **given), rows
    if task == "typos":
        found = read_words(source, given)
        return TypoSettings.preset(preset, **(typo_data(found) if found else {}) | given), found
    return TASKS[task].settings.preset(preset, **given), None
