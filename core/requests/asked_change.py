"""The change that `ask`, `generate` and `save_model` are given. Importing this does not import torch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real

from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.directions import added_units, parse_strengths
from lesion.core.model.units import parse_units
from lesion.core.runs import sets
from lesion.core.runs.store import Store

Units = str | Iterable[str]
Added = str | Mapping[str, float] | None


def asked_change(
    model: str, zero: Units = (), add: Added = None, saved: str | None = None, scale: float = 0.0
) -> Change:
    """Return the change that multiplies the units of `zero` by `scale`, and adds the directions of `add`.

    A saved set of this model brings its own units, and what is done to them.
    """
    if isinstance(scale, bool) or not isinstance(scale, Real) or not abs(scale) < float("inf"):
        raise LesionError(f"The scale is {scale!r:.60}. Give a number, such as 0.5.")
    units, strengths = parse_units(zero if isinstance(zero, str) else ",".join(zero)), parse_strengths(add)
    if both := units & added_units(strengths):
        raise LesionError(f"{min(both)} is both removed and added. Do one of the two.")
    if saved is None:
        return Change(units | added_units(strengths), "scale", amount=float(scale), strengths=strengths)
    if units or strengths or scale:
        raise LesionError(
            "A saved set says which units to change, and how. Give either the set or the units."
        )
    settings = sets.find(Store(), saved, model).settings
    change = Change(
        parse_units(settings["units"]),
        "scale",
        settings.get("where", "all"),
        settings.get("scale_by", 0.0),
        settings.get("keep_only", False),
        parse_strengths(settings.get("add")),
    )
    ablation = settings.get("ablation", "zero")
    return change if "scale_by" in settings or ablation == "zero" else replace(change, action=ablation)
