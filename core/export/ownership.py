"""Which files in a folder Lesion can prove that it wrote, and that nobody has changed since."""

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lesion.core.export import archive, formats
from lesion.core.runs.run import Run, read_record
from lesion.core.seeds import digest

_EXPORTED = re.compile(r"(figures/)?[^/\\:.][^/\\:]*")  # never a path out of the folder


def checksum(path: Path) -> str | None:
    """A plain file's SHA-256. A link is the user's doing, and has none."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sealed(record: Mapping[str, Any], checksums: Mapping[str, str | None]) -> dict[str, Any]:
    """An export's `run.json`: the run's record, the checksums of the other files, and one of itself."""
    listed = json.loads(json.dumps({**record, "files": list(checksums), "sha256": checksums}))
    return {**listed, "seal": digest(listed)}


def _by_checksum(folder: Path, record: dict[str, Any]) -> set[str]:
    """An edited `run.json` is the user's, but a checksum in it that still fits is proof all the same."""
    listed = {name: found for name, found in record["sha256"].items() if _EXPORTED.fullmatch(name)}
    proven = {name for name, found in listed.items() if found and checksum(folder / name) == found}
    is_unchanged = record.pop("seal") == digest(record)
    return proven | {"run.json"} if is_unchanged else proven


def _by_archive(folder: Path, record: dict[str, Any]) -> set[str]:
    """An export of Lesion 0.1 has no checksums, but the run.zip of the same run, which was written last.

    A table is unchanged if the archive gives the same bytes, and a figure if it is not newer than the archive.
    """
    with tempfile.TemporaryDirectory() as scratch:
        archive.extract(folder / "run.zip", Path(scratch))
        archived, run = read_record(Path(scratch)), Run(Path(scratch))
        if archived["id"] != record["id"]:
            return set()
        tables = {name: hashlib.sha256(data).hexdigest() for name, data in formats.tables_of(run)}
    proven = {"run.zip", *(name for name, found in tables.items() if checksum(folder / name) == found)}
    for name in record["files"]:
        path = folder / name
        is_drawn = re.fullmatch(r"figures/\w+\.(svg|pdf|png)|report\.html", name)
        if is_drawn and checksum(path) and path.stat().st_mtime <= (folder / "run.zip").stat().st_mtime:
            proven.add(name)
    added = ("stages", "seconds", "workers", "notes", "files")
    is_unchanged = archived == {key: value for key, value in record.items() if key not in added}
    return proven | {"run.json"} if is_unchanged else proven


def our_files(folder: Path) -> set[str]:
    """The files of an earlier export to this folder that are still as Lesion wrote them."""
    with suppress(Exception):  # another tool's JSON or zip can fail in any way, and then proves nothing
        record = json.loads((folder / "run.json").read_bytes())
        proven = _by_checksum(folder, record) if "seal" in record else _by_archive(folder, record)
        return {name for name in proven if not (folder / name).is_symlink()}
    return set()
