"""From the user's prompts and answers to the settings that hold them, and on to tokens."""

from dataclasses import replace
from typing import Any

from lesion.core.data import sources
from lesion.core.data.pairs import Tokenised, tokenise_pairs
from lesion.core.data.reading.layouts import PAIRS
from lesion.core.data.reading.rows import Rows
from lesion.core.errors import LesionError
from lesion.core.model.info import ModelInfo
from lesion.core.stages.task import RowsFile, TokenisedRows
from lesion.core.tasks.arguments import READING, file_name, taken
from lesion.core.tasks.prompts.settings import PromptSettings

#: Any file of pairs is such a file too.
LAYOUT = replace(PAIRS.allowing("counterfactual"), name="prompts")
_UNUSED = "The counterfactuals are not used, since this test needs none."


def prompt_data(found: Rows) -> dict[str, Any]:
    """Return the settings that hold some rows."""
    return {
        "rows": tuple((prompt, "", answer, wrong) for prompt, _, answer, wrong in found.rows),
        "lines": found.lines,
        "chats": tuple((own, own) for own, _ in found.chats),
        "reading": (*found.notes, _UNUSED) if any(row[1] for row in found.rows) else found.notes,
    }


def read(source: sources.Source | None, preset: str, given: dict[str, Any]) -> tuple[PromptSettings, Rows]:
    if source is None:
        raise LesionError("Give your prompts: a file or a table with the columns prompt and answer.")
    found = sources.load(source, LAYOUT, **taken(given, *(name for name in READING if name != "pair_rows")))
    return PromptSettings.preset(preset, **prompt_data(found) | file_name(source) | given), found


def tokenise(info: ModelInfo, settings: PromptSettings) -> list[Tokenised]:
    """Return each row as a pair of the prompt with itself, so that it is cut from its answer as in any pair."""
    rows = [(prompt, prompt, answer, wrong) for prompt, _, answer, wrong in settings.rows]
    tokens, lines = info.tokens.framed(**settings.framing), settings.lines or range(1, len(rows) + 1)
    return tokenise_pairs(info, rows, lines, settings.add_spaces, tokens, settings.chats)


def _previewed(info: ModelInfo, settings: PromptSettings, count: int) -> TokenisedRows:
    pairs = [row.pair for row in tokenise(info, settings)[:count]]
    return [pair.query for pair in pairs], {"wrong answer": [tuple(pair.target.wrong) for pair in pairs]}


FILE = RowsFile(keyword="prompts", layout=lambda settings: LAYOUT, tokenised=_previewed)
