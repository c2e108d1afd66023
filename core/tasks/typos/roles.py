"""Which units compensate for a typo, and which are damaged by it.

A unit's clean value is carried into the typo run. If the answer's log-probability falls, what the unit did
in response to the typo was helping; if it rises, it was hurting.
"""

import numpy as np
import pandas as pd

from lesion.core.experiments.conditions import Condition
from lesion.core.experiments.experiment import Experiment, measure
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.samples import Sample
from lesion.core.methods import routines
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.runs.run import Tables
from lesion.core.runs.shards import summed
from lesion.core.stages import columns as c
from lesion.core.stages.sentences import beside_draws, counted, paragraphs
from lesion.core.stages.set_tests import described_tests, tests_tables
from lesion.core.stages.stage import NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS, Sizes, Stage, Table
from lesion.core.stages.standing import standing
from lesion.core.stages.verdict import Tested
from lesion.core.stats import intervals
from lesion.core.stats.claims import amount
from lesion.core.tasks.typos.blocks import scored_kinds
from lesion.core.tasks.typos.build import KeptWord, TypoStudy, words_of
from lesion.core.tasks.typos.settings import TypoSettings

_SIGNS = {"compensation": -1, "damage": 1}
Groups = dict[tuple[str, str], list[Unit]]


def nominate(study: TypoStudy) -> tuple[Groups, dict[Unit, float]]:
    """For each kind and role, the units that a backward pass on the identify samples points to.

    The steadiest come first, to be tested singly: the largest means tend to come from one word each.
    """
    queries = [sample.inputs.carried("typo") for sample in words_of(study, study.identify)]
    totals = summed(
        study.map_shards("Nominating units", 16, routines.attribution.resampling_estimates, queries)
    )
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


def _carried(word: KeptWord, seed: int) -> Sample:
    """Return a word's inputs with their donors: the clean input or, for the placebo, another split."""
    inputs = {name: word.inputs.carried(name) for name in ("typo", "split")}
    inputs["placebo"] = word.inputs.carried("split", word.question.another_split(word.inputs, seed))
    return Sample(word.number, inputs, word.number, "evaluate")


def _changes(measured: Measurements, choice: str = "top") -> np.ndarray:
    """Return the change of the answer's log-probability, as samples × the arms of one choice."""
    logprob = measured.scores["logprob"][:, [arm.choice == choice for arm in measured.arms]]
    return np.asarray(logprob.astype(float) - measured.intact["logprob"][:, None])


def _effects(bootstrap: intervals.Bootstrap, typo: np.ndarray, split: np.ndarray) -> intervals.Arrays:
    """`low` and `high` bound `specific`; the other two effects have intervals of their own."""
    on_typo, on_split = (
        bootstrap.mean(typo, "typo_", "typo_effect"),
        bootstrap.mean(split, "split_", "split_effect"),
    )
    leading = {"typo_effect": on_typo["typo_effect"], "split_effect": on_split["split_effect"]}
    return leading | bootstrap.mean(typo - split, name="specific") | on_typo | on_split


def roles(study: TypoStudy) -> Tables:
    settings = study.settings
    samples = [_carried(word, settings.seed) for word in words_of(study, study.evaluate)]
    groups, estimates = nominate(study)
    singles = list(dict.fromkeys(unit for units in groups.values() for unit in units[: settings.role_units]))
    nominated = {unit: role for (_, role), units in groups.items() for unit in units}
    carry, draws = Change(action="resample"), settings.test_draws()
    wholes = [
        Condition(carry.of(units), {"kind": kind, "role": role}, {"matched": draws}, better=role == "damage")
        for (kind, role), units in groups.items()
    ]
    conditions = [*(Condition(carry.of([unit])) for unit in singles), *wholes]
    experiment = Experiment(samples, conditions, settings.seed, ("typo", "split"), other_draws=0)
    results = measure(experiment, study, "Carrying clean values into typo and split runs")
    experiment = Experiment(
        samples, [Condition(whole.change) for whole in wholes], settings.seed, ["placebo"]
    )
    placebo = _changes(measure(experiment, study, "Carrying one split into another")["placebo"])

    bootstrap, one = study.bootstrap(samples), len(singles)
    typo, split = _changes(results["typo"]), _changes(results["split"])
    table = pd.DataFrame([unit[:3] for unit in singles], columns=["kind", "layer", "index"])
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
    tests, drawn = results["typo"].tests("kind", "role", measures=["logprob"])
    group_table = tests[["kind", "role"]].assign(
        count=[len(units) for units in groups.values()],
        **_effects(bootstrap, typo[:, one:], split[:, one:]),
        matched=tests["control_mean"],
        matched_low=tests["control_low"],
        matched_high=tests["control_high"],
        **bootstrap.mean(placebo, "placebo_"),
        n=len(samples),
    )
    members = [(*unit[:3], role, estimates[unit]) for (_, role), units in groups.items() for unit in units]
    names = [*map(str, singles), *(f"{role} {kind}s" for kind, role in groups)]
    per_sample = pd.DataFrame({"sample": [s.number for s in samples]}).merge(
        pd.DataFrame({"units": names}), how="cross"
    )
    return {
        "roles": table,
        "role_groups": group_table,
        "role_members": pd.DataFrame(members, columns=["kind", "layer", "index", "nominated", "estimate"]),
        "role_draws": drawn[["kind", "role", "draw"]].assign(
            **bootstrap.mean(_changes(results["typo"], "matched"), name="matched"), n=len(samples)
        ),
        "role_samples": per_sample.assign(typo_effect=typo.ravel(), split_effect=split.ravel()),
        **tests_tables("roles", (tests, drawn)),
    }


def _finding(tables: Tables, settings: TypoSettings) -> str:
    groups, counts = tables["role_groups"], tables["roles"]["role"].value_counts()
    held = np.where(groups["role"] == "compensation", groups["typo_high"] < 0, groups["typo_low"] > 0)
    specific = held & np.where(groups["role"] == "compensation", groups["high"] < 0, groups["low"] > 0)
    said, tested = [], Tested.among(tables, "roles", kind="neuron", role="compensation")
    for (_, group), clear, typo_only in zip(groups.iterrows(), held, specific, strict=True):
        change = amount(group["typo_effect"], group["typo_low"], group["typo_high"], "logprob")
        helps = group["role"] == "compensation"
        verdict = (
            f"So their response to a typo {'helps' if helps else 'hurts'}"
            if clear
            else "That does not confirm it"
        )
        more = ", and clearly more than their response to a split with no typo does" if typo_only else ""
        said.append(
            f"{counted(group['count'], group['kind'])} {'was' if group['count'] == 1 else 'were'} predicted to "
            f"{'compensate for' if helps else 'be damaged by'} a typo. Undoing their response leaves the answer's "
            f"log-probability {change}. {verdict}{more}."
        )
        if helps and group["kind"] == "neuron" and tested:
            said[-1] += f" {standing(tested.tests, tested.draws).answer.replace('It ', 'Undoing it ', 1)}"
    return paragraphs(
        *said,
        f"Of {counts.sum()} units that were also tested one by one, {counts.get('compensation', 0)} compensate, "
        f"{counts.get('damage', 0)} are damaged and {counts.get('undecided', 0)} are undecided. All of this was "
        f"measured on {counted(groups['n'].iloc[0], 'held-out sample')}.",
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
    conditions = 16 + 4 * settings.test_draws() + 5 * settings.role_units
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
    changes=(NARROW_INTERVALS, NO_TESTS, OTHER_CONTROLS),
    cost=_cost,
    finding=_finding,
    methods=_methods,
    holds_out=True,
)
