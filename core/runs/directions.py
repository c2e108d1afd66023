"""Stored directions. `d:NAME` is the direction of the run that was given that name, so it lives and travels with it.

A control vector from a file has no run. `imported.py` keeps those.
"""

import numpy as np

from lesion.core.errors import LesionError
from lesion.core.model.changes import Change
from lesion.core.model.directions import Direction
from lesion.core.model.names import made_with, same_model
from lesion.core.model.spec import Identity
from lesion.core.runs import imported
from lesion.core.runs.run import Run, Tables
from lesion.core.runs.store import Store


def name_of(run: Run) -> str:
    return str(run.record["settings"]["name"])


def runs_named(store: Store, name: str | None = None) -> list[Run]:
    """Return the runs that found a direction of this name, or of any, in any model, newest first."""
    found = [run for run in store.runs() if "direction" in run]
    return [run for run in found if name in (None, name_of(run))]


def is_of(run: Run, identity: Identity) -> bool:
    """Return whether a run is of this model. A direction serves its model in any precision."""
    return made_with(run.record, identity)


def direction_in(tables: Tables, name: str) -> Direction:
    table = tables["direction"]
    vectors = np.stack(list(table["values"])).astype(np.float32)
    means = table["second_mean"].to_numpy() if "second_mean" in table else None
    return Direction(name, int(table["layer"][0]), vectors, means)


def _missing(store: Store, name: str, identity: Identity) -> LesionError:
    if named := runs_named(store, name):
        model = named[0].record["model"]
        other = (
            model["name"]
            if not same_model(model["name"], identity.name)
            else f"another revision ({model['revision'][:10]})"
        )
        return LesionError(
            f"The direction d:{name} was found in {other}, so it means nothing in {identity.name}. Choose that model, "
            "or find the direction again in this one."
        )
    known = ", ".join(dict.fromkeys(f"d:{name_of(run)}" for run in runs_named(store) if is_of(run, identity)))
    return LesionError(
        f"There is no direction d:{name}. For this model the store has: {known or 'none'}. Find one from two sets of "
        "texts, or bring in the file of a control vector."
    )


def run_of(store: Store, name: str, identity: Identity, digest: str = "") -> Run:
    """Return the run that found the direction of this name. If a `digest` is given, it must be that very vector.

    Two releases of Lesion can each have a run of the same texts. The name alone then means the newer.
    """
    if not (own := [run for run in runs_named(store, name) if is_of(run, identity)]):
        raise _missing(store, name, identity)
    if digest:
        if not (own := [run for run in own if direction_in(run, name).digest == digest]):
            raise LesionError(
                f"The direction d:{name} has been found again since this change was made, and is now another vector. "
                "Choose the new one by its name, or import the run that found the old one."
            )
    elif len({tuple(run.record["settings"]["first"] + run.record["settings"]["second"]) for run in own}) > 1:
        raise LesionError(
            f"The runs {' and '.join(run.id for run in own)} each have a direction d:{name}. Delete all but one of "
            "them."
        )
    return own[0]


def find(store: Store, identity: Identity, name: str, digest: str = "") -> Direction:
    """Return the direction of this name. If a `digest` is given, it must still be that very vector."""
    return imported.find(store, name) or direction_in(run_of(store, name, identity, digest), name)


def runs_used(store: Store, identity: Identity, change: Change) -> dict[str, Run]:
    """Return the run of each of a change's directions that has one, by its name."""
    found = [one for one in change.directions if not imported.find(store, one.name)]
    return {one.name: run_of(store, one.name, identity, one.digest) for one in found}


def of_model(store: Store, model: str, name: str, digest: str = "") -> Direction:
    """Return `find`'s direction for a model that is known only by its name."""
    own = [
        run.record["model"]
        for run in runs_named(store, name)
        if same_model(run.record["model"]["name"], model)
    ]
    return find(store, Identity(model, own[0]["revision"] if own else "", "", 0), name, digest)


def as_used_by(store: Store, run: Run, identity: Identity, name: str, digest: str = "") -> Direction:
    """Return the very direction that a run used under this name."""
    if (used := run.record.get("directions", {}).get(name)) is None:
        return find(store, identity, name, digest)
    if same := [found for found in runs_named(store, name) if found.id == used]:
        return direction_in(same[0], name)
    raise LesionError(
        f"The run {run.id} used the direction d:{name} that the run {used} found, and that run is gone, so the "
        f"name may now mean another vector. Import {used} again, or choose a direction by its name."
    )
