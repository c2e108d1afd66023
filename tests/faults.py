"""Making each write of an operation fail in turn, by an error or by a kill."""

import builtins
import errno
import io
import os
import shutil
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest

_CHANGES = ("rename", "replace", "unlink", "rmdir", "fsync")


def contents(folder):
    """The bytes of every file that is not hidden."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = (file for file in files if not any(part.startswith(".") for part in file.parts))
    return {file.as_posix(): (folder / file).read_bytes() for file in visible}


def hidden(folder):
    return list(folder.rglob(".*"))


@contextmanager
def before_each_write(act):
    """Call `act` before every change to the disk, and between opening a file and filling it."""
    busy = False

    def step():
        nonlocal busy
        if not busy:
            busy = True
            try:
                act()
            finally:
                busy = False

    def changing(real):
        return lambda *arguments, **options: step() or real(*arguments, **options)

    def mkdir(path, *arguments, real=os.mkdir, **options):
        if not os.path.exists(path):  # noqa: PTH110
            step()
        return real(path, *arguments, **options)

    def opening(file, mode="r", *arguments, real=io.open, **options):
        handle = real(file, mode, *arguments, **options)
        if "w" in mode and isinstance(file, str | os.PathLike):
            try:
                step()
            except OSError:
                handle.close()
                raise
        return handle

    with pytest.MonkeyPatch.context() as patch:
        for name in _CHANGES:
            patch.setattr(os, name, changing(getattr(os, name)))
        patch.setattr(os, "mkdir", mkdir)
        patch.setattr(pq, "write_table", changing(pq.write_table))
        patch.setattr(io, "open", opening)
        patch.setattr(builtins, "open", opening)
        yield


@contextmanager
def failing(number, code=errno.ENOSPC):
    """Fail the write with this number, counted from 0. The list that it gives is empty if there was none."""
    seen, failed = [], []

    def act():
        seen.append(None)
        if len(seen) == number + 1:
            failed.append(number)
            raise OSError(code, os.strerror(code))

    with before_each_write(act):
        yield failed


def killed_states(operation, folder, scratch):
    """A copy of the folder for each different state in which a kill could leave it. Nobody holds a copy's locks."""
    copies, seen = [], set()

    def act():
        state = frozenset((path, path.is_file() and path.stat().st_size) for path in folder.rglob("*"))
        if state not in seen:
            seen.add(state)
            copies.append(shutil.copytree(folder, scratch / f"killed-{len(copies)}"))

    with before_each_write(act):
        operation(folder)
    return copies
