"""Finding what is damaged in a stored run."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lesion.core.errors import LesionError, NewerFormat
from lesion.core.runs.run import (
    MEND,
    Run,
    asked_stages,
    folder_of,
    read_record,
    read_stage,
    read_table,
    read_title,
)


def _fails(read: Callable[[Path], object], path: Path) -> bool:
    """Return whether a file cannot be read. Raise if a newer version wrote it, since that is not damage."""
    try:
        read(path)
    except NewerFormat:
        raise
    except (LesionError, OSError, pa.ArrowException):
        return True
    return False


def damaged_in_stage(folder: Path, thorough: bool = True) -> list[str]:
    """A stage's files that are missing or cannot be read. Unless `thorough`, only a table's index is read."""
    if _fails(read_stage, folder):
        return [f"{folder.name}/stage.json"]
    files = [f"{table}.parquet" for table in read_stage(folder)["tables"]]
    read = read_table if thorough else pq.read_metadata
    return [f"{folder.name}/{file}" for file in files if _fails(read, folder / file)]


def damaged_files(folder: Path, stages: Sequence[str] | None = None, thorough: bool = True) -> list[str]:
    """Return the names of a run's damaged files, in all of its stages or in those that are named."""
    if stages is None:
        holding = [*folder.glob("[!.]*/stage.json"), *folder.glob("[!.]*/*.parquet")]
        stages = sorted({"samples", *(path.parent.name for path in holding)})
    found = ["run.json"] if _fails(read_record, folder) else []
    if (folder / "title.json").exists() and _fails(read_title, folder):
        found.append("title.json")
    return found + [name for stage in stages for name in damaged_in_stage(folder / stage, thorough)]


def require_whole(run: Run) -> None:
    """Refuse to pass on a run of which anything would be missing."""
    folder = folder_of(run)
    if not folder.exists():
        raise LesionError(f"The run {run.id} has been deleted. Run it again, or import a copy of it.")
    if files := damaged_files(folder, asked_stages(run)):
        remedy = "Rename the run to mend that." if files == ["title.json"] else MEND
        raise LesionError(
            f"The run {run.id} is damaged in {', '.join(files)}, so it was not exported. {remedy}"
        )
