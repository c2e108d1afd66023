"""The start of the reply for each side of a file's rows, from its columns or from one text with slots."""

import re
from collections.abc import Mapping
from dataclasses import replace

from lesion.core.data.chats import BARE, Chat
from lesion.core.data.contrast import repeated_difference
from lesion.core.data.reading.decoding import MAX_BYTES, MAX_CHARACTERS, too_large, too_long
from lesion.core.data.reading.layouts import column_key
from lesion.core.data.reading.rows import Rows
from lesion.core.errors import LesionError, listed

_SLOT = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
_OWN, _OTHER = column_key("prefill"), column_key("counterfactual_prefill")

#: A row's other cells, by the keys of their columns' names.
_Cells = Mapping[str, str]


def _filled(text: str, values: _Cells, is_cell: bool) -> str:
    """The text with its slots filled. In a file's cell, any other braces are the user's text."""
    length = len(text) + sum(len(values.get(column_key(name), "")) for name in _SLOT.findall(text) if name)
    if length > MAX_CHARACTERS:
        raise LesionError(f"the start of the reply is {too_long(length)}")

    def value(slot: re.Match[str]) -> str:
        if slot[1] and (found := values.get(column_key(slot[1]))):
            return found
        if is_cell:
            return slot[0]
        if not slot[1]:
            return slot[0][0]
        raise LesionError(
            f"the prefill's {slot[0]} has no value; give it one in a column {slot[1]}, or write {{{{ for a brace"
        )

    return _SLOT.sub(value, text)


def _other_values(text: str, cells: _Cells, prompt: str, counterfactual: str) -> _Cells:
    """What each slot of the text stands for in a counterfactual that is no row's prompt."""
    values = {}
    for name in _SLOT.findall(text):
        if not name or not (own := cells.get(column_key(name))):
            continue
        other = cells.get(column_key(f"counterfactual_{name}")) or cells.get(column_key(f"{name}2"))
        unchanged = own in counterfactual and not repeated_difference(own, prompt, counterfactual)
        if not other and not unchanged:
            raise LesionError(
                f"the counterfactual's value of {{{name}}} is not known; give it in a column "
                f"counterfactual_{name}, or give the whole start of its reply in a column counterfactual_prefill"
            )
        values[column_key(name)] = other or own
    return values


def _other_start(text: str, is_cell: bool, cells: _Cells, prompt: str, counterfactual: str) -> str:
    """The start of the counterfactual's reply, where only the prompt's is given."""
    if is_cell and (word := repeated_difference(_SLOT.sub(" ", text), prompt, counterfactual)):
        raise LesionError(
            f"its prefill repeats {word!r}, in which the prompt and the counterfactual differ; give the start of "
            "the counterfactual's reply in a column counterfactual_prefill"
        )
    return _filled(text, _other_values(text, cells, prompt, counterfactual), is_cell)


def with_prefills(found: Rows, prefill: str | None) -> Rows:
    """The rows with the starts of their replies. A row that is yet to be paired gets only its prompt's."""
    keys = {name: column_key(name) for name in found.header}
    if not prefill and not {_OWN, _OTHER} & set(keys.values()):
        return found
    table = [
        {keys[name]: cell for name, cell in cells.items() if name in keys and isinstance(cell, str)}
        for cells in found.extras
    ]
    if not prefill and not any(cells.get(_OWN) or cells.get(_OTHER) for cells in table):
        return found
    sides = found.chats or ((BARE, BARE),) * len(found.rows)
    by_prompt: dict[tuple[str, object], list[_Cells]] = {}
    for row, (side, _), cells in zip(found.rows, sides, table, strict=True):
        by_prompt.setdefault((row[0], side[0]), []).append(cells)

    def own_start(cells: _Cells) -> str:
        return _filled(prefill or cells.get(_OWN, ""), cells, is_cell=not prefill)

    chats: list[Chat] = []
    problems, size = [], 0
    for line, row, (side, other_side), cells in zip(found.lines, found.rows, sides, table, strict=True):
        try:
            start, same_prompt = own_start(cells), by_prompt.get((row[1], other_side[0]), [])
            if not row[1]:
                other = ""
            elif cells.get(_OTHER):
                other = _filled(cells[_OTHER], cells, is_cell=True)
            elif len(same_prompt) == 1:
                other = own_start(same_prompt[0])
            else:
                other = _other_start(prefill or cells.get(_OWN, ""), not prefill, cells, *row[:2])
        except LesionError as error:
            problems.append(f"row {line}: {error}")
            continue
        chats.append(((side[0], start), (other_side[0], other)))
        if (size := size + len(start) + len(other)) > MAX_BYTES:
            raise too_large("characters once its replies are begun")
    if problems:
        raise LesionError(listed("The start of the reply cannot be made for every row.", problems))
    found = replace(found, chats=tuple(chats))
    if prefill and any(cells.get(_OWN) for cells in table):
        return found.noted("The prefill that you gave takes the place of the file's column prefill.")
    return found
