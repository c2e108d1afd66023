"""An explanation as a graph: the prompt's words, then boxes of nodes that do the same thing, then the answer."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import altair as alt
import pandas as pd

from lesion.core.charts import node_layout as layout
from lesion.core.charts import style
from lesion.core.charts.node_layout import Box, Word
from lesion.core.charts.style import BLUE, NEUTRAL, RED, Chart
from lesion.core.data.reading.cells import visible
from lesion.core.model.nodes import Node
from lesion.core.runs.run import Tables
from lesion.core.tasks.explain.roles import REAL_PART, Role, grouped, links_of, roles_of
from lesion.core.tasks.explain.words import Words, percent, quoted

#: The boxes have their own light fills and dark text, so they are the same on both themes.
_INK, _FAINT, _SUPPORTS, _OPPOSES, _USED, _PLAIN = (
    "#222222",
    "#5f5f5f",
    "#FDF0E6",
    "#E8F2F9",
    "#FFE3A3",
    "#EEEEEE",
)
#: A link is drawn if it carries this share of its receiver's effect, and is among so many into its box.
_STRONG, _MOST_IN = 0.2, 2
#: The height of the answer's box, and the room above the prompt.
_ANSWER, _ABOVE = 30, 6


class _Line(NamedTuple):
    """`end` is `None` for the answer. A dashed line is no measured link."""

    start: Word | Box
    end: Box | None
    effect: float
    about: str
    dashed: bool = False


def _signed(effect: float) -> str:
    return f"{effect:+.2f}".replace("-", "−")


def _from_words(box: Box, word_at: dict[int, Word], words: Words) -> list[_Line]:
    lines: dict[int, _Line] = {}
    for role in reversed(box.roles):
        if role.node.position < words.last:
            word, about = (
                word_at[role.node.position],
                f"{role.node.unit} acts at position {role.node.position}",
            )
            lines[word.positions[0]] = _Line(word, box, 0, about, dashed=True)
    for role in reversed(box.roles):
        if role.reads is not None and role.takes and role.takes.verb == "read":
            row, word = role.row, word_at[role.reads]
            about = f"{role.node.unit} takes {row.reads_share:.0%} of its effect from “{row.reads_token}”"
            about += "" if pd.isna(row.reads_effect) else f". Cutting that link: {_signed(row.reads_effect)}"
            effect = role.weight * row.reads_share * (-1 if role.supports else 1)
            lines[word.positions[0]] = _Line(word, box, effect, about)
    return list(lines.values())


def _between(boxes: Sequence[Box], links: dict[tuple[Node, Node], float]) -> list[_Line]:
    """Return the strong links into each box, and for a box that would lead nowhere its strongest link out."""
    found = {role.node: (box, role) for box in boxes for role in box.roles}
    strongest: dict[tuple[Box, Box], tuple[_Line, Role]] = {}
    for (sender, receiver), effect in sorted(links.items(), key=lambda link: -abs(link[1])):
        if sender in found and receiver in found:
            (start, _), (end, role) = found[sender], found[receiver]
            if boxes.index(start) < boxes.index(end):
                about = f"{sender.unit} → {receiver.unit}. Cutting that link: {_signed(effect)}"
                strongest.setdefault((start, end), (_Line(start, end, effect, about), role))
    lines: list[_Line] = []
    for line, role in strongest.values():
        if (
            abs(line.effect) >= _STRONG * role.strength
            and sum(one.end is line.end for one in lines) < _MOST_IN
        ):
            lines.append(line)
    for line, _ in strongest.values():
        first = line.start.roles[0] if isinstance(line.start, Box) else None
        leads_on = any(one.start is line.start for one in lines)
        if first and not (leads_on or first.writes) and abs(line.effect) >= _STRONG / 2 * first.strength:
            lines.append(line)
    return lines


def _to_answer(box: Box, leads_on: bool) -> list[_Line]:
    role = box.roles[0]
    if role.writes:
        about = f"Taking what {role.node.unit} writes out of the logits: {_signed(role.own_effect)}"
        return [_Line(box, None, role.own_effect, about)]
    if leads_on:
        return []
    if abs(role.own_effect) >= REAL_PART * role.strength:
        about = f"The direct effect of {role.node.unit}: {_signed(role.own_effect)}"
        return [_Line(box, None, role.own_effect, about)]
    effect = role.strength * (-1 if role.supports else 1)
    return [_Line(box, None, effect, f"{role.node.unit} acts through nodes that are not drawn", dashed=True)]


def _paths(lines: Sequence[_Line], rows: list[list[Box]], answer: layout.Point, limit: float) -> pd.DataFrame:
    """Return the points of all lines. Those that end at one box arrive side by side."""
    points = []
    for number, line in enumerate(lines):
        arriving = sorted((one for one in lines if one.end is line.end), key=lambda one: one.start.x)
        x, y, width = (line.end.x, line.end.top, line.end.width) if line.end else (*answer, 110)
        x += (arriving.index(line) - (len(arriving) - 1) / 2) * min(22, 0.8 * width / len(arriving))
        below = line.start.top + line.start.height if isinstance(line.start, Box) else layout.WORD
        path = layout.route((line.start.x, below), (x, y - 6), rows, (number % 3 - 1) * 4)
        look = {
            "line": number,
            "about": line.about,
            "colour": NEUTRAL if not line.effect else RED if line.effect < 0 else BLUE,
            "thickness": 1.2 if line.dashed else 1 + 2.6 * min(1, abs(line.effect) / limit),
            "dashed": line.dashed,
        }
        points += [
            look | {"step": n, "x": x, "y": y, "tip": n == len(path) - 1} for n, (x, y) in enumerate(path)
        ]
    return pd.DataFrame(points).round(1)


def _rectangle(left: float, top: float, width: float, height: float, **look: Any) -> dict[str, Any]:
    return {"x": left, "x2": left + width, "y": top, "y2": top + height} | look


def _node_table(boxes: Sequence[Box], cut: Collection[Node], chosen: Node | None) -> pd.DataFrame:
    rows = []
    for box in boxes:
        for piece in box.pieces:
            if role := piece.role:
                row, outline = (
                    role.row,
                    style.OFF if role.node in cut else _INK if role.node == chosen else "",
                )
                rows.append(
                    _rectangle(box.left + piece.left, box.top + piece.top, piece.width, layout.NODE)
                    | {"part": str(role.node), "unit": row.unit, "position": row.position, "token": row.token}
                    | {"effect": row.effect, "direct": row.direct, "outline": outline}
                    | {"basis": "exact" if row.exact else "estimate"}
                )
    table = pd.DataFrame(rows)
    return table.assign(middle=(table["x"] + table["x2"]) / 2, level=table["y"] + layout.NODE / 2 + 0.5)


def _frames_and_texts(
    row: Sequence[Word], used: Collection[int], boxes: Sequence[Box], words: Words
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    frames, texts = [], []
    for word in row:
        fill = _USED if word.positions[0] in used else _PLAIN
        about = visible("".join(words.labels[position] for position in word.positions)[:300])
        frames.append(_rectangle(word.left, 0, word.width, layout.WORD, fill=fill, edge=fill, about=about))
        look = {"size": layout.SMALL, "ink": _FAINT} if word.folded else {}
        texts.append({"x": word.x, "y": layout.WORD / 2, "text": word.text, "align": "center"} | look)
    for box in boxes:
        fill, edge = (_SUPPORTS, RED) if box.roles[0].supports else (_OPPOSES, BLUE)
        about = ", ".join(box.lines)
        frames.append(_rectangle(box.left, box.top, box.width, box.height, fill=fill, edge=edge, about=about))
        for number, line in enumerate(box.lines):
            y = box.top + layout.PAD + layout.LINE * (number + 0.4)
            texts.append({"x": box.left + layout.PAD, "y": y, "text": line})
        texts += [
            {"x": box.left + piece.left, "y": box.top + piece.top + layout.NODE / 2, "text": piece.text}
            | {"size": layout.SMALL, "ink": _FAINT}
            for piece in box.pieces
            if not piece.role
        ]
    return frames, texts


def node_graph(
    tables: Tables, count: int, cut: Collection[Node] | None = None, chosen: Node | None = None
) -> Chart:
    """Draw a run's first `count` nodes.

    With `cut`, each node can be clicked and names its `part`. Those that are cut are outlined, and so is the `chosen`.
    """
    words, answer = Words.of(tables), tables["answer"].iloc[0]
    roles = roles_of(tables, words, count)
    boxes = sorted(map(Box, grouped(roles)), key=lambda box: box.depth)
    positions = {at for role in roles for at in (role.node.position, role.reads) if at is not None}
    row = layout.prompt_row(words, positions)
    word_at = {position: word for word in row for position in word.positions}
    sources, between = (
        {box: _from_words(box, word_at, words) for box in boxes},
        _between(boxes, links_of(tables)),
    )
    rows = layout.arrange(
        boxes,
        {
            box: [one.start for one in between if one.end is box and isinstance(one.start, Box)]
            for box in boxes
        },
        {box: [one.start for one in sources[box] if isinstance(one.start, Word)] for box in boxes},
    )
    endings = [line for box in boxes for line in _to_answer(box, any(one.start is box for one in between))]
    from_words = [line for some in sources.values() for line in some]
    used = {line.start.positions[0] for line in from_words if isinstance(line.start, Word)}
    frames, texts = _frames_and_texts(row, used, boxes, words)

    said = f"{quoted(visible(answer['token']))}  {percent(answer['probability'])}"
    x, top, wide = (
        layout.WIDTH / 2,
        layout.bottom_of(rows[-1]) + layout.ROWS_APART + 6,
        layout.text_width(said, 16),
    )
    wide = max(wide + 24, 120)
    frames.append(_rectangle(x - wide / 2, top, wide, _ANSWER, fill=_USED, edge=_INK, about="The answer"))
    texts.append({"x": x, "y": top + _ANSWER / 2, "text": said, "align": "center", "size": 16})
    paths = _paths([*from_words, *between, *endings], rows, (x, top), max(role.weight for role in roles) or 1)
    size = max(layout.WIDTH, row[-1].left + row[-1].width), top + _ANSWER + 1
    return _chart(
        frames, texts, paths, _node_table(boxes, cut or (), chosen), size, clickable=cut is not None
    )


def _chart(
    frames: list[dict[str, Any]],
    texts: list[dict[str, Any]],
    paths: pd.DataFrame,
    nodes: pd.DataFrame,
    size: layout.Point,
    clickable: bool,
) -> Chart:
    def at(x: str = "x", y: str = "y") -> dict[str, Any]:
        return {
            "x": alt.X(f"{x}:Q", axis=None, scale=alt.Scale(domain=[0, size[0]], nice=False)),
            "y": alt.Y(
                f"{y}:Q", axis=None, scale=alt.Scale(domain=[-_ABOVE, size[1]], nice=False, reverse=True)
            ),
        }

    def own(name: str) -> alt.ExprRef:
        return alt.ExprRef(f"datum.{name}")

    corners: dict[str, Any] = at() | {"x2": "x2:Q", "y2": "y2:Q"}
    pointer: dict[str, Any] = {"cursor": "pointer"} if clickable else {}
    limit = float(nodes["effect"].abs().max()) or 1.0
    node = alt.Chart(nodes).encode(
        tooltip=[
            "unit:N",
            "position:Q",
            "token:N",
            alt.Tooltip("effect:Q", format="+.2f", title="total effect"),
            *(
                [alt.Tooltip("direct:Q", format="+.2f", title="direct effect")]
                if nodes["direct"].notna().all()
                else []
            ),
            alt.Tooltip("basis:N", title="measured as"),
        ]
    )
    usual = {"size": layout.TEXT, "ink": _INK, "align": "left"}
    dashes = alt.ExprRef("datum.dashed ? [4, 3] : [1, 0]")
    drawn = [
        alt.Chart(paths)
        .mark_line(stroke=own("colour"), strokeWidth=own("thickness"), strokeDash=dashes, opacity=0.8)
        .encode(**at(), detail="line:N", order="step:Q", tooltip=alt.Tooltip("about:N")),
        alt.Chart(paths[paths["tip"]])
        .mark_point(shape="M-4.5,-1H4.5L0,6Z", size=4, filled=True, opacity=1, color=own("colour"))
        .encode(**at()),
        alt.Chart(pd.DataFrame(frames))
        .mark_rect(fill=own("fill"), stroke=own("edge"), strokeWidth=1, cornerRadius=4)
        .encode(**corners, tooltip=alt.Tooltip("about:N")),
        alt.Chart(pd.DataFrame(usual | text for text in texts))
        .mark_text(color=own("ink"), fontSize=own("size"), align=own("align"), baseline="middle", dy=1)
        .encode(**at(), text="text:N"),
        node.mark_rect(
            **pointer,
            cornerRadius=3,
            stroke=alt.ExprRef(f"datum.outline || '{NEUTRAL}'"),
            strokeWidth=alt.ExprRef("datum.outline ? 3 : 0.6"),
            strokeDash=alt.ExprRef("datum.basis == 'exact' ? [1, 0] : [3, 2]"),
        ).encode(**corners, color=style.diverging("effect", limit, "", ".1f").legend(None)),
        node.mark_text(
            **pointer,
            fontSize=layout.SMALL,
            baseline="middle",
            color=alt.ExprRef(f"abs(datum.effect) > {0.6 * limit} ? 'white' : '{_INK}'"),
        ).encode(**at("middle", "level"), text="unit:N"),
    ]
    return alt.layer(*drawn).properties(
        width=size[0],
        height=_ABOVE + size[1],
        autosize=alt.AutoSizeParams(type="pad"),
        usermeta=style.FIXED_LAYOUT,
        view=alt.ViewBackground(stroke=None),
    )
