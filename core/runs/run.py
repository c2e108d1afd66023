"""A stored run: its record, and a folder of tables for each finished stage."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lesion.core.errors import LesionError, NewerFormat
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Shape
from lesion.core.runs.files import FORMAT, atomic, is_plain_name, read_versioned, remove

Tables = Mapping[str, pd.DataFrame]


class Run(Tables):
    """A study's results: a mapping from names to pandas tables, read when asked for. It needs no model."""

    def __init__(self, folder: Path, only: Sequence[str] | None = None) -> None:
        self._folder, self._only = folder, only
        self._record = read_versioned(folder / "run.json")

    # A mapping would compare every cell of every table.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def id(self) -> str:
        return self._folder.name

    @property
    def study(self) -> str:
        return str(self._record["study"])

    @property
    def title(self) -> str:
        with suppress(LesionError, KeyError):
            return str(read_versioned(self._folder / "title.json")["title"])
        title = f"{self.study.capitalize()}: {Path(self._record['model']['name']).name}"
        with suppress(OSError, pa.ArrowException):  # those kept, which may be fewer than were asked for
            title += f", {pq.read_metadata(self._folder / 'samples' / 'samples.parquet').num_rows:,} samples"
        return title

    @property
    def record(self) -> dict[str, Any]:
        """All that made the run, as `run.json` is exported: model, settings, stages, versions and workers."""
        stages = self._stage_records()
        return self._record | {
            "stages": list(stages),
            "seconds": {name: stage["seconds"] for name, stage in stages.items()},
            "workers": sorted({worker for stage in stages.values() for worker in stage["workers"]}),
            "notes": {name: stage["notes"] for name, stage in stages.items() if stage["notes"]},
        }

    def _stage_records(self) -> dict[str, dict[str, Any]]:
        records = {}
        for path in self._folder.glob("[!.]*/stage.json"):
            if self._only is None or path.parent.name in self._only:
                # A damaged stage counts as not run, so that running again mends it.
                with suppress(LesionError, KeyError, TypeError):
                    record = read_versioned(path)
                    if all(map(is_plain_name, record["tables"])):
                        records[path.parent.name] = record
        return dict(sorted(records.items(), key=lambda item: item[1]["order"]))

    def _paths(self) -> dict[str, Path]:
        stages = self._stage_records().items()
        return {name: self._folder / stage / f"{name}.parquet" for stage, r in stages for name in r["tables"]}

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths())

    def __len__(self) -> int:
        return len(self._paths())

    def __contains__(self, name: object) -> bool:
        return name in self._paths()

    def __getitem__(self, name: str) -> pd.DataFrame:
        path = self._paths()[name]
        try:
            return pd.read_parquet(path, page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            raise LesionError(f"The table {path} is damaged. Run the study again to rebuild it.") from error

    def __repr__(self) -> str:
        return f"<Run {self.id}: {', '.join(self)}>"


def shape_of(run: Run) -> Shape:
    return Shape(**run._record["shape"])


def model_of(run: Run, device: str = "auto") -> ModelSpec:
    """Exactly the model that made a run."""
    model = run._record["model"]
    return ModelSpec(model["name"], model["precision"], device, model["revision"])


def stage_tables(run: Run) -> dict[str, list[str]]:
    return {stage: record["tables"] for stage, record in run._stage_records().items()}


def folder_of(run: Run) -> Path:
    return run._folder


def has_stage(folder: Path, stage: str) -> bool:
    """Whether a stage is finished and whole. A damaged one is removed, to be made again from its shards."""
    if not (folder / stage).exists():
        return False
    run = Run(folder, [stage])
    try:
        read_versioned(folder / stage / "stage.json")
        dict(run)
        if run.record["stages"]:
            return True
    except NewerFormat:
        raise
    except LesionError:
        pass
    remove(folder / stage)
    return False


def write_stage(folder: Path, stage: str, tables: Tables, **facts: Any) -> None:
    if odd := [name for name in (stage, *tables) if not is_plain_name(name)]:
        raise ValueError(f"{odd[0]!r} cannot name a file, so it cannot name a stage or a table")
    with atomic(folder / stage) as draft:
        draft.mkdir()
        for name, table in tables.items():
            table.to_parquet(draft / f"{name}.parquet", index=False, write_page_checksum=True)
        (draft / "stage.json").write_text(json.dumps({"format": FORMAT, "tables": list(tables), **facts}))
