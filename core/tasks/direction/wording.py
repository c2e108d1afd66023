"""What the findings on adding and on removing a direction share."""

from typing import Any

from lesion.core.runs.run import Tables
from lesion.core.stages.sentences import interval
from lesion.core.tasks.direction.replies import LENGTH
from lesion.core.tasks.direction.settings import DirectionSettings

#: The columns that `scores.score_columns` makes, besides the score itself.
SIDES = {
    "first": "The change of a token's mean log-probability in the first set",
    "second": "And in the second",
}
SCORE = "The change of the steering score from the intact model, in nats a token"


def size(row: Any, value: str, prefix: str = "") -> str:
    """Return how large a value is, with its interval. The sentence around it says which way it goes."""
    sign = -1 if row[value] < 0 else 1
    low, high = sorted([sign * row[f"{prefix}low"], sign * row[f"{prefix}high"]])
    return interval({"size": abs(row[value]), "low": low, "high": high}, "size", ".2f")


def likelier(gain: float, unit: str = " nats a token", amount: str = "") -> str:
    """Return a change of log-probability, as "0.14 nats a token less likely". `amount` can replace the number."""
    if not amount and not round(gain, 2):
        return "neither more nor less likely"
    return f"{amount or format(abs(gain), '.2f')}{unit} {'less' if gain < 0 else 'more'} likely"


def scored(tables: Tables, settings: DirectionSettings) -> tuple[str, str]:
    """Return what was scored of each set, as "“glad” texts" or "replies to “glad” messages"."""
    own = "own_replies" in tables
    form = (
        "replies to “{}” messages"
        if own
        else "“{}” replies"
        if settings.chat and settings.before
        else "“{}” texts"
    )
    return form.format(settings.labels[0]), form.format(settings.labels[1])


def what_moved(row: Any, tables: Tables, settings: DirectionSettings) -> str:
    """Return what a change does to each set, and then to the balance between them."""
    first, second = scored(tables, settings)
    return (
        f"{first} become {likelier(row['first'])}, and {second} {likelier(row['second'], '')}. So the balance "
        f"between them, the steering score, moves {size(row, 'score')} towards "
        f"“{settings.labels[int(row['score'] < 0)]}”."
    )


def own_replies(tables: Tables) -> str:
    """Return a sentence on what was scored in the place of bare messages, or "" if there were none."""
    if "own_replies" not in tables:
        return ""
    return (
        f"The messages came with no replies, so the first {LENGTH} tokens of the intact model's own greedy reply to "
        "each were scored."
    )
