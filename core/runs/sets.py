"""Named sets of heads and neurons, kept in the store so that they can be tested on other data."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lesion.core.errors import LesionError, NewerFormat
from lesion.core.model.units import Unit, format_units
from lesion.core.runs.files import FORMAT, read_versioned, remove, write_json
from lesion.core.runs.store import Store
from lesion.core.seeds import digest

#: The settings that say what is done to a set, each with the types that it can have.
CHANGE = {"add": (str,), "ablation": (str,), "where": (str,), "scale_by": (int, float), "keep_only": (bool,)}


@dataclass(frozen=True)
class NamedSet:
    name: str
    model: str
    units: str
    #: What is done to them, as those settings of the `set` stage that are not at their defaults.
    change: tuple[tuple[str, Any], ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        return {"units": self.units, **dict(self.change)}

    @property
    def how(self) -> str:
        """The change as the flags that ask for it, such as "--scale-by 2"."""
        flags = (
            f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}" for name, value in self.change
        )
        return " ".join(flags)


def _path(store: Store, name: str) -> Path:
    return store.root / "sets" / f"{digest(name.strip())[:16]}.json"  # any name is safe as a digest


def save(
    store: Store, name: str, model: str, units: Collection[Unit], settings: Mapping[str, Any] | None = None
) -> None:
    """Save some units, with those of `settings` that say what is done to them."""
    change = {
        key: value
        for key in CHANGE
        if (value := (settings or {}).get(key)) not in (None, "") and value is not False
    }
    if not name.strip() or not units:
        raise LesionError("A set needs a name and at least one head or neuron. Choose some, and name them.")
    if _path(store, name).exists() and _read(_path(store, name)):
        raise LesionError(f"There is already a set named {name!r}. Choose another name, or delete that one.")
    write_json(
        _path(store, name),
        {"format": FORMAT, "name": name.strip(), "model": model, "units": format_units(units)} | change,
    )


def _read(path: Path) -> NamedSet | None:
    """Return a saved set, or `None` if its file is damaged. Saving the set again mends it."""
    try:
        record = read_versioned(path)
    except NewerFormat:
        raise
    except LesionError:
        return None
    fields = [record.get(name) for name in ("name", "model", "units")]
    change = tuple((key, record[key]) for key in CHANGE if key in record)
    if not all(type(field) is str for field in fields) or any(
        type(v) not in CHANGE[key] for key, v in change
    ):
        return None
    return NamedSet(record["name"], record["model"], record["units"], change)


def saved(store: Store) -> list[NamedSet]:
    found = []
    for path in (store.root / "sets").glob("*.json"):
        with suppress(NewerFormat):
            found.append(_read(path))
    return sorted(filter(None, found), key=lambda named: named.name)


def find(store: Store, name: str, model: str | None = None) -> NamedSet:
    name = name.strip()
    if _path(store, name).exists() and not _read(_path(store, name)):
        raise LesionError(f"The set {name!r} is damaged. Save it again, or delete it.")
    sets = {named.name: named for named in saved(store)}
    if name not in sets:
        raise LesionError(f"There is no set named {name!r}. The store has: {', '.join(sets) or 'none'}.")
    if model not in (None, sets[name].model):
        raise LesionError(
            f"The set {name!r} was found in {sets[name].model}, so it means nothing in {model}. Choose that model."
        )
    return sets[name]


def delete(store: Store, name: str) -> None:
    if not _path(store, name).exists():
        find(store, name)
    remove(_path(store, name))
