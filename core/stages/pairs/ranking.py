"""What the stages on pairs share: path patching to the logits, and the units that it ranks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.errors import keyword
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.methods.effects import Scaling, effect_table, gap_is_clear, support, unit_columns
from lesion.core.methods.metrics import metric_of
from lesion.core.model.answers import Pair
from lesion.core.model.units import Kind, Unit
from lesion.core.runs.run import Run
from lesion.core.runs.shards import stacked
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.stage import Sizes
from lesion.core.stages.study import Study, once
from lesion.core.stats.intervals import Arrays, largest

PairStudy = Study[PatchSettings]
NONE_HELD_OUT = (
    "No pair is held out to test on. Turn hold-out on, with at least two prompts that are not each other's "
    "counterfactuals."
)

#: With `estimate`, this many samples choose this many units to compute exactly.
CHOOSING_SAMPLES, EXACT_UNITS = 64, 32
TRACED = "receiver_samples"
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


def first_samples(study: PairStudy, most: int, setting: str) -> list[Sample]:
    """The first finding samples, for a stage that is too slow for all."""
    if len(study.identify) > most:
        study.notes.append(
            f"This uses the first {most:,} of {len(study.identify):,} pairs. To use more, raise {keyword(setting)}."
        )
    return study.identify[:most]


def pairs_table(study: PairStudy) -> pd.DataFrame:
    def row(sample: Sample) -> dict[str, Any]:
        pair, labels = sample.pair, study.tokens.labels
        parts = {"prompt": pair.prompt, "counterfactual": pair.counterfactual, "answer": pair.answer}
        columns = {f"{name}_ids": list(ids) for name, ids in parts.items()}
        columns |= {f"{name}_tokens": labels(ids) for name, ids in parts.items()}  # type: ignore[misc]
        return sample.facts | {"role": sample.role, "sample": sample.number} | columns

    return pd.DataFrame([row(sample) for sample in study.samples])


def noting_rounding(study: PairStudy, part: Arrays) -> Arrays:
    """Return a shard of path patching, and say so if the device that computed it rounded its differences."""
    if np.any(part.pop("rounded", False)):
        study.note(
            "To be faster in this precision, path patching rounded the differences between its runs. That can move a "
            "weak unit's effect by several percent of its size, and swap units that nearly tie. In float32 nothing "
            "is rounded."
        )
    return part


def patch_units(
    study: PairStudy, label: str, samples: Sequence[Sample], kind: Kind, estimate: bool, show: bool = False
) -> Arrays:
    """Path patching to the logits from every unit of a kind."""
    pairs = [sample.pair for sample in samples]
    metric, reverse = study.settings.metric, study.settings.reverse
    merged: Arrays = {}
    rows: list[Arrays] = []

    def so_far() -> Arrays:
        return merged | stacked(rows, "reference", "other", "change")

    def visit(pairs: Sequence[Pair], size: int, exact: int | list[Unit] | None) -> None:
        routine = routines.patching.patch_to_logits
        for part in study.map_shards(
            label, size, routine, pairs, kind, metric=metric, reverse=reverse, exact=exact
        ):
            for name in {"estimate", "magnitude"} & set(part):
                merged[name] = merged.get(name, 0) + part.pop(name).astype(float)
            merged["senders"] = part["senders"]
            rows.append(noting_rounding(study, part))
            if show:
                study.progress.partial(lambda: {"heads": unit_effects(study, samples, kind, so_far())})

    if estimate:
        visit(pairs[:CHOOSING_SAMPLES], CHOOSING_SAMPLES, EXACT_UNITS)
        chosen = [study.shape.unit(kind, flat) for flat in merged["senders"]]
        # Each shard holds an estimate of every unit, so their number is bounded.
        visit(
            pairs[CHOOSING_SAMPLES:],
            CHOOSING_SAMPLES * math.ceil(len(pairs) / CHOOSING_SAMPLES / 16),
            chosen,
        )
    else:
        visit(pairs, 8 if kind == "head" else 32, None)
    return so_far()


def both_sides(study: PairStudy, pairs: Sequence[Pair]) -> Arrays:
    """The two metrics that take a difference, each as pairs × (the prompt, the counterfactual)."""
    metrics = ("logit-diff", "prob-diff")
    return stacked(
        study.map_shards("Comparing the two sides", 64, routines.patching.both_sides, pairs, metrics)
    )


def _plain_runs(study: PairStudy, samples: Sequence[Sample]) -> Arrays:
    """The metric on each pair's two plain runs. Any but a difference has it only from patching."""
    if metric_of(study.settings.metric).scale != "gap":
        return patch_units(study, "Comparing the two sides", samples, "mlp", estimate=False)
    values = both_sides(study, [sample.pair for sample in samples])[study.settings.metric]
    return {"reference": values[:, 0], "other": values[:, 1]}


