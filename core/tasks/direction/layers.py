"""The `layers` stage: the direction at every layer, how well it separates, and the layer at which it is kept."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

from lesion.core.errors import LesionError, Unavailable, listed_in_words
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import lengths_of
from lesion.core.methods import routines
from lesion.core.methods.effects import unit_columns
from lesion.core.model.control_vectors import ControlVector, as_gguf
from lesion.core.model.directions import Direction
from lesion.core.model.units import KINDS, Kind
from lesion.core.runs.directions import direction_in, name_of
from lesion.core.runs.run import Run, Tables, shape_of
from lesion.core.runs.shards import summed
from lesion.core.seeds import rng
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, interval, paragraphs, unit_names
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.study import once
from lesion.core.stats import separation
from lesion.core.stats.contrasts import FULL_DRAWS
from lesion.core.stats.intervals import Arrays, largest
from lesion.core.tasks.direction import naming
from lesion.core.tasks.direction.replies import with_own_replies
from lesion.core.tasks.direction.scores import adding, per_strength
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.direction.texts import DirectionStudy, as_read, at_most, in_first, third

#: llama.cpp cannot add a vector to the stream before this layer.
_FIRST_LAYER = 2
#: At how many layers steering is measured, and on how many texts of each set.
_MEASURED, _CHOOSING = 3, 16


def _shard_size(samples: Sequence[Sample]) -> int:
    return max(64, len(samples) // 32)  # a shard holds sums for every unit, so there are never many


def _counts(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([in_first(samples).sum(), (~in_first(samples)).sum()])


def _shuffles(labels: list[bool], seed: int) -> list[tuple[bool, ...]]:
    """Return the labels, and then 19 other orders of them. They repeat only if there are not so many."""
    found, wanted = {tuple(labels): None}, min(1 + FULL_DRAWS, math.comb(len(labels), sum(labels)))
    for draw in itertools.count():
        if len(found) == wanted:
            break
        found[tuple(rng(seed, "labels", draw).sample(labels, len(labels)))] = None
    return list(itertools.islice(itertools.cycle(found), 1 + FULL_DRAWS))


@once
def _sums(study: DirectionStudy) -> Arrays:
    if study.settings.tested:
        raise Unavailable("A direction was given to test, so none was found from these texts.")
    samples = third(study, "find")
    labels = zip(*_shuffles(in_first(samples).tolist(), study.settings.seed), strict=True)
    rows = [(as_read(study, sample), own) for sample, own in zip(samples, labels, strict=True)]
    return summed(
        study.map_shards("Reading the texts", _shard_size(samples), routines.states.state_sums, rows)
    )


@once
def _means(study: DirectionStudy) -> tuple[np.ndarray, np.ndarray]:
    """Return each set's mean state, as labellings × layers × hidden. The true labels come first."""
    sums, (first, second) = _sums(study), _counts(third(study, "find"))
    return sums["first"] / first, (sums["all"] - sums["first"]) / second


@once
def _vectors(study: DirectionStudy) -> np.ndarray:
    """Return labellings × layers × hidden: the direction, and then its controls, each at its own length."""
    return np.asarray(np.subtract(*_means(study)))


@once
def _steering_by_layer(study: DirectionStudy) -> pd.DataFrame:
    """Return each layer's estimated effect on the steering score and, for the most promising, the measured one."""
    vectors = _vectors(study)[0].astype(np.float32)
    samples = with_own_replies(
        study, at_most(study, third(study, "choose"), _CHOOSING, "The layer was chosen")
    )
    first, lengths = in_first(samples), lengths_of(samples)
    weights = np.where(first, 1 / lengths[first].sum(), -1 / lengths[~first].sum()).tolist()
    rows = [(sample.inputs["prompt"], weight) for sample, weight in zip(samples, weights, strict=True)]
    study.advance("Estimating the effect of every layer", 0, 0)
    estimates = study.runner.call(routines.states.steering_estimates, rows, vectors)["estimates"]
    lowest = min(_FIRST_LAYER, study.shape.layers - 1)
    layers = (lowest + largest(estimates[lowest:], _MEASURED)).tolist()
    conditions = [
        Condition(adding(Direction(study.settings.name, n, vectors[n : n + 1]), x), {"strength": x})
        for n in layers
        for x in (1.0, -1.0)
    ]
    measured = np.full(len(estimates), np.nan)
    measured[layers] = per_strength(study.measure("Choosing the layer", samples, conditions)).mean(axis=0)
    return pd.DataFrame({"steering": measured, "estimate": estimates})


