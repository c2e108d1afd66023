"""The `edges` stage: the few edges that alone do the task, found on some pairs and measured on others."""

from typing import Any

import numpy as np
import pandas as pd

from lesion.core.experiments.samples import targets_table
from lesion.core.methods.faithfulness import NEAR, sizes_of
from lesion.core.model.graph import Graph, graph_of
from lesion.core.runs import upgrade
from lesion.core.runs.run import Tables
from lesion.core.stages.edges import orders, stored, words
from lesion.core.stages.edges.evaluator import (
    CircuitEvaluator,
    chosen,
    drawn_size,
    equal_lengths,
    random_order,
)
from lesion.core.stages.edges.stored import FOUND, Stored
from lesion.core.stages.pairs.ranking import PairStudy
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.sentences import counted, interval, paragraphs, row_of
from lesion.core.stages.stage import Sizes, Stage, Table
from lesion.core.stages.tables import PAIR_TARGETS, labelled
from lesion.core.stats.intervals import Arrays

#: `edges` lists this many edges, or this share of them if that is more.
_LISTED, _LISTED_SHARE = 50_000, 0.05


def _agreement(graph: Graph, first: np.ndarray, other: np.ndarray, sizes: list[int]) -> pd.DataFrame:
    """How alike two orders' beginnings are, in their edges and in the heads and MLPs that those join."""
    rows = []
    for size in sizes:
        ours, theirs = graph.units(first[:size]), graph.units(other[:size])
        rows.append(
            {
                "edges": size,
                "overlap": np.isin(first[:size], other[:size]).mean(),
                "chance": size / len(graph),
                "units": len(ours),
                "units_shared": len(ours & theirs),
            }
        )
    return pd.DataFrame(rows)


def _listed(graph: Graph, scores: np.ndarray, numbers: np.ndarray) -> pd.DataFrame:
    """The learned scores are logarithms. Other tools rank by magnitude, so these are positive."""
    return stored.edge_table(graph, numbers).assign(
        score=np.exp(scores[numbers]), rank=np.arange(1, len(numbers) + 1)
    )


