"""From the user's data and choices to a study's settings, in the same way for every interface."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from lesion.core.data import builtin, graphs, sources
from lesion.core.data.layouts import PAIRS, WORDS
from lesion.core.data.rows import Rows
from lesion.core.errors import LesionError
from lesion.core.methods.metrics import METRICS, OWN
from lesion.core.studies.registry import STUDIES
from lesion.core.studies.settings import PairSettings, TypoSettings

#: The choices that say how a file is read. They shape the rows, and are not settings themselves.
READING = ("columns", "encoding", "lists_as_text", "pair_rows")


def _taken(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: given.pop(name) for name in names if name in given}


def read_graph(given: dict[str, Any]) -> None:
    """Put the contents of a `graph.json` in the place of its path."""
    if (path := given.pop("graph", None)) is not None:
        if not isinstance(path, str | PathLike):
            raise LesionError(f"The setting graph is {path!r:.60}. It must be the path of a graph.json.")
        given["graph"] = graphs.read(Path(path))


def read_pairs(source: sources.Source | None, given: dict[str, Any]) -> Rows:
    """The rows of a source or of a built-in task. What `given` says of reading them is taken out of it."""
    reading, task = _taken(given, "samples", *READING), given.get("task")
    seed = PairSettings.options()["seed"].checked(given.get("seed", 0))
    if (source is None) == (task is None):
        raise LesionError(f"Give either your pairs or a built-in task: {', '.join(builtin.TASKS)}.")
    if task is not None:
        samples = reading.pop("samples", None)
        if reading:
            raise LesionError(f"A built-in task has no file to read. Leave out {', '.join(reading)}.")
        given.setdefault("metric", builtin.find(task).metric)
        return builtin.find(task).rows(samples, seed)
    assert source is not None
    metric = METRICS.get(str(given.get("metric")))
    layout = PAIRS.allowing("answer") if metric and metric.needs == "nothing" else PAIRS
    return sources.load(source, layout, seed=seed, **reading)


def pair_data(found: Rows) -> dict[str, Any]:
    return {"rows": found.rows, "lines": found.lines, "spans": found.spans, "reading": found.notes}


def pair_settings(found: Rows, preset: str, stages: Sequence[str] | None, **given: Any) -> PairSettings:
    """Half of the rows are held out if a stage needs that, unless `hold_out` is given."""
    known = STUDIES["pairs"].stages
    named = [stages] if isinstance(stages, str) else stages if isinstance(stages, list | tuple | set) else ()
    given.setdefault("hold_out", any(known[name].holds_out for name in named if name in known))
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
        return sources.load_for_typos(words, **reading)
    if reading:
        raise LesionError(f"Only a file is read with {', '.join(reading)}. Give one, or leave that out.")
    if words is not None:
        given["words"] = words
    return None


def typo_data(found: Rows) -> dict[str, Any]:
    return {"rows" if found.layout == WORDS else "prompts": found.rows, "reading": found.notes}


def typo_settings(found: Rows | None, preset: str, **given: Any) -> TypoSettings:
    return TypoSettings.preset(preset, **(typo_data(found) if found else {}) | given)
