"""Writing a run into the store, stage by stage, while other processes may read, write or delete it."""

from collections.abc import Sequence
from typing import Any

from lesion.core.errors import LesionError, NewerFormat
from lesion.core.runs.files import FORMAT, atomic, json_bytes, remove, write_json
from lesion.core.runs.integrity import damaged_in_stage
from lesion.core.runs.run import Run, Tables, read_record, write_stage
from lesion.core.runs.store import Store


class RunWriter:
    """A run appears with its first stage, so one that fails before that leaves nothing behind."""

    def __init__(self, store: Store, record: dict[str, Any]) -> None:
        self._store, self._record = store, {"format": FORMAT, **record}
        self.folder = store.run_folder(record["id"])
        self._finished: list[str] = []
        if self.folder.exists():
            self._mend_record()

    def _mend_record(self) -> None:
        try:
            # An imported run names a local model by its folder alone, and this record has its whole path.
            is_usable = not read_record(self.folder)["model"].get("name", "").startswith("./")
        except NewerFormat:
            raise
        except LesionError:
            is_usable = False
        if not is_usable:
            write_json(self.folder / "run.json", self._record)

    def _require_kept(self) -> None:
        if not all((self.folder / stage).exists() for stage in self._finished):
            raise LesionError(
                f"The run {self.folder.name} was deleted while it ran: run it again to rebuild it from its shards."
            )

    def has(self, stage: str) -> bool:
        """Whether a stage is finished and whole. A damaged one is removed, to be made again from its shards."""
        self._require_kept()
        if not (self.folder / stage).exists():
            return False
        if damaged_in_stage(self.folder / stage):
            remove(self.folder / stage)
            return False
        self._finished.append(stage)
        return True

    def add(self, stage: str, tables: Tables, **facts: Any) -> None:
        """Store a finished stage, with the facts that go into its `stage.json`."""
        self._require_kept()
        self._store.mark()
        if not self.folder.exists():
            with atomic(self.folder) as draft:
                draft.mkdir()
                (draft / "run.json").write_bytes(json_bytes(self._record))
                write_stage(draft, stage, tables, **facts)
        try:
            if not (self.folder / stage).exists():
                write_stage(self.folder, stage, tables, **facts)
        except LesionError:
            self._require_kept()  # the likelier cause, if it holds
            raise
        self._finished.append(stage)

    def run(self, stages: Sequence[str]) -> Run:
        self._require_kept()
        return Run(self.folder, stages)
