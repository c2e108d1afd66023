"""A setting as users meet it: its limits, its words, its flag and its text in a URL."""

from dataclasses import dataclass
from numbers import Integral
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import Field
from pydantic.fields import FieldInfo

from lesion.core.errors import LesionError, keyword

#: How a setting that is `None` is written.
UNSET = "none"


def setting(
    default: Any,
    label: str,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    choices: tuple[str, ...] = (),
    flag: str | None = None,
) -> Any:
    """A field that users choose. Its flag is its name, unless `flag` gives another."""
    extra: dict[str, Any] = {"low": low, "high": high, "choices": choices, "flag": flag}
    return Field(default, title=label, description=help, json_schema_extra=extra)


@dataclass(frozen=True)
class Option:
    """`kind` is bool, int, float or str, or tuple for a list of whole numbers.

    `low` and `high` are allowed themselves, except that a share, which is a float up to 1, must be above `low`.
    """

    name: str
    kind: type
    default: Any
    choices: tuple[str, ...]
    low: float | None
    high: float | None
    optional: bool
    label: str
    help: str
    flag: str

    @classmethod
    def of(cls, name: str, field: FieldInfo) -> "Option":
        extra: Any = field.json_schema_extra
        is_union = get_origin(field.annotation) in (Union, UnionType)
        members = get_args(field.annotation) if is_union else (field.annotation,)
        kind: Any = float if float in members else members[0]
        choices = extra["choices"]
        if get_origin(kind) is Literal:
            kind, choices = str, get_args(kind)
        flag = extra["flag"] or "--" + name.replace("_", "-")
        limits = extra["low"], extra["high"]
        words = str(field.title), str(field.description)
        return cls(
            name, get_origin(kind) or kind, field.default, choices, *limits, NoneType in members, *words, flag
        )

    @property
    def allowed(self) -> str:
        """The values that it takes, in words."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if self.kind is int:
            return f"a whole number from {self.low:,} to {self.high:,}"
        if self.kind is tuple:
            return f"a list of whole numbers, each from {self.low:,} to {self.high:,}"
        if self.kind is float and self.high != 1:
            return f"a number from {self.low:g} to {self.high:g}"
        if self.kind is float:
            return f"a fraction above {self.low} and at most {self.high}, such as 0.005 for 0.5%"
        return "True or False" if self.kind is bool else "a text"

    def switches(self) -> dict[str, bool]:
        """The flags of a setting that is true or false, each with the value that it gives."""
        if self.optional:
            return {self.flag: True, self.flag.replace("--", "--no-"): False}
        return {self.flag: not self.default}

    def refusal(self, value: Any) -> LesionError:
        return LesionError(f"The setting {keyword(self.name)} is {value!r:.80}. It must be {self.allowed}.")

    def admits(self, value: Any) -> bool:
        """Whether a value of the right type is within the limits."""
        if value is None or self.low is None:
            return not self.choices or value is None or value in self.choices
        if self.kind is float and self.high == 1:
            return bool(self.low < value <= self.high)
        numbers = value if self.kind is tuple else (value,)
        return bool(numbers) and all(self.low <= number <= self.high for number in numbers)

    def checked(self, value: Any) -> Any:
        """A whole number that is needed before the settings can be made."""
        if not isinstance(value, Integral) or isinstance(value, bool) or not self.admits(value):
            raise self.refusal(value)
        return int(value)

    def parse(self, text: str) -> Any:
        """The value that a flag or a URL spells."""
        free = self.kind is str and not self.choices
        if self.optional and text.strip() in (("",) if free else ("", UNSET)):
            return None
        value: Any
        try:
            if self.kind is bool:
                value = {"1": True, "true": True, "0": False, "false": False}[text.strip().lower()]
            elif self.kind is tuple:
                value = tuple(int(part) for part in text.split(","))
            else:
                value = self.kind(text)
        except (KeyError, ValueError):
            raise self.refusal(text) from None
        if not self.admits(value):
            raise self.refusal(value)
        return value

    def text(self, value: Any) -> str:
        """What `parse` reads as this value."""
        if value is None:
            return "" if self.kind is str and not self.choices else UNSET
        if self.kind is tuple:
            return ",".join(map(str, value))
        return str(int(value)) if self.kind is bool else str(value)
