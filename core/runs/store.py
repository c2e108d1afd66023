"""The on-disk store: shards keyed by what computed them, and runs. It holds Parquet and JSON only."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from lesion.core.errors import LesionError, NewerFormat
from lesion.core.runs.files import FORMAT, atomic, read_versioned, remove, write_json
from lesion.core.runs.integrity import damaged_files
from lesion.core.runs.run import Run, folder_of, has_parts, stage_versions
from lesion.core.seeds import digest

PACKAGE = Path(__file__).resolve().parents[2]
EXAMPLES = PACKAGE / "cache" / "examples"
_RUN_ID = re.compile(r"[a-z]+-[0-9a-f]+")


def default_root() -> Path:
    if chosen := os.environ.get("LESION_CACHE"):
        return Path(chosen).expanduser()
    return (
        PACKAGE / "cache"
        if (PACKAGE / "pyproject.toml").is_file()
        else platformdirs.user_cache_path("lesion")
    )


class _Graph(BaseModel, strict=True):
    file: str
    graph: str


class Store:
    def __init__(self, root: Path | str | None = None) -> None:
        self.root = Path(root) if root else default_root()
        if (self.root / "store.json").exists():
            read_versioned(self.root / "store.json")

    def place_for(self, run_id: str, versions: Mapping[str, int], parts: Sequence[str] = ()) -> str:
        """Return the id under which to keep a run with these versions of its stages and this split of its rows.

        That is its own id, unless the run that is stored there differs in either. Both runs are then kept.
        """

        def agrees(candidate: str) -> bool:
            with suppress(LesionError):
                run = Run(self.run_folder(candidate))
                return has_parts(run, parts) and all(
                    versions.get(stage, version) == version for stage, version in stage_versions(run).items()
                )
            return True

        others = (f"{run_id.partition('-')[0]}-{digest(run_id, number)[:12]}" for number in count(1))
        return next(filter(agrees, chain([run_id], others)))

    def shard_path(self, key: str) -> Path:
        return self.root / "shards" / key[:2] / f"{key}.parquet"

    def read_shard(self, key: str) -> tuple[dict[str, np.ndarray], int] | None:
        """A shard's arrays and the process that computed them; `None` if it is missing or damaged."""
        try:
            table = pq.ParquetFile(self.shard_path(key), page_checksum_verification=True).read()
            facts = json.loads(table.schema.metadata[b"lesion"])
            arrays = {
                name: np.array(table[name][0].values).reshape(shape)
                for name, shape in facts["shapes"].items()
            }
            return arrays, facts["worker"]
        except (OSError, pa.ArrowException, ValueError, KeyError, TypeError, IndexError):
            return None

    def write_shard(self, key: str, arrays: dict[str, np.ndarray], worker: int) -> None:
        columns = {name: pa.LargeListArray.from_arrays([0, a.size], a.ravel()) for name, a in arrays.items()}
        facts = {"shapes": {name: array.shape for name, array in arrays.items()}, "worker": worker}
        table = pa.table(columns, metadata={"lesion": json.dumps(facts)})
        with atomic(self.shard_path(key)) as draft:
            pq.write_table(table, draft, use_dictionary=False, write_page_checksum=True)

    def run_folder(self, run_id: str) -> Path:
        return self.root / "runs" / run_id

    def mark(self) -> None:
        """Write `store.json`, which gives the format of the store, if it is missing."""
        if not (self.root / "store.json").exists():
            write_json(self.root / "store.json", {"format": FORMAT})

    def runs(self) -> list[Run]:
        """Every run that can be read, newest first, and then the examples that come with Lesion."""
        runs: dict[str, Run] = {}
        for folder in (self.root / "runs", EXAMPLES):
            found = []
            for path in folder.glob("[!.]*/run.json"):
                with suppress(LesionError):
                    found.append(Run(path.parent))
            for run in sorted(found, key=lambda run: run.record["created"], reverse=True):
                runs.setdefault(run.id, run)
        return list(runs.values())

    def _folder(self, run_id: str) -> Path:
        """A run's folder, whatever its state: the user's own, or else an example."""
        if _RUN_ID.fullmatch(run_id):
            for folder in (self.run_folder(run_id), EXAMPLES / run_id):
                if folder.is_dir():
                    return folder
        raise LesionError(f"The store has no run {run_id!r}. `lesion runs list` shows those that it has.")

    def find(self, run_id: str) -> Run:
        return Run(self._folder(run_id))

    def damaged(self) -> dict[str, list[str]]:
        """The user's runs that have damaged files, with those files. Of a table, only the index is checked."""
        found = {}
        for folder in sorted((self.root / "runs").glob("*/")):
            with suppress(NewerFormat):
                if _RUN_ID.fullmatch(folder.name) and (files := damaged_files(folder, thorough=False)):
                    found[folder.name] = files
        return found

    def _own(self, run_id: str) -> Path:
        folder = self._folder(run_id)
        if folder.parent == EXAMPLES:
            raise LesionError("That run is an example that comes with Lesion. Only your own can be changed.")
        return folder

    def keep_graph(self, file: str, packed: str) -> str:
        """Keep an imported circuit with its file's name, and return the name by which `graph` finds it."""
        name = digest(packed)[:16]
        write_json(self.root / "graphs" / f"{name}.json", {"format": FORMAT, "file": file, "graph": packed})
        return name

    def graph(self, name: str) -> dict[str, Any]:
        return read_versioned(
            self.root / "graphs" / f"{name}.json", _Graph, "Import the circuit's file again."
        )

    def rename(self, run_id: str, title: str) -> None:
        if not title.strip():
            raise LesionError("The title is empty. Type one.")
        write_json(self._own(run_id) / "title.json", {"format": FORMAT, "title": title.strip()})

    def delete(self, run_id: str) -> None:
        """Delete a run, whole or damaged. Its shards stay, as other runs may share them."""
        remove(self._own(run_id))


def is_example(run: Run) -> bool:
    return folder_of(run).parent == EXAMPLES
