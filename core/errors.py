"""The errors that users see."""


class LesionError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


class NewerFormat(LesionError):
    """A file that a later Lesion wrote. Unlike a damaged one, it must never be replaced."""


class MissingTable(LesionError, KeyError):
    """A run was asked for a table that it lacks."""

    __str__ = LesionError.__str__  # a KeyError would put the sentence in quotes


class Unavailable(LesionError):
    """A stage has nothing to work on. The run records why, and goes on."""


class NotDrawn(LesionError):
    """The chart renderer failed or died."""


class Cancelled(Exception):
    """The user stopped a job. Its finished shards stay in the store."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def listed(sentence: str, problems: list[str], most: int = 50) -> str:
    """One message for all the faults of a file, so that they can be mended in one go."""
    more = [f"and {len(problems) - most:,} more"] if len(problems) > most else []
    return "\n  ".join([sentence, *problems[:most], *more])
