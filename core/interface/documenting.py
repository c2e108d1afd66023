"""Lists of arguments for the public functions' docstrings, made from the settings' own help."""

from collections.abc import Callable
from inspect import cleandoc
from textwrap import fill
from typing import Any, TypeVar

from lesion.core.model.spec import DEFAULT_MODEL, PRECISION_HELP, PRECISIONS
from lesion.core.stages.settings import PRESETS, Settings
from lesion.core.stages.task import Task

Function = TypeVar("Function", bound=Callable[..., Any])

#: The arguments that many functions share, and that are not settings of a task.
_SHARED = {
    "model": f"A hub id, a folder, or a loaded model. The default is {DEFAULT_MODEL}.",
    "precision": f"{PRECISION_HELP} It is one of {', '.join(PRECISIONS)}.",
    "device": "auto, cpu, cuda, cuda:N or mps.",
    "revision": "A branch, tag or commit of the model.",
    "workers": "Compute on this many Ray actors.",
    "ray": "The address of a Ray cluster to compute on.",
    "preset": f"The size of the run: {', '.join(PRESETS)}.",
    "stages": "The names of the stages to run. By default, the task's usual ones.",
    "columns": 'Which column of the data is which, such as {"answer": "result"}.',
    "encoding": "The file's encoding, in the place of a guess.",
    "lists_as_text": "Keep an answer such as ['a', 'b'] as that text, and not as a set of answers.",
    "pair_rows": "Give a row that has no counterfactual the prompt of a row with another answer.",
    "prefill": "The start of the reply in a chat, after which the answer is scored.",
    "graph": "The path of a graph.json in MIB's format, whose circuit is then measured.",
}
MODEL = ("model", "precision", "device", "revision")
WORKERS = ("workers", "ray")


def _help(name: str, task: Task | None) -> str:
    if name == "stages" and task:
        names = [stage.name for stage in task.steps[1:] if not stage.given]
        return f"{_SHARED[name]} Choose from {', '.join(names)}."
    option = (task.settings if task else Settings).options().get(name)
    if option is None:
        return _SHARED[name]
    allowed = f" It is {option.allowed}." if option.choices or option.low is not None else ""
    unsaid = option.default in (None, "") or "By default" in option.help
    default = "" if unsaid else f" The default is {option.default!r}."
    return f"{option.help}{allowed}{default}"


def with_arguments(*shared: str, task: Task | None = None) -> Callable[[Function], Function]:
    """End a function's docstring with the help of these shared arguments, and of all the settings of `task`."""

    def document(function: Function) -> Function:
        names = dict.fromkeys([*shared, *(task.settings.options() if task else ())])
        entries = [
            fill(f"{name}: {_help(name, task)}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name in names
        ]
        function.__doc__ = "\n".join([cleandoc(function.__doc__ or ""), "", "Other arguments:", *entries])
        return function

    return document
