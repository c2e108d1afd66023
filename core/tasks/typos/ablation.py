"""The `ablation` stage: held-out accuracy without the typo neurons and heads. The `set` stage is like it."""

from dataclasses import replace

import pandas as pd

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.experiment import Experiment, Results, measure_in_steps
from lesion.core.experiments.measurements import MEASURES, SCORE_OF
from lesion.core.model.changes import INTACT
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.flips import NO_FLIPS, described_prompts, study_prompts
from lesion.core.stages.named_set import SET, set_tables
from lesion.core.stages.sentences import (
    ablated,
    beside_draws,
    counted,
    interval,
    paragraphs,
    row_of,
)
from lesion.core.stages.set_tests import described_tests, tests_tables
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, Sizes, Stage, Table
from lesion.core.stages.tables import by_input, described_by_input
from lesion.core.stages.verdict import Tested, verdict
from lesion.core.tasks.typos.blocks import scored_kinds
from lesion.core.tasks.typos.build import TypoStudy, run_deltas
from lesion.core.tasks.typos.settings import TypoSettings

#: Tokens of a sample's three inputs, less what they share.
_THREE_INPUTS = 50


def _specificity(results: Results) -> pd.DataFrame:
    """Return the loss on typo inputs less the loss on clean ones, over the draws that both have."""
    clean = results["clean"]
    typo = results["typo"].of_arms(clean.arms)
    scores, intact = (
        {name: ours[name].astype(float) - theirs[name] for name in SCORE_OF.values()}
        for ours, theirs in ((typo.scores, clean.scores), (typo.intact, clean.intact))
    )
    apart = replace(typo, scores=scores, intact=intact)
    frames = [
        clean.summary(
            measure=name,
            **apart.gains(name, "specificity", "", sign=-1),
            **clean.gains(name, "clean_loss", sign=-1),
            **typo.gains(name, "typo_loss", sign=-1),
            n=len(clean.samples),
        ).query("choice != 'none'")
        for name in MEASURES
    ]
    return pd.concat(frames, ignore_index=True)


def ablation(study: TypoStudy) -> Tables:
    """Tables 1 and 3, with layer-matched controls and the split input."""
    settings, draws = study.settings, study.settings.test_draws()
    conditions = [Condition(INTACT, {"units": "none", "count": 0})]
    for kind in scored_kinds(study.shape):
        top = run_deltas(study).top_units(kind)
        matched = max(settings.neuron_draws or 0, draws) if kind == "neuron" else draws
        labels = {"units": f"{kind}s", "count": len(top)}
        conditions.append(Condition(settings.change(top), labels, {"random": draws, "matched": matched}))
    experiment = Experiment(study.evaluate, conditions, settings.seed, settings.inputs, settings.draws)

    def tables(results: Results) -> Tables:
        return by_input(results, "ablation") | {"specificity": _specificity(results)}

    steps = study.showing(measure_in_steps(experiment, study, "Ablating"), lambda done: tables(done[-1]()))
    results = steps[-1]()
    return {
        **tables(results),
        **tests_tables("ablation", results["typo"].tests("units")),
        "ablation_prompts": study_prompts(study, results["typo"], "units"),
    }


def named_set(study: TypoStudy) -> Tables:
    tables, results = set_tables(study)
    return {**tables, "set_specificity": _specificity(results)}


def _finding(tables: Tables, settings: TypoSettings) -> str:
    table, said = tables["ablation"], []
    intact = {name: row_of(table, units="none", input=name) for name in ("typo", "clean")}
    for units in table["units"].unique()[1:]:
        typo, clean = (row_of(table, units=units, choice="top", input=name) for name in ("typo", "clean"))
        done = f"Switching off the {counted(typo['count'], units[:-1])} with the largest Δ"
        without = f"from {intact['clean']['accuracy']:.0%} to {interval(clean, 'accuracy')}"
        if tested := Tested.among(tables, "ablation", units=units):
            found = verdict(done, settings.change(), tested, settings, "held-out sample")
            said += [
                " ".join(found.lead),
                " ".join([*found.evidence, f"Without typos, accuracy goes {without}."]),
            ]
        else:
            said.append(
                f"{done} takes accuracy with typos from {intact['typo']['accuracy']:.0%} to "
                f"{interval(typo, 'accuracy')}, and without typos {without}."
            )
    samples = counted(intact["typo"]["n"], "held-out sample")
    return paragraphs(*said, f"The {samples} were chosen because the model gets them right without a typo.")


def _methods(tables: Tables, settings: TypoSettings) -> str:
    table = tables["ablation"]
    return (
        f"The typo {' and '.join(table['units'].unique()[1:])} were ablated on {table['n'].iloc[0]:,} "
        "held-out samples, "
        f"which share no answer with those that chose them, {beside_draws(tables, 'ablation', settings)}. "
        f"{ablated(settings)}"
    )


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    draws = settings.test_draws()
    tests = 3 * draws - 2 * settings.draws + max(draws, settings.neuron_draws or 0)
    return sizes.evaluate * (_THREE_INPUTS * (3 + 4 * settings.draws) + sizes.length * (2 + tests))


def _described_specificity(labels: c.Columns) -> Table:
    return Table(
        "Whether an ablation costs more with a typo than without, over the draws that both inputs have",
        labels
        | c.CHOICE
        | {"measure": "`accuracy` or `logprob`"}
        | c.bounded("specificity", "`typo_loss` less `clean_loss`", "")
        | c.bounded("clean_loss", "What the ablation costs on clean inputs")
        | c.bounded("typo_loss", "What it costs on typo inputs")
        | c.N,
    )


_UNITS = {"units": "`none`, `neurons` or `heads`", "count": "How many go"}
SET_WITH_SPECIFICITY = replace(
    SET,
    compute=named_set,
    tables={**SET.tables, "set_specificity": _described_specificity({"units": "`set`"})},
)
ABLATION = Stage(
    name="ablation",
    question="Does the model need the typo units?",
    compute=ablation,
    tables=described_by_input(
        "ablation", "Accuracy on each input without the units and their controls", _UNITS
    )
    | {"specificity": _described_specificity(_UNITS)}
    | described_prompts("ablation", "the typo units switched off", {"units": "`neurons` or `heads`"})
    | described_tests("ablation", "The typo units on typo inputs", {"units": "`neurons` or `heads`"}),
    changes=(NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, NO_FLIPS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
