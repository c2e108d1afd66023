"""What the server keeps between reruns: the model, the jobs, and what was read from the store."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import pandas as pd
import streamlit as st

from lesion.core.errors import LesionError
from lesion.core.experiments.samples import Sample, read_targets
from lesion.core.model import memory
from lesion.core.model.directions import Direction
from lesion.core.model.names import same_model
from lesion.core.model.sizes import Size, downloaded, size_of
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Kind, Shape, Unit
from lesion.core.requests.request import Request
from lesion.core.runs import imported
from lesion.core.runs.directions import direction_in, name_of
from lesion.core.runs.run import Run, Tables, folder_of, model_of, shape_of
from lesion.core.runs.store import EXAMPLES, Store, is_example
from lesion.core.runs.upgrade import targets_of
from lesion.core.stages.settings import Settings
from lesion.core.tasks.ranking import top_units
from lesion.core.tasks.registry import from_record
from lesion.ui.jobs.models import Models
from lesion.ui.jobs.studies import StudyJob


def store() -> Store:
    """Return the user's store. The app opens it nowhere else."""
    return Store()


@st.cache_resource(show_spinner=False)
def models() -> Models:
    return Models(store)


@st.cache_resource(show_spinner=False)
def jobs() -> dict[Request, StudyJob]:
    """The latest job for each request, shared by all tabs."""
    return {}


def job_of(request: Request) -> StudyJob | None:
    """Return the latest job for a request. How one ended no longer holds once a run that it saw has been deleted."""
    job = jobs().get(request)
    return job if job and (job.active or job.saw <= {run.id for run in runs()}) else None


def _stamps(folder: Path, pattern: str) -> tuple[tuple[str, int], ...]:
    """Changes whenever one of these files does."""
    stamps = []
    for path in sorted(folder.glob(pattern)):
        with suppress(OSError):  # removed since it was listed
            stamps.append((str(path), path.stat().st_mtime_ns))
    return tuple(stamps)


def version(run: Run) -> tuple[tuple[str, int], ...]:
    """A cache key for all that a run holds."""
    return _stamps(folder_of(run), "[!.]*/stage.json")


@st.cache_resource(show_spinner=False, max_entries=2)
def _runs(key: object) -> list[Run]:
    own = [run for run in store().runs() if not is_example(run)]
    return own + [Run(path.parent) for path in sorted(EXAMPLES.glob("*/run.json"))]


def runs() -> list[Run]:
    """The user's own, newest first, and then the examples, even those of which the user has a run."""
    return _runs(_stamps(store().root / "runs", "*/run.json") + _stamps(EXAMPLES, "*/run.json"))


def run_by_id(run_id: str) -> Run | None:
    """Return the user's run of this id, unless the stored example has more stages."""
    found = [run for run in runs() if run.id == run_id] if run_id else []
    return max(found, key=lambda run: len(version(run)), default=None)


def examples(request: Request, any_model: bool = False) -> list[Run]:
    """The stored examples of this task on this model, largest first.

    The user's own rows have none, and an example outside a chat does not stand in for a run inside one.
    """
    task = request.settings.template
    if request.settings.as_json().get("graph") or (request.settings.holds_data and not task):
        return []
    found = [
        run
        for run in filter(is_example, runs())
        if (run.study, settings_of(run).template) == (request.settings.study, task)
        and (any_model or same_model(model_of(run).name, request.spec.name))
        and (any_model or settings_of(run).framing == request.settings.framing)
    ]
    return sorted(found, key=lambda run: -len(version(run)))


@lru_cache(maxsize=32)
def _direction(run: Run) -> Direction:
    return direction_in(run, name_of(run))


def directions(model: str) -> dict[str, Direction]:
    """Return the directions that were found in a model, and the control vectors that fit it, by name."""
    found = (run for run in reversed(runs()) if "direction" in run and same_model(model_of(run).name, model))
    kept = imported.every(store())
    own = shape(ModelSpec(model)) if kept else None
    fitting = {one.name: one for one in kept if own and not one.misfit(own)}
    return {name_of(run): _direction(run) for run in found} | fitting


def distinct_runs() -> dict[str, Run]:
    found = {run_id: run_by_id(run_id) for run_id in dict.fromkeys(run.id for run in runs())}
    return {run_id: run for run_id, run in found.items() if run is not None}


@lru_cache(maxsize=64)
def settings_of(run: Run) -> Settings:
    return from_record(run.record)


@lru_cache(maxsize=8)
def samples_of(run: Run) -> list[Sample]:
    return read_targets(targets_of(run))


def shape(spec: ModelSpec) -> Shape | None:
    """A model's shape, if it is loaded, has a stored run, or has a configuration that tells."""
    if model := models().held(spec):
        return model.shape
    stored = next((shape_of(run) for run in runs() if same_model(model_of(run).name, spec.name)), None)
    return stored or (found.shape if isinstance(found := size(spec.name), Size) else None)


@st.cache_data(show_spinner=False, max_entries=64)
def _table(_run: Run, key: object, name: str) -> pd.DataFrame:
    return _run[name]


class CachedTables(Tables):
    """A run's tables through the cache, under those of the stage in progress."""

    def __init__(self, run: Run | None, partial: Tables) -> None:
        self._run, self._names = run, list(dict.fromkeys([*(run or ()), *partial]))
        self._key, self._read = version(run) if run is not None else (), dict(partial)

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._read and self._run is not None:
            self._read[name] = _table(self._run, self._key, name)
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@st.cache_data(show_spinner=False, max_entries=32)
def _top(_run: Run, key: object, kind: Kind, count: int) -> list[Unit]:
    return top_units(_run, kind, count)


def top(run_id: str, kind: Kind, count: int) -> list[Unit]:
    run = run_by_id(run_id) if count else None
    return [] if run is None else _top(run, version(run), kind, count)


@st.cache_data(show_spinner=False, ttl=60)
def size(name: str) -> Size | str | None:
    """A model's size, or the sentence that says why it cannot be loaded."""
    try:
        return size_of(name)
    except LesionError as error:
        return str(error)


@st.cache_data(show_spinner=False, ttl=60)
def models_on_disk() -> list[str]:
    return downloaded()


@st.cache_data(show_spinner=False, max_entries=8)
def room(device: str) -> memory.Room:
    return memory.room(device)
