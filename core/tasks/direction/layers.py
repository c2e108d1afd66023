"""The `layers` stage: the direction at every layer, how well it separates, and the layer at which it is kept."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

from lesion.core.errors import LesionError
from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.samples import Sample
from lesion.core.experiments.spared_text import lengths_of
from lesion.core.methods import routines
from lesion.core.methods.effects import unit_columns
from lesion.core.model.directions import Direction
from lesion.core.model.units import KINDS, Kind
from lesion.core.runs.directions import direction_in, name_of
from lesion.core.runs.run import Run, Tables, shape_of
from lesion.core.runs.shards import summed
from lesion.core.seeds import rng
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import counted, interval, listed_in_words, paragraphs, unit_names
from lesion.core.stages.stage import Stage, Table
from lesion.core.stages.study import once
from lesion.core.stats import separation
from lesion.core.stats.contrasts import FULL_DRAWS
from lesion.core.stats.intervals import Arrays, largest
from lesion.core.tasks.direction.scores import adding, steering_scores
from lesion.core.tasks.direction.settings import DirectionSettings
from lesion.core.tasks.direction.texts import DirectionStudy, in_first, third

#: llama.cpp cannot add a vector to the stream before this layer.
_FIRST_LAYER = 2
#: At how many layers steering is measured, and on how many texts of each set.
_MEASURED, _CHOOSING = 3, 16


def _shard_size(samples: Sequence[Sample]) -> int:
    return max(64, len(samples) // 32)  # a shard holds sums for every unit, so there are never many


def _counts(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([in_first(samples).sum(), (~in_first(samples)).sum()])


@once
def _sums(study: DirectionStudy) -> Arrays:
    samples = third(study, "find")
    labels = in_first(samples).tolist()
    shuffles = [
        rng(study.settings.seed, "labels", draw).sample(labels, len(labels)) for draw in range(FULL_DRAWS)
    ]
    rows = [
        (sample.ids("whole"), own)
        for sample, own in zip(samples, zip(labels, *shuffles, strict=True), strict=True)
    ]
    size, routine = _shard_size(samples), routines.states.state_sums
    return summed(study.map_shards("Reading the texts", size, routine, rows, study.settings.chat))


@once
def _vectors(study: DirectionStudy) -> np.ndarray:
    """Return labellings × layers × hidden: the direction, and then its controls at the same length."""
    sums, (first, second) = _sums(study), _counts(third(study, "find"))
    vectors = sums["first"] / first - (sums["all"] - sums["first"]) / second
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors * lengths[0] / np.maximum(lengths, 1e-30), np.float32)


@once
def _steering_by_layer(study: DirectionStudy) -> pd.DataFrame:
    """Return each layer's estimated effect on the steering score and, for the most promising, the measured one."""
    every, vectors = third(study, "choose"), _vectors(study)
    samples = [
        s for side in (True, False) for s in [s for s in every if s.facts["first"] == side][:_CHOOSING]
    ]
    if len(samples) < len(every):
        study.note(
            f"The layer was chosen on {len(samples)} of the {len(every):,} texts that were set aside for that."
        )
    first, lengths = in_first(samples), lengths_of(samples)
    weights = np.where(first, 1 / lengths[first].sum(), -1 / lengths[~first].sum()).tolist()
    rows = [(sample.inputs["prompt"], weight) for sample, weight in zip(samples, weights, strict=True)]
    study.advance("Estimating the effect of every layer", 0, 0)
    estimates = study.runner.call(routines.states.steering_estimates, rows, vectors[0])["estimates"]
    lowest = min(_FIRST_LAYER, study.shape.layers - 1)
    layers = (lowest + largest(estimates[lowest:], _MEASURED)).tolist()
    conditions = [Condition(adding(Direction(study.settings.name, n, vectors[:1, n]), 1.0)) for n in layers]
    measured = np.full(len(estimates), np.nan)
    measured[layers] = steering_scores(study.measure("Choosing the layer", samples, conditions)).mean(axis=0)
    return pd.DataFrame({"steering": measured, "estimate": estimates})


@once
def chosen_direction(study: DirectionStudy) -> Direction:
    layer = int(np.nanargmax(_steering_by_layer(study)["steering"]))
    if np.linalg.norm(vectors := _vectors(study)[:, layer], axis=-1)[0] < 1e-6:
        raise LesionError(
            "The model's states are the same on both sets, so there is no direction between them."
        )
    return Direction(study.settings.name, layer, vectors)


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
    rows = [(sample.ids("whole"), (bool(side),)) for sample, side in zip(samples, first, strict=True)]
    stream: list[np.ndarray] = []
    tested: Arrays = {}
    for part in study.map_shards(
        "Reading held-out texts",
        _shard_size(samples),
        routines.states.projections,
        rows,
        study.settings.chat,
        differences | {"resid": _vectors(study)[0]},
    ):
        stream.append(part["resid"])
        tested = summed([tested, {name: part[name] for name in part if name != "resid"}])
    projected, numbers = np.concatenate(stream), np.arange(study.shape.layers)
    layers = pd.DataFrame(
        {"layer": numbers} | separation.auc(projected[first], projected[~first], study.settings.seed)
    )
    layers = layers.assign(chosen=numbers == direction.layer, n=len(samples)).join(_steering_by_layer(study))
    vectors = pd.DataFrame({"draw": range(len(direction.vectors)), "layer": direction.layer})
    return {
        "layers": layers,
        "direction": vectors.assign(values=list(direction.vectors), family=study.info.config.model_type),
        **{f"{kind}s": _units_table(study, kind, differences[kind], tested) for kind in kinds},
    }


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
    """Return llama.cpp's control vector, whose tensor n is added to the output of layer n. It has none for layer 0."""
    import gguf

    direction = direction_in(run, name_of(run))
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder) / "direction.gguf", "controlvector")
        writer.add_string("controlvector.model_hint", run["direction"]["family"][0])
        writer.add_uint32("controlvector.layer_count", shape_of(run).layers - 1)
        writer.add_tensor(f"direction.{direction.layer - 1}", direction.vectors[0])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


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
                "steering": "What adding it does to the steering score of the choosing texts, where that was measured"
            }
            | {"estimate": "The same by a gradient"},
        ),
        "direction": Table(
            "The saved direction and its controls",
            {"draw": "0 for the direction, and from 1 for those found with shuffled labels"}
            | c.LAYER
            | {"values": "The vector", "family": "The model's architecture"},
        ),
        "heads": Table("How far each head's output differs between the sets", c.HEAD | _DIFFERENCE),
        "neurons": Table(
            "The same for each neuron",
            c.NEURON
            | _DIFFERENCE
            | {"higher_in_first": "Whether it was higher on the first set's finding texts"},
        ),
    },
    cost=lambda settings, sizes: (2 * sizes.identify + 6 * min(sizes.identify, 2 * _CHOOSING)) * sizes.length,
    finding=_finding,
    methods=_methods,
    files={"direction.safetensors": _safetensors, "direction.gguf": _gguf},
)
