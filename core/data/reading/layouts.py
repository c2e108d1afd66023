"""The kinds of table that Lesion reads, and which of a file's columns is which."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lesion.core.errors import LesionError, keyword, listed_in_words


def column_key(name: str) -> str:
    """A column's name without case, spaces, marks or a plural."""
    return re.sub(r"[\W_]+", "", name.casefold()).removesuffix("s")


def holds_ids(name: str) -> bool:
    """Whether a column's name, such as `correct_idx` or `answerId`, says that it holds token ids."""
    return bool(re.search(r"(?i:(idx|token[\W_]?ids?|([\W_]|^)ids?))\s*$|[a-z]I[dD]s?$", name))


def holds_messages(name: str) -> bool:
    """Whether a column's name, such as `messages` or `counterfactual_messages`, says that it holds a chat."""
    return column_key(name).endswith(("message", "conversation"))


@dataclass(frozen=True)
class Layout:
    """A kind of file. Each column lists the other names that it goes by, in ranks: the most specific first."""

    name: str
    columns: Mapping[str, tuple[str, ...]] = field(hash=False)  # a rank's names are parted by spaces
    optional: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()  # the columns that may hold token ids and sets

    def allowing(self, column: str) -> "Layout":
        """The same layout, in which this column may be empty or absent."""
        return replace(self, optional=(*self.optional, column))

    def candidates(self, column: str, header: Sequence[str]) -> list[list[int]]:
        """The places in the header that could be this column, rank by rank."""
        keys = [column_key(name) for name in header]
        ranks = [{column_key(name) for name in rank.split()} for rank in (column, *self.columns[column])]
        return [places for rank in ranks if (places := [n for n, key in enumerate(keys) if key in rank])]

    def find(self, header: Sequence[str], named: Mapping[str, str]) -> dict[str, list[int]]:
        """Where each column is: where the user named it, or else under its most specific name.

        Several places mean a tie. An empty name in `named` leaves that column out.
        """
        found = {column: places_named(name, header) for column, name in named.items()}
        taken = {place for places in found.values() for place in places}
        # An object is taken once one of its fields is.
        objects = {header[place].rpartition(".")[0] for place in taken}
        free = ["" if place in taken or name in objects else name for place, name in enumerate(header)]
        for column in self.columns:
            if column not in named:
                found[column] = next(iter(self.candidates(column, free)), [])
        if "prompt" in found:
            _complete(found, header, named)
        if "wrong_answer" in found and "wrong_answer" not in named:
            right, wrong = ([holds_ids(header[n]) for n in found[column]] for column in self.answers)
            if any(wrong) and not any(right):  # texts suit every model, and ids only one
                found["wrong_answer"] = []
        return {column: found[column] for column in self.columns}

    def missing(self, header: Sequence[str], named: Mapping[str, str]) -> list[str]:
        """The columns that are needed, or that the user named, and that the header lacks."""
        return [
            column
            for column, places in self.find(header, named).items()
            if not places and (column not in self.optional or named.get(column))
        ]

    def check(self, named: Mapping[str, str]) -> None:
        for column, name in named.items():
            if column not in self.columns or not isinstance(name, str):
                raise LesionError(
                    f"{column}={name} names no column of a {self.name} file. Before the = goes one of "
                    f"{', '.join(self.columns)}, and after it your file's name for that column."
                )


def _complete(found: dict[str, list[int]], header: Sequence[str], named: Mapping[str, str]) -> None:
    """Find the columns that are known by what stands beside them."""
    keys = [column_key(name) for name in header]
    prompt = [keys[place] for place in found["prompt"]]
    # Beside any other prompt, `src` is likelier to say where a row came from.
    if prompt == ["base"] and found.get("counterfactual") == [] and "counterfactual" not in named:
        found["counterfactual"] = [place for place, key in enumerate(keys) if key == "src"]
    chats = [place for place, name in enumerate(header) if name.strip().casefold() in _MESSAGES.split()]
    if chats and not found["answer"] and "answer" not in named:
        if "prompt" not in named:
            found["prompt"] = chats
        if set(found["prompt"]) <= set(chats):
            found["answer"] = found["prompt"]


def places_named(name: str, header: Sequence[str]) -> list[int]:
    """Return the places in a header that have this name: exactly, or else without case, marks or a plural."""
    if not name:
        return []
    exact = [n for n, cell in enumerate(header) if cell.strip() == name.strip()]
    return exact or [
        n for n, cell in enumerate(header) if column_key(cell) and column_key(cell) == column_key(name)
    ]


