"""One task on one model, while its stages run. It is the runner that stores what it computes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, wraps
from inspect import signature
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from lesion.core.errors import LesionError, Unavailable, keyword
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.experiment import Experiment, measure
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.runner import ExperimentRunner
from lesion.core.experiments.samples import Sample, read_targets, require_positions, with_role
from lesion.core.methods import routines
from lesion.core.methods.means import MeanPlan
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.names import same_model
from lesion.core.runs.run import Run, Tables, stage_tables
from lesion.core.runs.shards import chunks, stacked, summed
from lesion.core.runs.upgrade import targets_of
from lesion.core.stages.progress import Progress
from lesion.core.stages.settings import Settings
from lesion.core.stats.intervals import Arrays, Bootstrap

if TYPE_CHECKING:
    from lesion.core.engine.model import Model
    from lesion.core.runs.runner import Runner
    from lesion.core.stages.task import Task

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
S = TypeVar("S", bound=Settings, covariant=True)
#: How many samples a first look has.
GLIMPSED = 4
#: How many queries of an experiment make a shard.
_QUERIES = 24


class Study(ExperimentRunner, Generic[S]):
    def __init__(
        self, task: "Task", settings: S, runners: Callable[[str | None], "Runner"], progress: Progress
    ) -> None:
        """`runners` gives the runner of a helper model by name, or of the studied one for `None`."""
        self.task, self.settings, self.runners, self.progress = task, settings, runners, progress
        self.runner = runners(None)
        super().__init__(self.runner.info, settings.averaged_inputs, self.runner.store, settings.bos)
        self.tokens = self.info.tokens.framed(**settings.framing)
        #: The results of the functions that are marked `once`.
        self.computed: dict[object, Any] = {}

    @cached_property
    def lent_samples(self) -> Run | None:
        """The stored run whose samples are used in the place of new ones, if the settings name one."""
        if not self.settings.samples_of:
            return None
        run = self.runner.store.find(self.settings.samples_of)
        if run.study != self.settings.study or not same_model(
            run.record["model"]["name"], self.info.identity.name
        ):
            raise LesionError(
                f"The run {run.id} is of another task or model, so its samples cannot be used. Give a run of this task "
                f"on this model, or leave out {keyword('samples_of')}."
            )
        return run

    def lent_tables(self, run: Run) -> Tables:
        """Return the tables of another run's `samples` stage, and say whose they are."""
        precision = run.record["model"]["precision"]
        self.note(
            f"The samples are those of the run {run.id}. They were chosen and screened there, in {precision}."
        )
        return {name: run[name] for name in stage_tables(run)["samples"]} | {"targets": targets_of(run)}

    @cached_property
    def samples(self) -> list[Sample]:
        lent = self.lent_samples
        samples = self.task.build(self) if lent is None else read_targets(targets_of(lent))
        require_positions(samples, self.settings.change())
        return samples

    @property
    def identify(self) -> list[Sample]:
        return with_role(self.samples, "identify")

    @property
    def evaluate(self) -> list[Sample]:
        """The samples that are held out to test the chosen units."""
        if held_out := with_role(self.samples, "evaluate"):
            return held_out
        raise Unavailable(self.task.none_held_out)

    def bootstrap(self, samples: Sequence[Sample]) -> Bootstrap:
        """Return the resamples of these samples, by their groups."""
        return Bootstrap([sample.group for sample in samples], self.settings.seed)

    def measure(self, label: str, samples: Sequence[Sample], conditions: Sequence[Condition]) -> Measurements:
        """Run an experiment on the samples' first input."""
        name = next(iter(samples[0].inputs))
        return measure(Experiment(samples, conditions, self.settings.seed, [name]), self, label)[name]

    def answers(self, label: str, queries: Sequence[Query], size: int = 32) -> Arrays:
        """Return the intact model's scores, with a row for each query."""
        return stacked(self.map_shards(label, size, routines.ablation.answer, queries))

    def map_shards(
        self,
        label: str,
        size: int,
        routine: Callable[Concatenate["Model", Sequence[Item], Arguments], Arrays],
        items: Sequence[Item],
        *others: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Iterator[Arrays]:
        """Run a routine on shards of `size` items, or read their results from the store. Report it under `label`."""
        _, (name, _), *rest = signature(routine).bind(None, items, *others, **named).arguments.items()
        self.advance(label, 0, len(items))
        shards = ({name: chunk, **dict(rest)} for chunk in chunks(items, size))
        for number, arrays in enumerate(self.runner.map(routine, shards), start=1):
            self.advance(label, min(number * size, len(items)), len(items))
            yield arrays

    def showing(self, parts: Iterable[Item], show: Callable[[list[Item]], Tables] | None) -> list[Item]:
        """Collect results as they come, and offer the tables that `show` makes of those so far."""
        done = []
        for part in parts:
            done.append(part)
            if show:
                self.progress.partial(lambda: show(done))
        return done

    def advance(self, label: str, done: int, total: int) -> None:
        self.progress.advance(label, done, total)

    def activation_sums(self, plan: MeanPlan) -> Arrays:
        rows, routine = plan.averaged(), routines.ablation.activation_sums
        size = max(64 if plan.where == "last" else 256, len(rows) // 64)
        return summed(self.map_shards("Averaging units", size, routine, rows, plan.where, plan.size))

    def samples_at_once(self, change: Change, inputs: int) -> int:
        return _QUERIES // inputs

    def means_taken(self, changes: Sequence[Change]) -> Arrays:
        """Return the means of those kinds of unit that these changes give their means."""
        wanted = {(u.kind, c.where) for c in changes if c.action == "mean" for u in c.units}
        return {kind: self.means_at(where)[kind] for kind, where in wanted}

    def scores(self, queries: Sequence[Query], changes: Sequence[Change], size: int) -> Iterator[Arrays]:
        means = self.means_taken(changes)
        shards = ({"queries": some, "changes": changes, "means": means} for some in chunks(queries, size))
        return self.runner.map(routines.ablation.ablate, shards)


def once(compute: Callable[[Study[S]], Result]) -> Callable[[Study[S]], Result]:
    """Mark work that several stages share. It is done when a stage first asks for it, and kept for the others."""

    @wraps(compute)
    def kept(study: Study[S]) -> Result:
        if kept not in study.computed:
            study.computed[kept] = compute(study)
        result: Result = study.computed[kept]
        return result

    return kept
