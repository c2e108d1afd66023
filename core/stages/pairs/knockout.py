"""The `knockout` stage: what held-out accuracy needs."""

from collections.abc import Sequence

from lesion.core.experiments.controls import random_order, with_controls
from lesion.core.methods.replacing import where_of, where_words
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages import side_effects
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.pairs.costs import condition_cost
from lesion.core.stages.pairs.predictions import top_tokens
from lesion.core.stages.pairs.study import PairStudy
from lesion.core.stages.sentences import (
    ablated,
    beside_draws,
    counted,
    interval,
    outcome,
    row_of,
    tested_on,
    with_tests,
    writes_in,
)
from lesion.core.stages.set_tests import described_tests, planned_draws
from lesion.core.stages.settings import PatchSettings
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage, Table


def against_controls(study: PairStudy, units: Sequence[Unit]) -> Conditions:
    """Nothing knocked out, then these units, then random and layer-matched sets like them."""
    conditions = Conditions()
    conditions.add(Change(), choice="none")
    for choice, draw, chosen in with_controls(study.shape, units, study.settings.seed, study.settings.draws):
        conditions.add(study.knock_out(chosen), draw, choice=choice)
    return conditions


def _curves(study: PairStudy) -> Conditions:
    shape, settings, ranked = study.shape, study.settings, study.key_heads
    conditions, steps = Conditions(), range(len(ranked) + 1)
    for k in steps:
        conditions.add(study.knock_out(ranked[:k]), order="effect", k=k)
    for draw in range(settings.draws):
        shuffled = random_order(shape, "head", len(ranked), settings.seed, draw)
        for k in steps:
            conditions.add(study.knock_out(shuffled[:k]), draw, order="random", k=k)
    for k in steps:
        conditions.add(study.knock_out(set(shape.units("head")) - set(ranked[:k])), order="keep", k=k)
    return conditions


def knockout(study: PairStudy) -> Tables:
    samples, bootstrap = study.evaluate, study.bootstrap(study.evaluate)
    curves, controls = _curves(study), against_controls(study, study.key_heads)
    scores = study.under(
        "Knocking heads out", study.queries(samples), curves.interventions + controls.interventions
    )
    cut = len(curves.interventions)
    on_curves = {name: values[:, :cut] for name, values in scores.items()}
    on_controls = {name: values[:, cut:] for name, values in scores.items()}
    loss = controls.losses(on_controls["logprob"], bootstrap, "logprob", "loss_")
    return {
        "knockout": curves.accuracy(on_curves, bootstrap),
        "knockout_draws": curves.draws(on_curves, bootstrap),
        "knockout_samples": curves.rows(on_curves, [sample.number for sample in samples]),
        "knockout_controls": controls.accuracy(on_controls, bootstrap).assign(**loss, k=len(study.key_heads)),
        "knockout_tokens": top_tokens(
            study.tokens, on_controls, {n: s.facts["prompt"] for n, s in enumerate(samples[:4])}
        ),
        **study.held_out_test("knockout", study.key_heads),
        **side_effects.side_effects(study, "", controls, study.key_heads, study.knock_out),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    table, where = tables["knockout"], where_of(settings.as_json())
    k, intact = table["k"].max(), row_of(table, order="effect", k=0)
    top, kept = (interval(row_of(table, order=order, k=k), "accuracy") for order in ("effect", "keep"))
    result = f"{counted(intact['n'], 'held-out prompt')} from {intact['accuracy']:.0%} to {top}"
    on = ""
    if "knockout_tests" in tables:
        # The test can have fewer rows than the curves, so each sentence gives its own count.
        tests = tables["knockout_tests"]
        result = f"{tested_on(tests.iloc[0], settings, 'held-out prompt')} {outcome(tests)}"
        on = f" on all {intact['n']:,} held-out prompts" if tests["n"].iloc[0] != intact["n"] else ""
    elsewhere = "; at earlier positions every head still runs" if where == "last" else ""
    return (
        f"Knocking out the top {counted(k, 'head')} at {where_words(where)} takes accuracy on {result}."
        f"{with_tests(tables, 'knockout')}{writes_in(settings)}{side_effects.finding(tables, '', settings)} "
        f"With only these heads left on at {where_words(where)}, accuracy{on} is {kept}{elsewhere}."
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    table = tables["knockout"]
    return (
        f"The top {counted(table['k'].max(), 'head')} were knocked out on "
        f"{counted(table['n'].iloc[0], 'held-out sample')}, {beside_draws(tables, 'knockout', settings)}. "
        f"{ablated(settings)}{side_effects.methods(tables, '', settings)}"
    )


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    one, draws = condition_cost(settings, sizes), settings.draws
    tests = 2 * planned_draws(settings)
    unrelated = side_effects.cost(settings, draws + tests, one > 1)
    return sizes.evaluate * (2 * sizes.length + one * (20 + 11 * draws + tests)) + unrelated


_STEP = {
    "order": "Which heads go: the top by `effect`, `random` ones, or all but the top (`keep`)",
    "k": "How many go or, for `keep`, stay",
}
KNOCKOUT = Stage(
    name="knockout",
    question="Does the model need the key heads?",
    compute=knockout,
    tables={
        "knockout": Table("Held-out accuracy as heads are knocked out", _STEP | c.CONDITION),
        "knockout_draws": Table("Each draw of those curves", _STEP | c.ONE_DRAW),
        "knockout_samples": Table("Each sample in each draw", c.SAMPLE | _STEP | c.DRAW | c.SCORE),
        "knockout_controls": Table(
            "All the key heads out, against their controls",
            c.CHOICE
            | c.CONDITION
            | c.bounded("loss", "The log-probability lost, in nats")
            | {"k": "How many heads go"},
        ),
        "knockout_tokens": Table("What the model says with and without the key heads", c.TOP_TOKENS),
        **described_tests("knockout", "The key heads"),
        **side_effects.described("", "The key heads"),
    },
    check=side_effects.check,
    changes=(NARROW_INTERVALS, NO_TESTS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
