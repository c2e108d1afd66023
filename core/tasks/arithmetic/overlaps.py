"""How far two maps of heads agree."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from lesion.core.experiments.samples import Sample
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import helpfulness
from lesion.core.stats.intervals import Arrays, largest, percentiles
from lesion.core.tasks.arithmetic.build import ArithmeticStudy

#: The columns of `overlaps`.
OVERLAPS = c.COMPARED | c.OVERLAP | {"shared": "The heads that both have"}


def overlaps(study: ArithmeticStudy, found: Mapping[str, tuple[Sequence[Sample], Arrays]]) -> pd.DataFrame:
    """The share of key heads that each two maps have in common, with a bootstrap over both sets of samples."""
    keys, top = {}, min(study.settings.top, study.shape.count("head"))
    for shift, (name, (samples, patched)) in enumerate(found.items()):
        resampled = np.roll(study.bootstrap(samples).means(patched["change"]), shift, axis=0)
        means = np.vstack([patched["change"].mean(axis=0), np.nan_to_num(resampled)])
        keys[name] = [set(patched["senders"][largest(helpfulness(study, row), top)]) for row in means]
    rows = []
    for first, second in combinations(found, 2):
        overlap, *resamples = (len(a & b) / top for a, b in zip(keys[first], keys[second], strict=True))
        low, high = percentiles(np.array(resamples))
        shared = sorted(study.shape.unit("head", flat) for flat in keys[first][0] & keys[second][0])
        rows.append(
            {
                "first": first,
                "second": second,
                "overlap": overlap,
                "low": min(low, overlap),
                "high": max(high, overlap),
            }
            | {"chance": top / study.shape.count("head"), "units": top, "shared": ", ".join(map(str, shared))}
            | {"n": min(len(found[first][0]), len(found[second][0]))}
        )
    return pd.DataFrame(rows)
