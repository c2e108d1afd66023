"""Which run a page shows for a request, and its tables. Nothing is drawn here."""

from collections.abc import Sequence
from typing import Self

from lesion.core.requests.matching import matches
from lesion.core.requests.request import Request
from lesion.core.runs.run import Run
from lesion.core.runs.store import is_example
from lesion.core.tasks.registry import TASKS
from lesion.ui.navigation import START, Page
from lesion.ui.state import choices, resources
from lesion.ui.state.session import Event
from lesion.ui.state.view import View


class ShownResults:
    """What a page shows for a request: the user's own run if it has any of `stages`, and else the example."""

    def __init__(
        self,
        request: Request,
        stages: Sequence[str],
        pinned: str = "",
        examples: bool = True,
        page: Page = START,
    ) -> None:
        self.page = page
        self.on_start: Event = lambda view: view
        self.request, self.study = request, request.settings.study
        known = TASKS[self.study].stages
        self.stages = [name for name in stages if name in known and known[name].exists_with(request.settings)]
        if "graph" in self.stages:  # an imported circuit takes the place of a search
            self.stages = ["graph"]
        #: The stage whose answer opens the page. A page of which the task has no stage shows its samples.
        self.main = next(iter(self.stages), "samples")
        self.job = resources.job_of(request)
        self.running = self.job is not None and self.job.active
        version, partial_tables = (self.job.version, self.job.tables) if self.job else (0, {})

        same = [
            run
            for run in resources.runs()
            if run.id == pinned or matches(run, request.settings, request.spec, resources.store())
        ]
        same = [run for run in same if run.id == pinned] or same
        #: The run that this request adds to.
        self.own = next((run for run in same if not is_example(run)), None)
        self.run = max(same, key=lambda run: (self._held(run), not is_example(run)), default=None)
        if any(name in known[stage].tables for stage in self.stages for name in partial_tables):
            self.run = self.own
        else:
            partial_tables = {}
            offered = resources.examples(request) if examples and not pinned else []
            example = max(offered, key=self._held, default=None)
            if example is not None and not self._held(self.run) and (self.run is None or self._held(example)):
                self.run = example
        #: Whether the run that is shown is one that the request would make.
        self.asked_for = self.run is None or self.run in same

        self.settings = request.settings if self.run is None else resources.settings_of(self.run)
        self.record = {"stages": [], "notes": {}} if self.run is None else self.run.record
        self.partial = bool(partial_tables)
        self.tables = resources.CachedTables(self.run, partial_tables)
        stored = () if self.run is None else resources.version(self.run)
        self.key = stored, (self.job.number, version) if self.job and self.partial else None

    @classmethod
    def of(cls, view: View, *stages: str) -> Self | None:
        request = choices.request_of(view)
        return None if request is None else cls(request, stages, view.run)

    def _held(self, run: Run | None) -> int:
        """How many of the page's stages a run has."""
        return 0 if run is None else len({self.main, *self.stages} & set(run.record["stages"]))

    def has(self, stage: str) -> bool:
        return stage in self.record["stages"]

    @property
    def unfinished(self) -> list[str]:
        """The stages that were asked for, and that a cancelled or failed job left undone."""
        done = [] if self.own is None else self.own.record["stages"]
        stopped = self.job and not self.running and (self.job.error or self.job.cancelled.is_set())
        return [stage for stage in self.job.stages if stage not in done] if self.job and stopped else []
