"""The `graph` stage: another tool's circuit, measured on the user's pairs."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lesion.core.data import graphs
from lesion.core.methods.faithfulness import NEAR, sizes_of
from lesion.core.methods.stats import Arrays
from lesion.core.model.graph import graph_of
from lesion.core.runs.run import Tables
from lesion.core.studies.circuits import stored, words
from lesion.core.studies.circuits.stored import IMPORTED, Stored
from lesion.core.studies.circuits.trial import Trial, chosen, drawn_size, equal_lengths
from lesion.core.studies.pairs import packed
from lesion.core.studies.sentences import counted, interval
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import Sizes, Stage, Table

if TYPE_CHECKING:
    from lesion.core.studies.pairs.study import PairStudy


def checked(study: "PairStudy[Any]") -> graphs.Imported:
    file = graphs.unpack(study.settings.graph)
    file.require(graph_of(study.card), study.shape.hidden, study.card.identity.name)
    return file


def compute(study: "PairStudy[Any]") -> Tables:
    file = checked(study)
    graph, order = file.graph, file.order
    held_out = [sample for sample in study.samples if sample.role == "evaluate"]
    trial = Trial(study, chosen(study, held_out or study.samples, equal_lengths(study), "test"))
    trial.self_check()

    sizes = [size for size in sizes_of(len(graph))[:-1] if size <= len(order)]
    if 0 < len(order) < len(graph) // 2:
        sizes = sorted({*sizes, len(order)})
        study.notes.append(
            f"The graph scores only {len(order):,} of the {len(graph):,} edges, so its curve ends there, and it has "
            "no CPR or CMD."
        )
    circuits, names = [order[:size] for size in sizes], ["scores"] * len(sizes)
    if len(order) >= len(graph) // 2:
        sizes.append(len(graph))
        circuits.append(np.arange(len(graph)))
        names.append("scores")
    if len(file.circuit):
        circuits.append(file.circuit)
        names.append("marked")

    def curves(scores: Arrays) -> dict[str, pd.DataFrame]:
        return {IMPORTED.curves: trial.rows(scores, order=names, edges=[len(edges) for edges in circuits])}

    scores = trial.scores("Measuring the graph", circuits, show=curves)
    tables, circuit = curves(scores), file.circuit
    if sizes:
        summary = trial.summary({"metric": scores["metric"][:, : 2 + len(sizes)]}, sizes)
        tables[IMPORTED.summary] = pd.DataFrame([summary])
        if not len(circuit):
            circuit = order[: drawn_size(graph, sizes, summary["near_from"])]
    listed = np.concatenate([order, np.setdiff1d(circuit, order)])
    return tables | {
        IMPORTED.edges: stored.edge_table(graph, listed).assign(
            rank=np.arange(1, len(listed) + 1), in_graph=np.isin(listed, circuit)
        ),
        IMPORTED.cuts: trial.cuts(names[-1], [circuit], len(circuit)),
        IMPORTED.setup: trial.setup(len(circuit), 0),
        IMPORTED.pairs: packed.pairs_table(trial.samples),
    }


def finding(tables: Tables, settings: PatchSettings) -> str | None:
    if IMPORTED.setup not in tables:  # the curve is still filling in
        return None
    circuit = Stored(tables, IMPORTED)
    row = circuit.measured()
    assert row is not None
    if circuit.has_marks:
        sentences = [f"The file marks {words.size(circuit)}."]
    else:
        sentences = [f"The file marks no circuit, so this is of its best {words.size(circuit)}."]
    if pd.isna(row["faithfulness"]):
        sentences += [f"Their {words.kl(circuit, row)}.", words.cut_out(circuit, tables[IMPORTED.cuts])]
        return " ".join([words.no_faithfulness(circuit, settings.metric), *sentences])
    sentences += [
        f"Alone they have a faithfulness of {interval(row, 'faithfulness', '.2f')} on "
        f"{counted(circuit.setup['n'], 'pair')}, and their {words.kl(circuit, row)}.",
        words.cut_out(circuit, tables[IMPORTED.cuts]),
    ]
    if IMPORTED.summary in tables and pd.notna((summary := tables[IMPORTED.summary].iloc[0])["cpr"]):
        sentences.append(
            f"Ranked by the magnitude of its scores, it has a CPR of {interval(summary, 'cpr', '.2f', 'cpr_')} and a "
            f"CMD of {interval(summary, 'cmd', '.3f', 'cmd_')}, and stays within {NEAR} of 1 from "
            f"{summary['near_from']:,.0f} edges on."
        )
    return " ".join(sentences)


def methods(tables: Tables, settings: PatchSettings) -> str:
    pairs = counted(Stored(tables, IMPORTED).setup["n"], "pair")
    return f"{words.PASS} The circuit was read from a file. {words.faithfulness(settings.metric, pairs)}"


def cost(settings: PatchSettings, sizes: Sizes) -> float:
    return min(sizes.evaluate or sizes.samples, settings.edge_samples) * 18 * sizes.length


_ORDER = {"order": "`marked` for the file's circuit, `scores` for its best edges by magnitude, or `random`"}

STAGE = Stage(
    name="graph",
    question="How faithful is the imported circuit?",
    compute=compute,
    check=checked,
    tables={
        IMPORTED.edges: Table(
            "The file's edges that have a score or are marked",
            stored.EDGE
            | {
                "rank": "From 1, by the magnitude of the score. Edges with none come last",
                "in_graph": "Whether it is in the reported circuit",
            },
        ),
        IMPORTED.curves: Table(
            "The file's circuits", _ORDER | {"edges": "How many are in"} | stored.MEASURED
        ),
        IMPORTED.summary: Table("The curve of the file's scores in three numbers", stored.AREAS),
        IMPORTED.cuts: Table(
            "The whole model without the circuit",
            _ORDER | {"edges": "How many are cut out"} | stored.MEASURED,
        ),
        IMPORTED.setup: stored.SETUP,
        IMPORTED.pairs: packed.PAIRS,
    },
    cost=cost,
    finding=finding,
    methods=methods,
    default=False,
    given="graph",
)
