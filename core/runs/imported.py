"""Control vectors that were brought in from files. Each is kept as `d:NAME`, for any model that it fits.

The name ends in a digest of the numbers, so that it never comes to mean another vector.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.reading.files import read_bytes
from lesion.core.errors import LesionError
from lesion.core.model import control_vectors
from lesion.core.model.directions import Direction, name_from_file
from lesion.core.model.units import Shape
from lesion.core.runs.files import atomic, remove
from lesion.core.runs.run import read_table
from lesion.core.runs.store import Store
from lesion.core.seeds import digest, rng
from lesion.core.stats.contrasts import FULL_DRAWS

#: A file, and perhaps the first and the last of its layers to use.
_FILE = re.compile(r"(.+\.gguf)(?:@([0-9]{1,3})(?:-([0-9]{1,3}))?)?", re.IGNORECASE)
#: One direction of a typed list with its strength. A file's name may have spaces and commas in it.
_ADDED = re.compile(
    r"[\s,]*(d:[\w-]+(?![^\s,=])|.+?\.gguf[@0-9-]*(?![^\s,=])|[^\s,=]+)(?:\s*=\s*([^\s,]*))?", re.I
)


def _path(store: Store, name: str) -> Path:
    return store.root / "vectors" / f"{name}.parquet"


def _with_controls(name: str, table: pd.DataFrame) -> Direction:
    """A control has the same random signs at every layer, so it keeps each number's size and the layers' angles."""
    first, width = int(table["layer"].min()), len(table["values"].iloc[0])
    rows = np.zeros((int(table["layer"].max()) - first + 1, width), np.float32)
    rows[table["layer"].to_numpy() - first] = np.stack(list(table["values"]))
    drawn = [rng(0, "signs", draw).choices((-1, 1), k=width) for draw in range(FULL_DRAWS)]
    vectors = np.array([[1] * width, *drawn], np.float32)[:, None] * rows
    at_first_token = bool(table["at_first_token"].iloc[0])
    return Direction(name, first, vectors if len(rows) > 1 else vectors[:, 0], None, at_first_token, True)


def keep(store: Store, file: str, data: bytes, shape: Shape | None, layers: range | None = None) -> Direction:
    """Keep a file's vectors, or those of some `layers`. If the model's `shape` is known, they must fit it."""
    try:
        by_layer, at_first_token = control_vectors.from_gguf(data)
        chosen = {layer: row for layer, row in by_layer.items() if layers is None or layer - 1 in layers}
        if not chosen:
            raise LesionError(
                f"Its layers are {min(by_layer) - 1} to {max(by_layer) - 1}. Choose among those."
            )
        table = pd.DataFrame({"layer": list(chosen), "values": list(chosen.values())})
        name = f"{name_from_file(file, 30)}-{digest(chosen, at_first_token)[:8]}"
        direction = _with_controls(name, table := table.assign(at_first_token=at_first_token))
        if shape and (misfit := direction.misfit(shape)):
            raise LesionError(misfit.replace(f"of d:{name}", "in it").replace(f"d:{name}", "It"))
    except LesionError as error:
        raise LesionError(f"{file} cannot be used. {error}") from error
    store.mark()
    with atomic(_path(store, name)) as draft:
        table.to_parquet(draft, index=False, write_page_checksum=True)
    return direction


def _named(store: Store, written: Any, shape: Shape | None) -> Any:
    """Return `d:NAME` for a control vector's file, and anything else as it is."""
    if not (found := _FILE.fullmatch(str(written))):
        return written
    path, first, last = Path(found[1]), found[2], found[3]
    data = read_bytes(path, control_vectors.MAX_BYTES)
    layers = range(int(first), int(last or first) + 1) if first else None
    return f"d:{keep(store, path.name, data, shape, layers).name}"


def with_files_kept(store: Store, add: Any, shape: Shape | None = None) -> Any:
    """Return the directions to add, with each `FILE.gguf` kept in the store and written as its `d:NAME`."""
    if isinstance(add, Mapping):
        return {_named(store, key, shape): value for key, value in add.items()}
    if isinstance(add, str) and ".gguf" in add.lower():
        return ",".join(f"{_named(store, key, shape)}={value}" for key, value in _ADDED.findall(add))
    return add


@lru_cache(maxsize=16)
def _read(path: Path) -> Direction:
    """A name always means the same numbers, so what was read once stays true."""
    try:
        return _with_controls(path.stem, read_table(path))
    except LesionError as error:
        raise LesionError(
            f"The store's copy of d:{path.stem} is damaged. Bring its file in again."
        ) from error


def find(store: Store, name: str) -> Direction | None:
    return _read(path) if (path := _path(store, name)).is_file() else None


def every(store: Store) -> list[Direction]:
    """Return all that can be read, in order of name."""
    found = []
    for path in sorted((store.root / "vectors").glob("[!.]*.parquet")):
        with suppress(LesionError):
            found.append(_read(path))
    return found


def delete(store: Store, name: str) -> None:
    remove(_path(store, name))
