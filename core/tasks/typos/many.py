"""The `many` stage: the typo neurons of many typos, beside those of few."""

import pandas as pd

from lesion.core.errors import Unavailable
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted
from lesion.core.stages.stage import NARROW_INTERVALS, Stage, Table
from lesion.core.stages.tables import labelled
from lesion.core.tasks.typos.blocks import BAND, DELTA, LAYER_SHARE, MOMENT, delta_blocks
from lesion.core.tasks.typos.build import TypoStudy, require_neurons, run_deltas, variant, words_of
from lesion.core.tasks.typos.counts import MADE, UNCOUNTED, made_table, typos_words
from lesion.core.tasks.typos.settings import TypoSettings


def many(study: TypoStudy) -> Tables:
    """Appendices C and E: many typos beside few, also under the threshold that few gave."""
    require_neurons(study)
    few, count = run_deltas(study), study.settings.many
    variants = [
        (sample, made)
        for sample in words_of(study, study.identify)
        if (made := variant(study, sample, count))
    ]
    inputs = [made for _, made in variants]
    if not inputs:
        raise Unavailable(f"No sample could be split with {count} typos. Ask for fewer, or use more samples.")
    if lost := few.n - len(inputs):
        study.notes.append(
            f"With {count} typos, {lost} of {few.n} samples had no matching split and were left out."
        )
    blocks = delta_blocks(study, f"Measuring Δ with {count} typos", inputs)
    threshold = float(few.delta("neuron")[few.top("neuron")].min())
    t = study.settings.typos
    views = {
        f"t = {t}": few.by_depth(),
        f"t = {count}, its own top": blocks.by_depth(),
        f"t = {count}, above t = {t}'s threshold": blocks.by_depth(threshold),
    }
    return {
        "many_typos": made_table(study, ((sample, count) for sample, _ in variants)),
        "many_neurons": blocks.units("neuron"),
        "many_heads": blocks.units("head"),
        "many_summary": pd.concat(
            [few.summary().assign(typos=t), blocks.summary().assign(typos=count)], ignore_index=True
        ),
        "many_layers": labelled("view", {view: layers for view, (layers, _) in views.items()}),
        "many_bands": labelled("view", {view: bands for view, (_, bands) in views.items()}),
    }


def _finding(tables: Tables, settings: TypoSettings) -> str:
    counts = tables["many_bands"].groupby("view", sort=False)["count"].sum()
    return (
        f"With {typos_words(tables, 'many_typos', settings.many)}, {counts.iloc[-1]:,} neurons respond as strongly as "
        f"the top {counts.iloc[0]:,} do with {counted(settings.typos, 'typo')}."
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    samples = counted(tables["many_heads"]["n"].iloc[0], "sample")
    return f"Δ was measured again on {samples} with {typos_words(tables, 'many_typos', settings.many)}."


_VIEW = {"view": "The number of typos, and whose threshold chose the neurons"}
MANY = Stage(
    name="many",
    question="Do many typos call on more neurons than few?",
    compute=many,
    tables={
        "many_neurons": Table("Each neuron's Δ with many typos", c.NEURON | DELTA),
        "many_heads": Table("Each head's", c.HEAD | DELTA),
        "many_summary": Table(
            "Δ over all units, with few and with many", MOMENT | {"typos": "How many were asked for"}
        ),
        "many_layers": Table("The typo neurons by layer", _VIEW | LAYER_SHARE),
        "many_bands": Table("The typo neurons by band of layers", _VIEW | BAND),
        "many_typos": MADE,
    },
    changes=(NARROW_INTERVALS, UNCOUNTED),
    cost=lambda settings, sizes: 100 * sizes.identify,
    finding=_finding,
    methods=_methods,
)
