"""The fourth step of reading: plain prompts and answers, from rows in the shapes of the field's data sets."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lesion.core.data.chats import Chat, Side
from lesion.core.data.reading.cells import NotText, Raw
from lesion.core.data.reading.columns import Cells, Unchecked
from lesion.core.data.reading.conversations import Conversation
from lesion.core.data.reading.layouts import Layout
from lesion.core.data.reading.rows import Span
from lesion.core.data.reading.spans import (
    SUBJECT,
    SUBJECT_SLOT,
    as_spans,
    span_places,
    subjects,
    with_subject,
)
from lesion.core.errors import keyword


def _is_text(cell: Raw) -> bool:
    return isinstance(cell, str) and not isinstance(cell, NotText)


class _Shaper:
    """Rewrites each row's cells in turn, and keeps its spans, its chat and a count of what was done."""

    def __init__(self, layout: Layout, lists_as_text: bool) -> None:
        self._for_pairs, self._lists_as_text = bool(layout.answers), lists_as_text
        self._other = "counterfactual" if self._for_pairs else "misspelt"
        self.spans: list[tuple[Span, ...]] = []
        self.chats: list[Chat] = []
        self._counts = Counter[str]()
        self._wordings: dict[str, None] = {}

    @property
    def in_chat(self) -> bool:
        return self._for_pairs and self._counts["messages"] > 0

    def shape(self, cells: Cells, others: Mapping[str, Raw]) -> None:
        """Rewrite one row's cells in place. `others` are its cells that are in none of the layout's columns."""
        if isinstance(cells["prompt"], Conversation):
            self._counts["messages"] += 1
            self._counts["unused replies"] += (
                cells["prompt"].is_answered and cells["answer"] is not cells["prompt"]
            )
        self.chats.append(self._from_messages(cells))
        self.spans.append(self._from_spans(cells) or self._from_subject(cells, others))

    def _from_messages(self, cells: Cells) -> Chat:
        sides: dict[str, Side] = {}
        for column, cell in cells.items():
            if isinstance(cell, Conversation) and column.endswith("answer"):
                cells[column] = cell.reply()
            elif isinstance(cell, Conversation):
                cells[column], earlier = cell.question()
                sides[column] = earlier, ""
                if earlier and not self._for_pairs:
                    cells[column] = NotText("the typo study reads one message; take out the turns before it")
        own = sides.get("prompt", ((), ""))
        return own, sides.get(self._other, own)  # a counterfactual that is a text replaces the last message

    def _from_spans(self, cells: Cells) -> tuple[Span, ...]:
        ours, theirs = (as_spans(cells[c], not self._lists_as_text) for c in ("prompt", self._other))
        if not ours or (cells[self._other] and not theirs):
            return ()
        cells["prompt"], cells[self._other] = "".join(ours), "".join(theirs or ())
        self._counts["spans"] += 1
        self._counts["unequal spans"] += len(theirs or ours) != len(ours)
        return span_places(ours, theirs)

    def _from_subject(self, cells: Cells, others: Mapping[str, Raw]) -> tuple[Span, ...]:
        wordings = {
            column: str(cells[column]) for column in ("prompt", self._other) if _is_text(cells[column])
        }
        wordings = {column: text for column, text in wordings.items() if SUBJECT_SLOT.search(text)}
        if "prompt" not in wordings:
            return ()
        if not (found := subjects(others)):
            self._counts["empty slots"] += 1
            return ()
        self._counts["subjects"] += 1
        self._wordings[wordings["prompt"]] = None
        places = {}
        for (column, wording), subject in zip(wordings.items(), found, strict=False):
            cells[column], places[column] = with_subject(wording, subject)
        if cells[self._other] and self._other not in places:
            return ()
        return ((SUBJECT, *places["prompt"], *places.get(self._other, places["prompt"])),)

    def notes(self) -> Iterator[tuple[str, str | None]]:
        """What was done, each with a hint on how to have it done otherwise."""
        counts, of_all = self._counts, f"of {len(self.spans):,} rows"
        if counts["messages"]:
            yield (
                f"In {counts['messages']:,} {of_all} the prompt is the user's last message in a chat, and any turns "
                "before it go through the model's chat template with it.",
                f"Messages are read with {keyword('chat', True)}.",
            )
        if counts["unused replies"]:
            yield (
                f"In {counts['unused replies']:,} {of_all} the assistant's last message is left out, because the "
                "answer comes from another column.",
                None,
            )
        if counts["spans"]:
            yield (
                f"In {counts['spans']:,} {of_all} the prompt is a list of spans, which were joined into one text."
                + (" Each span is a named position." if self._for_pairs else ""),
                f"To keep a list that is written in a cell as text: {keyword('lists_as_text', True)}.",
            )
        if counts["unequal spans"] and self._for_pairs:
            yield (
                f"In {counts['unequal spans']:,} {of_all} the two sides have different numbers of spans, so their "
                "positions are named by where they differ.",
                None,
            )
        if counts["subjects"]:
            first, *others = self._wordings
            which = f"one of {len(others) + 1:,} templates, such as" if others else "the template"
            yield (
                f"In {counts['subjects']:,} {of_all} the prompt is {which} {first!r:.200}, with the row's subject.",
                None,
            )
        if counts["empty slots"]:
            yield (
                f"In {counts['empty slots']:,} {of_all} the prompt has braces such as {{}}, which the model reads as "
                "they are. If they are a slot, add a column subject to fill it.",
                None,
            )


def shaped(table: Unchecked, lists_as_text: bool) -> Unchecked:
    """Return the table with its messages, spans and subjects made into plain prompts."""
    about = table.about
    if "prompt" not in about.layout.columns:
        return table
    shaper, rows = _Shaper(about.layout, lists_as_text), [dict(row) for row in table.cells]
    for row, others in zip(rows, about.extras, strict=True):
        shaper.shape(row, others)
    if about.layout.answers and any(shaper.spans):
        about = replace(about, spans=tuple(shaper.spans))
    if shaper.in_chat:
        about = replace(about, chats=tuple(shaper.chats))
    for note, hint in shaper.notes():
        about = about.noted(note, hint)
    return replace(table, about=about, cells=rows)
