"""Choosing the pairs for a circuit, and measuring circuits on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.errors import LesionError, Unavailable, keyword, listed
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.methods.faithfulness import NOTHING, judged, score_alike, summarised
from lesion.core.model.graph import Graph, graph_of
from lesion.core.runs.shards import stacked
from lesion.core.seeds import rng
from lesion.core.stages.pairs.ranking import PairStudy
from lesion.core.stages.sentences import counted
from lesion.core.stats.intervals import Arrays

#: Pairs in a shard.
SHARD = 10


def equal_lengths(study: PairStudy) -> set[int]:
    """The numbers of the samples whose two prompts are equally long. Others are refused, or left out by name."""
    lengths = [(sample, len(sample.pair.prompt), len(sample.pair.counterfactual)) for sample in study.samples]
    unequal = [
        f"row {sample.facts['row']}: the prompt has {own} tokens and the counterfactual {other}"
        for sample, own, other in lengths
        if own != other
    ]
    if unequal and not study.settings.drop_unequal:
        sentence = (
            "An edge acts at every position, so a prompt and its counterfactual need equal lengths. Reword these "
            f"pairs, or leave out unequal pairs ({keyword('drop_unequal', True)})."
        )
        raise LesionError(listed(sentence, unequal))
    if unequal:
        study.notes.append(
            listed(f"The circuit leaves out {counted(len(unequal), 'unequal pair')}:", unequal)
        )
    return {sample.number for sample, own, other in lengths if own == other}


def chosen(study: PairStudy, samples: Sequence[Sample], equal: set[int], use: str) -> list[Sample]:
    """Those of the samples that are `equal`, or a random `edge_samples` of them."""
    fitting, most = [sample for sample in samples if sample.number in equal], study.settings.edge_samples
    if not fitting:
        raise Unavailable(
            f"No pair of equal lengths is left to {use} a circuit on. Reword some, or add more."
        )
    if len(fitting) <= most:
        return fitting
    study.notes.append(
        f"A random {most:,} of {len(fitting):,} pairs are used to {use} the circuit. To use more, raise "
        f"{keyword('edge_samples')}."
    )
    picks = rng(study.settings.seed, "edges", use).sample(range(len(fitting)), most)
    return [fitting[pick] for pick in sorted(picks)]


def random_order(graph: Graph, seed: int) -> np.ndarray:
    return np.random.default_rng(rng(seed, "random edges").getrandbits(64)).permutation(len(graph))


def drawn_size(graph: Graph, sizes: Sequence[int], near_from: float) -> int:
    """Where faithfulness comes to stay near 1 or, if that is at none of these sizes, the nearest to 1%."""
    if near_from in sizes and near_from < len(graph):
        return int(near_from)
    return min(sizes, key=lambda size: abs(math.log(size / max(len(graph) // 100, 16))))


class CircuitEvaluator:
    """Some pairs, and what the model does on them through circuits."""

    def __init__(self, study: PairStudy, samples: Sequence[Sample]) -> None:
        self.study, self.samples, self.graph = study, samples, graph_of(study.info)
        self.pairs = [sample.pair for sample in samples]
        self.bootstrap = study.bootstrap(samples)
        #: Scores with all edges and with none.
        self.ends = self.scores("Running prompts and counterfactuals")
        #: Whether the metric cannot tell the prompts from their counterfactuals.
        self.alike = score_alike(self.ends["metric"], self.bootstrap)
        if self.alike and self.ends["kl"][:, 1].mean() < NOTHING:
            raise Unavailable(
                "The prompts and their counterfactuals score alike, and give the same next token, so no circuit "
                "has a faithfulness. Write counterfactuals that change the answer."
            )

    def self_check(self) -> None:
        list(
            self.study.map_shards("Checking the edge pass", 2, routines.circuits.check_edges, self.pairs[:2])
        )

    def scores(
        self,
        label: str,
        kept: Sequence[np.ndarray] = (),
        cut_out: Sequence[np.ndarray] = (),
        show: Callable[[Arrays], dict[str, pd.DataFrame]] | None = None,
    ) -> Arrays:
        """Pairs × (all edges, no edges, the circuits). `show` makes tables of the pairs so far."""
        routine, metric = routines.circuits.measure_circuits, self.study.settings.metric
        parts = self.study.map_shards(label, SHARD, routine, self.pairs, metric, kept=kept, cut_out=cut_out)
        return stacked(self.study.showing(parts, (lambda done: show(stacked(done))) if show else None))

    def rows(self, scores: Arrays, **labels: Any) -> pd.DataFrame:
        """A row for each circuit in the scores, which may be those of the first pairs alone."""
        table = judged(scores, self.study.bootstrap(self.samples[: len(scores["metric"])]))
        return pd.DataFrame(labels).join(table[2:].reset_index(drop=True))

    def summary(self, scores: Arrays, sizes: list[int]) -> dict[str, float]:
        return summarised(scores["metric"], sizes, len(self.graph), self.bootstrap) | {"n": len(self.pairs)}

    def cuts(self, name: str, circuits: Sequence[np.ndarray], control: int) -> pd.DataFrame:
        """The model without each of these circuits, and without `control` random edges."""
        circuits = [*circuits, random_order(self.graph, self.study.settings.seed)[:control]]
        scores = self.scores("Cutting the circuit out", cut_out=circuits)
        names = [name] * (len(circuits) - 1) + ["random"]
        return self.rows(scores, order=names, edges=[len(circuit) for circuit in circuits])

    def setup(self, circuit: int, identify: int) -> pd.DataFrame:
        metric, correct = self.ends["metric"].astype(float), self.ends["correct"]
        row: dict[str, Any] = {
            "layers": self.graph.layers,
            "heads": self.graph.heads,
            "parallel": self.graph.parallel,
            "hidden": self.study.shape.hidden,
            "edges": len(self.graph),
            "circuit": circuit,
            "identify": identify,
            "metric_all": metric[:, 0].mean(),
            "metric_none": metric[:, 1].mean(),
            **{
                name: float(value)
                for name, value in self.bootstrap.mean(-np.diff(metric)[:, 0], "gap_").items()
            },
            "kl_none": self.ends["kl"][:, 1].mean(dtype=float),
            "accuracy_all": correct[:, 0].mean(),
            "accuracy_none": correct[:, 1].mean(),
            "n": len(metric),
        }
        return pd.DataFrame([row])