def _ids(stems: str) -> str:
    return " ".join(f"{stem}_{ending}" for stem in stems.split() for ending in ("idx", "token_id"))


_MESSAGES = "messages conversation conversations"
_PROMPT = (
    "clean clean_prompt clean_input reference original base",
    "clean_prefix clean_text two_prefix_prefix_good one_prefix_prefix",
    "requested_rewrite.prompt prompt_templates.1",
    "text",
    "input question",
    _MESSAGES,
)
_RIGHT = "correct correct_answer clean_answer target"
_WRONG = "wrong incorrect incorrect_answer corrupted_answer counterfactual_answer distractor"
_RIGHT_TOO = (
    "requested_rewrite.target_true.str target_true.str",
    "right_answer target_true requested_rewrite.target_true base_label two_prefix_word one_prefix_word_good",
)
_WRONG_TOO = "patch_answer corrupt_answer target_false src_label one_prefix_word_bad"
_EDITED = ("requested_rewrite.target_new.str target_new.str", "requested_rewrite.target_new target_new")
_VAGUE_ANSWER = ("label", "attribute completion continuation", "object ground_truth")

PAIRS = Layout(
    "pairs",
    {
        "prompt": _PROMPT,
        "counterfactual": (
            "corrupted corrupt corrupted_prompt corrupt_prompt corrupted_input counterfactual_prompt",
            "patch_prefix corrupt_prefix corrupted_prefix corrupted_text two_prefix_prefix_bad",
            "counterfactual_messages corrupted_messages counterfactual_conversation",
        ),
        "answer": (_RIGHT, *_RIGHT_TOO, _ids(f"answer {_RIGHT}"), *_VAGUE_ANSWER),
        "wrong_answer": (_WRONG, _WRONG_TOO, *_EDITED, _ids(f"wrong_answer {_WRONG} {_WRONG_TOO}")),
    },
    optional=("wrong_answer",),
    answers=("answer", "wrong_answer"),
)
WORDS = Layout(
    "words",
    {
        "word": ("term lemma headword dictionary_key",),
        "definition": ("meaning gloss description dictionary_value",),
    },
)
#: Any prompts and answers for the typo study, with the user's own misspelt versions if there are any.
PROMPTS = Layout(
    "prompts",
    {
        "prompt": _PROMPT,
        "answer": (_RIGHT, *_RIGHT_TOO, *_VAGUE_ANSWER),
        "misspelt": ("misspelled misspelt_prompt misspelled_prompt typo typo_prompt with_typos noisy",),
    },
    optional=("misspelt",),
)


def _which_is_which(header: Sequence[str], missing: Sequence[str]) -> str:
    first, *others = (name.replace("_", " ") for name in missing)
    parts = [f"Which is the {first}", *(f"which the {name}" for name in others)]
    question = ", ".join([*parts[:-1], f"and {parts[-1]}"] if others else parts)
    names = listed_in_words([f"“{name}”" for name in header])
    return f"{'The columns are' if len(header) > 1 else 'The only column is'} {names:.300}. {question}?"


class MissingColumns(LesionError):
    """A file lacks a column, or has it under a name that Lesion does not know.

    `header` is the file's likeliest header, `columns` what was recognised in it, and `missing` what was not.
    `question` is the message without its remedies, for a page that offers a picker instead.
    """

    def __init__(self, layout: Layout, header: Sequence[str], named: Mapping[str, str]) -> None:
        self._arguments = layout, tuple(header), dict(named)
        self.header = tuple(name for name in header if name.strip())
        self.columns = {column: header[at[0]] for column, at in layout.find(header, named).items() if at}
        self.missing = tuple(layout.missing(header, named))
        self.can_pair = "counterfactual" in self.missing
        unknown = [f"There is no column “{named[column]}”." for column in self.missing if named.get(column)]
        self.question = " ".join([*unknown, _which_is_which(self.header, self.missing)])
        column = next((column for column in self.missing if column != "counterfactual"), "counterfactual")
        remedies = [f"Name the columns ({keyword('columns', {column: 'NAME'})})."]
        if self.can_pair:
            remedies.append(
                "If there are no counterfactuals, pair each row with another that has a different answer "
                f"({keyword('pair_rows', True)})."
            )
        if "answer" in self.missing and layout.answers:
            remedies.append(
                "If the file gives a class and no answer, add a column answer with each row's answer set, "
                'written as a list: [" are", " were"].'
            )
        super().__init__(" ".join([self.question, *remedies]))

    def __reduce__(self) -> tuple[type, tuple[Layout, tuple[str, ...], dict[str, str]]]:
        return type(self), self._arguments
