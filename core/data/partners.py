"""Counterfactuals for rows that have none: each takes the prompt of another row, whose answer differs."""

from dataclasses import replace
from itertools import chain
from typing import Any

from lesion.core.data.cells import members
from lesion.core.data.rows import Rows
from lesion.core.errors import LesionError
from lesion.core.seeds import rng

_TRIES = 30  # random partners, before all are searched in order


def _answers(row: tuple[Any, ...]) -> list[str]:
    """Ids are closed by a mark, so that one id is never taken for the beginning of another."""
    return [member.strip() if isinstance(member, str) else f"{member}#" for member in members(row[2])]


def _can_partner(row: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """An answer that begins another does not differ from it: the model can give both at once."""
    others = _answers(other)
    alike = any(a.startswith(b) or b.startswith(a) for a in _answers(row) for b in others)
    return bool(others) and row[0] != other[0] and not alike


def paired(found: Rows, seed: int) -> Rows:
    """Fill the empty counterfactuals. A row without a wrong answer also takes its partner's answer as that."""
    generator, rows = rng(seed, "partners"), []
    rare: list[tuple[Any, ...]] = []  # partners that took a search to find, and so may be needed again
    for line, row in zip(found.lines, found.rows, strict=True):
        prompt, counterfactual, answer, wrong = row
        if not counterfactual:
            drawn = (generator.choice(found.rows) for _ in range(_TRIES))
            partner = next((other for other in chain(drawn, rare) if _can_partner(row, other)), None)
            if partner is None:
                partner = next((other for other in found.rows if _can_partner(row, other)), None)
                if partner is None:
                    raise LesionError(
                        f"Row {line} cannot be paired: no other row has another prompt and a different answer. "
                        "Add such a row, or a column of counterfactuals."
                    )
                rare.append(partner)
            counterfactual = partner[0]
            wrong = partner[2] if wrong == "" else wrong
        rows.append((prompt, counterfactual, answer, wrong))
    filled = sum(not row[1] for row in found.rows)
    if not filled:
        return found.noted("Every row has its own counterfactual, so none was paired with another.")
    return replace(found, rows=tuple(rows)).noted(
        f"{filled:,} of {len(rows):,} rows had no counterfactual. Each was given the prompt of another row with a "
        "different answer, drawn by the seed, and that answer as its wrong one if it had none. Such pairs can "
        "differ in more than the fact that you study."
    )
