"""What a study prints: progress on stderr, and a summary on stdout."""

import shlex
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from lesion.core.data.reading.cells import visible
from lesion.core.errors import LesionError, listed_in_words, reworded
from lesion.core.requests.matching import outdated
from lesion.core.runs.run import Run
from lesion.core.stages.progress import Progress
from lesion.core.stages.sentences import counted
from lesion.core.stages.stage import Stage
from lesion.core.stages.task import Task
from lesion.core.tasks.registry import OPTIONS, TASKS, findings, from_record

#: A short summary gives the answers of so many stages.
_ANSWERS = 3


def _flag(name: str, value: Any) -> str:
    if name == "columns":
        return (
            " ".join(f"--column {shlex.quote(f'{role}={column}')}" for role, column in (value or {}).items())
            or "--column"
        )
    option = OPTIONS.get(name)
    if option and isinstance(value, bool):
        return next((flag for flag, gives in option.switches().items() if gives == value), option.flag)
    flag = option.flag if option else "--" + name.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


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

    def say(self, text: str) -> None:
        tell(visible(text))

    def stage(self, name: str, number: int, total: int) -> None:
        self._stage = f"[{number + 1}/{total} {name}] "

    def advance(self, label: str, done: int, total: int) -> None:
        line = self._stage + label + (f": {done}/{total}" if total else "")
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
        elif label != self._label or done == total or time.monotonic() - self._printed > 3:
            print(line, file=sys.stderr, flush=True)
            self._label, self._printed = label, time.monotonic()


def _foremost(task: Task, stages: Collection[str]) -> list[str]:
    """Return the stages of a short summary: a named set, the finding and its test, and then any that were asked for."""
    records = [task.stages[name] for name in stages if name != "samples"]
    first_test = [record.name for record in records if record.holds_out][:1]

    def later(record: Stage) -> tuple[bool, ...]:
        is_usual = record.default or record.name in task.finding
        return (
            not record.given,
            record.name not in (*task.finding[:1], *first_test),
            is_usual,
            record.name not in task.finding,
        )

    chosen = {record.name for record in sorted(records, key=later)[:_ANSWERS]}
    return [name for name in stages if name in (chosen or {"samples"})]


def summary(run: Run, details: bool = False, way_to_details: str = "read run.findings") -> str:
    """Return a headline and the main answers, a line each, or with `details` every finding whole.

    Notes on the samples and on the stages that are shown are always given, since they say what was cut or guessed.
    """
    record, task, said = run.record, TASKS[run.study], findings(run)
    settings, model = from_record(record), record["model"]
    lines = [f"Run {run.id}: {model['name']} in {model['precision']}"]
    if not task.of_one_prompt:
        lines[0] += f", on {counted(len(run['samples']), 'sample')}"
    dropped = "; ".join(f"{row.count:,} {row.reason}" for row in run["dropped"].itertuples())
    notes = [f"Left out: {dropped}."] if dropped else []
    shown = list(said) if details else _foremost(task, said)
    for stage in shown:
        answer, *evidence = said[stage].splitlines()
        lines.append(f"{stage}: {answer}")
        lines += [
            f"  {line}" for line in (*task.stages[stage].cases(run, settings), *(evidence if details else ()))
        ]
    for stage, own in record["notes"].items():
        notes += own if stage in (*shown, "samples") or stage not in said else []
    lines += [f"Note: {' '.join(note.splitlines())}" for note in dict.fromkeys([*notes, *outdated(run)])]
    if not details and (len(said) > len(shown) or any("\n" in said[stage] for stage in shown)):
        others = [stage for stage in said if stage not in (*shown, "samples")]
        more = f", and the findings of {listed_in_words(others)}" if others else ""
        lines.append(f"For the evidence{more}, {way_to_details}.")
    return "\n".join(lines)
