"""The `receivers` stage: which heads feed a key head's queries, keys and values (Figure 10)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.core.errors import LesionError
from lesion.core.methods.effects import effect_table, unit_columns
from lesion.core.methods.metrics import metric_of
from lesion.core.methods.stats import largest
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.pairs.study import PairStudy, Sample
from lesion.core.studies.sentences import counted, interval, largest_rows
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import Sizes, Stage, Table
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
        parts = study.gather(
            f"Estimating paths into {receiver}", "receivers.estimate_to_receiver", 4, None, **common
        )
        estimates = {name: np.sum([part[name] for part in parts], axis=0, dtype=float) for name in parts[0]}
        senders = [senders[n] for n in largest(estimates["magnitude"].max(axis=0), exact)]
    patched = stacked(
        study.gather(
            f"Patching paths into {receiver}",
            "receivers.patch_to_receiver",
            1,
            None,
            **common,
            senders=senders,
        )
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


def _finding(tables: Tables, settings: PatchSettings) -> str:
    row = largest_rows(tables["receivers"], "effect", 1).iloc[0]
    effect = interval(row, "effect", ".2%" if metric_of(settings.metric).relative else ".4f")
    return (
        f"The strongest path into a key head runs from {row['unit']} to {row['receiver']}'s "
        f"{row['input'].upper()}, at {effect}."
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    table = tables["receivers"]
    return (
        f"On {counted(table['n'].iloc[0], 'pair')}, earlier heads were path-patched into the queries, keys and "
        f"values of {' and '.join(table['receiver'].unique())}."
    )


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    senders = settings.receiver_exact or 0.7 * sizes.heads
    return settings.receivers * min(sizes.identify, settings.receiver_samples) * (300 + 13 * senders)


RECEIVERS = Stage(
    name="receivers",
    question="Which heads feed the key heads?",
    compute=receivers,
    tables={
        "receivers": Table(
            "Each earlier head's effect through one input of a key head",
            {"receiver": "The key head", "input": "`q`, `k` or `v`"} | c.HEAD | c.ESTIMATED,
        ),
    },
    cost=_cost,
    finding=_finding,
    methods=_methods,
)
