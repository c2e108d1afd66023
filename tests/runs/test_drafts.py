"""A draft lasts as long as the process that writes it."""

import subprocess
import sys

from lesion.core.runs import drafts

WRITER = """
import pathlib, sys
from lesion.core.runs.drafts import draft_in
with draft_in(pathlib.Path(sys.argv[1])) as draft:
    draft.touch()
    print(flush=True)
    input()
"""


def test_a_draft_is_swept_only_once_its_process_is_killed(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        drafts.sweep(tmp_path)
        assert sorted(path.suffix for path in tmp_path.glob(".*")) == [".draft", ".lock"]
        writer.kill()
    drafts.sweep(tmp_path)
    assert not list(tmp_path.glob(".*"))
