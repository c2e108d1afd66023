"""Words with their definitions, and the prompt that asks for one."""

from dataclasses import KW_ONLY, dataclass
from importlib.resources import files

from lesion.core.errors import LesionError

SLOT = "{definition}"
DEFAULT_PROMPT = f'Q. What is a word that means "{SLOT}"?\nA. The word is "'


@dataclass(frozen=True)
class Word:
    """A word and its definition. A `familiar` one is likelier to be known, so screening tries it first."""

    word: str
    definition: str
    familiar: bool = True
    _: KW_ONLY
    #: The user's own misspelt version of the definition, if they gave one.
    misspelt: str = ""

    @property
    def copyable(self) -> bool:
        """Whether the definition contains the word, so that a model could answer by copying."""
        return self.word.casefold() in self.definition.casefold()


def packaged_lines(name: str) -> list[str]:
    """The lines of one of this package's text files, less comments."""
    text = files("lesion.core.data").joinpath(name).read_text(encoding="utf-8")
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def starter_words() -> list[Word]:
    return [
        Word(word, definition)
        for word, _, definition in (x.partition(": ") for x in packaged_lines("starter.txt"))
    ]


def check_prompt(prompt: str) -> None:
    if prompt.count(SLOT) != 1:
        raise LesionError(f"The prompt must contain {SLOT} exactly once, where each definition goes.")
