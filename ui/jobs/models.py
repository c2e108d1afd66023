"""The one model that the app holds. Importing this does not import torch."""

import importlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lesion.core.model import sizes
from lesion.core.model.names import was_replaced
from lesion.core.model.spec import ModelSpec
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.stages.settings import Settings

if TYPE_CHECKING:
    from lesion.core.engine.model import Model
    from lesion.core.inspect.circuit import LiveCircuit
    from lesion.core.inspect.live_runner import LiveRunner
    from lesion.core.model.info import ModelInfo
    from lesion.core.stages.edges.stored import Stored


#: What every use of a model needs. The second is most of what transformers imports when it loads one.
_SLOW_IMPORTS = (
    "lesion.core.loading.loading",
    "transformers.modeling_utils",
    "lesion.core.inspect.live_runner",
)


class Models:
    _importing = threading.Lock()  # transformers' lazy imports fail when two threads meet in them

    def __init__(self, store: Callable[[], Store]) -> None:
        self._store = store
        #: The model that is being loaded while the user reads.
        self.coming: ModelSpec | None = None
        self._loading, self._keeping = threading.RLock(), threading.Lock()
        self._model: Model | None = None
        self._asked: set[ModelSpec] = set()  # the specs that are known to mean the held model
        self._runner: tuple[object, Any] | None = None

    @classmethod
    def import_torch(cls) -> None:
        with cls._importing:
            for name in _SLOW_IMPORTS:
                importlib.import_module(name)

    @property
    def is_empty(self) -> bool:
        """Whether no model is held, and none is being loaded."""
        if not self._loading.acquire(blocking=False):
            return False
        self._loading.release()
        return self._model is None and self.coming is None

    def held(self, spec: ModelSpec) -> "Model | None":
        """The model, if it is loaded now."""
        model, asked = self._model, self._asked
        return model if model and spec in asked and not was_replaced(model.info.identity) else None

    def load(self, info: "ModelInfo") -> "Model":
        """The old model is let go before the new one is read."""
        from lesion.core.runs.checks import load_checked

        with self._loading:
            if self._model is None or (self._model.info.spec, self._model.info.identity) != (
                info.spec,
                info.identity,
            ):
                self._model, self._asked, self._runner = None, set(), None
                self._model = load_checked(info, self._store())
                self._model.keep_turns_brief()
                name, revision, precision = (
                    info.identity.name,
                    info.identity.revision,
                    info.identity.precision,
                )
                precisions = (precision, "auto") if precision == "float32" else (precision,)
                # A name alone may mean another revision than the one that was asked for.
                revisions = (
                    (revision, None) if sizes.on_disk(name) == sizes.on_disk(name, revision) else (revision,)
                )
                self._asked = {
                    ModelSpec(name, p, d, r)
                    for p in precisions
                    for d in (info.device, "auto")
                    for r in revisions
                }
            return self._model

    def get(self, spec: ModelSpec) -> "Model":
        if model := self.held(spec):
            return model
        self.import_torch()
        from lesion.core.loading import loading

        with self._loading:
            model = self.held(spec) or self.load(loading.describe(spec))
            self._asked.add(spec)
            return model

    def circuit_runner(self, run: Run, circuit: "Stored", spec: ModelSpec) -> "LiveCircuit":
        model = self.get(spec)
        from lesion.core.inspect.circuit import LiveCircuit

        return self._kept((run.id, circuit.names), model, lambda: LiveCircuit(model, run, circuit))

    def _kept(self, key: object, model: "Model", make: Callable[[], Any]) -> Any:
        """Return the runner for this key, making it if need be.

        Only one is kept, since each holds its samples' passes.
        """
        with self._keeping:
            if self._runner is None or self._runner[0] != key or self._runner[1].model is not model:
                self._runner = key, make()
            return self._runner[1]

    def runner(self, run: Run, settings: Settings, spec: ModelSpec) -> "LiveRunner":
        """Return the runner of a run's samples on the model that `spec` names, which may be in another precision."""
        model, averaged, store = self.get(spec), settings.averaged_inputs, self._store()
        from lesion.core.inspect.live_runner import LiveRunner

        key = run.id, "means" in run, averaged, store.root
        return self._kept(key, model, lambda: LiveRunner(model, run, averaged, store))
