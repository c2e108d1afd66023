"""The Python interface to studies. It calls the same functions as the app and the command line.

Torch is imported only by those that need a model, so that opening a run does not wait for it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.core.data.sources import Source
from lesion.core.errors import LesionError
from lesion.core.export import archive, folder
from lesion.core.interface.documenting import MODEL, WORKERS, with_arguments
from lesion.core.interface.notebook import ProgressBar, ShownRun
from lesion.core.methods.habit_matching import named_function
from lesion.core.methods.metrics import own_metric
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.requests import inputs
from lesion.core.requests.rerun import request_to_rerun
from lesion.core.runs import imported
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.stages.settings import Settings
from lesion.core.tasks.arguments import READING
from lesion.core.tasks.diff import diff
from lesion.core.tasks.registry import ARITHMETIC, DIRECTION, EXPLAIN, OWN_PAIRS, OWN_PROMPTS, REPLIES, TYPOS

_STUDY = (*MODEL, *WORKERS, "preset", "stages")


def _run(settings: Settings, model: Any, stages: Sequence[str] | None, **placement: Any) -> Run:
    from lesion.core.requests.execute import run_study

    progress = ProgressBar()
    with progress.bar:
        return ShownRun(run_study(settings, model, stages, store=Store(), progress=progress, **placement))


@with_arguments(*_STUDY)
def run_task(
    name: str,
    /,
    model: Any = DEFAULT_MODEL,
    *,
    data: Source | None = None,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    precision: str = "auto",
    device: str = "auto",
    revision: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **settings: Any,
) -> Run:
    """Run any task by its name.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.

    Its own arguments:
        name: arithmetic, typos, pairs, prompts, explain, direction or replies.
        data: The user's data, for a task that reads some: a file, a table or a list of rows.
        **settings: The task's settings. The help of its own function, such as `run_pairs`, lists them.
    """
    if callable(settings.get("metric")):
        metric = own_metric(settings["metric"])  # its name stands for it for as long as this is held
        settings["metric"] = metric.name
    if "add" in settings:
        settings["add"] = imported.with_files_kept(Store(), settings["add"])
    chosen, _ = inputs.read_settings(name, data, preset, stages, settings)
    if isinstance(model, str | Path):
        model = ModelSpec(str(model), precision, device, revision)
    elif workers or ray:
        raise LesionError("Workers load the model themselves. Give its name, not a loaded model.")
    elif revision:
        raise LesionError("A loaded model has its revision already. Give the revision to load_model.")
    else:
        from lesion.core.interface.prompts import load_model

        model = load_model(model)
    return _run(chosen, model, stages, workers=workers, ray=ray)


@with_arguments(*_STUDY, "graph", task=ARITHMETIC)
def run_arithmetic(
    model: Any = DEFAULT_MODEL, *, preset: str = "quick", stages: Sequence[str] | None = None, **settings: Any
) -> Run:
    """Find the heads and neurons that do arithmetic, by path patching, and test them.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.
    """
    return run_task("arithmetic", model, preset=preset, stages=stages, **settings)


@with_arguments(*_STUDY, "columns", "encoding", task=TYPOS)
def run_typos(
    model: Any = DEFAULT_MODEL,
    *,
    words: Source | None = None,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Find the heads and neurons that respond to typos, and test them.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.

    Its own arguments:
        words: "starter", "wordnet", or a file or table of words or of prompts with answers.
        task: The name of a built-in task, such as "ioi", whose prompts then get the typos.
    """
    return run_task("typos", model, data=words, preset=preset, stages=stages, **settings)


