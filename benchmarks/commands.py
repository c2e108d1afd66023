"""The processor time of each command, from the start of Python to its end, with a new store."""

import argparse
import resource
import shlex
import subprocess
import sys
import tempfile

import pandas as pd

from lesion.core.runs.store import PACKAGE

from .versions import Version, versions

_EXAMPLES = shlex.quote(str(PACKAGE / "core/data/examples"))
_PROMPT = "'When Mary and John went home, John gave a drink to'"
WITHOUT_A_MODEL = {"--help": "--help", "runs list": "runs list"}
WITH_A_MODEL = {
    "check": "check",
    "ask": f"ask {_PROMPT} --zero 1.0",
    "generate": f"generate {_PROMPT} --zero 1.0",
    "explain": f"explain {_PROMPT}",
    "patch, 8 pairs": f"patch {_EXAMPLES}/pairs.csv",
    "test, 8 prompts": f"test {_EXAMPLES}/pairs.csv --units 1.0",
    "direction, 40 texts a set": f"direction {_EXAMPLES}/formal.txt {_EXAMPLES}/casual.txt --name formal",
    "save-model": "save-model saved --zero 1.0",
}


def _children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(version: Version, command: str) -> float | None:
    """Return a command's processor time, or `None` if an earlier version cannot run it."""
    began = _children_seconds()
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-P", "-m", "lesion.core.cli", *shlex.split(command)]
        ended = subprocess.run(
            arguments, env=version.environment(f"{folder}/store"), cwd=folder, capture_output=True, text=True
        )
    if ended.returncode and version.root == PACKAGE:
        raise SystemExit(ended.stderr)
    return None if ended.returncode else _children_seconds() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--against", metavar="COMMIT", help="also run this earlier commit, in turn")
    options = parser.parse_args()
    model = shlex.join(["--model", options.model])
    commands = WITHOUT_A_MODEL | {name: f"{command} {model}" for name, command in WITH_A_MODEL.items()}
    with versions(options.against) as found:
        rows = {
            name: {one.name: seconds(one, command) for one in found} for name, command in commands.items()
        }
    print(pd.DataFrame(rows, dtype=float).T.round(1).to_string())


if __name__ == "__main__":
    main()
