"""Arithmetic's `neurons` stage, which adds when the strongest neurons fire."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from lesion.core.methods import routines
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import stacked
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.neurons import NEURONS, neurons
from lesion.core.stages.stage import Table
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.arithmetic.build import ArithmeticStudy, screened_sums


def grid_table(prompts: pd.DataFrame, arrays: Arrays, units: Sequence[Unit]) -> pd.DataFrame:
    """Each neuron's activation at the last token of every prompt of the A × B grid."""
    last = arrays["activation"][np.cumsum(prompts["ids"].map(len).to_numpy()) - 1]
    cells = prompts[["a", "b", "prompt"]]
    frames = [
        cells.assign(layer=u.layer, neuron=u.number, activation=last[:, n]) for n, u in enumerate(units)
    ]
    return pd.concat(frames, ignore_index=True)


def neurons_with_grids(study: ArithmeticStudy) -> Tables:
    """The `neurons` stage, with the strongest neurons' activations over all A and B in one sentence."""
    tables = dict(neurons(study))
    if "neurons" not in tables:
        return tables
    plain = [p for p in screened_sums(study).problems if "A1" not in p.template.slots] or screened_sums(
        study
    ).problems
    answered = Counter(problem.template.name for problem in plain)
    problem = max(plain, key=lambda p: (answered[p.template.name], -len(p.prompt)))
    cells = [problem.with_numbers(a, b, (a + b) % 10) for a, b in product(range(1, 10), repeat=2)]
    prompts = pd.DataFrame(
        {
            "a": int(cell.fills["A"]),
            "b": int(cell.fills["B"]),
            "prompt": cell.prompt,
            "ids": list(query.prompt),
        }
        for cell in cells
        if (query := cell.query(study.tokens))
    )
    exact = tables["neurons"][tables["neurons"]["exact"]].sort_values("effect", key=abs, ascending=False)
    units = [study.shape.unit("neuron", flat) for flat in exact.index]
    rows = [tuple(ids) for ids in prompts["ids"]]
    routine = routines.behaviour.neuron_activations
    arrays = stacked(study.map_shards("Reading neurons over A × B", 27, routine, rows, units))
    return tables | {"grid_prompts": prompts, "neuron_grid": grid_table(prompts, arrays, units)}


_CELL = {"a": "The first operand", "b": "The second", "prompt": "The sentence with those two"}
NEURONS_WITH_GRIDS = replace(
    NEURONS,
    compute=neurons_with_grids,
    tables={
        **NEURONS.tables,
        "grid_prompts": Table("One sentence with every two operands", _CELL | {"ids": "Its tokens"}),
        "neuron_grid": Table(
            "The strongest neurons on those prompts", _CELL | c.NEURON | {"activation": "At the last token"}
        ),
    },
)
