"""The events that alter the view's one change, and that change as the keys of a URL.

The task's defaults are consulted once, when the first unit is chosen. From then on the change says everything itself,
so that adding a unit, or going to another page or task, alters nothing that was chosen before.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from lesion.core.errors import LesionError
from lesion.core.model.changes import INTACT, Ablation, Change
from lesion.core.model.directions import Steering, Strength
from lesion.core.model.positions import parse_positions
from lesion.core.model.spelling import UNSAID, as_settings, read_change
from lesion.core.model.units import Kind, Unit, format_units, parse_units
from lesion.core.stages.settings import MAX_SCALE
from lesion.core.tasks.registry import TASKS
from lesion.ui.state import choices, resources, session
from lesion.ui.state.view import View


def usual(view: View, found: bool = False) -> Change:
    """Return how the view's task switches units off: those that a run `found`, or else those that the user names."""
    form, chosen = choices.form_of(view), choices.spelt_out(view).settings
    if session.session().one_prompt or not TASKS[form.study].tests_sets:
        return INTACT
    kind, given = TASKS[form.study].settings, form.accepted(chosen)
    positions = given.get("where") or (kind.found_at if found else "all")
    return Change(action=given.get("ablation") or kind.usual_ablation, positions=positions)


def current(view: View) -> Change:
    """Return the view's change or, if there is none yet, the empty one to which a click would add."""
    return usual(view) if view.change is None else view.change


def _with(view: View, change: Change) -> View:
    """A change that has lost its last unit is forgotten, unless the user chose something of it."""
    if not change.units:
        change = replace(change, keep_only=False)
    change.require_consistent()
    forgotten = change in (usual(view), usual(view, found=bool(view.ranking)))
    return view.with_change(None) if forgotten else view.replace(change=change)


def toggled(view: View, unit: Unit, chart: str = "", position: str = "") -> View:
    """The event of a click on a unit, or on a unit at one position. No other unit is altered.

    A second click undoes the first, so a unit that the first took away comes back at the positions that it had.
    """
    tab, change = session.session(), current(view)
    last, tab.last_click = tab.last_click, None
    if last and last[:2] == (view, position) and view.unit == unit and unit not in change.units:
        return view.replace(change=last[2], chart=chart)
    own = set(change.placed[unit].split(",")) if unit in change.units else set()
    own = set() if own and (not position or "all" in own) else own ^ {position or change.positions}
    change = change.placing({**change.placed, unit: ",".join(own)})
    after = _with(view, change).replace(unit=unit, chart=chart)
    tab.last_click = after, position, view.change
    return after


def with_top(view: View, run: str, kind: Kind, count: int) -> View:
    """Choose exactly a run's strongest units of one kind. Units of other kinds stay as they are."""
    change = current(view)
    others = {unit: at for unit, at in change.placed.items() if unit.kind != kind}
    # The top units go where the run found them, unless the user has chosen positions or other units stand there.
    if (
        not view.top(kind)
        and change.positions == usual(view).positions
        and change.positions not in others.values()
    ):
        at_a_slot = kind == "neuron" and choices.spelt_out(view).settings.get("neurons_at")
        change = replace(change, positions=usual(view, found=not at_a_slot).positions)
    change = change.placing(others | dict.fromkeys(resources.top(run, kind, count), change.positions))
    view = view if run == view.ranking else view.with_change(view.change)
    view = _with(view.replace(ranking=run, **{f"{kind}s": count}), change)
    return view if view.heads or view.neurons else view.replace(ranking="")


def with_only(view: View, units: Collection[Unit]) -> View:
    """Choose these units and no others, with the action and the positions that are in force."""
    change = current(view)
    return _with(view.with_change(None), change.of(units).steering(change.directions))


def with_action(view: View, action: Ablation) -> View:
    return _with(view, replace(current(view), action=action, amount=0.0))


def with_scale(view: View, factor: float | None) -> View:
    """Multiply the units by a factor or, with `None`, switch them off as the task does."""
    if factor is None:
        return _with(view, replace(current(view), action=usual(view).action, amount=0.0))
    return _with(view, replace(current(view), action="scale", amount=float(factor)))


def with_positions(view: View, positions: str) -> View:
    return _with(view, current(view).moved(positions))


def keeping_only(view: View, keep: bool) -> View:
    return _with(view, replace(current(view), keep_only=keep))


def steered(view: View, name: str, strength: Strength | None) -> View:
    """Add a direction, set it to its mean, or with `None` zero it. At a strength of 0 it is left alone."""
    change = current(view)
    own = {steering.name: steering for steering in change.directions}
    steering = own.pop(name, None) or Steering(name)
    if strength != 0:
        found = resources.directions(choices.spec_of(view).name)
        if name not in found:
            raise LesionError(f"This model has no direction d:{name}. Find one from two sets of texts first.")
        own[name] = replace(steering.doing(strength).with_vectors(found[name]), found=None)
    return _with(view, change.steering(own.values()))


