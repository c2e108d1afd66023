"""A stored run: its record, and a folder of tables for each finished stage."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AfterValidator, BaseModel

from lesion.core.errors import LesionError, MissingTable
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Shape
from lesion.core.runs import upgrade
from lesion.core.runs.files import FORMAT, atomic, is_plain_name, read_versioned

Tables = Mapping[str, pd.DataFrame]
MEND = "Run it again, which rebuilds only that, or import a good copy of the run."


def _plain(name: str) -> str:
    if not is_plain_name(name):
        raise ValueError(f"{name!r} cannot name a file, so it cannot name a stage or a table")
    return name


class _RunRecord(BaseModel, strict=True):
    id: str
    study: str
    created: str
    model: dict[str, Any]
    shape: dict[str, Any]
    settings: dict[str, Any]
    name: str = ""
    parts: list[str] = []


class _StageRecord(BaseModel, strict=True):
    tables: list[Annotated[str, AfterValidator(_plain)]]
    order: int
    seconds: float
    workers: list[int]
    notes: list[str]
    version: int = 1


class _Title(BaseModel, strict=True):
    title: str


def read_record(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / "run.json", _RunRecord, MEND)


def read_stage(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / "stage.json", _StageRecord, MEND)


def read_title(folder: Path) -> str:
    return str(read_versioned(folder / "title.json", _Title, MEND)["title"])


def read_table(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path, page_checksum_verification=True)
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise LesionError(f"The table {path} is damaged. {MEND}") from error


class Run(Tables):
    """A study's results: a mapping from names to pandas tables, read when asked for. It needs no model."""

    def __init__(self, folder: Path, only: Sequence[str] | None = None) -> None:
        self._folder, self._only = folder, only
        self._record = read_record(folder)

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
        with suppress(LesionError):
            return read_title(self._folder)
        title = f"{upgrade.name_of(self._record)}: {Path(self._record['model']['name']).name}"
        with suppress(OSError, pa.ArrowException):  # those kept, which may be fewer than were asked for
            if (count := pq.read_metadata(self._folder / "samples" / "samples.parquet").num_rows) > 1:
                title += f", {count:,} samples"
        return title

    @property
    def record(self) -> dict[str, Any]:
        """All that made the run, as `run.json` is exported: model, settings, stages, versions and workers."""
        stages = self._stage_records()
        return self._record | {
            "stages": list(stages),
            "seconds": {name: stage["seconds"] for name, stage in stages.items()},
            "workers": sorted({worker for stage in stages.values() for worker in stage["workers"]}),
            "notes": {name: upgrade.notes_of(stage) for name, stage in stages.items() if stage["notes"]},
        }

    def _stage_records(self) -> dict[str, dict[str, Any]]:
        records = {}
        for path in self._folder.glob("[!.]*/stage.json"):
            if self._only is None or path.parent.name in self._only:
                # A damaged stage counts as not run, so that running again mends it.
                with suppress(LesionError):
                    records[path.parent.name] = read_stage(path.parent)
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
        paths = self._paths()
        if name in paths:
            return read_table(paths[name])
        if not self._folder.exists():
            raise MissingTable(f"The run {self.id} has been deleted. Run it again, or import a copy of it.")
        raise MissingTable(
            f"The run {self.id} has no table {name!r}: the stage that makes it was not run, or is damaged. "
            f"Run that stage, or choose one of: {', '.join(paths) or 'none'}."
        )

    def __repr__(self) -> str:
        return f"<Run {self.id}: {', '.join(self)}>"


def shape_of(run: Run) -> Shape:
    return Shape(**run._record["shape"])


def model_of(run: Run, device: str = "auto") -> ModelSpec:
    """Return exactly the model that made a run."""
    model = run._record["model"]
    return ModelSpec(model["name"], model["precision"], device, model["revision"])


def stage_tables(run: Run) -> dict[str, list[str]]:
    return {stage: record["tables"] for stage, record in run._stage_records().items()}


def stage_versions(run: Run) -> dict[str, int]:
    """Return the version of each stage's method that made its tables."""
    return {stage: record.get("version", 1) for stage, record in run._stage_records().items()}


def parts_of(run: Run) -> list[str]:
    """Return each of the user's rows' part of the split, or nothing if the run has no such split."""
    return upgrade.parts_of(run._record, run.get("samples"))


def has_parts(run: Run, parts: Sequence[str]) -> bool:
    """Return whether each row that a run used is in the part of the split that `parts` gives it."""
    return not parts or upgrade.same_parts(run._record, parts_of(run), parts)


def folder_of(run: Run) -> Path:
    return run._folder


def asked_stages(run: Run) -> Sequence[str] | None:
    """Return the stages that were asked for, if the run was opened to show only those."""
    return run._only


def write_stage(folder: Path, stage: str, tables: Tables, **facts: Any) -> None:
    for name in (stage, *tables):
        _plain(name)
    with atomic(folder / stage) as draft:
        draft.mkdir()
        for name, table in tables.items():
            table.to_parquet(draft / f"{name}.parquet", index=False, write_page_checksum=True)
        (draft / "stage.json").write_text(json.dumps({"format": FORMAT, "tables": list(tables), **facts}))