@once
def at_own_lengths(study: DirectionStudy) -> Direction:
    """Return the direction with its controls as they were found, which makes their test a permutation test."""
    layer = int(np.nanargmax(_steering_by_layer(study)["steering"]))
    if np.linalg.norm((vectors := _vectors(study)[:, layer])[0]) < 1e-6:
        raise LesionError(
            "The model's states are the same on both sets, so there is no direction between them."
        )
    return Direction(study.settings.name, layer, vectors.astype(np.float32))


@once
def chosen_direction(study: DirectionStudy) -> Direction:
    """Return the direction as it is saved. Its controls have its length, since on another task length alone harms."""
    layer = at_own_lengths(study).layer
    vectors, second = _vectors(study)[:, layer], _means(study)[1][0, layer]
    lengths = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    vectors = vectors * lengths[0] / lengths
    return Direction(
        study.settings.name, layer, vectors.astype(np.float32), vectors @ second / lengths[0] ** 2
    )


def _units_table(study: DirectionStudy, kind: Kind, difference: np.ndarray, tested: Arrays) -> pd.DataFrame:
    sums, finding, testing = _sums(study), _counts(third(study, "find")), _counts(third(study, "test"))

    def by_unit(columns: np.ndarray) -> np.ndarray:
        return np.asarray(columns.reshape(study.shape.count(kind), -1).sum(axis=1))

    found = np.sqrt(
        by_unit(difference**2) / by_unit(separation.spread(sums[kind], sums[f"{kind}_squares"], finding))
    )
    held_out = separation.standardised(tested[kind], tested[f"{kind}_squares"], testing)
    table = unit_columns(study.shape, kind).assign(found=found, **held_out, n=testing.sum())
    return table.assign(higher_in_first=difference.ravel() > 0) if kind == "neuron" else table


def _compute(study: DirectionStudy) -> Tables:
    direction, sums, samples = chosen_direction(study), _sums(study), third(study, "test")
    first, (one, other) = in_first(samples), _counts(third(study, "find"))
    kinds = [kind for kind in KINDS if kind in sums]
    differences: Arrays = {
        kind: (sums[kind][0] / one - sums[kind][1] / other).astype(np.float32) for kind in kinds
    }
    rows = [(as_read(study, sample), (bool(side),)) for sample, side in zip(samples, first, strict=True)]
    stream: list[np.ndarray] = []
    tested: Arrays = {}
    for part in study.map_shards(
        "Reading held-out texts",
        _shard_size(samples),
        routines.states.projections,
        rows,
        differences | {"resid": _vectors(study)[0].astype(np.float32)},
    ):
        stream.append(part["resid"])
        tested = summed([tested, {name: part[name] for name in part if name != "resid"}])
    projected, numbers = np.concatenate(stream), np.arange(study.shape.layers)
    layers = pd.DataFrame(
        {"layer": numbers} | separation.auc(projected[first], projected[~first], study.settings.seed)
    )
    layers = layers.assign(chosen=numbers == direction.layer, n=len(samples)).join(_steering_by_layer(study))
    vectors = pd.DataFrame({"draw": range(len(direction.vectors)), "layer": direction.layer})
    vectors = vectors.assign(
        values=list(direction.vectors),
        family=study.info.config.model_type,
        second_mean=direction.second_means,
    )
    units = {f"{kind}s": _units_table(study, kind, differences[kind], tested) for kind in kinds}
    naming.take_over(study)
    return {"layers": layers, "direction": vectors, **units}


