"""The `total` stage: what each head and MLP does through all paths, at all positions and at each named one."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.model.answers import Pair
from lesion.core.model.units import Kind
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked, summed
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import PairStudy, first_samples, scaled_effects
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.pairs.wording import NOTABLE, Wording
from lesion.core.stages.sentences import counted, paragraphs
from lesion.core.stages.stage import Stage, Table
from lesion.core.stats.intervals import largest

#: At each position, at most so many units are patched: those whose estimate is at least `_WEAK` of the largest.
_EXACT: dict[Kind, int] = {"head": 16, "mlp": 6}
_WEAK = 0.02
#: The finding names the units of so many positions.
_SAID = 4


def position_names(pairs: Sequence[Pair]) -> list[str]:
    """The names that any of the pairs has, in the order of their mean places."""
    places = pd.DataFrame(
        (position.name, (position.prompt[-1] + 1) / len(pair.prompt))
        for pair in pairs
        for position in pair.positions
    )
    return list(places.groupby(0, sort=False)[1].mean().sort_values(kind="stable").index)


def total_effects(
    study: PairStudy, samples: Sequence[Sample], names: Sequence[str], exact: Mapping[Kind, int]
) -> pd.DataFrame:
    """Each unit's total effect at each named position. `exact` says how many of each kind to patch there, at most."""
    settings, shape = study.settings, study.shape
    pairs = [sample.positioned for sample in samples]
    metric, reverse, estimate = settings.metric, settings.reverse, routines.total.estimate_totals
    estimates = summed(
        study.map_shards("Estimating total effects", 8, estimate, pairs, names, metric, reverse, tuple(exact))
    )
    units = [unit for kind in exact for unit in shape.units(kind)]
    chosen: list[tuple[int, int]] = []
    for kind, most in exact.items():
        magnitude = estimates["magnitude"] * [unit.kind == kind for unit in units]
        for place, row in enumerate(magnitude):
            chosen += [(place, int(n)) for n in largest(row, most) if row[n] > _WEAK * magnitude.max()]
    patches = [(units[n], names[place]) for place, n in chosen]
    patched = stacked(
        study.map_shards(
            "Patching the strongest", 4, routines.total.patch_totals, pairs, patches, metric, reverse
        )
    )

    tables = []
    for place, name in enumerate(names):
        rows = [n for n, pair in enumerate(pairs) if name in ("all", *(at.name for at in pair.positions))]
        columns = [column for column, (at, _) in enumerate(chosen) if at == place]
        part = {key: values[rows] for key, values in patched.items()} | {
            key: sums[place] for key, sums in estimates.items()
        }
        part["change"] = part["change"][:, columns]
        labels = pd.DataFrame([unit[:3] for unit in units], columns=["kind", "layer", "index"]).assign(
            position=name
        )
        numbers = np.array([chosen[column][1] for column in columns], int)
        tables.append(scaled_effects(study, labels, numbers, part, [samples[n] for n in rows]))
    return pd.concat(tables, ignore_index=True)


def total_samples(study: PairStudy) -> list[Sample]:
    return first_samples(study, study.settings.total_samples, "total_samples")


def total(study: PairStudy) -> Tables:
    samples = total_samples(study)
    names = ["all", *position_names([sample.positioned for sample in samples])]
    return {"total": total_effects(study, samples, names, _EXACT)}


def _finding(tables: Tables, settings: PatchSettings) -> str:
    table, wording = tables["total"], Wording(tables, settings)
    named = table[table["position"] != "all"]
    if not named["exact"].any():
        return "No unit changes the answer at any position. Check that the counterfactuals differ from their prompts."
    said = [wording.largest(named, "matters most when every path counts")]
    positions = list(wording.notable(named).groupby("position", sort=False))
    for name, rows in positions[:_SAID]:
        said.append(f"At “{name}” ({counted(rows['n'].iloc[0], 'pair')}), {wording.roles(rows, 12)}.")
    if len(positions) > _SAID:
        said.append(f"Weaker effects are at {counted(len(positions) - _SAID, 'more position')}.")
    limit = f"whose effect is at least {NOTABLE:.0%} of the gap between prompt and counterfactual"
    limit += ", with an interval that excludes 0" if named["low"].notna().any() else " on this one prompt"
    return paragraphs(*said, f"These are the units {limit}." if positions else f"There is no unit {limit}.")


def _methods(tables: Tables, settings: PatchSettings) -> str:
    table = tables["total"]
    return (
        f"On {counted(table['n'].max(), 'pair')}, each head's and MLP's output was patched at all positions and at "
        "each named one, with everything after it recomputed; where a stretch's two lengths differ, its last token "
        f"was patched. All {len(table):,} effects were estimated by a gradient, and the strongest "
        f"{table['exact'].sum():,} computed exactly."
    )


TOTAL = Stage(
    name="total",
    question="Which heads and MLPs matter through any path, and where?",
    compute=total,
    tables={
        "total": Table(
            "Each head's and MLP's total effect, over the pairs that have the position",
            c.UNIT
            | {"position": "`all`, a slot or a difference, the stretch after one, `beginning` or `last`"}
            | c.ESTIMATED,
        )
    },
    cost=lambda settings, sizes: min(sizes.identify, settings.total_samples) * 30 * sizes.length,
    finding=_finding,
    methods=_methods,
    default=False,
)
