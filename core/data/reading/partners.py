"""Counterfactuals for rows that have none: each takes the prompt of another row, whose answer differs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from lesion.core.data.chats import whole_text
from lesion.core.data.holdout import choose_part
from lesion.core.data.reading.cells import Cell, members
from lesion.core.data.reading.rows import Rows, Span
from lesion.core.data.reading.spans import SUBJECT
from lesion.core.errors import LesionError
from lesion.core.seeds import rng

_TRIES = 30  # random partners, before all are searched in order


def _answers(cell: Cell) -> list[str]:
    """Ids are closed by a mark, so that one id is never taken for the beginning of another."""
    return [member.strip() if isinstance(member, str) else f"{member}#" for member in members(cell)]


def _wording(found: Rows, row: int) -> tuple[str, str] | None:
    """What stands before and after a row's subject, if it has one."""
    prompt, spans = found.rows[row][0], found.spans[row] if found.spans else ()
    return next(((prompt[:start], prompt[end:]) for name, start, end, _, _ in spans if name == SUBJECT), None)


def _partners(
    found: Rows, prompts: Sequence[str], among: Sequence[int], seed: int
) -> Iterator[tuple[int, int | None]]:
    """Each of these rows that lacks a counterfactual, with its partner among them or else `None`."""

    def suits(row: int, other: int) -> bool:
        """Return whether a row can be this one's partner. It cannot if one answer begins with the other."""
        ours, theirs = _answers(found.rows[row][2]), _answers(found.rows[other][2])
        alike = any(a.startswith(b) or b.startswith(a) for a in ours for b in theirs)
        return bool(theirs) and prompts[row] != prompts[other] and not alike

    generator = rng(seed, "partners")
    rare: list[int] = []  # partners that took a search to find, and so may be needed again
    worded: dict[tuple[str, str] | None, list[int]] = {}
    for row in among:
        worded.setdefault(_wording(found, row), []).append(row)
    for row in among:
        if found.rows[row][1]:
            continue
        # A row with a subject first tries those that differ from it in the subject alone.
        pools = [worded[wording], among] if (wording := _wording(found, row)) else [among]
        drawn = (generator.choice(pool) for pool in pools for _ in range(_TRIES))
        partner = next((other for other in chain(drawn, rare) if suits(row, other)), None)
        if partner is None and (partner := next((n for n in among if suits(row, n)), None)) is not None:
            rare.append(partner)
        yield row, partner


def _in_halves(found: Rows, prompts: Sequence[str], held_out: Sequence[bool], seed: int) -> dict[int, int]:
    """Each row's partner from its own half. It is empty if some row has none there."""
    partners = {}
    for side in (False, True):
        half = [row for row, out in enumerate(held_out) if out == side]
        for row, partner in _partners(found, prompts, half, seed):
            if partner is None:
                return {}
            partners[row] = partner
    return partners


def _at_large(found: Rows, prompts: Sequence[str], seed: int) -> dict[int, int]:
    partners = {}
    for row, partner in _partners(found, prompts, range(len(found.rows)), seed):
        if partner is None:
            raise LesionError(
                f"Row {found.lines[row]} cannot be paired: no other row has another prompt and a different "
                "answer. Add such a row, or a column of counterfactuals."
            )
        partners[row] = partner
    return partners


def _spans(ours: Sequence[Span], theirs: Sequence[Span]) -> tuple[Span, ...]:
    """The slots that both prompts have, each with its place in the partner's."""
    places = {name: (start, end) for name, start, end, _, _ in theirs}
    return tuple((name, start, end, *places[name]) for name, start, end, _, _ in ours if name in places)


def _joined(found: Rows, partners: dict[int, int]) -> Rows:
    rows, chats, spans = list(found.rows), list(found.chats), list(found.spans)
    for row, partner in partners.items():
        (prompt, _, answer, wrong), other = found.rows[row], found.rows[partner]
        rows[row] = prompt, other[0], answer, other[2] if wrong == "" else wrong
        if chats:
            chats[row] = found.chats[row][0], found.chats[partner][0]
        if spans:
            spans[row] = _spans(found.spans[row], found.spans[partner])
    return replace(found, rows=tuple(rows), chats=tuple(chats), spans=tuple(spans))


def paired(found: Rows, seed: int, hold_out: bool = False) -> Rows:
    """Fill the empty counterfactuals. A row without a wrong answer also takes its partner's answer as that."""
    filled = sum(not row[1] for row in found.rows)
    if not filled:
        return found.noted("Every row has its own counterfactual, so none was paired with another.")
    prompts = [row[0] for row in found.rows]
    if found.chats:
        prompts = [whole_text(text, side) for text, (side, _) in zip(prompts, found.chats, strict=True)]
    partners: dict[int, int] = {}
    if hold_out:
        held_out = found.held_out or tuple(choose_part(prompts, len(prompts) // 2, seed))
        if partners := _in_halves(found, prompts, held_out, seed):
            found = replace(found, held_out=held_out)
    paired_rows = _joined(found, partners or _at_large(found, prompts, seed)).noted(
        f"{filled:,} of {len(found.rows):,} rows had no counterfactual. Each was given the prompt of another row "
        "with a different answer, drawn by the seed, and that answer as its wrong one if it had none. Such pairs "
        "can differ in more than the fact that you study."
    )
    if any(_wording(found, row) for row in range(len(found.rows))):
        paired_rows = paired_rows.noted("Where it could be, that row is one with the same template.")
    if hold_out and not partners:
        return paired_rows.noted(
            "There are too few different answers to pair each half of the rows within itself, so a held-out "
            "prompt can be a counterfactual in the other half."
        )
    return paired_rows
