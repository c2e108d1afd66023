"""Where an explanation's words, boxes and lines go, in pixels from the top left."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple
from unicodedata import east_asian_width

import numpy as np

from lesion.core.charts.style import wrapped
from lesion.core.data.reading.cells import visible
from lesion.core.tasks.explain.roles import Role
from lesion.core.tasks.explain.words import Words, bare

WIDTH = 540
#: The sizes of text, and the heights of a word, of a line of text and of a node.
TEXT, SMALL, WORD, LINE, NODE = 13, 11, 22, 16, 17
#: The room inside a box's edge, between boxes, and between rows.
PAD, _GAP, ROWS_APART = 6, 18, 30
_BOX_CHARACTERS, _WORD_CHARACTERS, _WIDEST_NODES = 24, 14, 156
_FOLDED, _TEMPLATE = "…", "template"
Point = tuple[float, float]


def text_width(text: str, size: float) -> float:
    """Return a generous width for a text in a sans-serif font."""

    def of(character: str) -> float:
        if character in "iljtfrI.,:;'!|“”() ":
            return 0.33
        wide = east_asian_width(character) in "WF" or character in "mwMW@%…↵␣"
        return 0.95 if wide else 0.7 if character.isupper() else 0.56

    return size * sum(map(of, text))


class Word(NamedTuple):
    """One piece of the prompt's row: a word, or several tokens that are folded."""

    text: str
    positions: list[int]
    folded: bool
    left: float = 0

    @property
    def width(self) -> float:
        return text_width(self.text, TEXT) + 4

    @property
    def x(self) -> float:
        return self.left + self.width / 2


def _row(words: Words, hidden: Collection[int]) -> list[Word]:
    def piece(position: int) -> int | str:
        start = words.starts[position]
        return _TEMPLATE if position in words.template else _FOLDED if start in hidden else start

    row, left = [], 0.0
    for key, positions in groupby(range(len(words.labels)), piece):
        text = key if isinstance(key, str) else visible(bare(words.spelt[key]))
        text = "start" if key == _TEMPLATE and len(words.template) == 1 else text
        text = text if len(text) <= _WORD_CHARACTERS else text[: _WORD_CHARACTERS - 1] + "…"
        row.append(Word(text, list(positions), isinstance(key, str), left))
        left += row[-1].width + 2
    return row


