"""Prompts that a file gives in pieces: as a list of spans, or as a wording with a slot for its subject."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

from lesion.core.data.reading.cells import NotText, Raw, written_list
from lesion.core.data.reading.decoding import MAX_CHARACTERS, too_long
from lesion.core.data.reading.layouts import column_key
from lesion.core.data.reading.rows import Span

SUBJECT = "subject"
SUBJECT_SLOT = re.compile(r"\{(?:subject|0)?\}")
_OWN_SUBJECT = {column_key(name) for name in (SUBJECT, "requested_rewrite.subject")}
_OTHER_SUBJECT = {column_key(name) for name in ("counterfactual_subject", "subject2")}


def as_spans(cell: Raw, written: bool) -> tuple[str, ...] | None:
    """A cell's spans. A space at one of the joins shows that a list is one text, and not several.

    With `written`, a text that spells such a list counts too.
    """
    found = cell if isinstance(cell, tuple) else written_list(cell) if written else None
    if not found or any(isinstance(span, NotText) for span in found):
        return None
    joins = pairwise(filter(None, found))
    return found if any(before[-1].isspace() or after[0].isspace() for before, after in joins) else None


def span_places(ours: tuple[str, ...], theirs: tuple[str, ...] | None) -> tuple[Span, ...]:
    """The spans that both sides have text in. A row with no counterfactual yet gives `None` for its spans."""
    theirs = ours if theirs is None else theirs
    if len(ours) != len(theirs):
        return ()
    here, there = (list(accumulate(map(len, spans), initial=0)) for spans in (ours, theirs))
    return tuple(
        (f"span {n + 1}", here[n], here[n + 1], there[n], there[n + 1])
        for n in range(len(ours))
        if ours[n].strip() and theirs[n].strip()
    )


def subjects(cells: Mapping[str, Raw]) -> tuple[Raw, Raw] | None:
    """The subject of a row's prompt and that of its counterfactual, if the row has a column of subjects."""
    own, other = (
        next((cell for name, cell in cells.items() if column_key(name) in keys), None)
        for keys in (_OWN_SUBJECT, _OTHER_SUBJECT)
    )
    return None if own is None else (own, other or own)


def with_subject(wording: str, subject: Raw) -> tuple[str, tuple[int, int]]:
    """A wording with the subject in each of its slots, and where the subject first stands."""
    if not isinstance(subject, str) or not subject.strip():
        return NotText(
            "it has a slot for a subject, and the row has none; give it one text as its subject"
        ), (0, 0)
    subject = subject.strip()  # the wording has the spaces around it
    first, *others = SUBJECT_SLOT.split(wording)
    if (length := len(wording) + len(others) * len(subject)) > MAX_CHARACTERS:
        return NotText(f"with its subject it is {too_long(length)}"), (0, 0)
    return subject.join([first, *others]), (len(first), len(first) + len(subject))
