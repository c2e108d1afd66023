"""What a study prints: progress on stderr, and a summary on stdout."""

import sys
import time
from contextlib import suppress
from typing import Any

from lesion.core.data.reading.cells import visible
from lesion.core.errors import LesionError, reworded
from lesion.core.requests.matching import outdated
from lesion.core.runs.run import Run
from lesion.core.stages.progress import Progress
from lesion.core.tasks.registry import OPTIONS, TASKS, findings


def _flag(name: str, value: Any) -> str:
    if name == "columns":
        return " ".join(f"--column {role}={column}" for role, column in (value or {}).items()) or "--column"
    option = OPTIONS.get(name)
    if option and isinstance(value, bool):
        return next((flag for flag, gives in option.switches().items() if gives == value), option.flag)
    flag = option.flag if option else "--" + name.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


def with_flags(message: str) -> str:
    """Return a message as the command line words it: each setting that it names is a flag."""
    return reworded(message, _flag)


def tell(message: object) -> None:
    """Print a note, a warning or an error on stderr."""
    print(with_flags(str(message)), file=sys.stderr)


class TerminalProgress(Progress):
    """One line that rewrites itself on a terminal; elsewhere, a line for each step and every few seconds."""

    def __init__(self) -> None:
        self._stage, self._label, self._printed = "", "", 0.0

    def model_read(self, info: Any, settings: Any) -> None:
        if settings.given_rows:
            from lesion.core.inspect.preview import cut_rows

            with suppress(LesionError):  # the typo study drops such a row, and counts it
                for number, row in cut_rows(info, settings, 2)[1].iterrows():
                    print("How the first rows are cut into tokens:" if not number else "", file=sys.stderr)
                    for name, text in row.items():
                        print(
                            f"{name:>16}: {visible(text if len(text) < 300 else '…' + text[-300:])}",
                            file=sys.stderr,
                        )

    def stage(self, name: str, number: int, total: int) -> None:
        self._stage = f"[{number + 1}/{total} {name}] "

    def advance(self, label: str, done: int, total: int) -> None:
        line = self._stage + label + (f": {done}/{total}" if total else "")
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
        elif label != self._label or done == total or time.monotonic() - self._printed > 3:
            print(line, file=sys.stderr, flush=True)
            self._label, self._printed = label, time.monotonic()


def summary(run: Run) -> str:
    record = run.record
    dropped = "; ".join(f"{row.count} {row.reason}" for row in run["dropped"].itertuples()) or "none"
    lines = [f"Run {run.id}: {record['model']['name']} in {record['model']['precision']}"]
    if not TASKS[run.study].of_one_prompt:
        lines.append(f"samples: {len(run['samples'])} kept. Dropped: {dropped}.")
    said = findings(run)
    for stage in record["stages"]:
        sentences = [said.get(stage), *record["notes"].get(stage, [])]
        lines += [f"{stage}: {' '.join(sentence.splitlines())}" for sentence in sentences if sentence]
    return "\n".join(lines + outdated(run))
