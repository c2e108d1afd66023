"""The `neurons` stage: MLP layers and single neurons as senders, and their knockout on held-out samples."""

import pandas as pd

from lesion.core.errors import LesionError
from lesion.core.experiments.conditions import Condition
from lesion.core.model.changes import INTACT
from lesion.core.model.positions import at_words
from lesion.core.model.units import NEEDS_DENSE, Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.block_sums import BLOCK_SUMS, block_sums
from lesion.core.stages.flips import NO_FLIPS, described_prompts
from lesion.core.stages.pairs.ranking import (
    EXACT_UNITS,
    PairStudy,
    helpfulness,
    most_helpful,
    patch_units,
    unit_effects,
)
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.pairs.total import position_names, total_effects, total_samples
from lesion.core.stages.pairs.wording import Wording
from lesion.core.stages.sentences import (
    ablated,
    beside_draws,
    counted,
    paragraphs,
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


def _at_position(study: PairStudy, name: str) -> pd.DataFrame:
    """Each neuron's total effect at one named position."""
    samples = total_samples(study)
    known = ["all", *position_names([sample.positioned for sample in samples])]
    if name not in known:
        raise LesionError(
            f"These pairs have no position {name!r} to rank neurons at. They have: {', '.join(known)}."
        )
    table = total_effects(study, samples, [name], {"neuron": EXACT_UNITS})
    return table.drop(columns="kind").rename(columns={"index": "neuron"})


def neurons(study: PairStudy) -> Tables:
    settings, samples = study.settings, study.identify
    patched, groups = (
        patch_units(study, "Patching MLPs", samples, "mlp", estimate=False),
        study.bootstrap(samples).group_of,
    )
    mlps, blocks = unit_effects(study, samples, "mlp", patched), block_sums("mlp", patched, groups)
    tables: dict[str, pd.DataFrame] = {"mlps": mlps, "neuron_blocks": blocks}
    ranked: list[Unit] = []
    if study.shape.neurons:
        if settings.neurons_at:
            tables["neurons"] = _at_position(study, settings.neurons_at)
        else:
            patched = patch_units(study, "Patching neurons", samples, "neuron", estimate=True)
            tables["neurons"] = unit_effects(study, samples, "neuron", patched)
            tables["neuron_blocks"] = pd.concat(
                [blocks, block_sums("neuron", patched, groups)], ignore_index=True
            )
        table = tables["neurons"]
        exact = table.assign(effect=table["effect"].where(table["exact"], 0))
        ranked = most_helpful(study, "neuron", exact, int((helpfulness(study, exact["effect"]) > 0).sum()))
    else:
        study.notes.append(NEEDS_DENSE)
    if len(samples) == len(study.samples):
        study.notes.append(f"The strongest were not knocked out. {study.task.none_held_out}")
        return tables

    named = bool(settings.neurons_at and study.shape.neurons)
    off, conditions = settings.change(ranked, named), [Condition(INTACT, {"units": "none", "k": 0})]
    conditions += [
        Condition(off.of(ranked[:k]), {"units": "neurons", "k": k})
        for k in (1, 2, 4, 8, 16)
        if k < len(ranked)
    ]
    conditions += [against_controls(settings, off, named, units="neurons", k=len(ranked))] if ranked else []
    conditions += [
        Condition(off.of([mlp]), {"units": str(mlp), "k": 1}) for mlp in most_helpful(study, "mlp", mlps, 5)
    ]
    measured = study.measure("Knocking neurons out", study.evaluate, conditions)
    return tables | {
        "neuron_knockout": measured.accuracy(),
        "neuron_knockout_draws": measured.draws(),
        **held_out_tests(study, "neurons", measured, count=len(ranked)),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    wording, mlps = Wording(tables, settings), tables["mlps"]
    said = [wording.largest(mlps, "has the largest direct effect of any MLP", "other MLP")]
    direct = f"This was measured at the last position, on {counted(mlps['n'].iloc[0], 'pair')}."
    if len(notable := wording.notable(mlps)) > 1:
        direct += f" Directly, {wording.roles(notable, 5)}."
    if "total" not in tables:
        direct += " An MLP that acts at an earlier token has no direct effect. Total effects find those."
    elif len(totals := tables["total"].query("kind == 'mlp' and position != 'all' and exact")):
        direct += f" {wording.largest(totals, 'is the strongest through every path')}"
    said.append(direct)
    if "neurons" in tables and tables["neurons"]["exact"].any():
        most = f"has the largest {'total' if settings.neurons_at else 'direct'} effect"
        said.append(wording.largest(tables["neurons"], f"{most} of the {len(tables['neurons']):,} neurons"))
    if tested := Tested.among(tables, "neurons"):
        count, positions = tested.tests[["count", "where"]].iloc[0]
        neurons = f"the {count:,} neurons that help most" if count > 1 else "the one neuron that helps"
        done = f"Switching off {neurons}, {at_words(positions)},"
        said.append(str(verdict(done, settings.change(), tested, settings, "held-out prompt")))
    return paragraphs(*said)


def _methods(tables: Tables, settings: PatchSettings) -> str:
    effect = f"total effect at “{settings.neurons_at}”" if settings.neurons_at else "direct effect"
    said = "Whole MLPs were path-patched to the logits too."
    if "neurons" in tables:
        said += (
            f" Single neurons were ranked by a gradient estimate of their {effect}, and the strongest "
            f"{tables['neurons']['exact'].sum()} patched."
        )
    if "neuron_knockout" in tables:
        said += (
            " Those that help most were knocked out on "
            f"{counted(tables['neuron_knockout']['n'].iloc[0], 'held-out prompt')}"
        )
        said += f", {beside_draws(tables, 'neurons', settings)}." if "neurons_tests" in tables else "."
        said += f" {ablated(settings, named=bool(settings.neurons_at))}"
    return said


def _cost(settings: PatchSettings, sizes: Sizes) -> float:
    knockouts = sizes.evaluate * (
        2 * sizes.length + (15 + 2 * settings.test_draws()) * condition_cost(settings, sizes)
    )
    return sizes.identify * (4 * sizes.length + 30) + knockouts + 700


_KNOCKED = {"units": "`none`, `neurons`, or one MLP by name"} | c.CHOICE | {"k": "How many go"}
NEURONS = Stage(
    name="neurons",
    question="Which MLPs and neurons carry the answer?",
    compute=neurons,
    tables={
        "mlps": Table("Each MLP's direct effect", c.LAYER | c.EFFECT | {"exact": "Always true"}),
        "neurons": Table(
            "Each neuron's direct effect or, with `neurons_at`, its total effect there",
            c.NEURON | {"position": "That named position"} | c.ESTIMATED,
        ),
        "neuron_blocks": BLOCK_SUMS,
        "neuron_knockout": Table("Held-out accuracy without the strongest of them", _KNOCKED | c.CONDITION),
        "neuron_knockout_draws": Table("Each draw of that", _KNOCKED | c.ONE_DRAW),
        **described_tests("neurons", "The neurons that help", {"count": "How many go"}),
        **described_prompts("neurons", "the neurons that help switched off"),
    },
    changes=(NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, NO_FLIPS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
)
