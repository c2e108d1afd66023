"""The `positions` stage: activation patching by layer and position."""

from collections import defaultdict

import numpy as np
import pandas as pd

from lesion.core.methods.effects import effect_columns
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.pairs.study import PairStudy, Sample
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import Stage, Table
from lesion.core.studies.study import stacked
from lesion.core.studies.tables import labelled


def positions(study: PairStudy) -> Tables:
    settings, tables = study.settings, {}
    by_length: dict[int, list[Sample]] = defaultdict(list)
    for sample in study.aligned():
        by_length[len(sample.pair.prompt)].append(sample)
    for length, samples in by_length.items():
        pairs = [sample.pair for sample in samples]
        parts = study.gather(
            "Patching positions",
            "total.patch_positions",
            1,
            pairs=pairs,
            metric=settings.metric,
            reverse=settings.reverse,
        )
        layer, position = np.divmod(np.arange(study.shape.layers * length), length)
        table = pd.DataFrame(
            {
                "layer": layer,
                "position": position,
                "token": study.tokens.labels(pairs[0].prompt) * study.shape.layers,
            }
        )
        tables[length] = table.assign(
            **effect_columns(stacked(parts), settings.metric, study.bootstrap(samples)), n=len(samples)
        )
    return {"positions": labelled("length", tables)}


def _finding(tables: Tables, settings: PatchSettings) -> str:
    table = tables["positions"]
    table = table[table["length"] == table.nlargest(1, "n")["length"].iloc[0]]
    leading = table.loc[table["effect"].abs().groupby(table["layer"]).idxmax()].set_index("layer")["position"]
    elsewhere = leading.index[leading != table["length"].iloc[0] - 1]
    if len(elsewhere) and elsewhere.max() == leading.index.max():
        return "At no layer does the last position alone carry the difference between the prompts."
    return (
        f"From layer {elsewhere.max() + 1 if len(elsewhere) else 0} on, the last position carries "
        "more of the difference between the prompts than any other."
    )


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
            | c.EFFECT,
        ),
    },
    cost=lambda settings, sizes: min(sizes.identify, settings.receiver_samples) * 40 * sizes.length,
    finding=_finding,
    methods=lambda tables, settings: (
        "Each layer's input was patched at each position, and all later work redone."
    ),
)
