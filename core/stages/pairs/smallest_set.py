"""The `circuit` stage: the fewest heads that are enough for the answers."""

from dataclasses import replace

from lesion.core.errors import Unavailable
from lesion.core.experiments.conditions import Condition
from lesion.core.methods import routines
from lesion.core.model.changes import INTACT
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.flips import NO_FLIPS, described_prompts
from lesion.core.stages.pairs.ranking import CHOOSING_SAMPLES, PairStudy, head_effects
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.sentences import (
    ablated,
    beside_draws,
    counted,
    interval,
    paragraphs,
    row_of,
    with_kinds,
)
from lesion.core.stages.set_tests import against_controls, described_tests, held_out_tests
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage, Table, condition_cost
from lesion.core.stages.verdict import Tested, verdict

#: The answer names a set of up to so many heads, and the evidence one of up to so many.
_NAMED, _LISTED = 4, 24


def circuit(study: PairStudy) -> Tables:
    """The fewest heads found that keep a share of the accuracy: sought on one half, tested on the other."""
    settings, shape, samples = study.settings, study.shape, study.evaluate
    off = settings.change()
    if off.named_positions:
        raise Unavailable("The smallest set is sought at the last position or at all, and not at named ones.")
    searched = off if off.action == "zero" else replace(off, action="mean")
    queries = [study.query(sample, "prompt", searched) for sample in study.identify[:CHOOSING_SAMPLES]]
    means, label = study.means_at(off.where)["head"] * (off.action != "zero"), "Seeking the smallest set"
    (found,) = study.map_shards(
        label, len(queries), routines.pruning.prune_heads, queries, means, off.where, settings.keep_share
    )
    kept = [shape.unit("head", flat) for flat in found["kept"]]
    conditions = [
        Condition(INTACT, {"heads": shape.count("head")}),
        against_controls(settings, replace(off.of(kept), keep_only=True), heads=len(kept)),
    ]
    measured = study.measure("Testing the smallest set", samples, conditions)
    table = measured.of_arms([arm for arm in measured.arms if arm.choice != "matched"]).accuracy()
    table.insert(0, "kept", table.pop("choice").replace({"none": "all", "top": "found"}))
    return {
        "circuit": table.assign(
            share=settings.keep_share, search_accuracy=float(found["accuracy"]), search_n=len(queries)
        ),
        "circuit_heads": head_effects(study).loc[found["kept"], ["layer", "head", "effect"]],
        **held_out_tests(study, "circuit", measured),
    }


def _finding(tables: Tables, settings: PatchSettings) -> str:
    row, every = (row_of(tables["circuit"], kept=kept) for kept in ("found", "all"))
    change = replace(settings.change(), keep_only=True)
    share = f"{row['share']:.0%} of the accuracy on the prompts of the search"
    if row["heads"] == every["heads"]:
        return f"No smaller set than all {every['heads']:,} heads was found that kept {share}."
    heads = [Unit("head", *place) for place in tables["circuit_heads"][["layer", "head"]].to_numpy().tolist()]
    named = (
        with_kinds(heads) if 0 < len(heads) <= _NAMED else f"{len(heads):,} of the {every['heads']:,} heads"
    )
    done = f"Leaving on only {named} {change.at()}" if heads else f"Switching off every head {change.at()}"
    if tested := Tested.among(tables, "circuit"):
        answer = str(verdict(done, change, tested, settings, "held-out prompt"))
    else:
        answer = f"{done} gives a held-out accuracy of {interval(row, 'accuracy')}."
    members = f" They are {with_kinds(heads, _LISTED)}." if _NAMED < len(heads) <= _LISTED else ""
    return paragraphs(answer, f"That is the smallest set of heads found that kept {share}.{members}")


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
        2 * sizes.length + 2 * settings.test_draws() * condition_cost(settings, sizes)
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
        **described_prompts("circuit", "all other heads switched off"),
    },
    changes=(NARROW_INTERVALS, NO_TESTS, NO_FLIPS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
