"""This checkout beside an earlier commit, so that a benchmark can run them in turn."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lesion.core.runs.store import PACKAGE


class Version(NamedTuple):
    name: str
    root: Path

    def environment(self, store: Path | str) -> dict[str, str]:
        """One in which `import lesion` finds this version."""
        path = {} if self.root == PACKAGE else {"PYTHONPATH": str(self.root.parent)}
        return os.environ | path | {"LESION_CACHE": str(store)}

    def measured(self, *arguments: str) -> dict[str, float]:
        """Run Python on this version, with a new store, and return the JSON that it prints."""
        with tempfile.TemporaryDirectory() as store:
            command = [sys.executable, "-P", *arguments]
            return json.loads(subprocess.check_output(command, env=self.environment(store), cwd=store))


@contextmanager
def versions(commit: str | None) -> Iterator[list[Version]]:
    with tempfile.TemporaryDirectory() as folder:
        found = [Version("now", PACKAGE)]
        if commit:
            found.append(Version(commit, Path(folder) / "lesion"))
            packed = subprocess.check_output(["git", "archive", commit], cwd=PACKAGE)
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                archive.extractall(found[-1].root, filter="data")
        yield found
