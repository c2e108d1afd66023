"""The `circuit` stage: the fewest heads that are enough for the answers."""

from lesion.core.experiments.controls import random_order
from lesion.core.methods.replacing import where_of, where_words
from lesion.core.model.changes import Change
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.pairs.costs import condition_cost
from lesion.core.stages.pairs.study import CHOOSING_SAMPLES, PairStudy
from lesion.core.stages.sentences import ablated, beside_draws, counted, interval, row_of, with_tests
from lesion.core.stages.set_tests import described_tests, planned_draws
from lesion.core.stages.settings import PatchSettings
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage, Table


def circuit(study: PairStudy) -> Tables:
    """The fewest heads found that keep a share of the accuracy: sought on one half, tested on the other."""
    settings, shape, samples = study.settings, study.shape, study.evaluate
    heads = shape.units("head")
    choosing = study.identify[:CHOOSING_SAMPLES]
    queries = [sample.pair.query for sample in choosing] if study.mode == "zero" else study.placed(choosing)
    (found,) = study.gather(
        "Seeking the smallest set",
        "pruning.prune_heads",
        len(queries),
        queries=queries,
        means=study.means_at(study.where)["head"] * (study.mode != "zero"),
        where=study.where,
        share=settings.keep_share,
    )
    kept, conditions = [shape.unit("head", flat) for flat in found["kept"]], Conditions()
    conditions.add(Change(), kept="all", heads=len(heads))
    conditions.add(study.knock_out(set(heads) - set(kept)), kept="found", heads=len(kept))
    for draw in range(settings.draws):
        others = random_order(shape, "head", len(kept), settings.seed, draw)
        conditions.add(study.knock_out(set(heads) - set(others)), draw, kept="random", heads=len(kept))
    scores = study.under("Testing the smallest set", study.queries(samples), conditions.interventions)
    table = conditions.accuracy(scores, study.bootstrap(samples))
    return {
        "circuit": table.assign(
            share=settings.keep_share, search_accuracy=float(found["accuracy"]), search_n=len(queries)
        ),
        "circuit_heads": study.heads.loc[found["kept"], ["layer", "head", "effect"]],
        **study.held_out_test("circuit", kept, change=study.keep_only, better=True),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    row = row_of(tables["circuit"], kept="found")
    where, accuracy = where_words(where_of(settings.as_json())), interval(row, "accuracy")
    if "circuit_tests" in tables:
        accuracy = interval(row_of(tables["circuit_tests"], measure="accuracy"), "set_mean", prefix="set_")
    return (
        f"The smallest set found that keeps {row['share']:.0%} of the accuracy has {counted(row['heads'], 'head')}. "
        f"With every other head knocked out at {where}, held-out accuracy is {accuracy}."
        f"{with_tests(tables, 'circuit')}"
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    row = tables["circuit"].iloc[0]
    return (
        f"A small sufficient set of heads was sought on {counted(row['search_n'], 'prompt')}, by dropping the heads "
        f"of least gradient for as long as {row['share']:.0%} of the accuracy remained, and tested on {row['n']:,} "
        "held-out ones, "
        f"{beside_draws(tables, 'circuit', settings) if 'circuit_tests' in tables else 'beside random sets'}. "
        f"{ablated(settings)}" + (" The search itself used means." if settings.ablation == "resample" else "")
    )


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    search = min(sizes.identify, CHOOSING_SAMPLES) * (sizes.length + 80 * condition_cost(settings, sizes))
    return search + sizes.evaluate * (
        2 * sizes.length + 2 * planned_draws(settings) * condition_cost(settings, sizes)
    )


CIRCUIT = Stage(
    name="circuit",
    question="How few heads are enough?",
    compute=circuit,
    tables={
        "circuit": Table(
            "Held-out accuracy with only some heads kept",
            {"kept": "`all`, the set `found`, or `random` sets as large", "heads": "How many are kept"}
            | c.CONDITION
            | {"share": "The share of the accuracy that the search had to keep"}
            | {"search_accuracy": "The set's accuracy in the search", "search_n": "Samples of the search"},
        ),
        "circuit_heads": Table("The heads of the set", c.HEAD | {"effect": "As in `heads`"}),
        **described_tests("circuit", "Keeping only that set"),
    },
    changes=(NARROW_INTERVALS, NO_TESTS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