def compute(study: PairStudy) -> Tables:
    settings, graph, equal = study.settings, graph_of(study.info), equal_lengths(study)
    tested, found = chosen(study, study.evaluate, equal, "test"), chosen(study, study.identify, equal, "find")
    test, find = CircuitEvaluator(study, tested), CircuitEvaluator(study, found)
    find.self_check()
    if find.alike:
        study.notes.append(
            "On the pairs that find the circuit, prompts and counterfactuals score alike, so the search follows "
            "KL alone."
        )
    if settings.reverse:
        study.notes.append(
            "Patching in reverse does not apply to edges: a circuit always runs on the prompt."
        )

    sizes, seeds = sizes_of(len(graph)), [settings.seed + number for number in range(settings.edge_seeds)]
    curves: dict[str, pd.DataFrame] = {}
    summaries: list[dict[str, Any]] = []

    def measure(label: str, name: str, order: np.ndarray, seed: int = settings.seed) -> pd.DataFrame:
        def so_far(scores: Arrays) -> dict[str, pd.DataFrame]:
            return {FOUND.curves: labelled("order", curves | {name: test.rows(scores, edges=sizes)})}

        show = so_far if seed == settings.seed else None
        scores = test.scores(f"Measuring {label}", [order[:size] for size in sizes], show=show)
        summaries.append({"order": name, "seed": seed} | test.summary(scores, sizes))
        return test.rows(scores, edges=sizes)

    attributed = orders.attribute(find)
    start = orders.ranked(np.abs(attributed))
    curves["eap-ig"] = measure("EAP-IG's circuits", "eap-ig", start)
    curves["random"] = measure("random circuits", "random", random_order(graph, settings.seed))
    scores = dict(zip(seeds, orders.learn(find, start, seeds), strict=True))
    others = {seed: orders.ranked(scores[seed]) for seed in seeds}
    order = others.pop(settings.seed)
    curves = {"learned": measure("the learned circuits", "learned", order)} | curves

    listed = order[: max(_LISTED, int(_LISTED_SHARE * len(graph)) + 1)]
    size = drawn_size(graph, [size for size in sizes if size <= len(listed)], summaries[-1]["near_from"])
    small = [count for count in sizes if count <= max(size, len(graph) // 100, 16)]
    if len(listed) < len(graph):
        study.notes.append(f"The table of edges, and graph.json, list the best {len(listed):,} edges.")
    tables = {
        FOUND.edges: _listed(graph, scores[settings.seed], listed).assign(
            in_graph=np.arange(len(listed)) < size,
            eap_ig=attributed[listed].astype(np.float32),
            eap_ig_rank=np.argsort(start)[listed] + 1,
        ),
        FOUND.curves: labelled("order", curves),
        FOUND.cuts: test.cuts("learned", [order[:count] for count in small], size),
        FOUND.setup: test.setup(size, len(found)).assign(
            hard_steps=orders.hard_steps(settings.edge_steps), steps_at_once=orders.STEPS_AT_ONCE
        ),
        FOUND.pairs: targets_table([*found, *tested]),
    }
    if others:
        by_seed = {
            "faithfulness_seeds": lambda seed: measure(
                f"seed {seed}'s circuits", "learned", others[seed], seed
            ),
            "edges_seeds": lambda seed: _listed(graph, scores[seed], others[seed][: small[-1]]),
            "edge_agreement": lambda seed: _agreement(graph, order, others[seed], sizes[:-1]),
        }
        tables |= {
            name: labelled("seed", {seed: make(seed) for seed in others}) for name, make in by_seed.items()
        }
    return tables | {FOUND.summary: pd.DataFrame(summaries[2:] + summaries[:2])}


def _kept(circuit: Stored, summary: pd.DataFrame, settings: PatchSettings) -> str:
    """What the circuit alone does, beside EAP-IG's of its size."""
    count = circuit.setup["circuit"]
    own, baseline = (row_of(circuit.curves, order=name, edges=count) for name in ("learned", "eap-ig"))
    if pd.isna(own["faithfulness"]):
        return paragraphs(
            words.no_faithfulness(circuit, settings.metric),
            f"The circuit has the best {words.size(circuit)}. {words.kl(circuit, own)}",
        )
    near_from, near = (
        row_of(summary, order="learned")["near_from"],
        f"between {1 - NEAR:.0%} and {1 + NEAR:.0%}",
    )
    if near_from == count:
        stays = f"This circuit and every larger one that was measured recover {near}."
    elif near_from < circuit.setup["edges"]:
        stays = f"It takes {near_from:,.0f} edges or more to stay {near}."
    else:
        stays = f"No size that was measured, short of the whole graph, stays {near}."
    return paragraphs(
        f"Alone, the best {words.size(circuit)} {words.recovered(own)} on "
        f"{counted(circuit.setup['n'], 'held-out pair')}.",
        f"{stays} The same number of edges chosen by EAP-IG, a quicker method, recover "
        f"{interval(baseline, 'faithfulness')}.",
        words.kl(circuit, own),
    )


def finding(tables: Tables, settings: PatchSettings) -> str | None:
    if FOUND.setup not in tables:  # the curves are still filling in
        return None
    circuit = Stored(tables, FOUND)
    sentences = [_kept(circuit, tables[FOUND.summary], settings), words.cut_out(circuit, tables[FOUND.cuts])]
    if "edge_agreement" in tables:
        agreement = tables["edge_agreement"]
        shares = agreement.loc[agreement["edges"] == circuit.setup["circuit"], "overlap"]
        each = " and ".join(f"{share:.0%}" for share in shares)
        who = (
            "Searching the same pairs again, with another seed, finds"
            if len(shares) == 1
            else "Searching the same pairs again, with other seeds, finds"
        )
        sentences += [f"{who} {each} of these edges."] if len(shares) else []
    if (hard := upgrade.hard_steps(circuit.setup, settings.edge_steps)) < orders.hard_steps(
        settings.edge_steps
    ):
        sentences.append(
            f"An earlier Lesion made this search, with hard masks in {hard} of its {settings.edge_steps} steps and "
            "not in half. To search with half, delete the run and run it again."
        )
    return paragraphs(*sentences)


def methods(tables: Tables, settings: PatchSettings) -> str:
    circuit = Stored(tables, FOUND)
    setup, hard = circuit.setup, upgrade.hard_steps(circuit.setup, settings.edge_steps)
    masks = (
        f"soft at first, and hard in the last {counted(hard, 'step')}, with a straight-through gradient"
        if hard
        else "soft in every step"
    )
    together = ""
    if (at_once := int(setup.get("steps_at_once", 1))) > 1:
        together = (
            f"Every {at_once} consecutive steps took their gradients at the scores from before the first. "
        )
    low, high = orders.trained_sizes(setup["edges"])
    return (
        f"{words.PASS} On {counted(setup['identify'], 'pair')} we ranked the {setup['edges']:,} edges by EAP-IG with "
        "five steps (Hanna et al. 2024), and from that ranking learned an order by "
        f"{counted(settings.edge_steps, 'step')} "
        f"of Adam, each under a mask of the best k edges ({masks}), with k log-uniform from {low:,.0f} to "
        f"{high:,.0f}. The loss "
        "was the KL divergence from the whole model plus the metric's absolute error. "
        f"{together}"
        f"{words.faithfulness(settings.metric, counted(setup['n'], 'held-out pair'))} The size of the reported "
        "circuit was chosen on that held-out curve."
    )


def cost(settings: PatchSettings, sizes: Sizes) -> float:
    """Return the stage's cost. Only tokens from a pair's first difference on, about half, run through circuits."""
    find, test = (min(count, settings.edge_samples) for count in (sizes.identify, sizes.evaluate))
    recorded, edge_pass = 1.5 * sizes.length, 0.85 * sizes.length
    step = 0.5 * sizes.length + 2 * edge_pass * (orders.PAIRS_A_STEP + 1.5)  # few tokens wait on memory
    curves = settings.edge_seeds + 3
    return (
        find * (2 * recorded + 10 * edge_pass)
        + settings.edge_seeds * settings.edge_steps * step
        + test * curves * (recorded + 10 * edge_pass)
    )


_RANKED = stored.EDGE | {
    "score": "The learned score: positive, and larger for a better edge",
    "rank": "From 1",
}
_SEED = {"seed": "Of the search, which draws the pairs and the size of each step"}
_SIZE = {"edges": "How many of the order's best edges are in"}
_ORDER = {"order": "`learned`, `eap-ig` or `random`"}

STAGE = Stage(
    name="edges",
    question="Which edges alone do the task?",
    compute=compute,
    check=lambda study: graph_of(study.info),
    tables={
        FOUND.edges: Table(
            f"The edges in the learned order: the best {_LISTED:,}, or the best {_LISTED_SHARE:.0%} if that is more",
            _RANKED
            | {
                "in_graph": "Whether it is in the reported circuit",
                "eap_ig": "EAP-IG's estimate of the metric's change when this edge alone is cut",
                "eap_ig_rank": "By the magnitude of that",
            },
        ),
        FOUND.curves: Table("Each order's circuit at each size, held out", _ORDER | _SIZE | stored.MEASURED),
        FOUND.summary: Table("Each curve in three numbers", _ORDER | _SEED | stored.AREAS),
        FOUND.cuts: Table(
            "The whole model without an order's best edges, held out",
            {"order": "`learned` or `random`", "edges": "How many are cut out"} | stored.MEASURED,
        ),
        FOUND.setup: Table(
            stored.SETUP.about,
            {
                **stored.SETUP.columns,
                "hard_steps": "How many steps, at the end of the search, had a hard mask",
                "steps_at_once": "How many steps took their gradients at the same scores, in one pass",
            },
        ),
        FOUND.pairs: PAIR_TARGETS,
        "faithfulness_seeds": Table("The learned curve of each other seed", _SEED | _SIZE | stored.MEASURED),
        "edges_seeds": Table("The best edges of each other seed", _SEED | _RANKED),
        "edge_agreement": Table(
            "Each other seed's circuits against those of the run's seed",
            _SEED
            | _SIZE
            | {
                "overlap": "The share of those edges that both have",
                "chance": "That share for random edges",
                "units": "Heads and MLPs in the circuit of the run's seed",
                "units_shared": "Those of them that the other has too",
            },
        ),
    },
    cost=cost,
    finding=finding,
    methods=methods,
    holds_out=True,
    default=False,
    files={"graph.json": lambda run: Stored(run, FOUND).file()},
)
