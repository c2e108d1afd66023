"""The `kinds` stage: whether different kinds of typo have the same typo neurons."""

from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd

from lesion.core.data.papers import typo_kinds
from lesion.core.errors import Unavailable
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, paragraphs, row_of
from lesion.core.stages.stage import Stage, Table
from lesion.core.stats.intervals import wilson
from lesion.core.tasks.typos.blocks import delta_blocks, overlap, overlap_row
from lesion.core.tasks.typos.build import TypoStudy, require_neurons, variant, words_of
from lesion.core.tasks.typos.settings import TypoSettings


def kinds(study: TypoStudy) -> Tables:
    """How far the typo neurons of different kinds of typo overlap. A second draw of one kind is a reference."""
    require_neurons(study)
    settings = study.settings
    recipes = {kind: (kind, settings.seed) for kind in typo_kinds.TYPO_KINDS}
    recipes[f"{settings.kind}, drawn again"] = (settings.kind, settings.seed + 1)
    made = [
        [variant(study, sample, settings.typos, *recipe) for recipe in recipes.values()]
        for sample in words_of(study, study.identify)
    ]
    complete = [found for variants in made if len(found := list(filter(None, variants))) == len(recipes)]
    if not complete:
        raise Unavailable("No sample can take every kind of typo. Use more samples, or longer texts.")
    if lost := len(made) - len(complete):
        study.notes.append(f"{lost} of {len(made)} samples cannot take every kind of typo and were left out.")
    blocks, accuracy = {}, []
    for name, inputs in zip(recipes, zip(*complete, strict=True), strict=True):
        blocks[name] = delta_blocks(study, f"Measuring Δ: {name}", inputs)
        queries = [made.query("typo") for made in inputs]
        share = study.answers(f"Scoring: {name}", queries)["correct"].mean()
        low, high = wilson(share, len(inputs))
        accuracy.append({"typo": name, "accuracy": share, "low": low, "high": high, "n": len(inputs)})

    @cache
    def top(name: str, mask: tuple[bool, ...]) -> np.ndarray:
        return blocks[name].top("neuron", np.array(mask))

    def row(first: str, second: str) -> dict[str, object]:
        def statistic(mask: np.ndarray) -> float:
            return overlap(top(first, tuple(mask)), top(second, tuple(mask)))

        return {"first": first, "second": second, **overlap_row(blocks[first], "neuron", statistic)}

    return {
        "kind_overlap": pd.DataFrame([row(*names) for names in combinations(recipes, 2)]),
        "kind_accuracy": pd.DataFrame(accuracy),
    }


def _finding(tables: Tables, settings: TypoSettings) -> str:
    table, again = tables["kind_overlap"], f"{settings.kind}, drawn again"
    between = table.loc[table["second"] != again, "overlap"]
    same = row_of(table, first=settings.kind, second=again)
    return paragraphs(
        f"Any two kinds of typo have {between.min():.0%} to {between.max():.0%} of their typo neurons in common.",
        f"For comparison, two random draws of the same kind of typo have {same['overlap']:.0%} in common. This was "
        f"measured on {counted(same['n'], 'sample')}.",
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    samples = counted(tables["kind_overlap"]["n"].iloc[0], "sample")
    return f"Typo neurons were chosen again for each kind of typo ({', '.join(typo_kinds.TYPO_KINDS)}), on {samples}."


KINDS_OF_TYPO = Stage(
    name="kinds",
    question="Do different kinds of typo use the same neurons?",
    compute=kinds,
    tables={
        "kind_overlap": Table("How far two kinds' typo neurons agree", c.COMPARED | c.OVERLAP),
        "kind_accuracy": Table("Accuracy with each kind", {"typo": "The kind"} | c.ACCURACY),
    },
    cost=lambda settings, sizes: 6 * 80 * sizes.identify,
    finding=_finding,
    methods=_methods,
)
