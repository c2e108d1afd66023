"""Filling a template's slots, to make pairs. Nothing in a template is ever run as code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from lesion.core.data.reading import decoding
from lesion.core.data.reading.cells import Raw, as_cell, members, shared_answer
from lesion.core.data.reading.decoding import MAX_BYTES, MAX_CELLS, MAX_CHARACTERS, MAX_ROWS, too_long
from lesion.core.data.reading.files import with_encoding
from lesion.core.data.reading.rows import Rows, Span
from lesion.core.data.templates import parsing
from lesion.core.data.templates.fillings import (
    Filling,
    Pools,
    count_fillings,
    fillings,
    halved,
    slot_to_split,
)
from lesion.core.data.templates.parsing import COMPARISONS, SUMS, Mention, Template, Text, Value
from lesion.core.data.templates.slot_matching import Wording
from lesion.core.errors import LesionError

DEFAULT_COUNT = 64
_MAX_TEMPLATE_BYTES = 1_000_000
_SPARE = 1000  # fillings tried past twice those asked for, when some are unusable


def _options(piece: str | Mention, chosen: Mapping[str, Value], template: Template) -> tuple[str, ...]:
    """The texts that a piece stands for: one, unless it is a set."""
    if isinstance(piece, str):
        return (piece,)
    first, last = piece.terms[0], piece.terms[-1]
    if not piece.sign:
        return chosen[first.draw][first.field]
    right = int(chosen[last.draw][last.field][0])
    if piece.sign in SUMS:
        return (str(SUMS[piece.sign](int(chosen[first.draw][first.field][0]), right)),)
    every = (value[first.field][0] for value in template.slots[first.slot])
    return tuple(text for text in every if COMPARISONS[piece.sign](int(text), right))


def _answers(texts: tuple[Text, ...], chosen: Mapping[str, Value], template: Template) -> Iterator[str]:
    for text in texts:
        pieces = [_options(piece, chosen, template) for piece in text]
        if all(pieces):
            for member in range(max(map(len, pieces))):
                yield "".join(options[member % len(options)] for options in pieces)


def _by_name(chosen: Mapping[str, Value]) -> dict[str, Raw]:
    """A filling's values under the names that mention them, such as `place2.city`."""
    return {
        f"{draw}.{field}" if field else draw: texts[0] if len(texts) == 1 else texts
        for draw, value in chosen.items()
        for field, texts in value.items()
    }


def _require_small(template: Template, count: int) -> None:
    """Refuse at once what could be too large, from the longest text and the largest set of each slot."""
    longest, widest = {}, {}
    for slot, values in template.slots.items():
        fields = [texts for value in values for texts in value.values()]
        longest[slot] = max(len(text) for texts in fields for text in texts)
        widest[slot] = max(map(len, fields))

    def size(piece: str | Mention) -> int:
        return len(piece) if isinstance(piece, str) else sum(longest[term.slot] for term in piece.terms)

    def width(piece: str | Mention) -> int:
        if isinstance(piece, str):
            return 1
        slot = piece.terms[0].slot
        return len(template.slots[slot]) if piece.sign in COMPARISONS else widest[slot]

    for form in template.forms:
        texts = [(max(map(width, text)), sum(map(size, text))) for column in form.values() for text in column]
        if (
            count * sum(n * length for n, length in texts) > MAX_BYTES
            or count * sum(n for n, _ in texts) > MAX_CELLS
        ):
            raise LesionError(
                f"The template could expand to over {MAX_BYTES // 10**6} MB or {MAX_CELLS:,} texts. Ask for fewer "
                "pairs, or shorten it."
            )


_Row = tuple[Any, ...]
#: For each row with the starts of its two replies, its slots' places and their values.
_Drawn = dict[_Row, tuple[tuple[Span, ...], dict[str, Raw]]]


