"""The command, and the Python, that make a result again. Importing this does not import torch."""

import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from lesion.core.data.layouts import PAIRS, PROMPTS, WORDS
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.stages.settings import Settings
from lesion.core.tasks.registry import STUDIES


class File(NamedTuple):
    name: str
    data: bytes


def data_file(settings: Settings) -> File | None:
    """The user's own rows, as the file that the command and the Python read."""
    prompts = getattr(settings, "prompts", ())
    rows = prompts or getattr(settings, "rows", ())
    if not rows or getattr(settings, "task", None):
        return None
    layout = PROMPTS if prompts else WORDS if settings.study == "typos" else PAIRS
    records = [dict(zip(layout.columns, row, strict=True)) for row in rows]
    for record, out in zip(records, getattr(settings, "held_out", ()), strict=False):
        record["role"] = "evaluate" if out else "identify"
    for record, (own, other) in zip(records, getattr(settings, "chats", ()), strict=False):
        record |= {"prefill": own[1], "counterfactual_prefill": other[1]}
    return File(f"{layout.name}.json", json.dumps(records, indent=1, ensure_ascii=False).encode())


def _common(settings: Settings, spec: ModelSpec) -> dict[str, Any]:
    """The arguments that are not settings, where they are not at their defaults."""
    given: dict[str, Any] = {
        "model": spec.name if spec.name != DEFAULT_MODEL else None,
        "revision": spec.revision,
        "precision": spec.precision if spec.precision != "auto" else None,
        "preset": size if (size := settings.differences()[0]) != "quick" else None,
    }
    if task := getattr(settings, "task", None):
        given |= {"task": task, "samples": len(getattr(settings, "rows", ()))}
    given["graph"] = "graph.json" if getattr(settings, "graph", "") else None
    return {name: value for name, value in given.items() if value is not None}


def _changed(settings: Settings) -> dict[str, Any]:
    """The settings that differ from the preset, and the metric of pairs, whose default depends on them."""
    changed = settings.differences()[1]
    return changed | {"metric": settings.as_json()["metric"]} if settings.study == "pairs" else changed


def command(settings: Settings, spec: ModelSpec, stages: Sequence[str]) -> str:
    words = ["lesion", STUDIES[settings.study].command]
    if file := data_file(settings):
        words += ["--words", file.name] if settings.study == "typos" else [file.name]
    for name, value in _common(settings, spec).items():
        words += [f"--{name}", str(value)]
    for name, value in _changed(settings).items():
        option = settings.options()[name]
        if option.kind is bool:
            words += [flag for flag, given in option.switches().items() if given == value]
        else:
            text = option.text(value)
            words += [f"{option.flag}={text}"] if text.startswith("-") else [option.flag, text]
    return shlex.join([*words, "--stages", ",".join(stages)])


def python(settings: Settings, spec: ModelSpec, stages: Sequence[str]) -> str:
    function, arguments = f"run_{settings.study}", _common(settings, spec) | _changed(settings)
    if file := data_file(settings):
        arguments = {"words" if settings.study == "typos" else "pairs": file.name} | arguments
    written = ", ".join(f"{name}={value!r}" for name, value in (arguments | {"stages": list(stages)}).items())
    return f"from lesion.core import {function}\n\nrun = {function}({written})"
