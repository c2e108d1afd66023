"""The `deltas` stage: how much each neuron and head responds to a typo."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.core.data.typos import INPUTS
from lesion.core.methods.stats import Arrays
from lesion.core.model.units import Kind, Unit
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.sentences import counted, interval, row_of
from lesion.core.studies.settings import TypoSettings
from lesion.core.studies.stage import Stage, Table
from lesion.core.studies.typos.blocks import (
    BAND,
    DELTA,
    LAYER_SHARE,
    MOMENT,
    SCORED_KINDS,
    DeltaBlocks,
    overlap,
    overlap_row,
)
from lesion.core.studies.typos.study import TypoStudy


def _stability(blocks: DeltaBlocks) -> pd.DataFrame:
    """How far the units chosen on one half of the samples are those chosen on the other."""
    odd = np.arange(blocks.count) % 2 == 1

    def row(kind: Kind) -> dict[str, object]:
        def statistic(mask: np.ndarray) -> float:
            return overlap(blocks.top(kind, mask & odd), blocks.top(kind, mask & ~odd))

        return {"kind": kind, **overlap_row(blocks, kind, statistic)}

    return pd.DataFrame([row(kind) for kind in SCORED_KINDS])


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
    blocks, sample = study.deltas, study.identify[0]
    heads = blocks.top_units("head")[:3]
    rows = [sample.inputs.ids(name) for name in INPUTS]
    (maps,) = study.gather("Reading attention maps", "behaviour.attention_maps", 3, rows=rows, heads=heads)
    tables = {**blocks.tables(), "attention": attention_table(maps, heads).assign(sample=sample.number)}
    return tables | ({"stability": _stability(blocks)} if blocks.count >= 4 else {})


def _finding(tables: Tables, settings: TypoSettings) -> str:
    bands, heads = tables["neuron_bands"], row_of(tables["delta_summary"], kind="head", statistic="mean")
    row = bands.nlargest(1, "share").iloc[0]
    return (
        f"Of the {bands['count'].sum():,} typo neurons, {interval(row, 'share')} are in the {row['band']} layers. The "
        f"heads' mean Δ is {interval(heads, 'value', '.4f')}, over {counted(row['n'], 'word')}."
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    return (
        f"Δ = typo − max(clean, split) was measured on {counted(tables['heads']['n'].iloc[0], 'sample')}: for a "
        "neuron, on its mean activation over the changed tokens and the last; for a head, on the "
        f"{settings.head_score} over rows of its normalised KL divergence from uniform attention. Typo neurons are "
        f"the top {settings.neuron_share:.1%} by Δ, and typo heads the top {settings.head_share:.1%} by |Δ|. A "
        "unit's Δ has a normal interval; statistics over all units have a jackknife interval over blocks of samples."
    )


DELTAS = Stage(
    name="deltas",
    question="Which neurons and heads respond to a typo?",
    compute=deltas,
    tables={
        "neurons": Table("Each neuron's Δ", c.NEURON | DELTA),
        "heads": Table("Each head's Δ", c.HEAD | DELTA),
        "delta_summary": Table("Δ over all units", MOMENT),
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
)
