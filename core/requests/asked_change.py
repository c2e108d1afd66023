"""The change that `ask`, `generate` and `save_model` are given. Importing this does not import torch."""

from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.directions import parse_strengths, where_zero_lies
from lesion.core.model.info import ModelInfo
from lesion.core.model.names import made_with
from lesion.core.model.spelling import read_change
from lesion.core.runs import directions, imported, sets
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.stages.settings import Settings
from lesion.core.tasks.ranking import top_units
from lesion.core.tasks.registry import TASKS, from_record

Units = str | Iterable[str] | None
Added = str | Mapping[Any, float | str] | None


class Asked(NamedTuple):
    """A change with the vectors of its directions, and the run whose samples give its means and named positions."""

    change: Change
    run: Run | None = None
    #: That run's settings, with the means taken as this change takes them.
    settings: Settings | None = None
    #: What had to be assumed, and where a zeroed direction is put, for the user to read.
    note: str = ""


def listed_units(units: Units) -> str:
    """Return units that were given in Python as the text that a flag would have."""
    if isinstance(units, str | None):
        return units or ""
    names = list(units) if isinstance(units, Iterable) else [units]
    if not all(isinstance(name, str) for name in names):
        raise LesionError(f"The units are {units!r:.60}. Give their names as texts, such as '24.2,n30.17'.")
    return ",".join(names)


def _require_usable(run: Run, info: ModelInfo) -> None:
    if not made_with(run.record, info.identity):
        made = run.record["model"]
        raise LesionError(
            f"The run {run.id} was made with {made['name']} at revision {made['revision'][:10]}. Give that model."
        )
    if not (task := TASKS[run.study]).tests_sets and not task.chosen(run)[1]:
        raise LesionError(
            f"The run {run.id} tests no set of units. Name units, or a direction, in its place."
        )


def with_source(change: Change, run: Run, mean_over: str | None = None) -> Asked:
    """Return a change whose means come from the samples of a run."""
    settings = from_record(run.record)
    chosen = mean_over and "mean_over" in settings.options()
    return Asked(change, run, settings.changed(mean_over=mean_over) if chosen else settings)


def change_of_run(run: Run) -> Change:
    """Return the change that a stored run tested: that of its set, or else that of the units that it found."""
    settings = from_record(run.record)
    change = settings.set_change
    return settings.change(top_units(run, *TASKS[run.study].chosen(run))) if change.is_empty else change


def _of_set(store: Store, info: ModelInfo, name: str, run: Run | None) -> Asked:
    named = sets.find(store, name, info.identity.name)
    if run is not None:
        return with_source(named.change, run)._replace(note=named.note)
    needs_run = named.change.takes_values or named.change.named_positions
    if needs_run and named.source and named.source.run in {run.id for run in store.runs()}:
        _require_usable(run := store.find(named.source.run), info)
        return with_source(named.change, run, named.source.mean_over)
    return Asked(named.change, note=named.note)


def asked_change(
    store: Store,
    info: ModelInfo,
    zero: Units = (),
    add: Added = None,
    saved: str | None = None,
    run: Run | None = None,
    scale: float = 0.0,
) -> Asked:
    """Return the change that multiplies the units of `zero` by `scale`, and adds the directions of `add`.

    A `saved` set is its own change. A `run` says how the units of `zero` are changed or, if there are none, which.
    """
    if isinstance(scale, bool) or not isinstance(scale, Real) or not abs(scale) < float("inf"):
        raise LesionError(f"The scale is {scale!r:.60}. Give a number, such as 0.5.")
    units, find = listed_units(zero), partial(directions.find, store, info.identity)
    add = imported.with_files_kept(store, add, info.shape)
    plain = read_change(units, ablation="zero", where="all")
    if both := {steering.name for steering in plain.directions} & set(parse_strengths(add)):
        raise LesionError(f"d:{min(both)} is both removed and added. Do one of the two.")
    if run is not None:
        _require_usable(run, info)
    if saved is not None:
        if units or add or scale:
            raise LesionError(
                "A saved set says which units to change, and how. Give either the set or the units."
            )
        asked = _of_set(store, info, saved, run)
    elif run is None:
        asked = Asked(read_change(units, add, ablation="zero", where="all", scale_by=float(scale) or None))
    elif add or scale:
        raise LesionError(
            "A run says how its units are changed. Give either a run or a scale, and no strength."
        )
    elif units:
        asked = with_source(from_record(run.record).changed(units=units, add="").set_change, run)
    elif (asked := with_source(change_of_run(run), run)).change.is_empty:
        raise LesionError(
            f"The run {run.id} has no set and has found no units. Run its first stage, or name some."
        )
    else:
        find = partial(directions.as_used_by, store, run, info.identity)
    change = asked.change.with_directions(find)
    change.require_in(info.shape)
    change.require_consistent()
    notes = [asked.note, *where_zero_lies(() if change.amount else change.removed)]
    return asked._replace(change=change, note=" ".join(filter(None, notes)))
