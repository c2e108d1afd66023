"""The `receivers` stage: which heads feed a key head's queries, keys and values (Figure 10)."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from lesion.core.errors import LesionError, Unavailable
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.methods.effects import unit_columns
from lesion.core.model.units import Receiver
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked, summed
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import (
    TRACED,
    PairStudy,
    first_samples,
    key_heads,
    noting_rounding,
    scaled_effects,
)
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.pairs.wording import Wording
from lesion.core.stages.sentences import counted, largest_rows, paragraphs, ties
from lesion.core.stages.stage import NARROW_INTERVALS, Sizes, Stage, Table
from lesion.core.stages.tables import labelled
from lesion.core.stats.intervals import largest


def into(
    study: PairStudy,
    samples: Sequence[Sample],
    receivers: Sequence[Receiver],
    exact: int | None,
    inputs: str = "",
) -> dict[str, pd.DataFrame]:
    """The effect of every earlier head through all of the receivers: exact, or for the strongest by estimate.

    With `inputs`, such as "qkv", each of those in turn takes the place of the last receiver's.
    """
    *together, (receiver, site) = sorted(receivers, key=lambda made: made.depth)
    sites, depth = tuple(inputs) or (site,), max(made.depth for made in receivers)
    settings, senders = study.settings, [head for head in study.shape.units("head") if head.layer < depth]
    if not senders:
        raise LesionError(f"No head comes before {receiver}. Choose a later receiver.")
    units = unit_columns(study.shape, "head", len(senders))
    pairs = [s.pair if len(s.pair.prompt) == len(s.pair.counterfactual) else s.positioned for s in samples]
    if unequal := sum(bool(pair.positions) for pair in pairs):
        note = (
            f"In {unequal:,} of {counted(len(pairs), 'pair')} the two prompts differ in length. They are aligned, and "
            "where a stretch's two lengths differ only its last token is patched."
        )
        study.note(note)
    common: dict[str, Any] = {"inputs": sites, "together": tuple(together)}
    common |= {"metric": settings.metric, "reverse": settings.reverse}
    estimates = {}
    if exact is not None and exact < len(senders):
        label, estimate = f"Estimating paths into {receiver}", routines.receivers.estimate_to_receiver
        estimates = summed(study.map_shards(label, 4, estimate, pairs, receiver, **common))
        senders = [senders[n] for n in largest(estimates["magnitude"].max(axis=0), exact)]
    label, patch = f"Patching paths into {receiver}", routines.receivers.patch_to_receiver
    parts = study.map_shards(label, 1, patch, pairs, receiver, senders=senders, **common)
    patched = stacked(noting_rounding(study, part) for part in parts)
    flats = [study.shape.flat(sender) for sender in senders]
    tables = {}
    for n, name in enumerate(sites):
        one = (
            patched | {"change": patched["change"][:, n]} | {key: rows[n] for key, rows in estimates.items()}
        )
        tables[name] = scaled_effects(study, units, flats, one, samples)
    return tables


def receivers(study: PairStudy) -> Tables:
    settings = study.settings
    heads = [head for head in key_heads(study) if head.layer > study.shape.layers_of("head")[0]][
        : settings.receivers
    ]
    if not heads:
        raise Unavailable("The key heads are all in the first layer that has heads, so no head feeds them.")
    samples = first_samples(study, settings.receiver_samples, TRACED)
    tables = {
        str(head): labelled(
            "input", into(study, samples, [Receiver(head, "q")], settings.receiver_exact, "qkv")
        )
        for head in heads
    }
    return {"receivers": labelled("receiver", tables)}


def _finding(tables: Tables, settings: PatchSettings) -> str:
    table = tables["receivers"]
    rows = largest_rows(table, "effect", 1)
    row, wording = rows.iloc[0], Wording(tables, settings)
    into = {"q": "queries", "k": "keys", "v": "values"}[row["input"]]
    return paragraphs(
        f"The strongest path into a key head runs from head {row['unit']} to the {into} of head {row['receiver']}: "
        f"{wording.patching(row, fine=True)}.{ties(table, rows, 'other path')}",
        f"It was picked from {len(table):,} paths on the same {counted(row['n'], 'pair')} that measure it, so its "
        "effect on new pairs may well be smaller.",
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    table = tables["receivers"]
    return (
        f"On {counted(table['n'].iloc[0], 'pair')}, earlier heads were path-patched into the queries, keys and "
        f"values of {' and '.join(table['receiver'].unique())}; {table['exact'].sum():,} of the {len(table):,} paths "
        "were computed exactly" + ("." if table["exact"].all() else ", and the rest estimated by a gradient.")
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
    changes=(NARROW_INTERVALS,),
)