@with_arguments(*_STUDY, *READING, "graph", task=OWN_PAIRS)
def run_pairs(
    pairs: Source | None = None,
    model: Any = DEFAULT_MODEL,
    *,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Find the heads and neurons that tell prompts from their counterfactuals, by path patching, and test them.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.

    Its own arguments:
        pairs: A file, a .toml template, a table or a list of dicts, with the columns prompt, counterfactual, answer
            and, if there is one, wrong_answer.
        task: The name of a built-in task, such as "ioi", in the place of `pairs`.
        samples: How many pairs to draw from a template or a built-in task.
        metric: One of the names below, or a function of `(logits, answers)` that returns a number for each row.
    """
    return run_task("pairs", model, data=pairs, preset=preset, stages=stages, **settings)


@with_arguments(*MODEL, *WORKERS, "columns", "encoding", "lists_as_text", "prefill", task=OWN_PROMPTS)
def run_prompts(prompts: Source, model: Any = DEFAULT_MODEL, **settings: Any) -> Run:
    """Test a set of units on prompts with answers. They need no counterfactuals, and the model may get them wrong.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.

    Its own arguments:
        prompts: A file, a table or a list of dicts, with the columns prompt, answer and, if there is one,
            wrong_answer. The answer is what the model should say.
    """
    return run_task("prompts", model, data=prompts, **settings)


@with_arguments(*MODEL, "prefill", task=EXPLAIN)
def explain(
    prompt: str,
    model: Any = DEFAULT_MODEL,
    *,
    answer: str | None = None,
    versus: str | None = None,
    token: int = 0,
    **settings: Any,
) -> Run:
    """Find the heads and neurons that made one token follow a prompt, with the links between them.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.

    Its own arguments:
        prompt: The text that the model continues.
        answer: What to explain. By default, the model's own reply.
        versus: What to contrast it with. By default, the ten likeliest other tokens.
        token: Which token of the answer or the reply is explained, from 0. The earlier ones join the prompt.
    """
    return run_task("explain", model, prompt=prompt, answer=answer, versus=versus, token=token, **settings)


@with_arguments(*MODEL, *WORKERS, "columns", "encoding", task=DIRECTION)
def find_direction(
    first: Any = None,
    second: Any = None,
    model: Any = DEFAULT_MODEL,
    *,
    name: str | None = None,
    **settings: Any,
) -> Run:
    """Find the direction from the second set of texts to the first, save it, and test whether it steers.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.

    Its own arguments:
        first: The texts that have the behaviour, as a file or a list. Or both sets, as a table with a column class.
        second: The texts that lack the behaviour.
        name: The direction is saved as `d:NAME`.
        toward: For a table with both sets, the class that has the behaviour.
        replace: Whether to replace a direction that has this name already. Its run is deleted.
        add: A direction or a control vector to test on the texts, as in {"happy.gguf": 2}. None is then found.
        example: "glad", "french" or "formal", for two packaged sets in the place of your own.
    """
    return run_task("direction", model, data=first, second=second, name=name, **settings)


@with_arguments(*MODEL, *WORKERS, "columns", "encoding", task=REPLIES)
def run_replies(
    prompts: Any = None,
    model: Any = DEFAULT_MODEL,
    *,
    match: str | Callable[[str], Any] | None = None,
    words: str | Sequence[str] | None = None,
    loops: bool = False,
    preview: bool = False,
    **settings: Any,
) -> Run:
    """Find the units behind a habit of whole replies, and test whether switching them off removes it.

    Returns the `Run`, whose tables are read by name. What the store has already is not computed again.

    Its own arguments:
        prompts: A file, a table or a list of prompts that bring the habit out.
        match: A regular expression that tells the habit, in which ^ and $ are the start and the end of a line. Or a
            function from a reply to the start and the end of the habit in it, or to `None`.
        words: Whole words or phrases that tell it, in any case, as a list or with commas. A * stands for any letters.
        loops: The habit is that a reply repeats itself.
        preview: Only write the intact model's replies, and mark and count the habit in them.
        example: "lists" or "apologies", for packaged prompts and their habit in the place of your own.
    """
    settings |= {"data": prompts, "words": words, "loops": loops} | (
        {"stages": ["samples"]} if preview else {}
    )
    if callable(match):
        with named_function(match) as name:
            return run_task("replies", model, function=name, **settings)
    return run_task("replies", model, match=match, **settings)


@with_arguments("device", *WORKERS)
def rerun(
    record: str | Path, *, device: str = "auto", workers: int | None = None, ray: str | None = None
) -> Run:
    """Make a run again, with the same model, settings and stages, and return it.

    Its own arguments:
        record: The path of an exported `run.json`, or of the `request.json` that Copy as code gives in the app.
    """
    request = request_to_rerun(Path(record).expanduser(), Store(), device)
    return _run(request.settings, request.spec, request.stages, workers=workers, ray=ray)


def open_run(source: str | Path) -> Run:
    """Return a stored run, without loading a model.

    Args:
        source: The run's id, or the path of an exported `run.zip`, which is then added to the store.
    """
    return ShownRun(archive.opened(source, Store()))


def diff_runs(first: Run | str | Path, second: Run | str | Path) -> pd.DataFrame:
    """Return a table of `second` less `first` for each unit, with a paired 95% interval.

    Args:
        first: A run, its id, or the path of its `run.zip`.
        second: Another, on the same samples and a model of the same shape.
    """
    one, other = (run if isinstance(run, Run) else open_run(run) for run in (first, second))
    return diff(one, other)


def export_run(run: Run, out: str | Path) -> None:
    """Write a run's record, tables, figures, report and archive to a folder.

    Args:
        run: The run to export.
        out: The folder to write to.
    """
    folder.export_run(run, out)
