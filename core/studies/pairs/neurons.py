"""The `neurons` stage: MLP layers and single neurons as senders, and their knockout on held-out samples."""

import pandas as pd

from lesion.core.methods.controls import with_controls
from lesion.core.methods.metrics import metric_of
from lesion.core.model.units import Intervention
from lesion.core.runs.run import Tables
from lesion.core.studies import columns as c
from lesion.core.studies.conditions import Conditions
from lesion.core.studies.pairs.costs import condition_cost
from lesion.core.studies.pairs.study import EXACT_UNITS, PairStudy
from lesion.core.studies.sentences import counted, leaders
from lesion.core.studies.settings import PatchSettings
from lesion.core.studies.stage import Sizes, Stage, Table


def neurons(study: PairStudy) -> Tables:
    settings, samples = study.settings, study.identify
    mlps = study.effects(samples, "mlp", study.patched("Patching MLPs", samples, "mlp", estimate=False))
    table = study.effects(
        samples, "neuron", study.patched("Patching neurons", samples, "neuron", estimate=True)
    )
    tables = {"mlps": mlps, "neurons": table}
    if len(samples) == len(study.samples):
        study.notes.append(f"The strongest neurons were not knocked out. {study.none_held_out}")
        return tables

    exact = table.assign(effect=table["effect"].where(table["exact"], 0))
    helping = int((study.support(exact["effect"]) > 0).sum())
    ranked = study.most_helpful("neuron", exact, min(EXACT_UNITS, helping))
    conditions = Conditions()
    conditions.add(Intervention(), units="none", choice="none", k=0)
    for k in sorted({min(2**power, len(ranked)) for power in range(6)} - {0}):
        for choice, draw, units in with_controls(study.shape, ranked[:k], settings.seed, settings.draws):
            if choice == "top" or k == len(ranked):
                conditions.add(study.knock_out(units), draw, units="neurons", choice=choice, k=k)
    for mlp in study.most_helpful("mlp", mlps, 5):
        conditions.add(study.knock_out([mlp]), units=str(mlp), choice="top", k=1)
    scores = study.under("Knocking neurons out", [sample.pair.query for sample in study.evaluate], conditions)
    knocked: pd.DataFrame = conditions.accuracy(scores, study.bootstrap(study.evaluate))
    return tables | {"neuron_knockout": knocked, "neuron_knockout_draws": conditions.draws(scores)}


def _finding(tables: Tables, settings: PatchSettings) -> str:
    mlp, neuron = (
        leaders(tables[name], metric_of(settings.metric).form(), 1) for name in ("mlps", "neurons")
    )
    return f"The strongest MLP is {mlp}, and the strongest neuron {neuron}."


def _methods(tables: Tables, settings: PatchSettings) -> str:
    patched = (
        "MLPs and single neurons were path-patched to the logits too; neurons were ranked by a gradient estimate, "
        f"and the strongest {tables['neurons']['exact'].sum()} computed exactly."
    )
    if "neuron_knockout" not in tables:
        return patched
    held_out = counted(tables["neuron_knockout"]["n"].iloc[0], "held-out prompt")
    return f"{patched} Those that help the answer were knocked out on {held_out}."


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    knockouts = sizes.evaluate * (sizes.length + 15 * condition_cost(settings, sizes))
    return sizes.identify * (4 * sizes.length + 30) + knockouts + 700


_KNOCKED = {"units": "`none`, `neurons`, or one MLP by name"} | c.CHOICE | {"k": "How many go"}
NEURONS = Stage(
    name="neurons",
    question="Which MLPs and neurons carry the answer?",
    compute=neurons,
    tables={
        "mlps": Table("Each MLP's direct effect", c.LAYER | c.EFFECT | {"exact": "Always true"}),
        "neurons": Table("Each neuron's direct effect", c.NEURON | c.ESTIMATED),
        "neuron_knockout": Table("Held-out accuracy without the strongest of them", _KNOCKED | c.CONDITION),
        "neuron_knockout_draws": Table("Each draw of that", _KNOCKED | c.ONE_DRAW),
    },
    cost=_cost,
    finding=_finding,
    methods=_methods,
)
