"""Prompts, and the way to tell a habit in the replies to them."""

from typing import Literal, Self

from pydantic import model_validator

from lesion.core.data.reading.texts import Text, Turns
from lesion.core.errors import LesionError, keyword
from lesion.core.methods.habit_matching import Habit, require_usable, words_in, words_pattern
from lesion.core.stages.options import setting
from lesion.core.stages.settings import MAX_SCALE, Settings, count_setting

#: A third of the prompts must have this many replies with the habit, to find units or to choose among sets.
FEWEST_MATCHES = 5
FEWEST_PROMPTS, MOST_PROMPTS = 3 * FEWEST_MATCHES, 10_000


class ReplySettings(Settings):
    study = "replies"
    only = ("seed", "chat", "system", "bos", "side_text")
    usual_ablation = "zero"

    also: str = setting(
        "",
        "Wider pattern",
        "A regular expression for the habit in other words. It is only counted in the test, and chooses nothing.",
    )
    instruction: str = setting(
        "",
        "Instruction to compare with",
        "A sentence for the system message that asks the model to drop the habit. It is tested beside the units.",
    )
    reply_tokens: int = setting(
        64, "Tokens in a reply", "A reply is cut off after so many tokens.", low=4, high=2048, flag="--tokens"
    )
    temperature: int | float = setting(
        0, "Temperature", "At 0 each token is the likeliest one. Above 0, tokens are drawn.", low=0, high=2
    )
    unit_kind: Literal["neuron", "head"] = setting(
        "neuron", "Kind of unit", "What is ranked and switched off. A mixture of experts has only heads."
    )
    most_units: int | None = count_setting(
        None, "Most units", "The largest set that is tried. By default, 2% of the units, and at least 20."
    )
    strengthen_by: int | float = setting(
        2,
        "Factor that strengthens",
        "The test also multiplies the chosen units by this, to see whether the habit grows.",
        low=1,
        high=MAX_SCALE,
    )

    prompts: tuple[str, ...] = ()
    #: The turns before each prompt, as `Text.before` has them. It is empty if no prompt has any.
    before: tuple[Turns, ...] = ()
    #: One of these four tells the habit. The last is the name that `named_function` gave to a user's function.
    words: str = ""
    match: str = ""
    loops: bool = False
    function: str = ""

    @property
    def holds_data(self) -> bool:
        return True

    @property
    def texts(self) -> list[Text]:
        return list(map(Text, self.prompts, self.before or [()] * len(self.prompts)))

    @property
    def habit(self) -> Habit:
        return Habit(words_pattern(self.words) if self.words else self.match, self.loops, self.function)

    @property
    def has_habit(self) -> str:
        """What a reply with the habit does, to follow "a reply that"."""
        if self.words:
            return "has " + " or ".join(f"“{word}”" for word in words_in(self.words))
        if self.function:
            return f"the function “{self.function.rpartition(':')[0]}” marks"
        return "loops" if self.loops else f"matches the pattern “{self.match}”"

    @model_validator(mode="after")
    def _one_habit(self) -> Self:
        ways = sum(map(bool, (self.match, self.words, self.loops, self.function)))
        if ways != 1:
            raise LesionError(
                f"Say how to tell the habit, in {'only ' if ways else ''}one way: by words ({keyword('words')}), "
                f"by a pattern ({keyword('match')}), or by its looping ({keyword('loops', True)})."
            )
        for pattern in filter(None, (self.habit.pattern, self.also)):
            require_usable(pattern)
        if self.instruction and not self.chat:
            raise LesionError(
                f"An instruction goes into the system message of a chat. Turn on {keyword('chat')}, or leave out "
                f"{keyword('instruction')}."
            )
        if self.before and len(self.before) != len(self.prompts):
            raise LesionError("The prompts and their earlier turns differ in number. Read their file again.")
        if (count := len(set(self.texts))) < FEWEST_PROMPTS:
            raise LesionError(
                f"There are too few different prompts: {count}. Give at least {FEWEST_PROMPTS}, since they are split "
                "in three. Sixty or more are better."
            )
        if len(self.prompts) > MOST_PROMPTS:
            raise LesionError(
                f"There are over {MOST_PROMPTS:,} prompts. Give fewer: a few hundred are enough."
            )
        return self
