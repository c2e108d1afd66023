"""The request that makes a run again from its `run.json`, with every row in the part of the split that it had."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.core.data.reading.cells import unguarded
from lesion.core.errors import LesionError
from lesion.core.requests.request import Request
from lesion.core.runs import upgrade
from lesion.core.runs.files import read_versioned
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import TASKS

_UNKNOWN_SPLIT = (
    "An earlier Lesion made this run, and its run.json does not say which rows were held out. They are split anew, "
    "so other units may come first. To keep the split, put the run's samples.csv beside the run.json, or import its "
    "run.zip first."
)


def _samples_of(record: dict[str, Any], folder: Path, store: Store) -> pd.DataFrame | None:
    """Return a run's table of samples: from the export that its `run.json` is in, or else from the store."""
    with suppress(OSError, ValueError, KeyError):
        table = pd.read_csv(folder / "samples.csv", dtype=str, keep_default_na=False).map(unguarded)
        return table.astype({"row": int})
    with suppress(LesionError):
        return store.find(str(record.get("id")))["samples"]
    return None


def request_to_rerun(
    path: Path, store: Store, device: str = "auto", tell: Callable[[str], None] = warnings.warn
) -> Request:
    """Return the request of a `run.json`. If the run's split cannot be known, `tell` is given a sentence."""
    record = read_versioned(path)
    request = Request.of_record(record, device)
    settings = request.settings
    # The request.json that the app writes has no id, and was never run.
    if "id" not in record or not (today := TASKS[settings.study].parts(settings)):
        return request
    stored = upgrade.parts_of(record, _samples_of(record, path.parent, store))
    if not stored:
        tell(_UNKNOWN_SPLIT)
    if upgrade.same_parts(record, stored, today):
        return request
    return replace(request, settings=settings.changed(parts=tuple(stored)))