def _draw(
    template: Template, wordings: Sequence[Wording], order: Iterator[Filling], count: int
) -> tuple[_Drawn, int]:
    """Up to `count` different rows, which use every prompt before any repeats, and how many were unusable."""
    by_prompt: dict[tuple[str, str], _Drawn] = {}
    unusable = 0
    for form, chosen in islice(order, 2 * count + _SPARE):
        if len(by_prompt) == count:
            break
        wording = wordings[form]
        answer, wrong = (
            as_cell(list(_answers(wording.form[column], chosen, template)))
            for column in ("answer", "wrong_answer")
        )
        if not answer or (wording.form["wrong_answer"] and not wrong) or shared_answer(answer, wrong):
            unusable += 1
            continue
        prompt, counterfactual, start, other_start = (
            [_options(piece, chosen, template)[0] for piece in pieces]
            for pieces in (wording.prompt, wording.counterfactual, wording.prefill, wording.other_prefill)
        )
        row = ("".join(prompt), "".join(counterfactual), answer, wrong, "".join(start), "".join(other_start))
        if (length := max(len(str(text)) for cell in row for text in members(cell))) > MAX_CHARACTERS:
            raise LesionError(f"The template gives a text that is {too_long(length)}.")
        spans = wording.spans(prompt, counterfactual)
        if spans and start:
            spans += wording.reply_spans((len(row[0]), len(row[1])), start, other_start)
        by_prompt.setdefault((row[0], row[4]), {}).setdefault(row, (spans, _by_name(chosen)))
    ranked = [(turn, item) for rows in by_prompt.values() for turn, item in enumerate(rows.items())]
    return dict(item for _, item in sorted(ranked, key=lambda entry: entry[0])[:count]), unusable


def _are_apart(finding: _Drawn, testing: _Drawn) -> bool:
    """Return whether both halves have rows, and no held-out prompt is a text of the half that finds units."""
    seen = {side for row in finding for side in ((row[0], row[4]), (row[1], row[5]))}
    return bool(finding and testing) and seen.isdisjoint((row[0], row[4]) for row in testing)


def expand(
    data: bytes,
    count: int,
    seed: int,
    encoding: str | None = None,
    hold_out: bool = False,
    prefill: str | None = None,
) -> Rows:
    """Up to `count` different fillings of a template, drawn without listing them all.

    With `hold_out`, one slot's values are split in two first, and each half of the rows is drawn from its own.
    `prefill` is the start of the reply in a chat, and may mention slots.
    """
    if not 1 <= count <= MAX_ROWS:
        raise LesionError(f"A template can give 1 to {MAX_ROWS:,} pairs. Ask for a number in that range.")
    if len(data) > _MAX_TEMPLATE_BYTES:
        raise LesionError("A template may have at most 1 MB. Write that many values as a pairs file instead.")
    text, encoding = decoding.decode(data, encoding)
    template = parsing.read(text, prefill)
    wordings = [Wording(form) for form in template.forms]
    _require_small(template, min(count, count_fillings(template)))

    def draw(pools: Pools, wanted: int) -> tuple[_Drawn, int]:
        return _draw(template, wordings, fillings(template, pools, seed), wanted)

    parts = []
    if slot := slot_to_split(template) if hold_out else None:
        finding, testing = halved(template, slot, seed)
        parts = [draw(finding, count - count // 2), draw(testing, count // 2)]
    if not parts or not _are_apart(parts[0][0], parts[1][0]):
        parts = [draw(template.slots, count)]
    rows = {row: details for part, _ in parts for row, details in part.items()}
    why = "an answer set was empty, or an answer was both right and wrong"
    if not rows:
        raise LesionError(f"The template gives no pairs: in each filling, {why}. Check its answers.")

    spans, extras = zip(*rows.values(), strict=True)
    found = Rows(tuple(row[:4] for row in rows), tuple(range(1, len(rows) + 1)), spans=spans, extras=extras)
    if any(wording.prefill or wording.other_prefill for wording in wordings):
        found = replace(found, chats=tuple((((), row[4]), ((), row[5])) for row in rows))
    if template.prefill_replaced:
        found = found.noted("The prefill that you gave takes the place of the template's own.")
    if len(parts) == 2:
        found = replace(found, held_out=tuple(row not in parts[0][0] for row in rows)).noted(
            f"Half of the values of “{slot}” find the units, and the other half test them."
        )
    if unusable := sum(skipped for _, skipped in parts):
        found = found.noted(f"{unusable:,} of the ways to fill the template were skipped: {why}.")
    if len(rows) < count:
        found = found.noted(f"The template gave {len(rows):,} different pairs, of the {count:,} asked for.")
    if lost := [name for w in wordings for place, name in w.names.items() if place not in w.across]:
        found = found.noted(
            f"The counterfactual has no clear place for the slots {', '.join(dict.fromkeys(lost)):.200}, so those "
            "are not positions of their own."
        )
    return with_encoding(found, text, encoding)
