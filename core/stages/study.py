"""What every study has: settings, samples in two parts, a runner for its shards, and someone watching."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import numpy as np

from lesion.core.errors import LesionError
from lesion.core.methods.means import MOST_PAIRS, MeanPlan, from_sums, with_last
from lesion.core.methods.replacing import Ablation, mode_of, where_of, with_donor
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change, Where
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages.progress import Progress
from lesion.core.stages.settings import Settings
from lesion.core.stages.stage import Sizes
from lesion.core.stats.contrasts import FULL_DRAWS
from lesion.core.stats.intervals import Arrays

if TYPE_CHECKING:
    from lesion.core.runs.runner import Runner


class _HasRole(Protocol):
    @property
    def role(self) -> str: ...


Item = TypeVar("Item")
S = TypeVar("S", bound=Settings)
Sampled = TypeVar("Sampled", bound=_HasRole)
#: How many samples a first look has.
GLIMPSED = 4
_SOME_PAIRS = (
    f"Before the last position, the means come from {MOST_PAIRS} of the pairs, spread evenly over them."
)


class Unavailable(LesionError):
    """A stage has nothing to work on. The run records why, and goes on."""


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    source = iter(items)
    while chunk := list(islice(source, size)):
        yield chunk


def stacked(parts: Sequence[Arrays], *names: str) -> Arrays:
    """Shards' per-sample rows, one after another."""
    return {name: np.concatenate([part[name] for part in parts]) for name in names or parts[0]}


class Study(Generic[S, Sampled]):
    """The work that a study's stages share. Each piece is computed when a stage first asks for it."""

    #: What to tell the user when no sample is held out.
    none_held_out: str

    def __init__(self, settings: S, runners: Callable[[str | None], "Runner"], progress: Progress) -> None:
        """`runners` gives the runner of a helper model by name, or of the studied one for `None`."""
        self.settings, self.runners, self.progress = settings, runners, progress
        self.runner = runners(None)
        self.info = self.runner.info
        self.shape = self.info.shape
        self.tokens = self.info.tokens.framed(settings.chat, settings.system, settings.bos)
        #: Sentences for the user about the stage in progress.
        self.notes: list[str] = []
        #: At which positions units are ablated.
        self.where = where_of(settings.as_json())
        self._full_test = settings.full_test or self.where == "last"
        self._plans: dict[Where, MeanPlan] = {}
        self._means: dict[Where, Arrays] = {}

    def for_named_units(self, ablation: Ablation | None = None) -> Self:
        """This study as it tests units that were not found at the last position: everywhere, and in full."""
        other = copy.copy(self)
        other.settings = self.settings.model_copy(update={"ablation": ablation or self.settings.ablation})
        other.where, other._full_test = where_of(self.settings.as_json(), named=True), True
        return other

    @staticmethod
    def sizes(settings: Any, heads: float) -> Sizes:
        """About how much the study has to work on, without a model."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """A digest of the data that the settings only name."""
        raise NotImplementedError

    @cached_property
    def samples(self) -> list[Sampled]:
        raise NotImplementedError

    def first_look(self) -> Tables:
        """The main stage's tables on the first few samples, to show while the rest are screened.

        Nothing is chosen by them, since they may yet be held out.
        """
        return {}

    @property
    def identify(self) -> list[Sampled]:
        """The samples that choose units."""
        return [sample for sample in self.samples if sample.role == "identify"]

    @property
    def evaluate(self) -> list[Sampled]:
        """The samples that are held out to test those units."""
        if held_out := [sample for sample in self.samples if sample.role == "evaluate"]:
            return held_out
        raise Unavailable(self.none_held_out)

    @property
    def mode(self) -> Ablation:
        return mode_of(self.settings.study, self.settings.ablation)

    @property
    def test_draws(self) -> int:
        """Enough for a p of 0.05, unless a study ablates its own units at every position, which costs the most."""
        return max(self.settings.draws, FULL_DRAWS) if self._full_test else self.settings.draws

    @property
    def donors(self) -> list[Ids]:
        """The prompts that an ablated unit's resampled value comes from."""
        raise NotImplementedError

    def plan_means(self, where: Where) -> MeanPlan:
        return MeanPlan(self.donors, where)

    def mean_plan(self, where: Where) -> MeanPlan:
        if where not in self._plans:
            self._plans[where] = self.plan_means(where)
        return self._plans[where]

    def means_at(self, where: Where) -> Arrays:
        """Every unit's means, as layers × rows × columns."""
        plan = self.mean_plan(where)
        if plan.capped and _SOME_PAIRS not in self.notes:
            self.notes.append(_SOME_PAIRS)
        if where not in self._means:
            rows, label, routine = plan.averaged(), "Averaging units", "ablation.activation_sums"
            size = max(64 if where == "last" else 256, len(rows) // 64)
            arguments: dict[str, Any] = {"rows": rows, "where": where, "width": plan.size}
            means = from_sums(self.summed(label, routine, size, **arguments))
            self._means[where] = with_last(means, self.means_at("last")) if plan.capped else means
        return self._means[where]

    def knock_out(self, units: Collection[Unit]) -> Change:
        """Ablate these units, as and where the settings say."""
        return Change(frozenset(units), self.mode, self.where)

    def keep_only(self, units: Collection[Unit]) -> Change:
        """Ablate every other unit of these units' kinds."""
        return self.knock_out(self.shape.others(units))

    def under(
        self,
        label: str,
        queries: Sequence[Query],
        changes: Sequence[Change],
        size: int = 32,
        show: Callable[[list[Arrays]], Tables] | None = None,
    ) -> Arrays:
        """Scores as queries × changes. To be resampled, queries with no donor take `donors` in turn."""
        arguments: dict[str, Any] = {"queries": queries, "changes": changes}
        if kinds := {unit.kind for made in changes if made.action == "mean" for unit in made.units}:
            arguments["means"] = {kind: self.means_at(self.where)[kind] for kind in sorted(kinds)}
            arguments["queries"] = list(map(self.mean_plan(self.where).placed, queries))
        if any(made.action == "resample" for made in changes):
            arguments["queries"] = [
                query if query.donor else with_donor(query, donor, self.where)
                for query, donor in zip(queries, cycle(self.donors))
            ]
        return stacked(self.gather(label, "ablation.ablate", size, show, **arguments))

    def each(self, label: str, routine: str, size: int, **arguments: Any) -> Iterator[Arrays]:
        """Run a routine, such as "ablation.answer", on shards of `size` samples.

        The first of `arguments` is the one to cut up.
        """
        name, items = next(iter(arguments.items()))
        self.progress.advance(label, 0, len(items))
        shards = (arguments | {name: chunk} for chunk in chunks(items, size))
        for number, arrays in enumerate(self.runner.map(routine, shards), start=1):
            self.progress.advance(label, min(number * size, len(items)), len(items))
            yield arrays

    def gather(
        self,
        label: str,
        routine: str,
        size: int,
        show: Callable[[list[Arrays]], Tables] | None = None,
        **arguments: Any,
    ) -> list[Arrays]:
        """All of `each`, with `show` making tables of what has come so far."""
        parts = []
        for arrays in self.each(label, routine, size, **arguments):
            parts.append(arrays)
            if show:
                self.progress.partial(lambda: show(parts))
        return parts

    def summed(self, label: str, routine: str, size: int, **arguments: Any) -> Arrays:
        """All of `each`, added up, for a routine that returns sums over its samples."""
        totals: Arrays = {}
        for part in self.each(label, routine, size, **arguments):
            totals = {name: totals.get(name, 0) + values.astype(float) for name, values in part.items()}
        return totals
