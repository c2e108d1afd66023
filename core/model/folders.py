"""The revision of a model in a folder: a digest of the content of its files.

Reading 15 GB of weights takes many seconds, so the digest of each large file is remembered on this machine until the
file is written again.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import platformdirs

from lesion.core.seeds import digest

_MODEL_FILES = {".json", ".safetensors", ".bin", ".model", ".tiktoken", ".txt"}
#: The files that transformers reads besides those, but for weights that an index names.
_TOKENIZER_FILES = ("*.jinja", "additional_chat_templates/*.jinja", "tokenizer.model.*")
#: A file of more bytes than this is large.
_LARGE = 64e6
_SAMPLES, _SAMPLE_BYTES = 64, 4096
#: The digests of large files, by their `_state`. It serves this process if the disk cannot be written.
_DIGESTS: dict[str, str] = {}


def _main_files(folder: Path) -> list[Path]:
    if folder.is_file():  # a GGUF file is a whole model
        return [folder]
    return [path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.is_file()]


def _files(folder: Path) -> list[Path]:
    """Return every file that decides what a folder's model or its tokenizer does."""
    files = _main_files(folder) + [path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)]
    for index in folder.glob("*.index.json"):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # loading reports these
            files += [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    return [path for path in files if path.is_file()]


def _is_large(path: Path) -> bool:
    return path.stat().st_size > _LARGE


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _state(path: Path) -> str:
    """Return a value that is quick to compute, and changes whenever a large file is written or replaced.

    An archive can set a file's modification time, but not its change time. A read-only image fixes both, so samples
    of the content count too.
    """
    facts, samples = path.stat(), hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(facts.st_size * number // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    times = facts.st_mtime_ns, facts.st_ctime_ns
    return digest(str(path.resolve()), facts.st_ino, facts.st_size, times, samples.hexdigest())


def _note_of(state: str) -> Path:
    return platformdirs.user_cache_path("lesion") / "digests" / state


def _remembered(path: Path) -> str | None:
    """Return the digest of a large file, if it has been read since it was last written."""
    state = _state(path)
    with suppress(OSError, ValueError):
        if len(noted := _note_of(state).read_text(encoding="ascii")) == 64:
            return noted
    return _DIGESTS.get(state)


def _remembered_or_read(path: Path) -> str:
    if known := _remembered(path):
        return known
    state = _state(path)
    _DIGESTS[state] = _content(path)
    with suppress(OSError):
        _note_of(state).parent.mkdir(parents=True, exist_ok=True)
        _note_of(state).write_text(_DIGESTS[state], encoding="ascii")
    return _DIGESTS[state]


def _revision(folder: Path, files: Iterable[Path], of_large: Callable[[Path], object]) -> str:
    marks = [
        (
            path.as_posix().removeprefix(f"{folder.as_posix()}/"),
            of_large(path) if _is_large(path) else _content(path),
        )
        for path in sorted(set(files))
    ]
    return digest(marks)[:40]


def folder_revision(folder: Path) -> str:
    """Return the digest of a folder's model. The first call after its weights were written reads them whole."""
    return _revision(folder, _files(folder), _remembered_or_read)


def _size_and_time(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def earlier_revisions(folder: Path) -> tuple[str, ...]:
    """Return the revisions that earlier releases gave this folder, which knew a large file by its size and time.

    The first release also left out chat templates, and weights in other folders.
    """
    return tuple(_revision(folder, files, _size_and_time) for files in (_files(folder), _main_files(folder)))


def _untouched_since(path: Path, time: datetime) -> bool:
    changed = path.stat().st_ctime_ns
    # A change time in whole seconds was not set by a clock, but by whatever built an image.
    return changed % 10**9 != 0 and changed // 10**9 <= time.timestamp()


def has_revision(folder: Path, revision: str, since: datetime | None = None) -> bool:
    """Return whether a folder is known to have this revision. It is quick, as no large file is read whole.

    A revision from an earlier release counts only if no large file was written after `since`, when it was recorded.
    """
    files = _files(folder)
    if revision == _revision(folder, files, _remembered):
        return True
    return (
        since is not None
        and all(_untouched_since(path, since) for path in files if _is_large(path))
        and revision == _revision(folder, files, _size_and_time)
    )
