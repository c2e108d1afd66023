"""How a change is written. Flags, keywords, the keys of a URL and saved sets are all read here, and nowhere else.

A list of units has commas or spaces between them. `m0@B` gives one unit a position of its own, `9.9@13` one token,
`d:glad` is a direction, and `d:glad~3fa9c2d1e0b7` is that direction only for as long as it has that vector. A
direction is not added at a text's first token, unless it is written `d:glad@every-token`. Among the strengths,
`d:glad=mean` sets the part along it to the mean of its second set of texts.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from lesion.core.errors import LesionError
from lesion.core.model.changes import Ablation, Action, Change
from lesion.core.model.directions import Steering, Strength, direction_name, format_strengths, parse_strengths
from lesion.core.model.positions import parse_positions, token_number
from lesion.core.model.units import Unit

#: It stands for the positions of a unit that has none of its own. No list can name it.
UNSAID = "\0"
_EVERY_TOKEN = "every-token"
#: A position's name may have spaces in it, so it runs to the next comma or to the next item that has a position.
_ITEM = re.compile(r"([^\s,@]+)(?:@((?:(?!\s+[^\s,@]+@)[^,])*))?|(@)")


def _items(text: str) -> dict[str, str]:
    """Return each name in a list with its own positions, which are empty if it has none."""
    found: dict[str, list[str]] = defaultdict(list)
    for item in _ITEM.finditer(text):
        position = (item[2] or "").strip()
        if item[3] or "@" in position or (item[2] is not None and not position):
            raise LesionError(
                f"In {text!r:.60}, an @ lacks its unit or its position. Write it as in m0@last."
            )
        found[item[1]].append(f"token {position}" if re.fullmatch("[0-9]{1,8}", position) else position)
    return {name: parse_positions(",".join(positions)) for name, positions in found.items()}


def read_change(
    units: str,
    add: str | Mapping[str, Any] | None = None,
    *,
    ablation: Ablation,
    where: str,
    scale_by: float | None = None,
    keep_only: bool = False,
) -> Change:
    """Return the change that the settings of these names spell. The caller says what its defaults are."""
    strengths, placed, directions = parse_strengths(add), dict[Unit, str](), dict[str, Steering]()
    for written, positions in _items(units).items():
        if not written.startswith("d:"):
            placed[Unit.parse(written)] = positions or where
            continue
        name, _, digest = written.partition("~")
        name = direction_name(name)
        first = positions == _EVERY_TOKEN
        positions = "all" if first else positions or where
        directions[name] = Steering(name, None, positions, digest, at_first_token=first)
    for name, strength in strengths.items():
        directions[name] = directions.get(name, Steering(name, positions=where)).doing(strength)
    action: Action = ablation if scale_by is None else "scale"
    change = Change(action=action, positions=where, amount=float(scale_by or 0), keep_only=keep_only)
    return change.placing(placed).steering(directions.values())


def _written(name: str, positions: str, usual: str) -> list[str]:
    if positions == usual:
        return [name]
    numbers = {position: token_number(position) for position in positions.split(",")}
    return [f"{name}@{position if number is None else number}" for position, number in numbers.items()]


def format_placed(placed: Iterable[tuple[Unit, str]], usual: str) -> str:
    """Return a list of units, each with its positions unless those are the `usual` ones."""
    return ",".join(text for unit, at in sorted(placed) for text in _written(str(unit), at, usual))


def format_members(change: Change, digests: bool = False) -> str:
    """Return the list of a change's directions and units. With `digests` it says which vectors are meant."""
    directions = [
        text
        for one in change.directions
        for text in _written(
            f"{one}~{one.digest}" if digests and one.digest else str(one),
            _EVERY_TOKEN if one.at_first_token else one.positions,
            change.positions,
        )
    ]
    return ",".join(filter(None, [*directions, format_placed(change.placed.items(), change.positions)]))


def tidy_members(units: str, add: str | Mapping[str, Any] | None = None) -> str:
    """Return a typed list of units in its one spelling, with the added directions among them."""
    return format_members(read_change(units, add, ablation="zero", where=UNSAID), digests=True)


def as_settings(change: Change) -> dict[str, Any]:
    """Return the settings that spell a change, with nothing left to a default."""
    scaled = change.action == "scale"
    strengths: dict[str, Strength] = {one.name: one.strength or 0.0 for one in change.added}
    strengths |= {one.name: "mean" for one in change.at_mean}
    return {
        "units": format_members(change, digests=True),
        "add": format_strengths(dict(sorted(strengths.items()))),
        "ablation": None if scaled else "zero" if change.directions and not change.units else change.action,
        "where": change.positions,
        "scale_by": change.amount if scaled else None,
        "keep_only": change.keep_only and bool(change.units),
    }


def format_change(change: Change) -> str:
    """Return the flags that ask a study to test exactly this change."""
    words = []
    for name, value in as_settings(change).items():
        if value is not None and value != "" and value is not False:
            words.append(f"--{name.replace('_', '-')}")
            words += [] if value is True else [str(value).removesuffix(".0") if name == "scale_by" else value]
    return shlex.join(words)


def parse_change(text: str) -> Change:
    """Read what `format_change` printed."""
    try:
        words, given = iter(shlex.split(text)), dict[str, Any]()
        for flag in words:
            name = flag.removeprefix("--").replace("-", "_")
            given[name] = True if name == "keep_only" else next(words)
        if "scale_by" in given:
            given |= {"scale_by": float(given["scale_by"]), "ablation": "zero"}
        if given["ablation"] not in get_args(Ablation):
            raise ValueError(given["ablation"])
        return read_change(**given)
    except (KeyError, StopIteration, TypeError, ValueError) as error:
        raise LesionError(f"{text!r:.80} is not a change as Lesion prints one.") from error
