"""The `knockout` stage: what held-out accuracy needs."""

import pandas as pd

from lesion.core.experiments.conditions import Condition
from lesion.core.model.changes import INTACT
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages import side_effects
from lesion.core.stages.flips import NO_FLIPS, described_prompts
from lesion.core.stages.pairs.predictions import top_tokens
from lesion.core.stages.pairs.ranking import PairStudy, key_heads
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.sentences import (
    ablated,
    beside_draws,
    counted,
    interval,
    left_out,
    paragraphs,
    row_of,
    writes_in,
)
from lesion.core.stages.set_tests import against_controls, described_tests, held_out_tests
from lesion.core.stages.stage import (
    NARROW_INTERVALS,
    NO_TESTS,
    OTHER_CONTROLS,
    Sizes,
    Stage,
    Table,
    condition_cost,
)
from lesion.core.stages.verdict import Tested, verdict


def _by_order(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of the curves with the random control as an order of its own."""
    table = table.assign(order=table["order"].mask(table["choice"] == "random", "random")).drop(
        columns="choice"
    )
    place = table["order"].map({"effect": 0, "random": 1, "keep": 2})
    return table.iloc[place.argsort(kind="stable")].reset_index(drop=True)


def knockout(study: PairStudy) -> Tables:
    settings, ranked, heads = study.settings, key_heads(study), set(study.shape.units("head"))
    steps, off = range(len(ranked) + 1), settings.change(ranked)
    on_curves = [
        Condition(off.of(ranked[:k]), {"order": "effect", "k": k}, {"random": settings.draws}) for k in steps
    ]
    on_curves += [Condition(off.of(heads - set(ranked[:k])), {"order": "keep", "k": k}) for k in steps]
    on_test = [Condition(INTACT), against_controls(settings, off)]
    measured = study.measure("Knocking heads out", study.evaluate, on_curves + on_test)
    curves, controls = measured.of_conditions(on_curves), measured.of_conditions(on_test)
    prompts = {n: sample.facts["prompt"] for n, sample in enumerate(measured.samples[:4])}
    return {
        "knockout": _by_order(curves.accuracy()),
        "knockout_draws": _by_order(curves.draws()),
        "knockout_samples": _by_order(curves.rows()),
        "knockout_controls": controls.accuracy().assign(
            **controls.gains("logprob", "loss", sign=-1), k=len(ranked)
        ),
        "knockout_tokens": top_tokens(study.tokens, controls.scores, prompts),
        **held_out_tests(study, "knockout", controls),
        **side_effects.side_effects(study, "", off),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    table, change = tables["knockout"], settings.change()
    k, intact = table["k"].max(), row_of(table, order="effect", k=0)
    top, kept = (interval(row_of(table, order=order, k=k), "accuracy") for order in ("effect", "keep"))
    heads = f"the top {k} heads" if k > 1 else "the top head"
    done, on = f"Switching off {heads} {change.at()}", ""
    if tested := Tested.among(tables, "knockout"):
        answer = str(verdict(done, change, tested, settings, "held-out prompt"))
        # The test can have fewer rows than the curves, so each sentence gives its own count.
        on = f" on all {intact['n']:,} held-out prompts" if tested.tests["n"].iloc[0] != intact["n"] else ""
    else:
        answer = f"{done} takes held-out accuracy from {intact['accuracy']:.0%} to {top}, "
        answer += f"on {counted(intact['n'], 'prompt')}."
    elsewhere = {"all": "", "last": " At earlier positions, every head still runs."}.get(
        change.positions, " At other positions, every head still runs."
    )
    return paragraphs(
        answer,
        writes_in(settings, change),
        side_effects.finding(tables, "", settings),
        f"With only {heads} left on {change.at()}, accuracy{on} is {kept}.{elsewhere}",
        left_out(tables, settings),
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
    tests = 2 * settings.test_draws()
    unrelated = side_effects.cost(settings, tests, one > 1)
    return sizes.evaluate * (sizes.length + one * (20 + 11 * draws + tests)) + unrelated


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
        **described_prompts("knockout", "the key heads switched off"),
        **side_effects.described("", "The key heads"),
    },
    check=side_effects.check,
    changes=(NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, NO_FLIPS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
