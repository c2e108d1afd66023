"""What a template says: its texts cut into literal pieces and mentions of slots, and the slots' values."""

import operator
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lesion.core.data.reading.layouts import PAIRS
from lesion.core.errors import LesionError, first_line, listed

MAX_RANGE = 10_000
_MAX_IN_RANGES = 100_000  # numbers in all of a template's ranges together
_MAX_MENTIONS = 2000  # different things in braces, counted in each text of each form
_MAX_DRAWS = 200
#: The keys for the start of the reply, on the prompt's side and on the counterfactual's.
PREFILLS = ("prefill", "counterfactual_prefill")
_KEYS = (*PAIRS.columns, *PREFILLS)
#: One value of a slot, as the texts of its fields; a plain value has the one field "". Several texts are a set.
Value = dict[str, tuple[str, ...]]

SUMS: dict[str, Callable[[int, int], int]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")
_OPERATION = re.compile(r"([\w.]++) *+(<=|>=|!=|[<>+*-]) *+([\w.]++)")
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|#[^\n]*'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?",
    re.DOTALL,
)
_DEEP_KEY = re.compile(r"(?:\.[ \t]*+[\w-]++[ \t]*+){16}")
_WHOLE = re.compile(r"-?[0-9]{1,18}")


@dataclass(frozen=True)
class Term:
    """A field of the value that `draw` takes from `slot`. Different draws from a slot take different values."""

    draw: str
    slot: str
    field: str


@dataclass(frozen=True)
class Mention:
    """What stands in braces: one term, or two with a sign of `SUMS` or `COMPARISONS` between them."""

    name: str
    terms: tuple[Term, ...]
    sign: str = ""

    @property
    def drawn(self) -> tuple[Term, ...]:
        """The left side of a comparison stands for all of its slot's values, and draws none."""
        return self.terms[1:] if self.sign in COMPARISONS else self.terms


Text = tuple[str | Mention, ...]
#: One wording of the task. The prompt and the counterfactual are one text each, and an answer is any number.
Form = dict[str, tuple[Text, ...]]


@dataclass(frozen=True)
class Template:
    forms: tuple[Form, ...]
    slots: Mapping[str, list[Value]]
    prefill_replaced: bool = False  # whether it had a prefill of its own, and was given another

    def draws(self) -> dict[str, str]:
        """Each name that takes a value, and its slot, in the order of their first mention."""
        # Prefills come last, so that adding one does not change which pairs are drawn.
        columns = (form[key] for keys in (PAIRS.columns, PREFILLS) for form in self.forms for key in keys)
        texts = (text for column in columns for text in column)
        mentions = (piece for text in texts for piece in text if isinstance(piece, Mention))
        return {term.draw: term.slot for mention in mentions for term in mention.drawn}


def _texts(given: Any) -> tuple[str, ...]:
    """A text or number, or a list of them; nothing if it is neither, or if any is blank."""
    found = given if isinstance(given, list) else [given]
    if all(type(text) in (str, int) and str(text).strip() for text in found):
        return tuple(map(str, found))
    return ()


def _too_many(what: str) -> LesionError:
    return LesionError(f"The template has over {what}. Make it smaller, or write the pairs as a file.")


def _range(given: dict[str, Any]) -> range:
    """The numbers of `{ from = "00", to = "99" }`; none if it is faulty."""
    first, last = str(given.get("from")), str(given.get("to"))
    if len(given) != 2 or not (_WHOLE.fullmatch(first) and _WHOLE.fullmatch(last)):
        return range(0)
    numbers = range(int(first), int(last) + 1)
    return numbers if len(numbers) <= MAX_RANGE else range(0)


def _values(given: Any) -> list[Value]:
    """A slot's distinct values; none if any of them is faulty. A range has as many digits as its `from`."""
    values = given
    if isinstance(given, dict):
        first = str(given.get("from"))
        values = [f"{number:0{len(first) if first.startswith('0') else 0}}" for number in _range(given)]
    found = {}
    for value in values if isinstance(values, list) else ():
        entries = value if isinstance(value, dict) else {"": value}
        fields = {key: texts for key, entry in entries.items() if (texts := _texts(entry))}
        if not fields:
            return []
        found[tuple(sorted(fields.items()))] = fields
    return list(found.values())


def _with_fields(prefill: str, prompt: tuple[Text, ...]) -> str:
    """In a prefill, `{country}` stands for `{country.name}` if that is the only field of it in the prompt."""
    terms = {term for text in prompt for piece in text if isinstance(piece, Mention) for term in piece.terms}
    counts = Counter(term.draw for term in terms)
    full = {f"{{{t.draw}}}": f"{{{t.draw}.{t.field}}}" for t in terms if t.field and counts[t.draw] == 1}
    return _BRACES.sub(lambda part: full.get(part[0], part[0]), prefill)