def named(view: View, text: str) -> View:
    """Toggle each unit and direction of a typed list."""
    typed = read_change(text, ablation="zero", where=UNSAID)
    if typed.units:
        if (shape := resources.shape(choices.spec_of(view))) is None:
            raise LesionError("This model's heads are not known yet. Load it, or run a study on it, first.")
        shape.require(typed.units)
    for unit, positions in sorted(typed.placed.items()):
        for position in positions.split(","):
            view = toggled(view, unit, position="" if position == UNSAID else position)
    for steering in typed.directions:
        active = any(own.name == steering.name for own in current(view).directions)
        view = steered(view, steering.name, 0 if active else None)
    return view


def after_setting(view: View, name: str) -> View:
    """Choosing an ablation or positions among the settings is a choice for the active change too."""
    if view.change is None or name not in ("ablation", "where"):
        return view
    if name == "where":
        return with_positions(view, usual(view, found=bool(view.ranking)).positions)
    return view if view.change.action == "scale" else with_action(view, usual(view).action)  # type: ignore[arg-type]


class Keys(BaseModel):
    """The change in a URL: the top units of the view's `ranking`, with `off` added and `on` taken away.

    A link may also spell it as the command line does.
    """

    off: str = Field(default="", validation_alias=AliasChoices("off", "units"))
    on: str = ""
    added: str = Field(default="", validation_alias=AliasChoices("added", "add"))
    action: Ablation | None = None
    scale: float | None = Field(
        default=None, ge=0, le=MAX_SCALE, validation_alias=AliasChoices("scale", "scale_by")
    )
    at: str = Field(default="", max_length=1000)
    only: bool = Field(default=False, validation_alias=AliasChoices("only", "keep_only"))


URL_KEYS = {*Keys.model_fields, "units", "add", "scale_by", "keep_only"}


def check_key(key: str, text: str) -> None:
    """Raise a `ValueError` or a `LesionError` if one of `Keys` cannot have this text."""
    keys = Keys.model_validate({key: text})
    read_change(keys.off, keys.added, ablation="zero", where="all")
    parse_units(keys.on)


def _ranked(view: View) -> frozenset[Unit]:
    kinds: tuple[Kind, ...] = ("head", "neuron")
    return frozenset(unit for kind in kinds for unit in resources.top(view.ranking, kind, view.top(kind)))


def from_keys(view: View, query: Mapping[str, str]) -> View:
    """Give a view the change of a URL. A link that was typed by hand may leave the action and positions out."""
    keys, ranked = Keys.model_validate(query), _ranked(view)
    if not query and not ranked:
        return view
    default = usual(view, found=bool(ranked) and not keys.off)
    change = read_change(
        keys.off,
        keys.added,
        ablation=keys.action or ("zero" if "d:" in keys.off else default.action),  # type: ignore[arg-type]
        where=parse_positions(keys.at) or default.positions,
        scale_by=keys.scale,
    )
    placed = dict.fromkeys(ranked - parse_units(keys.on), change.positions) | dict(change.placed)
    keeps = keys.only and len(set(placed.values())) == 1
    return view.replace(change=replace(change.placing(placed), keep_only=keeps))


def as_keys(view: View) -> dict[str, Any]:
    """Return those of `Keys` that the view's change needs. The action and the positions are always among them."""
    if (change := view.change) is None:
        return {}
    ranked = _ranked(view)
    listed = {unit: at for unit, at in change.placed.items() if unit not in ranked or at != change.positions}
    spelt = as_settings(change.placing(listed))
    keys = {"off": spelt["units"], "on": format_units(ranked - change.units), "added": spelt["add"]}
    keys |= {
        "action": None if change.action == "scale" else change.action,
        "scale": spelt["scale_by"],
        "at": change.positions,
    }
    return {key: value for key, value in keys.items() if value not in (None, "")} | (
        {"only": True} if change.keep_only else {}
    )


def mended(view: View) -> tuple[View, list[str]]:
    """Return the view without the units and directions that its model lacks, and a sentence on each thing altered."""
    if (change := view.change) is None:
        return view, []
    spec, said = choices.spec_of(view), []
    found, kept = resources.directions(spec.name) if change.directions else {}, []
    for steering in change.directions:
        if steering.name not in found:
            said.append(f"This store has no direction {steering} for this model, so it was left out.")
            continue
        try:
            kept.append(replace(steering.with_vectors(found[steering.name]), found=None))
        except LesionError as error:
            said.append(str(error))
            continue
        if steering.digest not in ("", kept[-1].digest):
            said.append(
                f"The direction {steering} has been found again, so its new vector is used from now on."
            )
    shape = resources.shape(spec) if change.units else None
    if lacking := {unit for unit in change.units if shape and not shape.has(unit)}:
        said.append(f"This model has no {', '.join(map(str, sorted(lacking)[:8]))}, which was ignored.")
        change = change.placing({unit: at for unit, at in change.placed.items() if unit not in lacking})
    change = change.steering(kept)
    return (_with(view, change) if said else view.replace(change=change)), said
