"""From the user's words or prompts to the settings of the typo study."""

from typing import Any

from lesion.core.data import sources
from lesion.core.data.papers.typos import Question
from lesion.core.data.papers.words import Word
from lesion.core.data.reading.layouts import PROMPTS, WORDS
from lesion.core.data.reading.rows import Rows
from lesion.core.data.templates import builtin
from lesion.core.errors import LesionError, keyword
from lesion.core.model.info import ModelInfo
from lesion.core.stages.task import RowsFile, TokenisedRows
from lesion.core.tasks.arguments import READING, file_name, taken
from lesion.core.tasks.typos.settings import TypoSettings


def _rows(words: sources.Source | None, given: dict[str, Any]) -> Rows | None:
    """The user's own rows for the typo study, or `None` if `words` names a list or nothing."""
    reading = taken(given, *READING)
    if (task := given.pop("task", None)) is not None:
        if words is not None or reading:
            raise LesionError("Give either your own rows or a built-in task, and not both.")
        seed = TypoSettings.options()["seed"].checked(given.get("seed", 0))
        return sources.as_prompts(builtin.find(task).rows(None, seed))
    if words is not None and not (isinstance(words, str) and words in ("starter", "wordnet")):
        given["words"] = "starter"  # a preset's list would only be named, and not used
        given |= file_name(words)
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


def read(
    source: sources.Source | None, preset: str, given: dict[str, Any]
) -> tuple[TypoSettings, Rows | None]:
    found = _rows(source, given)
    return TypoSettings.preset(preset, **(typo_data(found) if found else {}) | given), found


def _tokenised(info: ModelInfo, settings: TypoSettings, count: int) -> TokenisedRows:
    tokens, prompts = info.tokens.framed(**settings.framing), settings.prompts[:count]
    words = [Word(*row) for row in settings.rows[:count]] or [Word(row[1], row[0]) for row in prompts]
    return [Question(tokens, settings.frame, word).query for word in words], {
        "misspelt": [(tokens.encode_prompt(row[2]),) if row[2] else () for row in prompts]
    }


FILE = RowsFile(
    keyword="words",
    flag="--words",
    layout=lambda settings: PROMPTS if settings.prompts else WORDS,
    tokenised=_tokenised,
)
