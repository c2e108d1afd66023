"""Which units compensate for a typo, and which are damaged by it.

A unit's clean value is carried into the typo run. If the answer's log-probability falls, what the unit did
in response to the typo was helping; if it rises, it was hurting.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from lesion.core.experiments.controls import matched
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.conditions import Conditions
from lesion.core.stages.sentences import beside_draws, with_tests
from lesion.core.stages.set_tests import SetTests, described_tests, planned_draws, tests_tables
from lesion.core.stages.settings import TypoSettings
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, Sizes, Stage, Table
from lesion.core.stages.study import stacked
from lesion.core.stats import intervals
from lesion.core.tasks.typos.blocks import scored_kinds
from lesion.core.tasks.typos.build import TypoStudy

_SIGNS = {"compensation": -1, "damage": 1}
Groups = dict[tuple[str, str], list[Unit]]


def nominate(study: TypoStudy) -> tuple[Groups, dict[Unit, float]]:
    """For each kind and role, the units that a backward pass on the identify samples points to.

    The steadiest come first, to be tested singly: the largest means tend to come from one word each.
    """
    queries = [sample.inputs.carried("typo") for sample in study.identify]
    totals = study.summed("Nominating units", "attribution.resampling_estimates", 16, queries=queries)
    groups, estimates = Groups(), dict[Unit, float]()
    for kind in scored_kinds(study.shape):
        share = study.settings.neuron_share if kind == "neuron" else study.settings.head_share
        mean, mean_square = totals[kind] / len(queries)
        steadiness = mean / np.sqrt(mean_square).clip(1e-12)  # orders as a t statistic does
        count = min(intervals.top_count(share, mean.size), mean.size // 2)
        for role, sign in _SIGNS.items():
            flats = intervals.largest(sign * mean, count)
            flats = flats[intervals.largest(sign * steadiness[flats], count)]
            groups[str(kind), role] = [study.shape.unit(kind, flat) for flat in flats]
            estimates |= {study.shape.unit(kind, flat): mean[flat] for flat in flats}
    return groups, estimates


def _carried(units: Collection[Unit]) -> Change:
    return Change(frozenset(units), "resample")


def _carry(
    study: TypoStudy, label: str, queries: Sequence[Query], sets: Sequence[frozenset[Unit]]
) -> np.ndarray:
    """The change of the answer's log-probability, as samples × sets."""
    interventions = [_carried(units) for units in ((), *sets)]
    parts = study.gather(label, "ablation.ablate", 16, queries=queries, changes=interventions)
    logprob = stacked(parts, "logprob")["logprob"].astype(float)
    return logprob[:, 1:] - logprob[:, :1]


def _effects(bootstrap: intervals.Bootstrap, typo: np.ndarray, split: np.ndarray) -> intervals.Arrays:
    """`low` and `high` bound `specific`; the other two effects have intervals of their own."""
    on_typo, on_split = (
        bootstrap.mean(typo, "typo_", "typo_effect"),
        bootstrap.mean(split, "split_", "split_effect"),
    )
    leading = {"typo_effect": on_typo["typo_effect"], "split_effect": on_split["split_effect"]}
    return leading | bootstrap.mean(typo - split, name="specific") | on_typo | on_split


def roles(study: TypoStudy) -> Tables:
    settings, samples = study.settings, study.evaluate
    groups, estimates = nominate(study)
    singles = list(dict.fromkeys(unit for units in groups.values() for unit in units[: settings.role_units]))
    nominated = {unit: role for (_, role), units in groups.items() for unit in units}
    wholes = [frozenset(units) for units in groups.values()]
    controls = Conditions()
    for (kind, role), units in zip(groups, wholes, strict=True):
        for draw in range(settings.draws):
            controls.add(Change(matched(study.shape, units, settings.seed, draw)), draw, kind=kind, role=role)

    tested = [*(frozenset([unit]) for unit in singles), *wholes]
    typo_queries, split_queries = ([s.inputs.carried(name) for s in samples] for name in ("typo", "split"))
    placebo_queries = [
        s.inputs.carried("split", s.question.another_split(s.inputs, settings.seed)) for s in samples
    ]
    typo = _carry(
        study,
        "Carrying clean values into typo runs",
        typo_queries,
        tested + [drawn.units for drawn in controls.interventions],
    )
    split = _carry(study, "Carrying clean values into split runs", split_queries, tested)
    placebo = _carry(study, "Carrying one split into another", placebo_queries, wholes)

    bootstrap, one = intervals.Bootstrap(len(samples), settings.seed), len(singles)
    typo, control = typo[:, : len(tested)], typo[:, len(tested) :]
    table = pd.DataFrame(singles, columns=["kind", "layer", "index"])
    table = table.assign(**_effects(bootstrap, typo[:, :one], split[:, :one]))
    p = intervals.p_values(typo[:, :one])
    sign = np.where(table["typo_effect"] < 0, "compensation", "damage")
    table.insert(8, "role", np.where(intervals.benjamini_hochberg(p), sign, "undecided"))
    table = table.assign(
        p=p,
        typo_specific=intervals.benjamini_hochberg(intervals.p_values(typo[:, :one] - split[:, :one])),
        nominated=[nominated[unit] for unit in singles],
        estimate=[estimates[unit] for unit in singles],
        n=len(samples),
    )
    group_table = controls.frame(
        count=[len(units) for units in wholes],
        **_effects(bootstrap, typo[:, one:], split[:, one:]),
        **controls.levels(control, bootstrap, "logprob", "matched_"),
        **bootstrap.mean(placebo, "placebo_"),
        n=len(samples),
    )
    tests = SetTests(study, typo_queries)
    for (kind, role), whole in zip(groups, wholes, strict=True):
        labels, draws = {"kind": kind, "role": role}, study.test_draws
        tests.add(
            whole,
            labels,
            change=_carried,
            draws={"matched": draws},
            better=role == "damage",
            measures=["logprob"],
        )
    members = [(*unit, role, estimates[unit]) for (_, role), units in groups.items() for unit in units]
    names = [*map(str, singles), *(f"{role} {kind}s" for kind, role in groups)]
    per_sample = pd.DataFrame({"sample": [s.number for s in samples]}).merge(
        pd.DataFrame({"units": names}), how="cross"
    )
    return {
        "roles": table,
        "role_groups": group_table,
        "role_members": pd.DataFrame(members, columns=["kind", "layer", "index", "nominated", "estimate"]),
        "role_draws": pd.DataFrame(controls.labels).assign(
            **bootstrap.mean(control, name="matched"), n=len(samples)
        ),
        "role_samples": per_sample.assign(typo_effect=typo.ravel(), split_effect=split.ravel()),
        **tests_tables("roles", tests),
    }


