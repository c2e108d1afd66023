"""From the user's prompts to the settings of a study of their replies."""

from typing import Any

from lesion.core.data.reading import texts
from lesion.core.errors import LesionError, keyword
from lesion.core.tasks.arguments import taken
from lesion.core.tasks.replies.settings import ReplySettings

#: The packaged habits: for each, its file of model-written prompts, and its settings.
EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "lists": (
        "advice",
        {
            "match": r"^[ \t#*]*(?:\(?(?:\d+|[a-zA-Z])[.)]\**\s|[-•*+–]\s|(?:Step|Tip|Rule|Mistake) \d)",
            "also": r"\b\d[.):]\s|^\s*(?:[-•*+–#]|\d)|\b(?:Firstly|Secondly|Second,)",
            "instruction": "Answer in plain paragraphs. Never use a list.",
        },
    ),
    "apologies": (
        "complaints",
        {
            "words": "sorry, apolog*",
            "also": r"(?i)sorry|apolog|regret|forgive|pardon|my (?:mistake|fault|bad)|excuse me",
            "instruction": "Never apologise, and never say sorry.",
        },
    ),
}
EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_prompts(source: Any, columns: Any = None, encoding: str | None = None) -> dict[str, Any]:
    """Return the settings that hold a source's prompts. Of a chat that ends with a reply, that reply is left out."""
    rows, notes = texts.read_texts(source, "The prompts", encoding, columns)
    if answered := sum(row.message is not None for row in rows):
        notes += (
            f"The replies that {answered:,} of the prompts came with were not used: the model writes its own.",
        )
    rows = tuple(row if row.message is None else texts.Text(row.message, row.before[:-1]) for row in rows)
    before = tuple(row.before for row in rows)
    return {
        "prompts": tuple(row.text for row in rows),
        "before": before if any(before) else (),
        "reading": notes,
        "source": texts.name_of(source),
    }


def read(source: Any, preset: str, given: dict[str, Any]) -> tuple[ReplySettings, None]:
    ways = {way: told for way, told in taken(given, "words", "match", "loops", "function").items() if told}
    if isinstance(ways.get("words"), list | tuple):
        ways["words"] = ", ".join(map(str, ways["words"]))
    for way, kind, such in (
        ("words", str, "sorry, apolog*"),
        ("match", str, "^[0-9]"),
        ("loops", bool, True),
    ):
        if not isinstance(ways.get(way, such), kind):
            raise LesionError(
                f"The setting {keyword(way)} is {ways[way]!r:.80}. Give a value such as {such!r}."
            )
    if (example := given.pop("example", None)) is not None:
        if source is not None or example not in EXAMPLES:
            raise LesionError(f"Give either your own prompts or an example: {', '.join(EXAMPLES)}.")
        name, usual = EXAMPLES[example]
        source, given = texts.example_set(name), {"chat": True} | ({} if ways else usual) | given
    if source is None:
        raise LesionError(
            f"Give a file of prompts, with one on each line, or an example: {', '.join(EXAMPLES)}."
        )
    return ReplySettings(**read_prompts(source, **taken(given, "columns", "encoding")) | given | ways), None
