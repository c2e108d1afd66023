"""The `neurons` stage: MLP layers and single neurons as senders, and their knockout on held-out samples."""

import pandas as pd

from lesion.core.methods.controls import with_controls
from lesion.core.methods.metrics import metric_of
from lesion.core.model.units import NEEDS_DENSE, Intervention, Unit
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.diff import BLOCK_SUMS, block_sums
from lesion.core.studies.pairs.costs import condition_cost
from lesion.core.studies.pairs.study import PairStudy
from lesion.core.studies.sentences import (
    ablated,
    beside_draws,
    counted,
    interval,
    leaders,
    row_of,
    with_tests,
)
from lesion.core.studies.set_tests import described_tests, planned_draws
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage, Table


def neurons(study: PairStudy) -> Tables:
    settings, samples = study.settings, study.identify
    patched, groups = (
        study.patched("Patching MLPs", samples, "mlp", estimate=False),
        study.bootstrap(samples).group_of,
    )
    mlps, blocks = study.effects(samples, "mlp", patched), block_sums("mlp", patched, groups)
    tables: dict[str, pd.DataFrame] = {"mlps": mlps, "neuron_blocks": blocks}
    ranked: list[Unit] = []
    if study.shape.neurons:
        patched = study.patched("Patching neurons", samples, "neuron", estimate=True)
        table = tables["neurons"] = study.effects(samples, "neuron", patched)
        tables["neuron_blocks"] = pd.concat(
            [blocks, block_sums("neuron", patched, groups)], ignore_index=True
        )
        exact = table.assign(effect=table["effect"].where(table["exact"], 0))
        ranked = study.most_helpful("neuron", exact, int((study.support(exact["effect"]) > 0).sum()))
    else:
        study.notes.append(NEEDS_DENSE)
    if len(samples) == len(study.samples):
        study.notes.append(f"The strongest were not knocked out. {study.none_held_out}")
        return tables

    conditions = Conditions()
    conditions.add(Intervention(), units="none", choice="none", k=0)
    for k in sorted({min(2**power, len(ranked)) for power in range(6)} - {0}):
        for choice, draw, units in with_controls(study.shape, ranked[:k], settings.seed, settings.draws):
            if choice == "top" or k == len(ranked):
                conditions.add(study.knock_out(units), draw, units="neurons", choice=choice, k=k)
    for mlp in study.most_helpful("mlp", mlps, 5):
        conditions.add(study.knock_out([mlp]), units=str(mlp), choice="top", k=1)
    scores = study.under("Knocking neurons out", study.queries(study.evaluate), conditions.interventions)
    bootstrap = study.bootstrap(study.evaluate)
    return tables | {
        "neuron_knockout": conditions.accuracy(scores, bootstrap),
        "neuron_knockout_draws": conditions.draws(scores, bootstrap),
        **study.held_out_test("neurons", ranked, {"count": len(ranked)}),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    form = metric_of(settings.metric).form()
    said = (
        f"Over {counted(tables['mlps']['n'].iloc[0], 'pair')}, the MLP of largest effect is "
        f"{leaders(tables['mlps'], form, 1)}."
    )
    if "neurons" in tables:
        said += (
            f" The neuron, picked from {len(tables['neurons']):,} on those pairs, is "
            f"{leaders(tables['neurons'], form, 1)}."
        )
    if "neurons_tests" in tables:
        test = row_of(tables["neurons_tests"], measure="accuracy")
        said += (
            f" Without the {counted(test['count'], 'neuron')} that help most, held-out accuracy goes from "
            f"{test['intact']:.0%} to {interval(test, 'set_mean', prefix='set_')}.{with_tests(tables, 'neurons')}"
        )
    return said


def _methods(tables: Tables, settings: PatchSettings) -> str:
    said = "Whole MLPs were path-patched to the logits too."
    if "neurons" in tables:
        said += (
            " Single neurons were ranked by a gradient estimate, and the strongest "
            f"{tables['neurons']['exact'].sum()} patched."
        )
    if "neuron_knockout" in tables:
        said += (
            " Those that help most were knocked out on "
            f"{counted(tables['neuron_knockout']['n'].iloc[0], 'held-out prompt')}"
        )
        said += f", {beside_draws(tables, 'neurons', settings)}." if "neurons_tests" in tables else "."
        said += f" {ablated(settings)}"
    return said


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    knockouts = sizes.evaluate * (
        2 * sizes.length + (15 + 2 * planned_draws(settings)) * condition_cost(settings, sizes)
    )
    return sizes.identify * (4 * sizes.length + 30) + knockouts + 700


_KNOCKED = {"units": "`none`, `neurons`, or one MLP by name"} | c.CHOICE | {"k": "How many go"}
NEURONS = Stage(
    name="neurons",
    question="Which MLPs and neurons carry the answer?",
    compute=neurons,
    tables={
        "mlps": Table("Each MLP's direct effect", c.LAYER | c.EFFECT | {"exact": "Always true"}),
        "neurons": Table("Each neuron's direct effect", c.NEURON | c.ESTIMATED),
        "neuron_blocks": BLOCK_SUMS,
        "neuron_knockout": Table("Held-out accuracy without the strongest of them", _KNOCKED | c.CONDITION),
        "neuron_knockout_draws": Table("Each draw of that", _KNOCKED | c.ONE_DRAW),
        **described_tests("neurons", "The neurons that help", {"count": "How many go"}),
    },
    changes=(NARROW_INTERVALS, NO_TESTS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
)
