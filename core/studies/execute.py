"""Running a study's stages into the store. The app, the command line and Python all come through here."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.model import loading
from lesion.core.model.card import Card
from lesion.core.model.lock import interruptible
from lesion.core.model.model import Model
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import parse_units
from lesion.core.runs import cluster, versions
from lesion.core.runs.run import Run, has_stage, write_stage
from lesion.core.runs.runner import LocalPool, Pool, Runner
from lesion.core.runs.store import Store
from lesion.core.seeds import digest
from lesion.core.studies.registry import STUDIES
from lesion.core.studies.settings import Settings
from lesion.core.studies.study import Unavailable
from lesion.core.studies.watcher import Watcher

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


def run_study(
    settings: Settings,
    model: ModelSpec | Model,
    stages: Sequence[str] | None = None,
    *,
    store: Store | None = None,
    watcher: Watcher | None = None,
    workers: int | None = None,
    ray: str | None = None,
    load: Callable[[Card], Model] = loading.load,
) -> Run:
    """Run whatever the store lacks of these stages, and return them."""
    names, store, watcher = settings.chosen_stages(stages), store or Store(), watcher or Watcher()
    if workers is not None and workers < 1:
        raise LesionError(f"{workers} workers cannot do anything. Ask for at least 1.")
    held = model if isinstance(model, Model) else None
    spec = model.card.spec if isinstance(model, Model) else model
    computed_by: set[int] = set()

    with ExitStack() as stack:
        stack.enter_context(interruptible(watcher.checkpoint))
        connection = cache(lambda: stack.enter_context(cluster.connected(ray)))

        @cache
        def runners(helper: str | None) -> Runner:
            wanted = ModelSpec(helper, spec.precision, spec.device) if helper else spec
            watcher.progress(f"Reading {wanted.name}", 0, 0)
            card = held.card if held and not helper else loading.describe(wanted, here=ray is None)
            if helper and card.identity == runners(None).card.identity:
                return runners(None)

            def loaded() -> Model:
                if held and not helper:
                    return held
                watcher.progress(loading.announcement(card), 0, 0)
                return loading.load(card) if helper else load(card)

            pool: Pool = LocalPool(loaded)
            if workers or ray:
                pool = actors = cluster.RayPool(connection(), card, workers, ray is None, watcher.checkpoint)
                stack.callback(actors.close)
            return Runner(card, pool, store, computed_by)

        kind = STUDIES[settings.study]
        study = kind.study(settings, runners, watcher)
        study.shape.require(parse_units(settings.units))
        record = _record(settings, spec, study.card, study.fingerprint())
        folder = store.run_folder(record["id"])
        if folder.exists():
            store.begin_run(record)
        for number, name in enumerate(names):
            if has_stage(folder, name):
                continue
            watcher.stage(name, number, len(names))
            began = time.monotonic()
            study.notes.clear()
            try:
                tables = kind.stages[name](study)
            except Unavailable as reason:
                tables = {}
                study.notes.append(str(reason))
            store.begin_run(record)  # only now, so that a run which fails at once leaves nothing behind
            write_stage(
                folder,
                name,
                tables,
                order=settings.all_stages().index(name),
                notes=study.notes,
                workers=sorted(computed_by),
                seconds=round(time.monotonic() - began, 1),
            )
    return Run(folder, names)


def _record(settings: Settings, spec: ModelSpec, card: Card, data: str) -> dict[str, Any]:
    key = digest(versions.TASKS, versions.TABLES, card.identity, settings.as_json(), data)
    return {
        "id": f"{settings.study}-{key[:12]}",
        "study": settings.study,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": asdict(card.identity) | {"device": card.device, "asked_precision": spec.precision},
        "shape": asdict(card.shape),
        "settings": settings.as_json(),
        "data_hash": data,
        "methods": {"tasks": versions.TASKS, "tables": versions.TABLES},
        "versions": {name: version(name) for name in _LIBRARIES},
    }
