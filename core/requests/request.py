"""A request: a task with its settings, on a model, and the stages to run. Importing this does not import torch.

The command line and Python parse one, the app holds one, and Copy prints one.
"""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from lesion.core.data.templates import builtin
from lesion.core.errors import LesionError
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.runs.files import FORMAT
from lesion.core.runs.run import Run
from lesion.core.runs.upgrade import RULES
from lesion.core.stages.settings import Settings
from lesion.core.stages.task import Task
from lesion.core.tasks.registry import TASKS, chosen_stages, from_record

#: The file that holds a whole request, if a table cannot hold all that is known of its rows.
_WHOLE = "request.json"


class File(NamedTuple):
    name: str
    data: bytes


def _flag(flag: str, text: str) -> list[str]:
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


@dataclass(frozen=True)
class Request:
    settings: Settings
    spec: ModelSpec
    #: By default, the task's usual ones.
    stages: tuple[str, ...] | None = None

    @classmethod
    def of_run(cls, run: Run) -> Self:
        """Return the request that made a run, with the precision and the revision as they were asked for."""
        record, model = run.record, run.record["model"]
        spec = ModelSpec(model["name"], model["asked_precision"], revision=model.get("asked_revision"))
        return cls(from_record(record), spec, tuple(record["stages"]))

    @classmethod
    def of_record(cls, record: dict[str, Any], device: str = "auto") -> Self:
        """Return the request for exactly the model, settings and stages of a `run.json`."""
        settings = from_record(record)
        try:
            model, stages = record["model"], tuple(record["stages"])
            return cls(
                settings, ModelSpec(model["name"], model["precision"], device, model["revision"]), stages
            )
        except (KeyError, TypeError) as error:
            raise LesionError(
                "This record names no model or stages. Give the run.json of an exported run."
            ) from error

    def __str__(self) -> str:
        return f"{task_title(self.settings)} on {Path(self.spec.name).name}"

    def _record(self) -> dict[str, Any]:
        """Return what `of_record` reads."""
        record = {"format": FORMAT, "study": self.settings.study, "settings": self.settings.as_json()}
        stages = chosen_stages(self.settings, self.stages)
        return record | {"model": asdict(self.spec), "stages": stages, "methods": {"rules": RULES}}

    def _drawn_again(self) -> bool:
        """Return whether the built-in task's name and a number of samples are enough to make these rows again."""
        settings = self.settings
        if settings.template not in builtin.TEMPLATES:
            return False
        given = settings.as_json()
        again = builtin.TEMPLATES[settings.template].rows(
            len(given["rows"]), settings.seed, settings.holds_out
        )
        return (again.rows, again.chats, again.held_out) == (given["rows"], given["chats"], given["held_out"])

    @property
    def _task(self) -> Task:
        return TASKS[self.settings.study]

    def file(self) -> File | None:
        """Return the file that the command and the Python read, if they need one."""
        settings = self.settings
        given, rows_file = settings.as_json(), self._task.rows_file
        whole = given.get("graph") or given.get("parts") or (settings.holds_data and not rows_file)
        if whole or ((given.get("spans") or given.get("chats")) and not self._drawn_again()):
            return File(_WHOLE, json.dumps(self._record(), ensure_ascii=False).encode())
        if not rows_file or not settings.given_rows or self._drawn_again():
            return None
        layout = rows_file.layout(settings)
        records = [dict(zip(layout.columns, row, strict=True)) for row in settings.given_rows]
        for record, out in zip(records, given.get("held_out", ()), strict=False):
            record["role"] = "evaluate" if out else "identify"
        return File(f"{layout.name}.json", json.dumps(records, indent=1, ensure_ascii=False).encode())

    def _arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments that are not at their defaults: those that are not settings, and those that are."""
        settings, spec = self.settings, self.spec
        preset, changed = settings.differences()
        given: dict[str, Any] = {
            "model": spec.name if spec.name != DEFAULT_MODEL else None,
            "revision": spec.revision,
            "precision": spec.precision if spec.precision != "auto" else None,
            "preset": preset if preset != "quick" else None,
        }
        if self._drawn_again():
            given |= {"task": settings.template, "samples": len(settings.given_rows)}
        changed |= {name: getattr(settings, name) for name in self._task.always_printed}
        return {name: value for name, value in given.items() if value is not None}, changed

    def command(self) -> str:
        settings, file, (given, changed) = self.settings, self.file(), self._arguments()
        if file and file.name == _WHOLE:
            return f"lesion rerun {_WHOLE}"
        words = ["lesion", self._task.command]
        if file and (rows_file := self._task.rows_file):
            words += [rows_file.flag, file.name] if rows_file.flag else [file.name]
        operand, others = list(settings.arguments.values())[:1], list(settings.arguments.items())[1:]
        dashed = [text for text in operand if text.startswith("-")]  # it goes last, after "--"
        words += [] if dashed else operand
        words += [
            word for name, value in (*others, *given.items()) for word in _flag(f"--{name}", str(value))
        ]
        for name, value in changed.items():
            option = settings.options()[name]
            if option.kind is bool:
                words += [flag for flag, switched in option.switches().items() if switched == value]
            else:
                words += _flag(option.flag, option.text(value))
        words += ["--stages", ",".join(stages)] if (stages := self._named_stages()) else []
        return shlex.join([*words, "--", *dashed] if dashed else words)

    def _named_stages(self) -> tuple[str, ...]:
        """Return the stages to print. A task that tests no sets always runs all of its own."""
        return (self.stages or ()) if self._task.tests_sets else ()

    def python(self) -> str:
        study, file, (given, changed) = self.settings.study, self.file(), self._arguments()
        function, written = (own, []) if (own := TASKS[study].function) else ("run_task", [repr(study)])
        if file and file.name == _WHOLE:
            function, written = "rerun", [repr(_WHOLE)]
        else:
            rows_file = self._task.rows_file
            data = {rows_file.keyword: file.name} if file and rows_file else {}
            arguments = self.settings.arguments | data | given | changed
            arguments |= {"stages": list(stages)} if (stages := self._named_stages()) else {}
            written += [f"{name}={value!r}" for name, value in arguments.items()]
        return f"from lesion.core import {function}\n\nrun = {function}({', '.join(written)})"


def task_title(settings: Settings) -> str:
    """Return what a label calls the task: its title, and the name of the user's file if it has one."""
    if template := builtin.TEMPLATES.get(settings.template or ""):
        return template.title
    return TASKS[settings.study].title + settings.subject
