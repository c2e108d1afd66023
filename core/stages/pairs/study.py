"""A study of prompts and their counterfactuals, whoever supplies them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lesion.core.data.chats import Chat
from lesion.core.data.positions import Slot, named_positions
from lesion.core.methods.effects import Scaling, effect_table, gap_is_clear, support, unit_columns
from lesion.core.methods.means import MeanPlan
from lesion.core.methods.metrics import metric_of
from lesion.core.methods.replacing import with_donor
from lesion.core.model.answers import Pair, Query
from lesion.core.model.changes import Where
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Kind, Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.packed import pairs_table
from lesion.core.stages.sentences import counted
from lesion.core.stages.set_tests import SetTests, tests_tables
from lesion.core.stages.settings import PatchSettings
from lesion.core.stages.study import Study, stacked
from lesion.core.stats.intervals import Arrays, Bootstrap, largest

P = TypeVar("P", bound=PatchSettings)

#: With `estimate`, this many samples choose this many units to compute exactly.
CHOOSING_SAMPLES, EXACT_UNITS = 64, 32
TRACED = "the pairs to trace (--receiver-samples)"
#: The columns that `samples_table` always has.
PAIR = (
    {
        "prompt": "The text",
        "counterfactual": "Its contrast",
        "answer": "The right one, or a JSON list of them",
    }
    | {"wrong_answer": "Likewise, or empty"}
    | c.ROLE
    | {"sample": "Its number, from 0"}
    | {
        f"{part}_{form}": f"The {part} as {words}" + (", or the first of a set" if part == "answer" else "")
        for form, words in (("ids", "token ids"), ("tokens", "labels of tokens"))
        for part in ("prompt", "counterfactual", "answer")
    }
)


@dataclass(frozen=True)
class Sample:
    """`group` is what is held out and resampled whole. `facts` are the first columns of its row."""

    number: int
    pair: Pair
    group: str
    role: str = "identify"
    facts: dict[str, Any] = field(default_factory=dict)
    spans: Sequence[Slot] = ()
    chat: Chat | None = None


class PairStudy(Study[P, Sample]):
    none_held_out = (
        "No pair is held out to test on. Turn hold-out on, with at least two prompts that are not each other's "
        "counterfactuals."
    )

    @property
    def donors(self) -> list[Ids]:
        return [sample.pair.counterfactual for sample in self.identify]

    def plan_means(self, where: Where) -> MeanPlan:
        samples = self.identify

        def pair_at(number: int) -> Pair:
            return self.positioned(samples[number]) if where == "all" else samples[number].pair

        return MeanPlan.of_pairs(len(samples), pair_at, where, both=self.settings.mean_over == "both")

    def placed(self, samples: Sequence[Sample]) -> list[Query]:
        """Queries that say which mean each of their tokens takes."""
        if self.where == "last":
            return [sample.pair.query for sample in samples]
        return [
            self.mean_plan("all").placed(sample.pair.query, self.positioned(sample)) for sample in samples
        ]

    def queries(self, samples: Sequence[Sample]) -> list[Query]:
        """Queries for this study's ablation. Under resampling, each has its own counterfactual as its donor."""
        pairs = [sample.pair for sample in samples]
        if self.mode == "resample":
            return [with_donor(pair.query, pair.other.prompt, self.where) for pair in pairs]
        return self.placed(samples) if self.mode == "mean" else [pair.query for pair in pairs]

    def tests(self, samples: Sequence[Sample]) -> SetTests:
        return SetTests(self, self.queries(samples), [sample.group for sample in samples])

    def unseen(self, samples: Sequence[Sample]) -> list[Sample]:
        """Those of some held-out samples that a test may use: none that helped to choose the units."""
        seen = set(self.donors)
        kept = [sample for sample in samples if sample.pair.prompt not in seen]
        if len(kept) < len(samples):
            self.notes.append(
                f"The test leaves out {len(samples) - len(kept):,} of {counted(len(samples), 'held-out prompt')}, "
                "since each is a counterfactual in the half that chose the units."
            )
        return kept

    def held_out_test(self, name: str, units: Collection[Unit], labels: Any = None, **how: Any) -> Tables:
        """The tests tables of units that the finding half chose. `how` is as for `SetTests.add`."""
        if not units or not (samples := self.unseen(self.evaluate)):
            return {}
        tests = self.tests(samples)
        tests.add(units, labels, **how)
        return tests_tables(name, tests)

    def unscreened(self) -> list[Sample]:
        """Held-out samples that were not chosen for being answered."""
        raise NotImplementedError

    def first(self, most: int, setting: str) -> list[Sample]:
        """The first finding samples, for a stage that is too slow for all."""
        if len(self.identify) > most:
            self.notes.append(
                f"This uses the first {most:,} of {len(self.identify):,} pairs. For more, raise {setting}."
            )
        return self.identify[:most]

    def positioned(self, sample: Sample) -> Pair:
        """A sample's pair with its named positions."""
        texts = sample.facts["prompt"], sample.facts["counterfactual"]
        return replace(
            sample.pair, positions=named_positions(self.tokens, sample.pair, texts, sample.spans, sample.chat)
        )

    def bootstrap(self, samples: Sequence[Sample]) -> Bootstrap:
        """Resamples of these samples, by their groups."""
        return Bootstrap([sample.group for sample in samples], self.settings.seed)

    def targets_table(self) -> pd.DataFrame:
        return pairs_table([replace(sample, pair=self.positioned(sample)) for sample in self.samples])

    def samples_table(self) -> pd.DataFrame:
        def row(sample: Sample) -> dict[str, Any]:
            pair, labels = sample.pair, self.tokens.labels
            parts = {"prompt": pair.prompt, "counterfactual": pair.counterfactual, "answer": pair.answer}
            columns = {f"{name}_ids": list(ids) for name, ids in parts.items()}
            columns |= {f"{name}_tokens": labels(ids) for name, ids in parts.items()}  # type: ignore[misc]
            return sample.facts | {"role": sample.role, "sample": sample.number} | columns

        return pd.DataFrame([row(sample) for sample in self.samples])

    def patched(
        self, label: str, samples: Sequence[Sample], kind: Kind, estimate: bool, show: bool = False
    ) -> Arrays:
        """Path patching to the logits from every unit of a kind."""
        pairs = [sample.pair for sample in samples]
        common = {"kind": kind, "metric": self.settings.metric, "reverse": self.settings.reverse}
        merged: Arrays = {}
        rows: list[Arrays] = []

        def so_far() -> Arrays:
            return merged | stacked(rows, "reference", "other", "change")

        def visit(pairs: Sequence[Pair], size: int, exact: int | list[Unit] | None) -> None:
            for part in self.each(
                label, "patching.patch_to_logits", size, pairs=pairs, exact=exact, **common
            ):
                for name in {"estimate", "magnitude"} & set(part):
                    merged[name] = merged.get(name, 0) + part.pop(name).astype(float)
                merged["senders"] = part["senders"]
                rows.append(part)
                if show:
                    self.progress.partial(lambda: {"heads": self.effects(samples, kind, so_far())})

        if estimate:
            visit(pairs[:CHOOSING_SAMPLES], CHOOSING_SAMPLES, EXACT_UNITS)
            chosen = [self.shape.unit(kind, flat) for flat in merged["senders"]]
            # Each shard holds an estimate of every unit, so their number is bounded.
            visit(
                pairs[CHOOSING_SAMPLES:],
                CHOOSING_SAMPLES * math.ceil(len(pairs) / CHOOSING_SAMPLES / 16),
                chosen,
            )
        else:
            visit(pairs, 8 if kind == "head" else 32, None)
        return so_far()

    def both_sides(self, pairs: Sequence[Pair]) -> Arrays:
        """The two metrics that take a difference, each as pairs × (the prompt, the counterfactual)."""
        metrics = ("logit-diff", "prob-diff")
        return stacked(
            self.gather("Comparing the two sides", "patching.both_sides", 64, pairs=pairs, metrics=metrics)
        )

    def _plain_runs(self, samples: Sequence[Sample]) -> Arrays:
        """The metric on each pair's two plain runs. Any but a difference has it only from patching."""
        if metric_of(self.settings.metric).scale != "gap":
            return self.patched("Comparing the two sides", samples, "mlp", estimate=False)
        values = self.both_sides([sample.pair for sample in samples])[self.settings.metric]
        return {"reference": values[:, 0], "other": values[:, 1]}

    def scaling_of(self, samples: Sequence[Sample]) -> Scaling:
        """How effects on these samples are given. A share of the gap needs a gap that is clear."""
        scale = self.settings.effect_scale or metric_of(self.settings.metric).scale
        if scale != "gap":
            return Scaling(scale)
        sides = self._plain_runs(samples)
        if not gap_is_clear(sides, self.bootstrap(samples).group_of):
            return Scaling("raw")
        return Scaling("gap", abs(float(np.mean(sides["reference"] - sides["other"]))))

    @cached_property
    def scaling(self) -> Scaling:
        """One for the whole run, so that all of its tables can be read side by side."""
        return self.scaling_of(self.identify)

    def effect_table(
        self,
        units: pd.DataFrame,
        exact: Sequence[int] | np.ndarray,
        patched: Arrays,
        samples: Sequence[Sample],
    ) -> pd.DataFrame:
        return effect_table(
            units, exact, patched, self.settings.metric, self.bootstrap(samples), self.scaling
        )

    def effects(self, samples: Sequence[Sample], kind: Kind, patched: Arrays) -> pd.DataFrame:
        units, done = unit_columns(self.shape, kind), samples[: len(patched["change"])]
        return self.effect_table(units, patched["senders"], patched, done)

    @cached_property
    def patched_heads(self) -> Arrays:
        return self.patched("Patching heads", self.identify, "head", self.settings.estimate, show=True)

    @cached_property
    def heads(self) -> pd.DataFrame:
        return self.effects(self.identify, "head", self.patched_heads)

    def support(self, effects: Any) -> np.ndarray:
        """How much each unit helps the answer, with 0 for one that has no effect measured."""
        return support(np.nan_to_num(np.asarray(effects, float)), self.settings.reverse)

    def most_helpful(self, kind: Kind, table: pd.DataFrame, count: int) -> list[Unit]:
        return [self.shape.unit(kind, flat) for flat in largest(self.support(table["effect"]), count)]

    @property
    def key_heads(self) -> list[Unit]:
        """The heads that help the answer most, which later stages knock out."""
        return self.most_helpful("head", self.heads, self.settings.top)