def scaling_of(study: PairStudy, samples: Sequence[Sample]) -> Scaling:
    """How effects on these samples are given. A share of the gap needs a gap that is clear."""
    scale = study.settings.effect_scale or metric_of(study.settings.metric).scale
    if scale != "gap":
        return Scaling(scale)
    sides = _plain_runs(study, samples)
    if not gap_is_clear(sides, study.bootstrap(samples).group_of):
        return Scaling("raw")
    return Scaling("gap", abs(float(np.mean(sides["reference"] - sides["other"]))))


@once
def run_scaling(study: PairStudy) -> Scaling:
    """Return what effects are divided by. All of a run's tables use the same, so that they can be compared."""
    return scaling_of(study, study.identify)


def scaled_effects(
    study: PairStudy,
    units: pd.DataFrame,
    exact: Sequence[int] | np.ndarray,
    patched: Arrays,
    samples: Sequence[Sample],
) -> pd.DataFrame:
    return effect_table(
        units, exact, patched, study.settings.metric, study.bootstrap(samples), run_scaling(study)
    )


def unit_effects(study: PairStudy, samples: Sequence[Sample], kind: Kind, patched: Arrays) -> pd.DataFrame:
    units, done = unit_columns(study.shape, kind), samples[: len(patched["change"])]
    return scaled_effects(study, units, patched["senders"], patched, done)


@once
def patched_heads(study: PairStudy) -> Arrays:
    return patch_units(study, "Patching heads", study.identify, "head", study.settings.estimate, show=True)


@once
def head_effects(study: PairStudy) -> pd.DataFrame:
    return unit_effects(study, study.identify, "head", patched_heads(study))


def helpfulness(study: PairStudy, effects: Any) -> np.ndarray:
    """How much each unit helps the answer, with 0 for one that has no effect measured."""
    return support(np.nan_to_num(np.asarray(effects, float)), study.settings.reverse)


def most_helpful(study: PairStudy, kind: Kind, table: pd.DataFrame, count: int) -> list[Unit]:
    return [study.shape.unit(kind, flat) for flat in largest(helpfulness(study, table["effect"]), count)]


def key_heads(study: PairStudy) -> list[Unit]:
    """The heads that help the answer most, which later stages knock out."""
    return most_helpful(study, "head", head_effects(study), study.settings.top)


def sweep_cost(settings: PatchSettings, sizes: Sizes) -> float:
    """Patching every head on one pair. A sender runs the MLPs, three quarters of a layer, in half of the layers."""
    return 3 * sizes.length + (12 if settings.estimate else 0.38 * sizes.heads)


def effect_strength(run: Run, kind: Kind) -> pd.Series:
    """Return how much each unit of a stored run helps the answer."""
    table = run[f"{kind}s"]
    strength: pd.Series = support(table["effect"], run.record["settings"]["reverse"])
    if kind == "neuron":  # as in the stage, those that were patched and help come before any estimate
        return strength + 2 * strength.abs().max() * (table["exact"] & (strength > 0))
    return strength
