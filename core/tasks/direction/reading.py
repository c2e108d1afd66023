"""From the user's two sets of texts to the settings of a direction."""

from typing import Any

from lesion.core.data.reading import texts
from lesion.core.errors import LesionError
from lesion.core.model.directions import format_strengths, parse_strengths
from lesion.core.tasks.arguments import taken
from lesion.core.tasks.direction.settings import DirectionSettings


def read(source: Any, preset: str, given: dict[str, Any]) -> tuple[DirectionSettings, None]:
    """Return the settings for the first set of texts, with the `second`, or with its own column of classes."""
    second, name = given.pop("second", None), given.pop("name", None)
    if tested := parse_strengths(given.pop("add", None)):
        given["tested"], name = format_strengths(tested), name or next(iter(tested))
    if (example := given.pop("example", None)) is not None:
        if source is not None or example not in texts.EXAMPLES:
            raise LesionError(f"Give either your own texts or an example: {', '.join(texts.EXAMPLES)}.")
        (source, second), name = map(texts.example_set, texts.EXAMPLES[example]), name or example
    if source is None:
        raise LesionError(f"Give two sets of texts, or an example: {', '.join(texts.EXAMPLES)}.")
    sets = texts.read_two_sets(source, second, str(name), **taken(given, "toward", "columns", "encoding"))
    return DirectionSettings(**sets._asdict() | given | {"name": name}), None
