"""The `positions` stage: activation patching by layer and position."""

from collections import defaultdict

import numpy as np
import pandas as pd

from lesion.core.methods.effects import effect_columns
from lesion.core.methods.total import patch_positions
from lesion.core.runs.run import Tables
from lesion.core.studies.pairs.study import PairStudy, Sample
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
            patch_positions,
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
