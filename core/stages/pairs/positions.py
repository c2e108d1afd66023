"""The `positions` stage: activation patching by layer and position."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.model.answers import Pair
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked, summed
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import EXACT_UNITS, TRACED, PairStudy, first_samples, scaled_effects
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.pairs.total import position_names
from lesion.core.stages.sentences import counted
from lesion.core.stages.stage import NARROW_INTERVALS, Stage, Table
from lesion.core.stages.tables import labelled
from lesion.core.stats.intervals import Arrays, largest


def _by_layer(
    study: PairStudy, samples: Sequence[Sample], pairs: Sequence[Pair], named: bool
) -> pd.DataFrame:
    """Effects as layers × positions: the pairs' named ones, or else their tokens."""
    metric, reverse, label = study.settings.metric, study.settings.reverse, "Patching positions"
    count = len(pairs[0].positions if named else pairs[0].prompt)
    layer, position = np.divmod(np.arange(study.shape.layers * count), count)
    exact: Any = np.arange(len(layer))
    estimates: Arrays = {}
    if study.settings.estimate and not named and len(layer) > EXACT_UNITS:
        estimate = routines.total.estimate_positions
        estimates = summed(study.map_shards("Estimating positions", 4, estimate, pairs, metric, reverse))
        exact = largest(estimates["magnitude"], EXACT_UNITS)
    if named:
        parts = study.map_shards(label, 1, routines.total.patch_named_positions, pairs, metric, reverse)
    else:
        only = exact.tolist() if estimates else None
        parts = study.map_shards(label, 1, routines.total.patch_positions, pairs, metric, reverse, only=only)
    patched = stacked(parts) | estimates
    labels = pd.DataFrame({"layer": layer, "position": position})
    table = scaled_effects(study, labels, exact, patched, samples)
    return table if estimates else table.drop(columns="exact")


def _named(study: PairStudy, samples: Sequence[Sample]) -> pd.DataFrame:
    pairs, tables = [sample.positioned for sample in samples], []
    for name in position_names(pairs):
        having = {n: at for n, pair in enumerate(pairs) for at in pair.positions if at.name == name}
        alone = [replace(pairs[n], positions=(at,)) for n, at in having.items()]
        tables.append(_by_layer(study, [samples[n] for n in having], alone, named=True).assign(position=name))
    return pd.concat(tables, ignore_index=True)


def positions(study: PairStudy) -> Tables:
    most, tables = study.settings.receiver_samples, {}
    by_length: dict[int, list[Sample]] = defaultdict(list)
    for sample in [s for s in study.identify if len(s.pair.prompt) == len(s.pair.counterfactual)][:most]:
        by_length[len(sample.pair.prompt)].append(sample)
    for length, samples in by_length.items():
        tables[length] = _by_layer(study, samples, [sample.pair for sample in samples], named=False)
        tables[length].insert(2, "token", study.tokens.labels(samples[0].pair.prompt) * study.shape.layers)
    named = {"position_spans": _named(study, first_samples(study, most, TRACED))}
    return named | ({"positions": labelled("length", tables)} if tables else {})


def _finding(tables: Tables, settings: PatchSettings) -> str:
    if "position_spans" in tables:
        table, last, others = tables["position_spans"], "last", "named position"
    else:
        table = tables["positions"]
        table = table[table["length"] == table.nlargest(1, "n")["length"].iloc[0]]
        last, others = table["length"].iloc[0] - 1, "token"
    leading = table.loc[table["effect"].abs().groupby(table["layer"]).idxmax()].set_index("layer")["position"]
    elsewhere, pairs = leading.index[leading != last], counted(table["n"].max(), "pair")
    if len(elsewhere) and elsewhere.max() == leading.index.max():
        return (
            f"The difference between prompt and counterfactual does not gather at the last token. Even at the last "
            f"layer, patching another {others} does more, on {pairs}."
        )
    return (
        f"From layer {elsewhere.max() + 1 if len(elsewhere) else 0} on, the difference between prompt and "
        f"counterfactual sits mostly at the last token: patching it does more than patching any other {others}, on "
        f"average over {pairs}."
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    parts = []
    if "position_spans" in tables:
        parts.append(f"at each named position of {counted(tables['position_spans']['n'].max(), 'pair')}")
    if "positions" in tables:
        equal = counted(tables["positions"].groupby("length")["n"].first().sum(), "pair")
        estimated = ", by a gradient for all but the strongest" if "exact" in tables["positions"] else ""
        parts.append(f"at each token of {equal} of equal lengths{estimated}")
    return f"Each layer's input was patched {' and '.join(parts)}, and all later work redone."


POSITIONS = Stage(
    name="positions",
    question="At which layer and token does the difference between the prompts sit?",
    compute=positions,
    tables={
        "positions": Table(
            "The effect of patching a layer's input at one token, for pairs of each length",
            {"length": "Tokens in the prompt"}
            | c.LAYER
            | {"position": "Counted from 0", "token": "The first such pair's token there"}
            | c.ESTIMATED,
        ),
        "position_spans": Table(
            "The same at each named position, over the pairs that have it",
            c.LAYER
            | {"position": "A slot or a difference, the stretch after one, `beginning` or `last`"}
            | c.EFFECT,
        ),
    },
    cost=lambda settings, sizes: min(sizes.identify, settings.receiver_samples) * 70 * sizes.length,
    finding=_finding,
    methods=_methods,
    changes=(NARROW_INTERVALS, "It has no effects by named position."),
)
