"""The `receivers` stage: which heads feed a key head's queries, keys and values (Figure 10)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.core.errors import LesionError
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.receivers import estimate_to_receiver, patch_to_receiver
from lesion.core.methods.stats import largest
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.studies.pairs.study import PairStudy, Sample
from lesion.core.studies.study import Unavailable, stacked
from lesion.core.studies.tables import labelled


def into(
    study: PairStudy, samples: Sequence[Sample], receiver: Unit, inputs: str, exact: int | None
) -> dict[str, pd.DataFrame]:
    """For each input, the effect of every earlier head: exact for all, or for the strongest by estimate."""
    study.shape.require([receiver])
    if receiver.layer == 0:
        raise LesionError(
            f"No head comes before {receiver}, which is in the first layer. Choose a later receiver."
        )
    settings, senders = study.settings, study.shape.units("head")[: receiver.layer * study.shape.heads]
    units = unit_columns(study.shape, "head", len(senders))
    common = {"pairs": [sample.pair for sample in samples], "receiver": receiver, "inputs": tuple(inputs)}
    common |= {"metric": settings.metric, "reverse": settings.reverse}
    estimates = {}
    if exact is not None and exact < len(senders):
        parts = study.gather(f"Estimating paths into {receiver}", estimate_to_receiver, 4, None, **common)
        estimates = {name: np.sum([part[name] for part in parts], axis=0, dtype=float) for name in parts[0]}
        senders = [senders[n] for n in largest(estimates["magnitude"].max(axis=0), exact)]
    patched = stacked(
        study.gather(f"Patching paths into {receiver}", patch_to_receiver, 1, None, **common, senders=senders)
    )
    flats, bootstrap = [study.shape.flat(sender) for sender in senders], study.bootstrap(samples)
    tables = {}
    for n, name in enumerate(inputs):
        one = (
            patched | {"change": patched["change"][:, n]} | {key: rows[n] for key, rows in estimates.items()}
        )
        tables[name] = effect_table(units, flats, one, settings.metric, bootstrap)
    return tables


def receivers(study: PairStudy) -> Tables:
    settings = study.settings
    heads = [head for head in study.key_heads if head.layer][: settings.receivers]
    if not heads:
        raise Unavailable("The key heads are all in the first layer, so no head feeds them.")
    samples = study.aligned()
    tables = {
        str(head): labelled("input", into(study, samples, head, "qkv", settings.receiver_exact))
        for head in heads
    }
    return {"receivers": labelled("receiver", tables)}
