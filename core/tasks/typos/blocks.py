"""Δ of every unit, from running sums over a bounded number of blocks of samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.data.papers.typos import INPUTS, TypoInputs
from lesion.core.methods import routines
from lesion.core.methods.effects import unit_columns
from lesion.core.model.units import Kind, Shape, Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.study import Study
from lesion.core.stats import intervals
from lesion.core.tasks.typos.settings import TypoSettings

#: However many samples there are, memory holds this many sums. They also give the jackknife its blocks.
BLOCKS = 16
BANDS = ("early", "middle", "late")

DELTA = (
    {name: f"The unit's mean score on {name} inputs" for name in ("clean", "typo", "split")}
    | c.bounded("delta", "Δ = `typo` − max(`clean`, `split`)", "")
    | c.N
    | {"top": "Whether it is a typo unit"}
)
MOMENT = (
    {"kind": "`neuron` or `head`", "statistic": "`mean` or `sd`"}
    | c.bounded("value", "Of Δ, over all units", "")
    | c.N
)
BAND = (
    {"band": "`early` (the first fifth of the layers), `middle`, or `late` (the last fifth)"}
    | {"count": "Typo neurons there"}
    | c.bounded("share", "Their share of all typo neurons", "")
    | c.N
)
LAYER_SHARE = c.LAYER | {"depth": "The layer's middle, as a share of the depth"} | BAND


def scored_kinds(shape: Shape) -> tuple[Kind, ...]:
    """Return the kinds of unit that have a Δ. A mixture of experts has no neurons."""
    return ("neuron", "head") if shape.neurons else ("head",)


def delta(scores: np.ndarray) -> np.ndarray:
    """Equations 2 and 4, from mean scores on the clean, typo and split inputs (the first axis)."""
    clean, typo, split = scores
    return np.asarray(typo - np.maximum(clean, split))


def split_shares(units: pd.DataFrame) -> pd.Series:
    """For each unit, the share of its change from clean to typo inputs that a split with no typo makes too.

    Δ does not show this. For a unit that falls, it is measured from the farther of the two baselines.
    """
    change = units["typo"] - units["clean"]
    return (units["split"] - units["clean"]) / change.where(change != 0)


def split_words(units: pd.DataFrame) -> pd.Series:
    """Each unit's `split_shares` as a sentence."""

    def said(share: float) -> str:
        if math.isnan(share):
            return "A typo leaves it unchanged from clean inputs."
        if 0 <= share <= 1:
            return f"{share:.0%} of its change from clean inputs also happens with a split and no typo."
        return f"A split with no typo changes it {'the other way' if share < 0 else 'even further'}."

    return split_shares(units).map(said)


def depths(shape: Shape) -> np.ndarray:
    """Each layer's middle, as a share of the model's depth."""
    return (np.arange(shape.layers) + 0.5) / shape.layers


