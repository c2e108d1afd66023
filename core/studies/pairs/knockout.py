"""The `knockout` stage: what held-out accuracy needs."""

from collections.abc import Sequence

from lesion.core.data.arithmetic import unrelated_sentences
from lesion.core.methods.controls import random_order, with_controls
from lesion.core.methods.stats import Bootstrap
from lesion.core.model.answers import Query
from lesion.core.model.units import Intervention, Unit
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.pairs.costs import condition_cost
from lesion.core.studies.pairs.predictions import top_tokens
from lesion.core.studies.pairs.study import PairStudy
from lesion.core.studies.sentences import ablated, beside_draws, counted, interval, row_of, with_tests
from lesion.core.studies.set_tests import SetTests, described_tests, planned_draws, tests_tables
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage, Table


def against_controls(study: PairStudy, units: Sequence[Unit]) -> Conditions:
    """Nothing knocked out, then these units, then random and layer-matched sets like them."""
    conditions = Conditions()
    conditions.add(Intervention(), choice="none")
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


def _unrelated(study: PairStudy, conditions: Conditions) -> Tables:
    """What the same knockouts do to predicting the last six tokens of prose that has nothing to do with the task."""
    sentences, tokens = (
        unrelated_sentences()[: 8 * study.settings.draws],
        study.tokens.framed(bos=study.settings.bos),
    )
    encoded = [tokens.encode(sentence)[: study.shape.context] for sentence in sentences]
    cuts = [(n, ids, end) for n, ids in enumerate(encoded) for end in range(max(1, len(ids) - 6), len(ids))]
    queries, groups = [Query(ids[:end], (ids[end],)) for _, ids, end in cuts], [n for n, _, _ in cuts]
    scores = study.under("Reading unrelated text", queries, conditions.interventions, 96)
    bootstrap, tests = Bootstrap(groups, study.settings.seed), SetTests(study, queries, groups)
    columns = conditions.losses(scores["logprob"], bootstrap, "logprob", "", "loss")
    changed = scores["top"][:, :, 0] != scores["top"][:, :1, 0]
    columns |= conditions.levels(changed, bootstrap, "accuracy", "changed_")
    tests.learn(conditions.interventions, scores)
    tests.add(study.key_heads, measures=["logprob"])
    table = conditions.frame(**columns, n=len(cuts), sentences=len(encoded))[1:]
    return {"unrelated": table, **tests_tables("unrelated", tests)}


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
        **_unrelated(study, controls),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    table = tables["knockout"]
    k, where = table["k"].max(), "the last position" if settings.where == "last" else "every position"
    top, kept = (interval(row_of(table, order=order, k=k), "accuracy") for order in ("effect", "keep"))
    intact = row_of(table, order="effect", k=0)
    elsewhere = "; at earlier positions every head still runs" if settings.where == "last" else ""
    return (
        f"Knocking out the top {counted(k, 'head')} at {where} takes accuracy on "
        f"{counted(intact['n'], 'held-out prompt')} from {intact['accuracy']:.0%} to {top}."
        f"{with_tests(tables, 'knockout')} With only the top {k} kept at {where}, accuracy is {kept}{elsewhere}."
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    table = tables["knockout"]
    return (
        f"The top {counted(table['k'].max(), 'head')} were knocked out on "
        f"{counted(table['n'].iloc[0], 'held-out prompt')} "
        f"and on {tables['unrelated']['n'].iloc[0]:,} tokens of model-written, unrelated prose, "
        f"{beside_draws(tables, 'knockout', settings)}. {ablated(settings)}"
    )


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    one, draws = condition_cost(settings, sizes), settings.draws
    tests = 2 * planned_draws(settings)
    unrelated = 8 * draws * (2 * sizes.length + 6 * one * (draws + tests))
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
        "unrelated": Table(
            "The same knockouts on prose that has nothing to do with the task",
            c.CHOICE
            | c.bounded("loss", "The next token's log-probability lost, in nats", "")
            | c.bounded("changed", "The share of tokens whose likeliest successor changes")
            | {"n": "Tokens predicted", "sentences": "Sentences that they come from"},
        ),
        **described_tests("knockout", "The key heads"),
        **described_tests("unrelated", "The key heads on unrelated prose"),
    },
    changes=(NARROW_INTERVALS, NO_TESTS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
