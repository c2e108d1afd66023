"""The Python interface to studies. It calls the same functions as the app and the command line.

Torch is imported only by those that need a model, so that opening a run does not wait for it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.core.data.sources import Source
from lesion.core.errors import LesionError
from lesion.core.export import archive, folder
from lesion.core.methods.metrics import Metric, own_metric
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.notebook import ProgressBar, ShownRun
from lesion.core.requests import inputs
from lesion.core.runs.run import Run
from lesion.core.stages.diff import diff
from lesion.core.stages.settings import ArithmeticSettings, Settings


def _placement(options: dict[str, Any]) -> dict[str, Any]:
    """Take from the keyword arguments those that say where to run, leaving the settings."""
    defaults = {"precision": "auto", "device": "auto", "revision": None, "workers": None, "ray": None}
    return {name: options.pop(name, default) for name, default in defaults.items()}


def _run(settings: Settings, model: Any, stages: Sequence[str] | None, placement: dict[str, Any]) -> Run:
    from lesion.core.engine.model import Model
    from lesion.core.probes import load_model
    from lesion.core.requests.execute import run_study

    if isinstance(model, str | Path):
        model = ModelSpec(str(model), placement["precision"], placement["device"], placement["revision"])
    elif placement["workers"] or placement["ray"]:
        raise LesionError("Workers load the model themselves. Give its name, not a loaded model.")
    elif placement["revision"]:
        raise LesionError("A loaded model has its revision already. Give the revision to load_model.")
    elif not isinstance(model, Model):
        model = load_model(model)
    progress = ProgressBar()
    with progress.bar:
        cluster = {name: placement[name] for name in ("workers", "ray")}
        return ShownRun(run_study(settings, model, stages, progress=progress, **cluster))


def _own_metric(settings: dict[str, Any]) -> Metric | None:
    """Put a function's name in its place. It can be computed for as long as the result is held."""
    if not callable(settings.get("metric")):
        return None
    metric = own_metric(settings["metric"])
    settings["metric"] = metric.name
    return metric


def run_arithmetic(
    model: Any = DEFAULT_MODEL, *, preset: str = "quick", stages: Sequence[str] | None = None, **settings: Any
) -> Run:
    """Run the arithmetic study, or whatever of it the store lacks."""
    placement, _held = _placement(settings), _own_metric(settings)
    inputs.read_graph(settings)
    inputs.read_side_texts(settings)
    return _run(ArithmeticSettings.preset(preset, **settings), model, stages, placement)


def run_typos(
    model: Any = DEFAULT_MODEL,
    *,
    words: Source | None = None,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Run the typo study. `words` is "starter", "wordnet", or a file or table of words or of prompts."""
    placement = _placement(settings)
    inputs.read_side_texts(settings)
    found = inputs.read_words(words, settings)
    return _run(inputs.typo_settings(found, preset, **settings), model, stages, placement)


def run_pairs(
    pairs: Source | None = None,
    model: Any = DEFAULT_MODEL,
    *,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Path-patch your own pairs: a file, a template, a table or a list of dicts; or a built-in `task`."""
    placement, _held = _placement(settings), _own_metric(settings)
    inputs.read_graph(settings)
    inputs.read_side_texts(settings)
    found = inputs.read_pairs(pairs, settings, stages)
    return _run(inputs.pair_settings(found, preset, stages, **settings), model, stages, placement)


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
