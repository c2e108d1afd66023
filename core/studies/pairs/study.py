"""A study of prompts and their counterfactuals, whoever supplies them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lesion.core.errors import listed
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.stats import Arrays, Bootstrap, largest
from lesion.core.model.answers import Pair, Query
from lesion.core.model.units import KINDS, Intervention, Kind, Unit
from lesion.core.studies import columns as c
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.study import Study, Unavailable, stacked

P = TypeVar("P", bound=PatchSettings)

#: With `estimate`, this many samples choose this many units to compute exactly.
CHOOSING_SAMPLES, EXACT_UNITS = 64, 32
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


class PairStudy(Study[P, Sample]):
    none_held_out = "No pair is held out to test on. Turn hold-out on, with at least two different prompts."

    def aligned(self) -> list[Sample]:
        """The first finding samples whose two prompts have equal lengths, for methods that patch every position."""
        aligned = [s for s in self.identify if len(s.pair.prompt) == len(s.pair.counterfactual)]
        if unequal := [s for s in self.identify if len(s.pair.prompt) != len(s.pair.counterfactual)]:
            rows = [
                f"row {s.facts['row']}: {len(s.pair.prompt)} and {len(s.pair.counterfactual)} tokens"
                for s in unequal
            ]
            message = listed(
                "This stage needs equal token counts, so it leaves out these pairs. Reword them to keep them.",
                rows,
                10,
            )
            if not aligned:
                raise Unavailable(message)
            self.notes.append(message)
        return aligned[: self.settings.receiver_samples]

    def bootstrap(self, samples: Sequence[Sample]) -> Bootstrap:
        """Resamples of these samples, by their groups."""
        return Bootstrap([sample.group for sample in samples], self.settings.seed)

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
                    self.watcher.partial(lambda: {"heads": self.effects(samples, kind, so_far())})

        if estimate:
            visit(pairs[:CHOOSING_SAMPLES], CHOOSING_SAMPLES, EXACT_UNITS)
            chosen = [self.shape.unit(kind, flat) for flat in merged["senders"]]
            visit(pairs[CHOOSING_SAMPLES:], CHOOSING_SAMPLES, chosen)
        else:
            visit(pairs, 8 if kind == "head" else 32, None)
        return so_far()

    def effects(self, samples: Sequence[Sample], kind: Kind, patched: Arrays) -> pd.DataFrame:
        bootstrap = self.bootstrap(samples[: len(patched["change"])])
        units = unit_columns(self.shape, kind)
        return effect_table(units, patched["senders"], patched, self.settings.metric, bootstrap)

    @cached_property
    def patched_heads(self) -> Arrays:
        return self.patched("Patching heads", self.identify, "head", self.settings.estimate, show=True)

    @cached_property
    def heads(self) -> pd.DataFrame:
        return self.effects(self.identify, "head", self.patched_heads)

    def support(self, effects: Any) -> np.ndarray:
        """How much each unit helps the answer: its patch lowers the metric or, in reverse, raises it."""
        return np.asarray(effects) * (1 if self.settings.reverse else -1)

    def most_helpful(self, kind: Kind, table: pd.DataFrame, count: int) -> list[Unit]:
        return [self.shape.unit(kind, flat) for flat in largest(self.support(table["effect"]), count)]

    @property
    def key_heads(self) -> list[Unit]:
        """The heads that help the answer most, which later stages knock out."""
        return self.most_helpful("head", self.heads, self.settings.top)

    @cached_property
    def means(self) -> Arrays:
        """Every unit's mean value over the counterfactuals of the finding half."""
        rows = [sample.pair.counterfactual for sample in self.identify]
        size = max(32, len(rows) // 64)
        totals = self.summed(
            "Averaging counterfactuals",
            "ablation.activation_sums",
            size,
            rows=rows,
            where=self.settings.where,
        )
        return {kind: (totals[kind] / totals["count"]).astype(np.float32) for kind in KINDS}

    def knock_out(self, units: Collection[Unit]) -> Intervention:
        """Give these units their means, where the settings say."""
        return Intervention(frozenset(units), "mean", self.settings.where)

    def under(self, label: str, queries: Sequence[Query], conditions: Conditions, size: int = 32) -> Arrays:
        """Scores as queries × conditions."""
        kinds = sorted(
            {unit.kind for intervention in conditions.interventions for unit in intervention.units}
        )
        means = {kind: self.means[kind] for kind in kinds}
        return stacked(
            self.gather(
                label,
                "ablation.ablate",
                size,
                queries=queries,
                interventions=conditions.interventions,
                means=means,
            )
        )