def prompt_row(words: Words, used: Collection[int]) -> list[Word]:
    """Return the prompt as one centred row. Where it is too long, the words furthest from any used one are folded."""
    kept = np.array([words.starts[position] for position in {*used, words.last}])
    distances = {start: np.abs(kept - start).min() for start in words.spelt}
    spare = sorted((start for start in distances if distances[start]), key=lambda start: -distances[start])
    for count in range(max(0, len(spare) - WIDTH // 8), len(spare) + 1):
        row = _row(words, set(spare[:count]))
        if (room := WIDTH - row[-1].left - row[-1].width) >= 0:
            break
    return [word._replace(left=word.left + max(0, room) / 2) for word in row]


class Piece(NamedTuple):
    """A node within a box, or the noun before some nodes. Its corner is measured from the box's."""

    text: str
    role: Role | None
    left: float
    top: float
    width: float


@dataclass(eq=False)
class Box:
    """Some nodes that do the same thing, under the words for it."""

    roles: Sequence[Role]
    lines: list[str] = field(init=False)
    pieces: list[Piece] = field(init=False)
    width: float = field(init=False)
    height: float = field(init=False)
    x: float = 0
    top: float = 0
    row: int = 0

    def __post_init__(self) -> None:
        deeds = filter(None, (self.roles[0].takes, self.roles[0].gives))
        self.lines = [line for deed in deeds for line in wrapped(visible(deed.said()), _BOX_CHARACTERS)]
        self.pieces, left, top = [], 0.0, PAD + LINE * len(self.lines) + 1.0
        ordered = sorted(self.roles, key=lambda role: role.node)
        for noun, some in groupby(ordered, lambda role: role.node.unit.noun):
            named: list[tuple[str, Role | None]] = [(str(role.node.unit), role) for role in some]
            for number, (text, role) in enumerate([(f"{noun}s" if len(named) > 1 else noun, None), *named]):
                width = text_width(text, SMALL) + (8 if role else 1)
                if left and (left + width > _WIDEST_NODES or not number):
                    left, top = 0.0, top + NODE + 3
                self.pieces.append(Piece(text, role, PAD + left, top, width))
                left += width + 3
        ends = [PAD + text_width(line, TEXT) for line in self.lines]
        self.width = max(*ends, *(piece.left + piece.width for piece in self.pieces)) + PAD
        self.height = top + NODE + PAD

    @property
    def left(self) -> float:
        return self.x - self.width / 2

    @property
    def depth(self) -> float:
        return float(np.mean([role.node.depth for role in self.roles]))


def _spread(row: list[Box]) -> None:
    """Move a row's boxes as little as they need from where they want to be, so that none overlaps or sticks out."""
    from scipy.optimize import isotonic_regression

    row.sort(key=lambda box: box.x)
    widths = np.array([box.width for box in row])
    widths += np.clip((WIDTH - widths.sum()) / len(row), _GAP, 2.5 * _GAP)
    ends = np.cumsum(widths)
    packed = ends - widths / 2
    shifts = isotonic_regression([box.x for box in row] - packed).x.clip(0, max(0, WIDTH - ends[-1]))
    for box, x in zip(row, packed + shifts, strict=True):
        box.x = float(x)


def arrange(
    boxes: Sequence[Box], senders: dict[Box, list[Box]], words: dict[Box, list[Word]]
) -> list[list[Box]]:
    """Put each box below its senders and near its sources, and return the rows. Boxes come in order of depth."""
    rows: list[list[Box]] = []
    for box in boxes:
        first = max(
            (sender.row + 1 for sender in senders[box]), default=0 if words[box] else max(0, len(rows) - 1)
        )
        fitting = (
            n for n in range(first, len(rows)) if sum(one.width + _GAP for one in (*rows[n], box)) <= WIDTH
        )
        if (number := next(fitting, len(rows))) == len(rows):
            rows.append([])
        box.row = number
        rows[number].append(box)
    top = float(WORD + ROWS_APART)
    for row in rows:
        for box in row:
            sources = [*(word.x for word in words[box]), *(sender.x for sender in senders[box])]
            box.x, box.top = float(np.mean(sources or WIDTH * 0.6)), top
        _spread(row)
        top += max(box.height for box in row) + ROWS_APART
    return rows


def bottom_of(row: Iterable[Box]) -> float:
    return max(box.top + box.height for box in row)


def route(start: Point, end: Point, rows: Sequence[Sequence[Box]], lane: float) -> list[Point]:
    """Return a smooth line that passes between the boxes of the rows on its way. `lane` keeps lines in a gap apart."""
    corners = [start]
    for row in rows:
        top, bottom = row[0].top, bottom_of(row)
        if top < start[1] < bottom:
            corners.append((start[0], bottom))
        if top < start[1] or top >= end[1]:
            continue
        (x, y), edges = corners[-1], [edge for box in row for edge in (box.left, box.left + box.width)]
        wanted = x + (end[0] - x) * (top - y) / (end[1] - y)
        gaps = zip([-_GAP / 2, *edges[1::2]], [*edges[::2], WIDTH + _GAP / 2], strict=True)
        free = [min(max(wanted, left + _GAP / 2), right - _GAP / 2) + lane for left, right in gaps]
        x = min(free, key=lambda place: abs(place - wanted))
        corners += [(x, top), (x, bottom)]
    steps = np.linspace(0, 1, 13)[1:]
    sideways, down = steps**2 * (3 - 2 * steps), 1.5 * steps * (1 - steps) + steps**3
    points = [start]
    for (x, y), (x2, y2) in pairwise([*corners, end]):
        points += [(x2, y2)] if x == x2 else zip(x + (x2 - x) * sideways, y + (y2 - y) * down, strict=True)
    return points