class _Reader:
    def __init__(self, slots: Any) -> None:
        given = slots if isinstance(slots, dict) else {}
        if sum(len(_range(values)) for values in given.values() if isinstance(values, dict)) > _MAX_IN_RANGES:
            raise _too_many(f"{_MAX_IN_RANGES:,} numbers in its ranges")
        self._mentions = 0
        self.aliases = {name: slot for name, slot in given.items() if isinstance(slot, str)}
        self.slots = {name: _values(values) for name, values in given.items() if name not in self.aliases}
        faulty = [name for name, values in self.slots.items() if not values]
        faulty += [name for name, slot in self.aliases.items() if slot not in self.slots]
        self.problems = [
            f"slot {name}: give it a list of texts or of tables of texts, a range of up to {MAX_RANGE:,} numbers "
            "such as { from = 1, to = 9 }, or the name of another slot"
            for name in faulty
        ]
        self._fields: dict[tuple[str, str], list[tuple[str, ...]]] = {}

    def term(self, text: str) -> Term | None:
        """`name2` is another value of the slot `name`."""
        draw, _, field = text.partition(".")
        for name in (draw, draw.rstrip("0123456789")):
            if (slot := self.aliases.get(name, name)) in self.slots:
                return Term(draw, slot, field)
        return None

    def field(self, term: Term) -> list[tuple[str, ...]]:
        key = term.slot, term.field
        if key not in self._fields:
            self._fields[key] = [value.get(term.field, ()) for value in self.slots[term.slot]]
        return self._fields[key]

    def mention(self, name: str, where: str) -> Mention:
        terms, sign = [self.term(name)], ""
        is_slot = terms[0] and all(self.field(terms[0]))  # a slot's own name may hold a dash
        if not is_slot and (operation := _OPERATION.fullmatch(name)):
            terms, sign = [self.term(operation[1]), self.term(operation[3])], operation[2]
        found = tuple(term for term in terms if term)
        if len(found) < len(terms):
            self.problems.append(
                f"{where}: {{{name}}} is no slot; add it under [slots], or write {{{{ for a brace"
            )
            return Mention(name, ())
        for term in found:
            if not all(self.field(term)):
                self.problems.append(
                    f"{where}: some values of {term.slot} do not give {{{name}}}; check their fields"
                )
            elif sign and not all(
                len(texts) == 1 and _WHOLE.fullmatch(texts[0]) for texts in self.field(term)
            ):
                self.problems.append(
                    f"{where}: {{{name}}} needs whole numbers; check the values of {term.slot}"
                )
        return Mention(name, found, sign)

    def is_set(self, mention: Mention) -> bool:
        listed_fields = any(len(texts) > 1 for term in mention.terms for texts in self.field(term))
        return mention.sign in COMPARISONS or listed_fields

    def text(self, source: str, column: str, where: str) -> Text:
        parts = _BRACES.split(source)
        self._mentions += len(set(parts[1::2]))
        if self._mentions > _MAX_MENTIONS:
            raise _too_many(f"{_MAX_MENTIONS:,} mentions of slots")
        mentions = {
            part: self.mention(part[1:-1], where)
            for part in dict.fromkeys(parts[1::2])
            if part not in ("{{", "}}")
        }
        sets = {part for part, mention in mentions.items() if self.is_set(mention)}
        if sum(part in sets for part in parts) > int(column in PAIRS.answers):
            self.problems.append(
                f"{where}: {min(sets)} is a set of texts, and only an answer may hold one, once; mention one value"
            )
        return tuple(mentions.get(part, part[0]) if n % 2 else part for n, part in enumerate(parts) if part)

    def form(self, source: Mapping[str, Any], label: str) -> Form:
        self.problems += [f"{label}{key}: there is no such key" for key in source if key not in _KEYS]
        form: Form = {}
        for column in _KEYS:
            given, where = source.get(column, ""), label + column
            texts = given if isinstance(given, list) and column in PAIRS.answers else [given]
            if column in (*PAIRS.optional, *PREFILLS) and isinstance(given, str) and not given.strip():
                texts = []
            elif not texts or not all(isinstance(text, str) and text.strip() for text in texts):
                self.problems.append(f"{where}: give it a text in quotes")
                texts = []
            if column in PREFILLS:
                texts = [_with_fields(text, form["prompt"]) for text in texts]
            form[column] = tuple(self.text(text, column, where) for text in texts)
        return form


def read(text: str, prefill: str | None = None) -> Template:
    """The template, or one error that lists all of its faults. `prefill` replaces any that it has."""
    if _DEEP_KEY.search(_STRING_OR_COMMENT.sub("s", text)):  # tomllib's cost grows with the square of a key
        raise LesionError("A key of the template has over 16 parts with dots between them. Shorten it.")
    try:
        source = tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise LesionError(f"The template is not TOML: {first_line(error)}. Mend it there.") from error
    reader, forms = _Reader(source.pop("slots", None)), source.pop("forms", [{}])
    if not (isinstance(forms, list) and 0 < len(forms) <= 100 and all(isinstance(f, dict) for f in forms)):
        reader.problems.append("forms: begin each of up to 100 wordings with [[forms]]")
        forms = []
    labels = [f"form {number}, " if len(forms) > 1 else "" for number in range(1, len(forms) + 1)]
    forms = [source | form for form in forms]
    given = {"prefill": prefill} if prefill else {}
    replaced = bool(prefill) and any(form.get("prefill") for form in forms)
    if replaced:
        given["counterfactual_prefill"] = ""
    read_forms = tuple(reader.form(form | given, label) for form, label in zip(forms, labels, strict=True))
    template = Template(read_forms, reader.slots, replaced)
    drawn = list(template.draws().values())
    if len(drawn) > _MAX_DRAWS:
        raise _too_many(f"{_MAX_DRAWS} values to draw for each pair")
    for slot, values in reader.slots.items():
        if values and (needed := drawn.count(slot)) > len(values):
            reader.problems.append(
                f"slot {slot}: it has {len(values)} values, and the texts need {needed} different ones"
            )
    if reader.problems:
        raise LesionError(listed("The template cannot be used as it is.", reader.problems))
    return template
