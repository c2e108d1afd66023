"""The `deltas` stage: how much each neuron and head responds to a typo."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.core.data.papers.typos import INPUTS
from lesion.core.errors import listed_in_words
from lesion.core.methods import routines
from lesion.core.model.units import NEEDS_DENSE, Kind, Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.block_sums import DELTA_SUMS
from lesion.core.stages.sentences import counted, interval, largest_rows, paragraphs, row_of
from lesion.core.stages.stage import NARROW_INTERVALS, Stage, Table
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.typos.blocks import (
    BAND,
    DELTA,
    LAYER_SHARE,
    MOMENT,
    DeltaBlocks,
    overlap,
    overlap_row,
    scored_kinds,
    split_shares,
    split_words,
)
from lesion.core.tasks.typos.build import TypoStudy, run_deltas, words_of
from lesion.core.tasks.typos.settings import TypoSettings


def _stability(blocks: DeltaBlocks) -> pd.DataFrame:
    """How far the units chosen on one half of the samples are those chosen on the other."""
    odd = np.arange(blocks.count) % 2 == 1

    def row(kind: Kind) -> dict[str, object]:
        def statistic(mask: np.ndarray) -> float:
            return overlap(blocks.top(kind, mask & odd), blocks.top(kind, mask & ~odd))

        return {"kind": kind, **overlap_row(blocks, kind, statistic)}

    return pd.DataFrame([row(kind) for kind in scored_kinds(blocks.shape)])


def attention_table(maps: Arrays, heads: Sequence[Unit], names: Sequence[str] = INPUTS) -> pd.DataFrame:
    """The causal part of some heads' maps on a sample's three inputs."""
    frames = []
    for number, name in enumerate(names):
        query, key = np.tril_indices(maps[str(number)].shape[1])
        for head, weights in zip(heads, maps[str(number)], strict=True):
            place = {"layer": head.layer, "head": head.number, "input": name}
            frames.append(
                pd.DataFrame({**place, "query": query, "key": key, "attention": weights[query, key]})
            )
    return pd.concat(frames, ignore_index=True)


def deltas(study: TypoStudy) -> Tables:
    blocks, sample = run_deltas(study), words_of(study, study.identify)[0]
    if not study.shape.neurons:
        study.notes.append(NEEDS_DENSE)
    heads = blocks.top_units("head")[:3]
    rows = [sample.inputs.ids(name) for name in INPUTS]
    (maps,) = study.map_shards("Reading attention maps", 3, routines.behaviour.attention_maps, rows, heads)
    tables = {**blocks.tables(), "attention": attention_table(maps, heads).assign(sample=sample.number)}
    tables["delta_blocks"] = blocks.head_sums()
    return tables | ({"stability": _stability(blocks)} if blocks.count >= 4 else {})


def _without_typo(tables: Tables) -> str:
    """Return how many typo units respond mostly to the cutting into tokens, which needs no typo."""
    counts = [
        f"{(shares > 0.5).sum():,} of the {len(shares):,} typo {kinds}"
        for kinds in ("heads", "neurons")
        if kinds in tables and len(shares := split_shares(tables[kinds].query("top"))) > 1
    ]
    return (
        f"For {' and '.join(counts)}, a split with no typo causes more than half of the change."
        if counts
        else ""
    )


def _finding(tables: Tables, settings: TypoSettings) -> str:
    heads, strongest = (
        row_of(tables["delta_summary"], kind="head", statistic="mean"),
        largest_rows(tables["heads"], "delta", 1),
    )
    row, where = strongest.iloc[0], ""
    if "neuron_bands" in tables:
        bands = tables["neuron_bands"]
        shares = [f"{interval(band, 'share')} in the {band['band']} layers" for _, band in bands.iterrows()]
        spread = listed_in_words(shares).replace(" in", " are in", 1)
        where = f"Of the {bands['count'].sum():,} typo neurons, which are those that respond most, {spread}."
    how = (
        "more focused than on both the clean and"
        if row["delta"] > 0
        else "more spread out than on the clean or"
    )
    how += " the split text"
    return paragraphs(
        where,
        f"Of the heads, head {row['unit']} has the strongest Δ, {interval(row, 'delta', '.3f')}: with a typo, its "
        f"attention is {how}. {split_words(strongest).iloc[0]}",
        _without_typo(tables),
        f"This was measured on {counted(heads['n'], 'sample')}. The mean Δ of all heads is "
        f"{interval(heads, 'value', '.4f')}.",
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    return (
        f"Δ = typo − max(clean, split) was measured on {counted(tables['heads']['n'].iloc[0], 'sample')}: for a "
        "neuron, on its mean activation over the changed tokens and the last; for a head, on the "
        f"{settings.head_score} over rows of its normalised KL divergence from uniform attention. Typo neurons are "
        f"the top {settings.neuron_share:.1%} by Δ, and typo heads the top {settings.head_share:.1%} by |Δ|. A "
        "unit's Δ has a t interval, from eight samples on; statistics over all units have a jackknife "
        "interval over blocks of samples. The share of a unit's change that needs no typo is "
        "(split − clean) / (typo − clean)."
    )


DELTAS = Stage(
    name="deltas",
    question="Which neurons and heads respond to a typo?",
    compute=deltas,
    tables={
        "neurons": Table("Each neuron's Δ", c.NEURON | DELTA),
        "heads": Table("Each head's Δ", c.HEAD | DELTA),
        "delta_summary": Table("Δ over all units", MOMENT),
        "delta_blocks": DELTA_SUMS,
        "neuron_layers": Table("The typo neurons by layer", LAYER_SHARE),
        "neuron_bands": Table("The typo neurons by band of layers", BAND),
        "attention": Table(
            "The three strongest typo heads' maps on one sample",
            c.HEAD
            | c.INPUT
            | {
                "query": "The position that attends",
                "key": "The position attended to",
                "attention": "Its weight",
            }
            | c.SAMPLE,
        ),
        "stability": Table(
            "How far two halves of the samples choose the same units",
            {"kind": "`neuron` or `head`"} | c.OVERLAP,
        ),
    },
    cost=lambda settings, sizes: 60 * sizes.identify,
    finding=_finding,
    methods=_methods,
    changes=(NARROW_INTERVALS,),
)
