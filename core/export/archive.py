"""A run as one zip file, to open in another store. Importing runs nothing and trusts no path."""

import io
import re
import tempfile
import zipfile
from pathlib import Path

import pyarrow.parquet as pq

from lesion.core.charts.catalogue import figures
from lesion.core.errors import LesionError, first_line
from lesion.core.findings import finding
from lesion.core.runs.files import atomic, is_plain_name
from lesion.core.runs.run import Run, folder_of, model_of, shape_of
from lesion.core.runs.store import Store
from lesion.core.studies.settings import from_record

MAX_BYTES = 2_000_000_000  # packed or unpacked
MAX_FILES = 1000
MAX_CELLS = 300_000_000  # in one table
_MAX_JSON = 200_000_000


def _is_member(name: str) -> bool:
    """Whether a run's folder could hold this path."""
    stage, _, file = name.partition("/")
    if not file:
        return name in ("run.json", "title.json")
    return (
        is_plain_name(stage) and is_plain_name(file) and (file == "stage.json" or file.endswith(".parquet"))
    )


def pack(run: Run) -> bytes:
    folder, stages, packed = folder_of(run), run.record["stages"], io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path in [
            *folder.glob("*.json"),
            *(path for stage in stages for path in (folder / stage).iterdir()),
        ]:
            archive.write(path, path.relative_to(folder).as_posix())
    return packed.getvalue()


def _extract(source: Path | io.BytesIO, folder: Path) -> None:
    with zipfile.ZipFile(source) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        sizes = [
            (member.file_size, _MAX_JSON if member.filename.endswith("json") else MAX_BYTES)
            for member in members
        ]
        if (
            len(members) > MAX_FILES
            or sum(size for size, _ in sizes) > MAX_BYTES
            or any(size > most for size, most in sizes)
        ):
            raise LesionError(
                f"The archive is past the limits of {MAX_FILES:,} files and {MAX_BYTES // 10**9} GB unpacked. Copy "
                "the run's folder into the store's `runs` folder instead."
            )
        if odd := [member.filename for member in members if not _is_member(member.filename)]:
            raise ValueError(f"it holds {odd[0][:100]!r}")
        archive.extractall(folder, members)
    for path in folder.glob("*/*.parquet"):
        facts = pq.read_metadata(path)
        groups = [facts.row_group(n) for n in range(facts.num_row_groups)]
        cells = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
        if cells > MAX_CELLS or sum(group.total_byte_size for group in groups) > MAX_BYTES:
            raise LesionError(
                f"The table {path.stem} is past the limit of {MAX_CELLS:,} cells. Export fewer stages."
            )


def _verify(folder: Path) -> Run:
    """Do once all that the pages will do, so that a run which imports also opens."""
    run = Run(folder)
    record = run.record
    settings = from_record(record)
    if not re.fullmatch(rf"{settings.study}-[0-9a-f]{{12}}", record["id"]) or "samples" not in run:
        raise ValueError("its record is not whole")
    if set(record["stages"]) != {path.name for path in folder.iterdir() if path.is_dir()}:
        raise ValueError("a stage is not whole")
    shape_of(run), model_of(run), record["created"][:10], record["methods"], record["versions"], run.title
    for name in run:
        run[name]
    figures(run)
    for stage in record["stages"]:
        finding(stage, run, record["settings"])
    return run


def unpack(source: Path | io.BytesIO, store: Store) -> Run:
    """Add an archived run to the store. Stages that the store already has are kept."""
    store.mark()
    with tempfile.TemporaryDirectory(dir=store.root, prefix=".import") as scratch:
        try:
            _extract(source, Path(scratch))
            run = _verify(Path(scratch))
        except LesionError as error:
            raise LesionError(str(error).replace(scratch, "the archive")) from error
        except Exception as error:  # a stranger's zip, JSON or Parquet can fail in any way
            raise LesionError(
                f"This is not a whole Lesion archive ({first_line(error)}). Give the run.zip that --out or the "
                "Runs page wrote."
            ) from error
        record = run.record
        folder = store.run_folder(record["id"])
        for name in [
            *record["stages"],
            "title.json",
            "run.json",
        ]:  # the record last: it makes the run visible
            if (Path(scratch) / name).exists() and not (folder / name).exists():
                with atomic(folder / name) as draft:
                    (Path(scratch) / name).rename(draft)
    return Run(folder)
