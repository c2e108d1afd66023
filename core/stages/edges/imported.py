"""The `graph` stage: another tool's circuit, measured on the user's pairs."""

import numpy as np
import pandas as pd

from lesion.core.data.reading import graphs
from lesion.core.experiments.samples import targets_table
from lesion.core.methods.faithfulness import NEAR, sizes_of
from lesion.core.model.graph import graph_of
from lesion.core.runs.run import Tables
from lesion.core.stages.edges import stored, words
from lesion.core.stages.edges.evaluator import CircuitEvaluator, chosen, drawn_size, equal_lengths
from lesion.core.stages.edges.stored import IMPORTED, Stored
from lesion.core.stages.pairs.ranking import PairStudy
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.sentences import counted, interval, paragraphs
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stages.tables import PAIR_TARGETS
from lesion.core.stats.intervals import Arrays

#: The curve of a file's edges from its highest score to its lowest, if some are negative.
SIGNED = "signed scores"


def checked(study: PairStudy) -> graphs.Imported:
    file = graphs.unpack(study.settings.graph)
    file.require(graph_of(study.info), study.shape.hidden, study.info.identity.name)
    return file


def compute(study: PairStudy) -> Tables:
    file = checked(study)
    graph, order = file.graph, file.order
    held_out = [sample for sample in study.samples if sample.role == "evaluate"]
    trial = CircuitEvaluator(study, chosen(study, held_out or study.samples, equal_lengths(study), "test"))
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
    signed = len(graph) in sizes and file.negative.any()
    if signed:
        by_score = file.signed_order
        circuits += [by_score[:size] for size in sizes]
        names += [SIGNED] * len(sizes)
        if (~file.negative).sum() < sizes[-2] and len(order) < len(graph):
            study.notes.append(
                f"The graph has no score for {counted(len(graph) - len(order), 'edge')}. For CPR they count as 0, "
                "as in MIB, and so rank above the negative ones. Among themselves they are in the model's order."
            )
    if len(file.circuit):
        circuits.append(file.circuit)
        names.append("marked")

    def curves(scores: Arrays) -> dict[str, pd.DataFrame]:
        return {IMPORTED.curves: trial.rows(scores, order=names, edges=[len(edges) for edges in circuits])}

    scores = trial.scores("Measuring the graph", circuits, show=curves)
    tables, circuit = curves(scores), file.circuit

    def summary_of(name: str) -> dict[str, float]:
        return trial.summary(
            {"metric": scores["metric"][:, [True, True, *(n == name for n in names)]]}, sizes
        )

    if sizes:
        summary = summary_of("scores")
        if signed:
            summary |= {name: area for name, area in summary_of(SIGNED).items() if name.startswith("cpr")}
        tables[IMPORTED.summary] = pd.DataFrame([summary])
        if not len(circuit):
            circuit = order[: drawn_size(graph, sizes, summary["near_from"])]
    listed = np.concatenate([order, np.setdiff1d(circuit, order)])
    return tables | {
        IMPORTED.edges: stored.edge_table(graph, listed).assign(
            rank=np.arange(1, len(listed) + 1),
            sign=np.pad(np.where(file.negative, -1, 1), (0, len(listed) - len(order))),
            in_graph=np.isin(listed, circuit),
        ),
        IMPORTED.cuts: trial.cuts("marked" if len(file.circuit) else "scores", [circuit], len(circuit)),
        IMPORTED.setup: trial.setup(len(circuit), 0),
        IMPORTED.pairs: targets_table(trial.samples),
    }


def _is_signed(circuit: Stored) -> bool:
    return bool((circuit.curves["order"] == SIGNED).any())


def finding(tables: Tables, settings: PatchSettings) -> str | None:
    if IMPORTED.setup not in tables:  # the curve is still filling in
        return None
    circuit = Stored(tables, IMPORTED)
    row = circuit.measured()
    assert row is not None
    opening = "The file marks" if circuit.has_marks else "The file marks no circuit, so these are its best"
    opening, cuts = f"{opening} {words.size(circuit)}.", words.cut_out(circuit, tables[IMPORTED.cuts])
    if pd.isna(row["faithfulness"]):
        return paragraphs(
            words.no_faithfulness(circuit, settings.metric), f"{opening} {words.kl(circuit, row)}", cuts
        )
    said = [
        f"{opening} Alone, they {words.recovered(row)} on {counted(circuit.setup['n'], 'pair')}.",
        words.kl(circuit, row),
        cuts,
    ]
    if IMPORTED.summary in tables and pd.notna((summary := tables[IMPORTED.summary].iloc[0])["cpr"]):
        cpr, cmd = interval(summary, "cpr", ".2f", "cpr_"), interval(summary, "cmd", ".3f", "cmd_")
        by_sign = (
            " CPR ranks the edges by their signed scores, and CMD by their magnitudes."
            if _is_signed(circuit)
            else ""
        )
        said.append(
            f"Over all sizes, the file's ranking has a CPR of {cpr} (higher is better) and a CMD of {cmd} (lower is "
            f"better).{by_sign} From {summary['near_from']:,.0f} edges on, it recovers between {1 - NEAR:.0%} and "
            f"{1 + NEAR:.0%}."
        )
    return paragraphs(*said)


def methods(tables: Tables, settings: PatchSettings) -> str:
    circuit = Stored(tables, IMPORTED)
    faithfulness = words.faithfulness(settings.metric, counted(circuit.setup["n"], "pair"))
    orders = ""
    if _is_signed(circuit):
        orders = " For CPR its edges were ranked by their signed scores, and for CMD by magnitude."
    return f"{words.PASS} The circuit was read from a file.{orders} {faithfulness}"


def cost(settings: PatchSettings, sizes: Sizes) -> float:
    return min(sizes.evaluate or sizes.samples, settings.edge_samples) * 18 * sizes.length


_ORDER = {
    "order": "`marked` for the file's circuit, `scores` for its best edges by magnitude, `signed scores` for those "
    "of highest score if any score is negative, or `random`"
}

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
                "sign": "Of the score: 1 or −1, or 0 if there is none",
                "in_graph": "Whether it is in the reported circuit",
            },
        ),
        IMPORTED.curves: Table(
            "The file's circuits", _ORDER | {"edges": "How many are in"} | stored.MEASURED
        ),
        IMPORTED.summary: Table(
            "The file's order in three numbers: CPR by signed score, and the others by magnitude",
            stored.AREAS,
        ),
        IMPORTED.cuts: Table(
            "The whole model without the circuit",
            _ORDER | {"edges": "How many are cut out"} | stored.MEASURED,
        ),
        IMPORTED.setup: stored.SETUP,
        IMPORTED.pairs: PAIR_TARGETS,
    },
    cost=cost,
    finding=finding,
    methods=methods,
    default=False,
    given=lambda settings: bool(settings.graph),
    changes=(
        "If the imported graph has negative scores, its CPR here is not MIB's, because an earlier Lesion kept only "
        "their magnitudes. Import the file again.",
    ),
)
