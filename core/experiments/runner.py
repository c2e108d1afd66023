"""What runs an experiment: it gives ablated units their means or donors, and scores the queries."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from lesion.core.experiments.samples import Sample
from lesion.core.experiments.unrelated import unrelated_plan
from lesion.core.methods.means import MOST_PAIRS, MeanPlan, from_sums, with_last
from lesion.core.model.answers import Donor, Query, shared_length
from lesion.core.model.changes import Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.positions import Where
from lesion.core.model.tokens import Ids
from lesion.core.runs import directions
from lesion.core.runs.store import Store
from lesion.core.stats.intervals import Arrays

_SOME_PAIRS = (
    f"Before the last position, the means come from {MOST_PAIRS} of the pairs, spread evenly over them."
)


def with_donor(query: Query, prompt: Ids, where: Where, partners: Sequence[tuple[int, int]] = ()) -> Query:
    """The query, to be resampled from another prompt that is followed by the same answer.

    Tokens are paired from the start while the prompts agree, and otherwise from the end, except for those
    that `partners` pairs.
    """
    length, shift = len(query.prompt), len(prompt) - len(query.prompt)
    common = min(shared_length(query.prompt, prompt), length - 1, len(prompt) - 1)
    first = length - 1 if where == "last" else common  # before that a unit would get its own value
    paired = {at: max(at + shift, common) for at in range(first, len(query.ids))} | dict(partners)
    positions = tuple(paired.get(at, -1) for at in range(len(query.ids)))
    return replace(query, donor=Donor(prompt + query.ids[length:], positions))


class ExperimentRunner(ABC):
    """A stage's runner stores its shards, and the live panel's keeps its passes in memory. Nothing else differs."""

    def __init__(
        self, info: ModelInfo, averaged: Sequence[str], store: Store, bos: bool | None = None
    ) -> None:
        """`averaged` names the inputs that a mean is taken over. The last of them also gives resampled values.

        If it names none, means are taken over unrelated sentences, which begin as `bos` says.
        """
        self.info, self.shape, self._averaged, self._bos = info, info.shape, averaged, bos
        #: Gives a stored direction of this model by its name and its digest.
        self.direction = partial(directions.find, store, info.identity)
        #: Sentences for the user on whatever was capped or left out.
        self.notes: list[str] = []
        self._plans: dict[Where, MeanPlan] = {}
        self._means: dict[Where, Arrays] = {}

    @property
    @abstractmethod
    def identify(self) -> list[Sample]:
        """The samples that choose units. Means and donors come from these alone."""

    @abstractmethod
    def activation_sums(self, plan: MeanPlan) -> Arrays:
        """Return what the routine of this name gives for a plan's prompts."""

    @abstractmethod
    def scores(self, queries: Sequence[Query], changes: Sequence[Change], size: int) -> Iterator[Arrays]:
        """Yield the scores of `size` queries at a time, as queries × changes."""

    @abstractmethod
    def samples_at_once(self, change: Change, inputs: int) -> int:
        """Return how many samples of this many inputs to score in one step."""

    @abstractmethod
    def advance(self, label: str, done: int, total: int) -> None:
        """Report how many samples have been scored."""

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    @cached_property
    def donors(self) -> list[Ids]:
        return [sample.ids(self._averaged[-1] if self._averaged else "prompt") for sample in self.identify]

    def mean_plan(self, where: Where) -> MeanPlan:
        if where not in self._plans and not self._averaged:
            self._plans[where] = unrelated_plan(self.info, self._bos)
        elif where not in self._plans:
            samples, both = self.identify, len(self._averaged) > 1
            self._plans[where] = (
                MeanPlan.of_pairs(len(samples), lambda n: samples[n].positioned, where, both)
                if samples[0].is_pair
                else MeanPlan(self.donors, where)
            )
        return self._plans[where]

    def means_at(self, where: Where) -> Arrays:
        """Return every unit's means, as layers × rows × columns for each kind."""
        plan = self.mean_plan(where)
        if plan.capped:
            self.note(_SOME_PAIRS)
        if where not in self._means:
            means = from_sums(self.activation_sums(plan))
            self._means[where] = with_last(means, self.means_at("last")) if plan.capped else means
        return self._means[where]

    def query(self, sample: Sample, name: str, change: Change, place: int = 0) -> Query:
        """Return one input of a sample with what a change needs: its named tokens, and its means or its donor.

        A pair's donor is its counterfactual. Other samples take `donors` in turn, by their `place` in the experiment.
        """
        named = {position: sample.positions[position] for position in change.named_positions}
        query = replace(
            sample.inputs[name], named=tuple((position, at[name]) for position, at in named.items())
        )
        if not change.takes_values:
            return query
        if change.action == "mean" and change.where == "all":
            return self.mean_plan("all").placed(query, sample.positioned if sample.is_pair else None)
        if change.action != "resample" or query.donor:
            return query
        if not sample.is_pair:
            own = self.identify[place % len(self.donors)] is sample
            return with_donor(query, self.donors[(place + own) % len(self.donors)], change.where)
        # A named position takes the values of the same position, wherever that is in the counterfactual.
        partners = [
            pair for at in named.values() for pair in zip(at[name], at["counterfactual"], strict=True)
        ]
        return with_donor(query, sample.inputs["counterfactual"].prompt, change.where, partners)
