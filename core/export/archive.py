"""A run as one zip file, to open in another store. Importing runs nothing and trusts no path."""

import io
import os
import re
import zipfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow.parquet as pq

from lesion.core.charts.catalogue import figures
from lesion.core.errors import LesionError, first_line
from lesion.core.export.local_paths import record_without_paths, text_without_paths
from lesion.core.runs.files import (
    atomic,
    draft_in,
    is_plain_name,
    is_refused_write,
    json_bytes,
    read_versioned,
    remove,
    write_json,
    writing,
)
from lesion.core.runs.integrity import damaged_files, require_whole
from lesion.core.runs.run import (
    MEND,
    Run,
    folder_of,
    model_of,
    parts_of,
    read_record,
    shape_of,
    stage_tables,
    stage_versions,
)
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import findings, from_record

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


def _without_paths(path: Path, record: dict[str, Any]) -> bytes:
    """Return one of a run's JSON files, with no local model's path in it."""
    content = read_versioned(path)
    if path.name == "run.json":
        return json_bytes(record_without_paths(content))
    if path.name == "title.json":
        return json_bytes(content | {"title": text_without_paths(content["title"], record)})
    return json_bytes(content | {"notes": [text_without_paths(note, record) for note in content["notes"]]})


def pack(run: Run) -> bytes:
    """Return the whole run, or raise an error that names what is damaged in it. A local model is named as ./NAME."""
    require_whole(run)
    folder, record, packed = folder_of(run), run.record, io.BytesIO()
    names = ["run.json", "title.json"] if (folder / "title.json").exists() else ["run.json"]
    for stage, tables in stage_tables(run).items():
        names += [f"{stage}/stage.json", *(f"{stage}/{table}.parquet" for table in tables)]
    try:
        with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
            for name in names:
                if name.endswith(".json"):
                    entry = zipfile.ZipInfo.from_file(folder / name, name, strict_timestamps=False)
                    archive.writestr(entry, _without_paths(folder / name, record))
                else:
                    archive.write(folder / name, name)
    except OSError as error:
        raise LesionError(f"The run {run.id} changed while it was read. Export it again.") from error
    return packed.getvalue()


def save(run: Run, path: Path) -> None:
    """Write a run as a new zip file."""
    if path.exists() or path.is_symlink():
        raise LesionError(f"{path} exists. Choose another name, or remove it.")
    packed = pack(run)
    with atomic(path) as draft:
        draft.write_bytes(packed)


def extract(source: Path | BinaryIO, folder: Path) -> None:
    """Unpack an archive that is within the limits and holds only what a run can."""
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
    findings(run)
    return run


def _opened(source: Path | BinaryIO) -> AbstractContextManager[BinaryIO]:
    if not isinstance(source, Path):
        return nullcontext(source)
    try:
        return source.expanduser().open("rb")
    except OSError as error:
        raise LesionError(f"Could not read {source}: {error.strerror}. Check the path.") from error


def _checked(source: BinaryIO, folder: Path) -> Run:
    try:
        extract(source, folder)
        return _verify(folder)
    except LesionError as error:
        sentence = (
            str(error).replace(f"{folder}{os.sep}", "the archive's ").replace(MEND, "Export the run again.")
        )
        raise LesionError(sentence[0].upper() + sentence[1:]) from error
    except Exception as error:  # a stranger's zip, JSON or Parquet can fail in any way
        if is_refused_write(error):
            raise
        raise LesionError(
            f"This is not a whole Lesion archive ({first_line(error)}). Give a run.zip that Lesion exported."
        ) from error


def _merge(copy: Run, folder: Path) -> None:
    """Give a stored run each stage and record of the copy that it lacks, or has only in a damaged state."""
    damaged = {name.partition("/")[0] for name in damaged_files(folder)}
    for name in [*stage_tables(copy), "title.json", "run.json"]:  # the record last: it makes the run visible
        if name in damaged and name != "run.json":
            remove(folder / name)
        if (folder_of(copy) / name).exists() and (name in damaged or not (folder / name).exists()):
            with atomic(folder / name) as draft:
                (folder_of(copy) / name).rename(draft)


def unpack(source: Path | BinaryIO, store: Store) -> Run:
    """Add an archived run to the store. Stages that the store already has are kept, unless they are damaged."""
    with _opened(source) as file, writing(store.root), draft_in(store.root) as draft:
        store.mark()
        draft.mkdir()
        copy = _checked(file, draft)
        folder = store.run_folder(store.place_for(copy.record["id"], stage_versions(copy), parts_of(copy)))
        if folder.name != copy.record["id"]:
            write_json(draft / "run.json", read_record(draft) | {"id": folder.name})
        if folder.exists():
            _merge(copy, folder)
        else:
            with atomic(folder) as moved:
                draft.rename(moved)
    return Run(folder)


def opened(source: str | Path, store: Store) -> Run:
    """Return a stored run by its id, or an exported `run.zip`, which is added to the store."""
    return unpack(Path(source), store) if Path(source).suffix == ".zip" else store.find(str(source))
