"""The Python interface to studies. It calls the same functions as the app and the command line.

Torch is imported only by those that need a model, so that opening a run does not wait for it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.core.data.reading.sources import Source
from lesion.core.errors import LesionError
from lesion.core.export import archive, folder
from lesion.core.interface.notebook import ProgressBar, ShownRun
from lesion.core.methods.metrics import own_metric
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.requests import inputs
from lesion.core.requests.request import Request
from lesion.core.runs.files import read_versioned
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.stages.settings import Settings
from lesion.core.tasks.diff import diff


def _run(settings: Settings, model: Any, stages: Sequence[str] | None, **placement: Any) -> Run:
    from lesion.core.requests.execute import run_study

    progress = ProgressBar()
    with progress.bar:
        return ShownRun(run_study(settings, model, stages, store=Store(), progress=progress, **placement))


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
    """Run the task of this name, or whatever of it the store lacks."""
    if callable(settings.get("metric")):
        metric = own_metric(settings["metric"])  # its name stands for it for as long as this is held
        settings["metric"] = metric.name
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


def run_arithmetic(
    model: Any = DEFAULT_MODEL, *, preset: str = "quick", stages: Sequence[str] | None = None, **settings: Any
) -> Run:
    """Run the arithmetic study, or whatever of it the store lacks."""
    return run_task("arithmetic", model, preset=preset, stages=stages, **settings)


def run_typos(
    model: Any = DEFAULT_MODEL,
    *,
    words: Source | None = None,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Run the typo study. `words` is "starter", "wordnet", or a file or table of words or of prompts."""
    return run_task("typos", model, data=words, preset=preset, stages=stages, **settings)


def run_pairs(
    pairs: Source | None = None,
    model: Any = DEFAULT_MODEL,
    *,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Path-patch your own pairs: a file, a template, a table or a list of dicts; or a built-in `task`."""
    return run_task("pairs", model, data=pairs, preset=preset, stages=stages, **settings)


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

    That token is number `token` of `answer`, or of the model's own reply. It is contrasted with `versus`, or else with
    the ten likeliest other tokens.
    """
    return run_task("explain", model, prompt=prompt, answer=answer, versus=versus, token=token, **settings)


def find_direction(
    first: Any = None,
    second: Any = None,
    model: Any = DEFAULT_MODEL,
    *,
    name: str | None = None,
    **settings: Any,
) -> Run:
    """Find the direction from the second set of texts to the first, save it as `d:NAME`, and test whether it steers.

    Each set is a file or a list of texts. `first` alone can be a table with a column of classes. In their place,
    `example` can be "glad" or "french".
    """
    return run_task("direction", model, data=first, second=second, name=name, **settings)


def rerun(
    record: str | Path, *, device: str = "auto", workers: int | None = None, ray: str | None = None
) -> Run:
    """Make a run again from its `run.json`, or run the `request.json` that the app's Copy gives."""
    request = Request.of_record(read_versioned(Path(record).expanduser()), device)
    return _run(request.settings, request.spec, request.stages, workers=workers, ray=ray)


def open_run(source: str | Path) -> Run:
    """A stored run by its id, or an exported `run.zip`, which is added to the store."""
    return ShownRun(archive.opened(source))


def diff_runs(first: Run | str | Path, second: Run | str | Path) -> pd.DataFrame:
    """`second` less `first`, for each unit of two runs on the same samples, with a paired 95% interval."""
    one, other = (run if isinstance(run, Run) else open_run(run) for run in (first, second))
    return diff(one, other)


def export_run(run: Run, out: str | Path) -> None:
    """Write a run's record, tables, figures, report and archive to a folder."""
    folder.export_run(run, out)