class DeltaBlocks:
    def __init__(self, parts: Sequence[intervals.Arrays], shape: Shape, settings: TypoSettings) -> None:
        self._parts, self.shape, self._settings = parts, shape, settings
        self.count, self.n = len(parts), sum(int(part["n"]) for part in parts)

    def _sums(self, kind: Kind, mask: np.ndarray | None, rows: int) -> tuple[np.ndarray, int]:
        parts = [part for number, part in enumerate(self._parts) if mask is None or mask[number]]
        total = np.zeros((rows, self.shape.count(kind)))
        for part in parts:
            total += part[kind][:rows]
        return total, sum(int(part["n"]) for part in parts)

    def delta(self, kind: Kind, mask: np.ndarray | None = None) -> np.ndarray:
        sums, n = self._sums(kind, mask, 3)
        return delta(sums / n)

    def top(self, kind: Kind, mask: np.ndarray | None = None) -> np.ndarray:
        """Typo neurons, by Δ, or typo heads, by |Δ|, as flat indices."""
        values = self.delta(kind, mask)
        share = self._settings.neuron_share if kind == "neuron" else self._settings.head_share
        return intervals.largest(
            values if kind == "neuron" else np.abs(values), intervals.top_count(share, values.size)
        )

    def top_units(self, kind: Kind) -> list[Unit]:
        return [self.shape.unit(kind, flat) for flat in self.top(kind)]

    def estimate(self, statistic: Callable[[np.ndarray], Any]) -> intervals.Arrays:
        return intervals.jackknife(self.count, statistic)

    def units(self, kind: Kind) -> pd.DataFrame:
        sums, n = self._sums(kind, None, 5)
        means = sums[:3] / n
        values = delta(means)
        low, high = intervals.from_sums(values, np.where(means[0] >= means[2], sums[3], sums[4]), n)
        columns = dict(zip(("clean", "typo", "split"), means, strict=True))
        table = unit_columns(self.shape, kind).assign(**columns, delta=values, low=low, high=high, n=n)
        return table.assign(top=table.index.isin(self.top(kind)))

    def summary(self) -> pd.DataFrame:
        def moments(kind: Kind) -> intervals.Arrays:
            return self.estimate(lambda mask: [(d := self.delta(kind, mask)).mean(), d.std()])

        frames = [
            pd.DataFrame({"kind": kind, "statistic": ["mean", "sd"], **moments(kind)})
            for kind in scored_kinds(self.shape)
        ]
        return pd.concat(frames, ignore_index=True).assign(n=self.n)

    def by_depth(self, threshold: float | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The share of the typo neurons in each layer and in each band: the top ones, or all from a Δ up."""
        shape, depth = self.shape, depths(self.shape)
        band = np.digitize(depth, [0.2, 0.8])

        def counts(mask: np.ndarray | None = None) -> np.ndarray:
            chosen = (
                self.top("neuron", mask)
                if threshold is None
                else np.flatnonzero(self.delta("neuron", mask) >= threshold)
            )
            layers = np.bincount(chosen // shape.neurons, minlength=shape.layers)
            return np.concatenate([layers, np.bincount(band, layers, 3)])

        shares = self.estimate(lambda mask: (found := counts(mask)) / max(found[-3:].sum(), 1))
        table = pd.DataFrame({"count": counts().astype(int), "share": shares["value"]})
        table = table.assign(low=shares["low"].clip(0, 1), high=shares["high"].clip(0, 1), n=self.n)
        layers = pd.DataFrame(
            {"layer": range(shape.layers), "depth": depth, "band": [BANDS[b] for b in band]}
        )
        return layers.join(table), pd.DataFrame({"band": BANDS}).join(table[-3:].reset_index(drop=True))

    def head_sums(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"block": block, "n": int(part["n"]), **dict(zip(INPUTS, part["head"], strict=False))}
            for block, part in enumerate(self._parts)
        )

    def tables(self) -> Tables:
        if not self.shape.neurons:
            return {"heads": self.units("head"), "delta_summary": self.summary()}
        layers, bands = self.by_depth()
        return {
            "neurons": self.units("neuron"),
            "heads": self.units("head"),
            "delta_summary": self.summary(),
            "neuron_layers": layers,
            "neuron_bands": bands,
        }


def delta_blocks(
    study: Study[TypoSettings], label: str, inputs: Sequence[TypoInputs], show: bool = False
) -> DeltaBlocks:
    def blocks(parts: Sequence[intervals.Arrays]) -> DeltaBlocks:
        return DeltaBlocks(parts, study.shape, study.settings)

    size = max(math.ceil(len(inputs) / BLOCKS), 2 if len(inputs) >= 8 else 1)
    parts = study.map_shards(
        label, size, routines.deltas.delta_sums, inputs, head_score=study.settings.head_score
    )
    return blocks(study.showing(parts, (lambda done: blocks(done).tables()) if show else None))


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The share of the first set that the second has."""
    return len(np.intersect1d(first, second)) / len(first)


def overlap_row(
    blocks: DeltaBlocks, kind: Kind, statistic: Callable[[np.ndarray], float]
) -> dict[str, object]:
    """The columns of an overlap, which `statistic` computes from a mask of the blocks."""
    found, size = blocks.estimate(statistic), len(blocks.top(kind))
    bounds = {name: float(np.clip(found[name], 0, 1)) for name in ("low", "high")}
    return {
        "overlap": found["value"],
        **bounds,
        "chance": size / blocks.shape.count(kind),
        "units": size,
        "n": blocks.n,
    }
