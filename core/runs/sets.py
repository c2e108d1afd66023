"""Named changes, kept in the store so that they can be tested on other data, tried on a prompt or saved as a model."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from lesion.core.errors import LesionError, NewerFormat
from lesion.core.model.changes import Change
from lesion.core.model.names import same_model
from lesion.core.model.spelling import as_settings, format_change, parse_change
from lesion.core.runs import upgrade
from lesion.core.runs.files import FORMAT, read_versioned, remove, write_json
from lesion.core.runs.store import Store
from lesion.core.seeds import digest


class Source(NamedTuple):
    """The run whose samples gave a change its means and its named positions."""

    run: str
    #: The setting of this name, if the run's task has one.
    mean_over: str | None = None


class NamedSet(NamedTuple):
    name: str
    model: str
    change: Change
    source: Source | None = None
    #: What had to be assumed of a set that an earlier release saved.
    note: str = ""

    def settings_among(self, options: Collection[str]) -> dict[str, Any]:
        """Return the settings that test it in a task that has these options."""
        mean_over = self.source and "mean_over" in options and self.source.mean_over
        return as_settings(self.change) | ({"mean_over": mean_over} if mean_over else {})


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    name: str
    model: str
    change: str
    run: str | None = None
    mean_over: Literal["both", "counterfactuals"] | None = None
    note: str = ""


def _path(store: Store, name: str) -> Path:
    return store.root / "sets" / f"{digest(name.strip())[:16]}.json"  # any name is safe as a digest


def save(store: Store, name: str, model: str, change: Change, source: Source | None = None) -> None:
    if not name.strip() or change.is_empty:
        raise LesionError("A set needs a name and at least one head or neuron. Choose some, and name them.")
    if _path(store, name).exists() and _read(store, _path(store, name)):
        raise LesionError(f"There is already a set named {name!r}. Choose another name, or delete that one.")
    change.require_consistent()
    record: dict[str, Any] = {"name": name.strip(), "model": model, "change": format_change(change)}
    write_json(_path(store, name), {"format": FORMAT} | record | (source._asdict() if source else {}))


def _read(store: Store, path: Path) -> NamedSet | None:
    """Return a saved set, or `None` if its file is damaged. Saving the set again mends it."""
    try:
        record = _Record.model_validate(
            upgrade.set_record(read_versioned(path), lambda: [run.record for run in store.runs()])
        )
        source = Source(record.run, record.mean_over) if record.run else None
        return NamedSet(record.name, record.model, parse_change(record.change), source, record.note)
    except NewerFormat:
        raise
    except (LesionError, ValidationError):
        return None


def saved(store: Store) -> list[NamedSet]:
    found = []
    for path in (store.root / "sets").glob("*.json"):
        with suppress(NewerFormat):
            found.append(_read(store, path))
    return sorted(filter(None, found), key=lambda named: named.name)


def find(store: Store, name: str, model: str | None = None) -> NamedSet:
    name = name.strip()
    if not _path(store, name).exists():
        names = ", ".join(named.name for named in saved(store))
        raise LesionError(f"There is no set named {name!r}. The store has: {names or 'none'}.")
    if not (named := _read(store, _path(store, name))):
        raise LesionError(f"The set {name!r} is damaged. Save it again, or delete it.")
    if model is not None and not same_model(model, named.model):
        raise LesionError(
            f"The set {name!r} was found in {named.model}, so it means nothing in {model}. Choose that model."
        )
    return named


def delete(store: Store, name: str) -> None:
    if not _path(store, name).exists():
        find(store, name)
    remove(_path(store, name))
