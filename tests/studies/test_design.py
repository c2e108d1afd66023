"""Rules of the design that a reading of the source can hold."""

import ast
import inspect

import pytest

from lesion import core
from lesion.core.runs.store import PACKAGE
from lesion.core.tasks.registry import TASKS

SOURCES = sorted(path for folder in ("core", "ui", "pages") for path in (PACKAGE / folder).rglob("*.py"))
SETTINGS = {task.settings.__name__ for task in TASKS.values()}


@pytest.fixture(scope="module")
def nodes():
    return [
        (path.relative_to(PACKAGE).as_posix(), node)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]


def names_a_task(node):
    return any(
        isinstance(part, ast.Constant) and part.value in TASKS for part in getattr(node, "elts", [node])
    )


def asks_which_task(node):
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
        return any(getattr(part, "id", "") in SETTINGS for part in ast.walk(node.args[1]))
    if isinstance(node, ast.MatchValue):
        return names_a_task(node.value)
    if not isinstance(node, ast.Compare):
        return False
    # A table and a kind of unit are called "direction" too, and a source of data "pairs".
    sides = (
        node.comparators if isinstance(node.ops[0], ast.In | ast.NotIn) else [node.left, *node.comparators]
    )
    return any(map(names_a_task, sides)) and not ast.unparse(node.left).endswith(("kind", "source"))


@pytest.mark.parametrize(
    ("code", "asks"),
    [
        ('run.study == "typos"', True),
        ('task not in ("pairs", "direction")', True),
        ("isinstance(settings, PairSettings | int)", True),
        ('"direction" in run', False),
    ],
)
def test_the_scan_knows_a_comparison_with_a_task(code, asks):
    assert asks_which_task(ast.parse(code, mode="eval").body) == asks


def test_nothing_compares_with_the_name_of_a_task(nodes):
    """Ask the `Task` record, or `AppTask`. Only old records, whose tasks are known, are read by name."""
    found = {path for path, node in nodes if asks_which_task(node)} - {"core/runs/upgrade.py"}
    assert not found


def test_data_is_refused_by_a_task_that_reads_none():
    with pytest.raises(core.LesionError, match=r"arithmetic reads no data.*typos, pairs, prompts, direction"):
        core.run_task("arithmetic", data="no-such-file.csv")


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_the_help_of_a_tasks_function_lists_every_argument(task):
    function = getattr(core, task.function)
    named = set(inspect.signature(function).parameters) - {"settings"}
    assert [
        name for name in {*named, *task.settings.options()} if f"\n    {name}: " not in function.__doc__
    ] == []
