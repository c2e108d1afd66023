"""From the user's pairs, or a built-in task, to the settings that hold them."""

from typing import Any

from lesion.core.data import sources
from lesion.core.data.pairs import tokenise_pairs
from lesion.core.data.reading.layouts import PAIRS, MissingColumns
from lesion.core.data.reading.rows import Rows
from lesion.core.data.templates import builtin
from lesion.core.errors import LesionError, keyword
from lesion.core.methods.metrics import METRICS, OWN
from lesion.core.model.info import ModelInfo
from lesion.core.stages.task import RowsFile, TokenisedRows
from lesion.core.tasks.arguments import READING, file_name, taken
from lesion.core.tasks.pairs.settings import PairSettings


def _rows(source: sources.Source | None, given: dict[str, Any]) -> Rows:
    """The rows of a source or of a built-in task. What `given` says of reading them is taken out of it."""
    reading, task = taken(given, "samples", *READING), given.get("task")
    seed = PairSettings.options()["seed"].checked(given.get("seed", 0))
    halved = given.get("hold_out") is True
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
    try:
        return sources.load(source, layout, seed=seed, hold_out=halved, **reading)
    except MissingColumns as error:
        if given.get("units") and error.missing == ("counterfactual",):
            raise LesionError(
                "These rows have no counterfactuals, which patching needs and a test of your set does not. Give the "
                f"same file and set to `lesion test`, or to run_prompts in Python. Otherwise: {error}"
            ) from None
        raise


def pair_data(found: Rows) -> dict[str, Any]:
    names = {"rows": found.rows, "lines": found.lines, "spans": found.spans, "held_out": found.held_out}
    return names | {"chats": found.chats, "reading": found.notes}


def settings_for(found: Rows, preset: str, given: dict[str, Any]) -> PairSettings:
    if str(given.get("metric")).startswith(OWN):
        given["extras"] = [tuple(cells.items()) for cells in found.extras]
    return PairSettings.preset(preset, **pair_data(found) | given)


def read(source: sources.Source | None, preset: str, given: dict[str, Any]) -> tuple[PairSettings, Rows]:
    found = _rows(source, given)
    return settings_for(found, preset, given | file_name(source)), found


def _tokenised(info: ModelInfo, settings: PairSettings, count: int) -> TokenisedRows:
    """Return the first pairs. Every pair is tokenised, so that all faults show now."""
    tokens = info.tokens.framed(**settings.framing)
    rows = tokenise_pairs(info, settings.rows, settings.lines, settings.add_spaces, tokens, settings.chats)
    pairs = [row.pair for row in rows[:count]]
    return [pair.query for pair in pairs], {
        "counterfactual": [(pair.counterfactual[: -pair.shared or None],) for pair in pairs],
        "wrong answer": [tuple(pair.target.wrong) for pair in pairs],
    }


FILE = RowsFile(keyword="pairs", layout=lambda settings: PAIRS, tokenised=_tokenised)
