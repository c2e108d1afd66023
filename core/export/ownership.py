"""Which files in a folder Lesion can prove that it wrote, and that nobody has changed since."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lesion.core.seeds import digest

_EXPORTED = re.compile(r"(figures/)?[^/\\:.][^/\\:]*")  # never a path out of the folder


def checksum(path: Path) -> str | None:
    """Return a plain file's SHA-256, or `None` for a symlink or a missing file."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sealed(record: Mapping[str, Any], checksums: Mapping[str, str | None]) -> dict[str, Any]:
    """An export's `run.json`: the run's record, the checksums of the other files, and one of itself."""
    listed = json.loads(json.dumps({**record, "files": list(checksums), "sha256": checksums}))
    return {**listed, "seal": digest(listed)}


def _by_checksum(folder: Path, record: dict[str, Any]) -> set[str]:
    """Return the files whose checksums in `run.json` still fit, even if the user has edited that file."""
    listed = {name: found for name, found in record["sha256"].items() if _EXPORTED.fullmatch(name)}
    proven = {name for name, found in listed.items() if found and checksum(folder / name) == found}
    is_unchanged = record.pop("seal") == digest(record)
    return proven | {"run.json"} if is_unchanged else proven


def our_files(folder: Path) -> set[str]:
    """The files of an earlier export to this folder that are still as Lesion wrote them."""
    with suppress(Exception):  # another tool's JSON or zip can fail in any way, and then proves nothing
        record = json.loads((folder / "run.json").read_bytes())
        return {name for name in _by_checksum(folder, record) if not (folder / name).is_symlink()}
    return set()
