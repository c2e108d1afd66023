"""Making plain prompts and answers of rows that have the shapes of the field's data sets."""

from collections import Counter
from collections.abc import Iterator, Mapping

from lesion.core.data.chats import Chat, Side
from lesion.core.data.reading.conversations import Conversation
from lesion.core.data.reading.decoding import NotText
from lesion.core.data.reading.layouts import Layout
from lesion.core.data.reading.records import Raw
from lesion.core.data.reading.spans import (
    SUBJECT,
    SUBJECT_SLOT,
    Span,
    as_spans,
    span_places,
    subjects,
    with_subject,
)

#: One row's cells, under the layout's names for their columns.
Cells = dict[str, Raw]


def _is_text(cell: Raw) -> bool:
    return isinstance(cell, str) and not isinstance(cell, NotText)


class Shaper:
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
        """`others` are the row's cells that are in none of the layout's columns."""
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
                "Messages are read with --chat.",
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
                + " Each span is a named position." * self._for_pairs,
                "To keep a list that is written in a cell as text: --lists-as-text.",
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
