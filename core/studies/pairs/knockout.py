"""The `knockout` stage: what held-out accuracy needs."""

from collections.abc import Sequence

import pandas as pd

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
from lesion.core.studies.sentences import counted, interval, row_of
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import Sizes, Stage, Table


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


def _unrelated(study: PairStudy, conditions: Conditions) -> pd.DataFrame:
    """What the same knockouts do to predicting the last six tokens of prose that has nothing to do with the task."""
    sentences = unrelated_sentences()[: 8 * study.settings.draws]
    encoded = [study.tokens.encode(sentence)[: study.shape.context] for sentence in sentences]
    cuts = [(n, ids, end) for n, ids in enumerate(encoded) for end in range(max(1, len(ids) - 6), len(ids))]
    scores = study.under(
        "Reading unrelated text", [Query(ids[:end], (ids[end],)) for _, ids, end in cuts], conditions, 96
    )
    bootstrap = Bootstrap([n for n, _, _ in cuts], study.settings.seed)
    loss = conditions.per_sample(scores["logprob"][:, :1] - scores["logprob"])
    changed = conditions.per_sample(scores["top"][:, :, 0] != scores["top"][:, :1, 0])
    columns = bootstrap.mean(loss, name="loss") | bootstrap.mean(changed, "changed_")
    return conditions.frame(**columns, n=len(cuts), sentences=len(encoded))[1:]


def knockout(study: PairStudy) -> Tables:
    samples = study.evaluate
    queries, bootstrap = [sample.pair.query for sample in samples], study.bootstrap(samples)
    curves, controls = _curves(study), against_controls(study, study.key_heads)
    both = Conditions(curves.interventions + controls.interventions)
    scores, cut = study.under("Knocking heads out", queries, both), len(curves.interventions)
    on_curves = {name: values[:, :cut] for name, values in scores.items()}
    on_controls = {name: values[:, cut:] for name, values in scores.items()}
    intact = on_controls["logprob"][:, :1]
    loss = bootstrap.mean(controls.per_sample(intact - on_controls["logprob"]), "loss_")
    return {
        "knockout": curves.accuracy(on_curves, bootstrap),
        "knockout_draws": curves.draws(on_curves),
        "knockout_samples": curves.rows(on_curves, [sample.number for sample in samples]),
        "knockout_controls": controls.accuracy(on_controls, bootstrap).assign(**loss, k=len(study.key_heads)),
        "knockout_tokens": top_tokens(
            study.tokens, on_controls, {n: s.facts["prompt"] for n, s in enumerate(samples[:4])}
        ),
        "unrelated": _unrelated(study, controls),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    table = tables["knockout"]
    k = table["k"].max()
    top, random, kept = (
        interval(row_of(table, order=order, k=k), "accuracy") for order in ("effect", "random", "keep")
    )
    return (
        f"Knocking out the top {k} heads takes held-out accuracy from "
        f"{row_of(table, order='effect', k=0)['accuracy']:.0%} "
        f"to {top}; {k} random heads leave {random}. With only the top {k} kept it is {kept}."
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    where = "the last position" if settings.where == "last" else "every position"
    return (
        f"On {counted(tables['knockout']['n'].iloc[0], 'held-out prompt')}, heads were knocked out at {where} with "
        f"their mean over the counterfactuals, beside {counted(settings.draws, 'draw')} of each random control."
    )


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    one, draws = condition_cost(settings, sizes), settings.draws
    unrelated = 8 * draws * (sizes.length + 12 * draws * one)
    return sizes.evaluate * (sizes.length + one * (20 + 11 * draws)) + unrelated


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
    },
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
