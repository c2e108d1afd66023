"""The Python interface. It calls the same functions as the app and the command line."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from lesion.core.data import files
from lesion.core.data.pairs import tokenise_pairs
from lesion.core.errors import LesionError
from lesion.core.export import archive, folder
from lesion.core.methods import prompting
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.metrics import own_metric
from lesion.core.methods.patching import patch_to_logits
from lesion.core.methods.stats import Bootstrap
from lesion.core.model import loading
from lesion.core.model.model import Model
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.model.units import parse_units
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.studies.execute import run_study
from lesion.core.studies.settings import ArithmeticSettings, PairSettings, Settings, TypoSettings
from lesion.core.studies.study import chunks, stacked

Data = str | Path | pd.DataFrame


def load_model(
    model: Any = DEFAULT_MODEL, tokenizer: Any = None, *, precision: str = "auto", device: str = "auto"
) -> Model:
    """Load and check a hub id or a folder; or check a transformers model that you hold, with its tokenizer.

    The result is a handle to pass as `model` to the other functions. Its attributes are not public.
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str | Path):
        return loading.load(loading.describe(ModelSpec(str(model), precision, device)))
    if tokenizer is None:
        raise LesionError(
            "A model that is already loaded needs its tokenizer: use load_model(model, tokenizer)."
        )
    return loading.adopt(model, tokenizer)


def _rows(data: Data, layout: files.Layout) -> files.Rows:
    if isinstance(data, pd.DataFrame):
        return files.parse(data.to_json(orient="records").encode(), layout)
    return files.read(data, layout)


def _run(settings: Settings, model: Any, stages: Sequence[str] | None, **placement: Any) -> Run:
    if isinstance(model, str | Path):
        spec = ModelSpec(str(model), placement.pop("precision"), placement.pop("device"))
        return run_study(settings, spec, stages, **placement)
    if placement["workers"] or placement["ray"]:
        raise LesionError("Workers load the model themselves. Give its name, not a loaded model.")
    return run_study(settings, load_model(model), stages)


def _placement(options: dict[str, Any]) -> dict[str, Any]:
    """Take from the keyword arguments those that say where to run, leaving the settings."""
    defaults = {"precision": "auto", "device": "auto", "workers": None, "ray": None}
    return {name: options.pop(name, default) for name, default in defaults.items()}


def run_arithmetic(
    model: Any = DEFAULT_MODEL, *, preset: str = "quick", stages: Sequence[str] | None = None, **settings: Any
) -> Run:
    """Run the arithmetic study, or whatever of it the store lacks."""
    placement = _placement(settings)
    return _run(ArithmeticSettings.preset(preset, **settings), model, stages, **placement)


def run_typos(
    model: Any = DEFAULT_MODEL,
    *,
    words: Data | None = None,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Run the typo study. `words` is "starter", "wordnet", a words file, or a table like one."""
    placement = _placement(settings)
    if isinstance(words, str) and words in ("starter", "wordnet"):
        settings["words"] = words
    elif words is not None:
        settings["rows"] = _rows(words, files.WORDS).rows
    return _run(TypoSettings.preset(preset, **settings), model, stages, **placement)


def run_pairs(
    pairs: Data,
    model: Any = DEFAULT_MODEL,
    *,
    preset: str = "quick",
    stages: Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Path-patch your own pairs: a pairs file, or a table like one."""
    placement, found = _placement(settings), _rows(pairs, files.PAIRS)
    return _run(
        PairSettings.preset(preset, rows=found.rows, lines=found.lines, **settings),
        model,
        stages,
        **placement,
    )


def patch_heads(
    pairs: Data, model: Any, metric: Callable[[Tensor, Tensor], Tensor], *, seed: int = 0
) -> pd.DataFrame:
    """Every head's direct effect on a metric of your own, as a raw mean change. Nothing is stored.

    `metric(logits, answers)` takes rows × vocabulary logits and each row's answer token, and returns one
    number a row.
    """
    loaded, found = load_model(model), _rows(pairs, files.PAIRS)
    made = [row.pair for row in tokenise_pairs(loaded.card, found.rows, found.lines, add_spaces=True)]
    parts = [patch_to_logits(loaded, shard, metric=own_metric(metric)) for shard in chunks(made, 8)]
    patched, bootstrap = (
        stacked(parts, "reference", "other", "change"),
        Bootstrap([p.prompt for p in made], seed),
    )
    return effect_table(
        unit_columns(loaded.shape, "head"), parts[0]["senders"], patched, "logprob", bootstrap
    )


def ask(
    prompt: str, model: Any = DEFAULT_MODEL, *, zero: str | Iterable[str] = (), top: int = 10
) -> pd.DataFrame:
    """The likeliest next tokens, with the units in `zero` (such as "24.2,n30.17") zeroed at every position."""
    units = parse_units(zero if isinstance(zero, str) else ",".join(zero))
    if top < 1:
        raise LesionError(f"The top {top} tokens are none. Ask for at least 1.")
    loaded = load_model(model)
    return prompting.likeliest(
        loaded, prompting.next_probabilities(loaded, loaded.tokens.encode(prompt), units), top
    )


def open_run(source: str | Path) -> Run:
    """A stored run by its id, or an exported `run.zip`, which is added to the store."""
    if Path(source).suffix == ".zip":
        return archive.unpack(Path(source), Store())
    return Store().find(str(source))


def export_run(run: Run, out: str | Path) -> None:
    """Write a run's record, tables, figures, report and archive to a folder."""
    folder.export_run(run, out)
