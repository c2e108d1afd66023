"""The user's own texts on which an ablation's side effects are measured: prose, and prompts with answers."""

from lesion.core.errors import LesionError

MAX_LINES, MAX_CHARACTERS = 500, 200_000
#: What parts a related prompt from its answer.
ARROW = "=>"


def lines(text: str) -> list[str]:
    """The lines that are not blank."""
    found = [line.strip() for line in text[: MAX_CHARACTERS + 1].splitlines() if line.strip()]
    if len(text) > MAX_CHARACTERS or len(found) > MAX_LINES:
        raise LesionError(
            f"Side effects are measured on at most {MAX_LINES} lines and {MAX_CHARACTERS:,} characters. Give fewer."
        )
    return found


def related(text: str) -> list[tuple[str, str]]:
    """Each line's prompt and answer. In a line with no arrow, the answer is the last word. ↵ is a line break."""
    found = []
    for line in lines(text):
        prompt, _, answer = line.rpartition(ARROW) if ARROW in line else line.rstrip(".!?").rpartition(" ")
        if not prompt.strip() or not answer.strip():
            raise LesionError(
                f"The related prompt {line!r:.80} lacks a prompt or an answer. Write it as: Sushi comes from => Japan"
            )
        found.append((prompt.strip().replace("↵", "\n"), answer.strip()))
    return found
