"""A close look at any one head or neuron of a stored run, computed when it is asked for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from lesion.core.data.papers.typos import INPUTS
from lesion.core.experiments.samples import ids_of
from lesion.core.methods import routines
from lesion.core.model.tokens import Ids
from lesion.core.model.units import Unit
from lesion.core.runs.run import Run
from lesion.core.stats.intervals import Arrays
from lesion.core.tasks.arithmetic.behaviour import head_tokens, sentence_ids
from lesion.core.tasks.arithmetic.neurons import grid_table
from lesion.core.tasks.typos.deltas import attention_table

if TYPE_CHECKING:
    from lesion.core.engine.model import Model
    from lesion.core.methods.behaviour import LastPositions

_SEARCHED, _SHOWN = 100, 4
_LATEST: WeakKeyDictionary["Model", "LastPositions"] = WeakKeyDictionary()


def _last_rows(model: "Model", rows: Sequence[Ids], head: Unit) -> Arrays:
    """Return `last_rows` for one head. The pass is kept for other heads, until the rows change."""
    kept = _LATEST.get(model)
    if kept is None or kept.rows != rows:
        kept = _LATEST[model] = routines.behaviour.LastPositions(model, rows)
    return kept.arrays(model, [head])


def head_behaviour(model: "Model", run: Run, head: Unit) -> pd.DataFrame:
    """What `behaviour_tokens` holds for the key heads, for any head."""
    sentences = run["behaviour_sentences"]
    sentences = sentences[sentences["sentence"] < np.where(sentences["sentences"] == "addition", 40, 3)]
    return head_tokens(sentences, _last_rows(model, sentence_ids(sentences), head), [head], model.shape)


def neuron_grid(model: "Model", run: Run, neuron: Unit) -> pd.DataFrame:
    prompts = run["grid_prompts"]
    return grid_table(
        prompts,
        routines.behaviour.neuron_activations(model, [ids_of(ids) for ids in prompts["ids"]], [neuron]),
        [neuron],
    )


def head_attention(model: "Model", run: Run, head: Unit, sample: int) -> pd.DataFrame:
    """A head's maps on one word's three inputs."""
    row = run["samples"].set_index("sample").loc[sample]
    return attention_table(
        routines.behaviour.attention_maps(model, [ids_of(row[f"{name}_ids"]) for name in INPUTS], [head]),
        [head],
    )


def exciting_samples(model: "Model", run: Run, neuron: Unit) -> pd.DataFrame:
    """The identify samples whose typo input excites a neuron most, token by token in all three inputs."""

    def activations(cells: pd.Series) -> list[np.ndarray]:
        rows = [ids_of(cell) for cell in cells]
        values = routines.behaviour.neuron_activations(model, rows, [neuron])["activation"][:, 0]
        return np.split(values, np.cumsum([len(row) for row in rows])[:-1])

    samples = run["samples"].query("role == 'identify'")[:_SEARCHED]
    marked = zip(activations(samples["typo_ids"]), samples["typo_marked"], strict=True)
    samples = samples.assign(score=[values[positions].mean() for values, positions in marked]).nlargest(
        _SHOWN, "score"
    )
    frames = [
        samples[["sample", "word", "score"]].assign(
            input=name,
            tokens=samples[f"{name}_tokens"],
            marked=samples[f"{name}_marked"],
            activations=pd.Series(activations(samples[f"{name}_ids"]), samples.index, object),
        )
        for name in INPUTS
    ]
    return pd.concat(frames).sort_values(["score", "sample"], ascending=False, kind="stable")


def on_samples(model: "Model", run: Run, unit: Unit) -> pd.DataFrame:
    """On a pair study's first prompts: a head's attention from the last position, or a neuron's activation."""
    samples = run["samples"][:6]
    rows = [ids_of(cell) for cell in samples["prompt_ids"]]
    if unit.kind == "head":
        values = _last_rows(model, rows, unit)["attention"][:, 0]
    else:
        values = routines.behaviour.neuron_activations(model, rows, [unit])["activation"][:, 0]
    by_row = np.split(values, np.cumsum([len(row) for row in rows])[:-1])
    return pd.DataFrame({"tokens": list(samples["prompt_tokens"]), "values": pd.Series(by_row, dtype=object)})