def _finding(tables: Tables, settings: TypoSettings) -> str:
    groups, counts = tables["role_groups"], tables["roles"]["role"].value_counts()
    held = np.where(groups["role"] == "compensation", groups["typo_high"] < 0, groups["typo_low"] > 0)
    specific = held & np.where(groups["role"] == "compensation", groups["high"] < 0, groups["low"] > 0)
    singles = ", ".join(f"{role} {counts.get(role, 0)}" for role in ("compensation", "damage", "undecided"))
    return (
        f"On {groups['n'].iloc[0]:,} held-out samples, {held.sum()} of the {len(groups)} nominated groups have the "
        f"predicted effect with an interval clear of zero; in {specific.sum()} of those it is clearly larger with "
        f"a typo than with a split. Roles of the {counts.sum()} units tested singly: {singles}."
        + with_tests(tables, "roles", "the group of compensation neurons", kind="neuron", role="compensation")
    )


def _methods(tables: Tables, settings: TypoSettings) -> str:
    return (
        f"Roles were tested on {tables['roles']['n'].iloc[0]:,} held-out samples by carrying a unit's clean value "
        "into the typo and split runs, with Benjamini–Hochberg control at 5% over t tests for single units. "
        "Groups were "
        "carried whole, "
        f"{beside_draws(tables, 'roles', settings) if 'roles_tests' in tables else 'beside layer-matched sets'}."
    )


def _cost(settings: TypoSettings, sizes: Sizes) -> float:
    conditions = 16 + 4 * settings.draws + 4 * planned_draws(settings) + 5 * settings.role_units
    return 100 * sizes.identify + sizes.evaluate * (140 + 14 * conditions)


_ON_TYPO = "The change of the answer's log-probability when clean values are carried into the typo run"
_ON_SPLIT = "The same in the split run"
_MATCHED = "`typo_effect` of layer-matched sets"
_EFFECTS = (
    c.bounded("typo_effect", _ON_TYPO, "typo_")
    | c.bounded("split_effect", _ON_SPLIT, "split_")
    | c.bounded("specific", "`typo_effect` less `split_effect`", "")
    | c.N
)
_GROUP = {"kind": "`neuron` or `head`", "role": "The role that it was nominated for"}
_NOMINATED = {
    "nominated": _GROUP["role"],
    "estimate": "`typo_effect` by a gradient, on the samples that chose it",
}
ROLES = Stage(
    name="roles",
    question="Which units compensate for a typo, and which are damaged by it?",
    compute=roles,
    tables={
        "roles": Table(
            "The units tested singly",
            c.UNIT
            | _EFFECTS
            | {"role": "`compensation`, `damage` or `undecided`, from `typo_effect`", "p": "Of its t test"}
            | {"typo_specific": "Whether `specific` passes the same test"}
            | _NOMINATED,
        ),
        "role_groups": Table(
            "The nominated groups, each tested whole",
            _GROUP
            | {"count": "Its units"}
            | _EFFECTS
            | c.bounded("matched", _MATCHED)
            | c.bounded("placebo", "The effect of carrying one split's values into another"),
        ),
        "role_members": Table("The groups' units", c.UNIT | _NOMINATED),
        "role_draws": Table("Each matched draw", _GROUP | c.DRAW | c.bounded("matched", _MATCHED, "") | c.N),
        "role_samples": Table(
            "Each sample",
            c.SAMPLE | {"units": "A unit or a group", "typo_effect": _ON_TYPO, "split_effect": _ON_SPLIT},
        ),
        **described_tests("roles", "Each group", _GROUP),
    },
    changes=(NARROW_INTERVALS, NO_TESTS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
