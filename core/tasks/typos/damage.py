"""The `damage` stage: the typo neurons where a typo did damage, and where it did not."""

import numpy as np

from lesion.core.errors import Unavailable
from lesion.core.runs.run import Tables
from lesion.core.stages.sentences import counted, interval, row_of
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.tables import labelled
from lesion.core.tasks.typos.blocks import BAND, LAYER_SHARE, delta_blocks
from lesion.core.tasks.typos.build import TypoStudy, kept_words, require_neurons
from lesion.core.tasks.typos.settings import TypoSettings


def damage(study: TypoStudy) -> Tables:
    """Figure 4: typo neurons on equally many samples that the typo did and did not make wrong."""
    require_neurons(study)
    inputs = [sample.inputs for sample in kept_words(study)]
    queries = [made.query("typo") for made in inputs]
    survived = study.answers("Scoring typo inputs", queries)["correct"]
    size = int(min(100, survived.sum(), (~survived).sum()))
    if size < 2:
        raise Unavailable(
            f"Typos made {(~survived).sum()} of {len(inputs)} samples wrong, and the comparison needs at least "
            "two of each sort. Use more samples, or another number of typos."
        )
    views = {
        group: delta_blocks(
            study, f"Measuring Δ: {group}", [inputs[n] for n in np.flatnonzero(mask)[:size]]
        ).by_depth()
        for group, mask in (("undamaged", survived), ("damaged", ~survived))
    }
    return {
        "damage_layers": labelled("view", {group: layers for group, (layers, _) in views.items()}),
        "damage_bands": labelled("view", {group: bands for group, (_, bands) in views.items()}),
    }


def _finding(tables: Tables, settings: TypoSettings) -> str:
    rows = [row_of(tables["damage_bands"], view=view, band="middle") for view in ("damaged", "undamaged")]
    damaged, spared = (interval(row, "share") for row in rows)
    answer = "The middle layers' share of the typo neurons does not clearly depend on whether the typo does damage."
    if rows[0]["low"] > rows[1]["high"] or rows[0]["high"] < rows[1]["low"]:
        more = "more" if rows[0]["share"] > rows[1]["share"] else "fewer"
        answer = f"Where a typo does damage, {more} of the typo neurons are in the middle layers."
    return (
        f"{answer} On samples that the typo makes wrong, {damaged} of the typo neurons are in the middle layers. On "
        f"samples that the model still gets right, {spared} are."
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    samples = counted(tables["damage_bands"]["n"].iloc[0], "sample")
    return f"Typo neurons were chosen apart on {samples} that the typo made wrong, and on as many that it did not."


_VIEW = {"view": "`damaged` or `undamaged`"}
DAMAGE = Stage(
    name="damage",
    question="Do other neurons respond when the typo does damage?",
    compute=damage,
    tables={
        "damage_layers": Table("The typo neurons by layer", _VIEW | LAYER_SHARE),
        "damage_bands": Table("The typo neurons by band of layers", _VIEW | BAND),
    },
    cost=lambda settings, sizes: 22 * sizes.samples + 60 * min(200, 0.7 * sizes.samples),
    finding=_finding,
    methods=_methods,
)