def most_different(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return the rows of the units that differ most on the finding texts, with their names."""
    rows = table.nlargest(count, "found")
    return rows.assign(unit=unit_names(rows))


def _finding(tables: Tables, settings: DirectionSettings) -> str:
    row, (first, second) = tables["layers"].query("chosen").iloc[0], settings.labels
    tells = "tells" if row["low"] > 0.5 else "is not shown to tell"
    units = [
        f"{kind}s {listed_in_words(list(most_different(tables[f'{kind}s'], 3)['unit']))}"
        for kind in ("neuron", "head")
        if f"{kind}s" in tables
    ]
    return paragraphs(
        f"At layer {row['layer']}, one direction {tells} “{first}” from “{second}” on "
        f"{counted(row['n'], 'held-out text')}: its AUC is {interval(row, 'auc', '.2f')}, where guessing gives 0.5.",
        f"It is saved as d:{settings.name}. That layer was chosen because adding the direction there steered most. "
        "An AUC can show that the model represents the difference. Whether it uses it is for steering to show.",
        f"On the texts that found it, the units that differ most between the sets are {', and '.join(units)}.",
    )


def _methods(tables: Tables, settings: DirectionSettings) -> str:
    state = "at its last token" if settings.chat else "as a mean over its tokens but the first"
    if any(text.message is not None for text, _ in settings.texts(True)):
        state = "as a mean over the tokens of the answer alone"
    return (
        f"A text's state was the residual stream that enters a layer, {state}, and the direction was the first set's "
        "mean state less the second's. Its effect on the steering score was estimated for every layer by a "
        f"gradient, and measured at the {tables['layers']['steering'].notna().sum()} most promising, from layer "
        f"{_FIRST_LAYER} on. Separation is the AUC of the test texts' projections, with a 95% bootstrap interval "
        "that is never narrower than Wilson's."
    )


def _safetensors(run: Run) -> bytes:
    direction, model = direction_in(run, name_of(run)), run.record["model"]
    about = {"layer": str(direction.layer), "model": Path(model["name"]).name, "revision": model["revision"]}
    return safetensors.numpy.save({"direction": direction.vectors[0]}, about)


def _gguf(run: Run) -> bytes:
    vector = ControlVector(direction_in(run, name_of(run)).by_layer(), at_first_token=False)
    return as_gguf(vector, run["direction"]["family"][0], shape_of(run).layers)


_DIFFERENCE = (
    {
        "found": "The distance between the sets' means on the finding texts, in standard deviations within a set"
    }
    | c.bounded("effect", "Cohen's d on the test texts, along that same difference. Above 0, it holds up", "")
    | c.N
)
LAYERS = Stage(
    name="layers",
    question="Does one direction tell the two sets apart?",
    compute=_compute,
    check=naming.require_free,
    tables={
        "layers": Table(
            "The direction at each layer",
            c.LAYER
            | c.bounded(
                "auc",
                "How often a test text of the first set lies further along it than one of the second",
                "",
            )
            | {"chosen": "Whether this is the layer of the saved direction"}
            | c.N
            | {
                "steering": "The statistic of the steering test on the choosing texts, where that was measured"
            }
            | {"estimate": "The same by a gradient"},
        ),
        "direction": Table(
            "The saved direction and its controls",
            {"draw": "0 for the direction, and from 1 for those found with shuffled labels"}
            | c.LAYER
            | {"values": "The vector", "family": "The model's architecture"}
            | {"second_mean": "Where the second set's mean lies along it, in lengths of it from zero"},
        ),
        "heads": Table("How far each head's output differs between the sets", c.HEAD | _DIFFERENCE),
        "neurons": Table(
            "The same for each neuron",
            c.NEURON
            | _DIFFERENCE
            | {"higher_in_first": "Whether it was higher on the first set's finding texts"},
        ),
    },
    cost=lambda settings, sizes: (2 * sizes.identify + 8 * min(sizes.identify, 2 * _CHOOSING)) * sizes.length,
    finding=_finding,
    methods=_methods,
    files={"direction.safetensors": _safetensors, "direction.gguf": _gguf},
    changes=(
        "An earlier Lesion found this direction, and did not keep its second set's mean. So it can be added or zeroed, "
        "but not set to that mean. Run it again for that.",
    ),
)
