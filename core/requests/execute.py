"""Running a study's stages into the store. The app, the command line and Python all come through here."""

import atexit
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lesion.core.engine.lock import interruptible
from lesion.core.engine.model import Model
from lesion.core.errors import LesionError, Unavailable, keyword
from lesion.core.loading import loading
from lesion.core.loading.user_model import current
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import ModelSpec
from lesion.core.runs import cluster, directions, versions
from lesion.core.runs.checks import load_checked
from lesion.core.runs.run import Run
from lesion.core.runs.runner import GPU_SHARDS, LocalPool, Pool, Runner
from lesion.core.runs.store import Store
from lesion.core.runs.upgrade import CHAT_RULES, RULES
from lesion.core.runs.writer import RunWriter
from lesion.core.seeds import digest
from lesion.core.stages.progress import Progress
from lesion.core.stages.settings import Settings
from lesion.core.stages.study import Study
from lesion.core.tasks.registry import TASKS, chosen_stages

_LIBRARIES = (
    "lesion",
    "torch",
    "transformers",
    "tokenizers",
    "bitsandbytes",
    "numpy",
    "scipy",
    "pandas",
    "nltk",
)
#: Read once: a lookup walks `sys.path`, which another thread may be changing while a study runs.
_VERSIONS = {name: version(name) for name in _LIBRARIES}


_UNKEPT = (
    "Your own code takes part in this model (a hook or a module), and Lesion cannot know when it changes. So this "
    "run is not in the store, and lasts until Python exits. Export it to keep it."
)
_IN_THOUGHT = (
    f"With {keyword('thinking')}, each answer was scored where the model's thought would begin, and not after it. "
    "To score the answer itself, leave that out."
)
_NO_GRADIENTS = (
    "Total effects were left out, since they need gradients and the model was made inside torch.inference_mode(). "
    "Units that act through other heads were therefore not looked for. Load the model outside that mode."
)


@cache
def _unkept() -> Store:
    """Return a temporary store, for the results of a model that Lesion cannot recognise again."""
    folder = tempfile.mkdtemp(prefix="lesion-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Store(Path(folder))


def store_for(model: Model, store: Store) -> Store:
    """Return the store that may hold this model's results."""
    return store if model.info.identity.storable else _unkept()


def runner_for(model: Model, store: Store) -> Runner:
    """Return a runner that stores the shards of a loaded model, for work that belongs to no run."""
    return Runner(model.info, LocalPool(lambda: model), store_for(model, store), set())


def run_study(
    settings: Settings,
    model: ModelSpec | Model,
    stages: Sequence[str] | None = None,
    *,
    store: Store,
    progress: Progress | None = None,
    workers: int | None = None,
    ray: str | None = None,
    load: Callable[[ModelInfo], Model] | None = None,
) -> Run:
    """Run whatever the store lacks of these stages, and return them."""
    names, progress = chosen_stages(settings, stages), progress or Progress()
    if workers is not None and (type(workers) is not int or workers < 1):
        raise LesionError(
            f"The setting {keyword('workers')} is {workers!r}. It must be a whole number, at least 1."
        )
    model = current(model) if isinstance(model, Model) else model
    held = model if isinstance(model, Model) else None
    spec = model.info.spec if isinstance(model, Model) else model
    if (workers or ray) and settings.has_own_metric:
        raise LesionError(
            "A metric of your own lives in this process, so workers cannot use it. Run without them."
        )
    knowable = not held or held.info.identity.storable
    if not knowable:
        store = _unkept()
    computed_by: set[int] = set()
    opening = [] if knowable else [_UNKEPT]
    if settings.thinking and TASKS[settings.study].tests_sets:
        opening.append(_IN_THOUGHT)
    if stages is None and "total" in names and held and held.net.get_input_embeddings().weight.is_inference():
        names.remove("total")
        opening.append(_NO_GRADIENTS)

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # some stages need gradients
        stack.enter_context(interruptible(progress.checkpoint))
        connection = cache(lambda: stack.enter_context(cluster.connected(ray)))

        @cache
        def runners(helper: str | None) -> Runner:
            wanted = ModelSpec(helper, spec.precision, spec.device) if helper else spec
            progress.advance(f"Reading {wanted.name}", 0, 0)
            info = held.info if held and not helper else loading.describe(wanted, here=ray is None)
            if helper and info.identity == runners(None).info.identity:
                return runners(None)

            def loaded() -> Model:
                if held and not helper:
                    return held
                progress.advance(loading.announcement(info), 0, 0)
                return load(info) if load and not helper else load_checked(info, store)

            pool: Pool = LocalPool(loaded, together=1 if info.device == "cpu" else GPU_SHARDS)
            if workers or ray:
                pool = actors = cluster.RayPool(connection(), info, workers, ray is None, progress.checkpoint)
                stack.callback(actors.close)
            return Runner(info, pool, store, computed_by)

        kind = TASKS[settings.study]
        study = Study(kind, settings, runners, progress)
        change = settings.set_change.with_directions(study.direction)
        change.require_in(study.shape)
        data = kind.fingerprint(study)
        used = {
            name: run.id for name, run in directions.runs_used(store, study.info.identity, change).items()
        }
        for name in names:
            kind.stages[name].check(study)
        progress.model_read(study.info, settings)
        record = _record(settings, spec, study.info, digest(data, used) if used else data)
        record |= {"directions": used} if used else {}
        record["id"] = store.place_for(
            record["id"], {name: stage.version for name, stage in kind.stages.items()}, record["parts"]
        )
        recording = RunWriter(store, record)
        for number, name in enumerate(names):
            if recording.has(name):
                continue
            progress.stage(name, number, len(names))
            began = time.monotonic()
            study.notes[:] = [] if number else opening
            try:
                lent = study.lent_samples if name == "samples" else None
                tables = kind.stages[name].compute(study) if lent is None else study.lent_tables(lent)
            except Unavailable as reason:
                tables = {}
                study.notes.append(str(reason))
            recording.add(
                name,
                tables,
                order=list(kind.stages).index(name),
                version=kind.stages[name].version,
                notes=study.notes,
                workers=sorted(computed_by),
                seconds=round(time.monotonic() - began, 1),
            )
    return recording.run(names)


def _record(settings: Settings, spec: ModelSpec, info: ModelInfo, data: str) -> dict[str, Any]:
    raised = {name: stage.version for name, stage in TASKS[settings.study].stages.items() if stage.changes}
    routines = versions.of_precision(info.identity.precision)
    chat = {"chat": CHAT_RULES} if settings.chat else {}
    key = digest(routines, RULES, info.identity, settings.key(), data, *chat.values())
    return {
        "id": f"{settings.study}-{key[:12]}",
        "study": settings.study,
        "name": TASKS[settings.study].run_name(settings),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": asdict(info.identity)
        | {"device": info.device, "asked_precision": spec.precision, "asked_revision": spec.revision},
        "shape": asdict(info.shape),
        "settings": settings.as_json(),
        "parts": list(TASKS[settings.study].parts(settings)),
        "began_with_bos": info.tokens.framed(**settings.framing).has_bos,
        "data_hash": data,
        "methods": {"tasks": routines, "tables": raised or 1, "rules": RULES} | chat,
        "versions": _VERSIONS,
    }
