"""Tests against controls and doses, recomputed with plain hooks; and the sentences that they allow."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from panel import Panel
from reference import Reference

from lesion.core import LesionError, ask, glossary, load_model, run_arithmetic, run_pairs, run_typos
from lesion.core.experiments.controls import control_changes
from lesion.core.experiments.samples import ids_of, read_targets
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit, parse_units
from lesion.core.runs.run import shape_of
from lesion.core.runs.store import PACKAGE
from lesion.core.stages.sentences import interval, largest_rows, ties
from lesion.core.stats import claims
from lesion.core.tasks.ranking import top_units

LAST = slice(-1, None)


@pytest.fixture(scope="module")
def reference(trained):
    return Reference(trained)


def rows_of(run, role=None):
    rows = run["samples"] if role is None else run["samples"].query("role == @role")
    return [
        [ids_of(row[f"{name}_ids"]) for name in ("prompt", "counterfactual", "answer")]
        for _, row in rows.iterrows()
    ]


def alike(*texts):
    """How many tokens they all begin with."""
    return next(n for n, tokens in enumerate(zip(*texts, strict=False)) if len(set(tokens)) > 1)


def given(mode, reference, run, other):
    """What an ablated unit takes at the last position."""
    if mode == "zero":
        return lambda site, layer, x: 0 * x
    seen = [
        reference.run(ids)[1]
        for ids in ([other] if mode == "resample" else [r[1] for r in rows_of(run, "identify")])
    ]
    return lambda site, layer, x: torch.stack([s[site, layer][-1] for s in seen]).mean(0).expand_as(x)


@pytest.mark.parametrize(("mode", "keep_only"), [("mean", False), ("resample", False), ("zero", True)])
def test_a_sets_test_and_the_live_panel(trained, reference, mode, keep_only):
    run = run_arithmetic(
        trained, samples=6, units="1.2,2.0", ablation=mode, keep_only=keep_only, where="last"
    )
    units, shape = parse_units("1.2,2.0"), shape_of(run)
    others = [
        drawn.units for drawn in control_changes(shape, Change(frozenset(units)), "matched", 0, 19).changes
    ]
    assert len(others) == 15

    def changes(chosen):
        ablated = shape.others(chosen) if keep_only else chosen
        return [
            float(
                reference.run(p, reference.setting(ablated, given(mode, reference, run, c), LAST))[0][
                    -1
                ].log_softmax(-1)[a[0]]
            )
            - reference.logprob(p, a)
            for p, c, a in rows_of(run)
        ]

    own, drawn = changes(units), [np.mean(changes(chosen)) for chosen in others]
    test = run["set_tests"].query("control == 'matched' and measure == 'logprob'").iloc[0]
    assert test["difference"] == pytest.approx(np.mean(own) - np.mean(drawn), abs=1e-4)
    rivalling = sum(value >= np.mean(own) if keep_only else value <= np.mean(own) for value in drawn)
    assert (test["p"], test["draws"]) == ((1 + rivalling) / 16, 15)
    np.testing.assert_allclose(
        run["set_test_draws"].query("control == 'matched'")["logprob"], drawn, atol=1e-4
    )
    assert set(run["set_tests"].query("control == 'random'")["draws"]) == {19}

    first = int(np.argmax(run["samples"]["role"] == "evaluate"))
    shown = Panel(load_model(trained), run).preview(units, keep_only=keep_only, where="last")
    intact, ablated = shown["answer_probability"]
    assert np.log(ablated / intact) == pytest.approx(own[first], abs=1e-3)


@pytest.mark.parametrize("mode", ["mean", "resample"])
def test_typos_under_another_ablation(trained, words_file, reference, mode):
    run = run_typos(trained, words=words_file, samples=6, units="1.2", ablation=mode, draws=1)
    donors = [ids_of(ids) for ids in run["samples"].query("role == 'identify'")["clean_ids"]]
    row = run["samples"].iloc[0]
    prompt, answer = ids_of(row["typo_ids"]), ids_of(row["answer_ids"])

    seen, following = [reference.run(ids)[1] for ids in donors], reference.run(donors[0] + answer)[1]

    def value(site, layer, x):
        if mode == "mean":
            between = torch.cat([values[site, layer][alike(*donors) : -1] for values in seen]).mean(0)
            last = torch.stack([values[site, layer][-1] for values in seen]).mean(0)
            frame = alike(prompt, *donors)  # there, the mean is each token's own value
            return torch.stack(
                [x[n] if n < frame else between if n < len(prompt) - 1 else last for n in range(len(x))]
            )
        theirs, shift = following[site, layer], len(donors[0]) - len(prompt)
        common = next(n for n, (a, b) in enumerate(zip(prompt, donors[0], strict=False)) if a != b)
        return theirs[[n if n < common else max(n + shift, common) for n in range(len(x))]]

    stored = run["set_samples"].query("sample == 0 and choice == 'top' and input == 'typo'")["logprob"].item()
    assert stored == pytest.approx(
        reference.logprob(prompt, answer, reference.setting([Unit("head", 1, 2)], value)), abs=1e-3
    )


def test_a_dose(finished, reference):
    run = finished["pairs"]
    seen = {other for _, other, _ in rows_of(run, "identify")}
    rows = [row for row in rows_of(run, "evaluate") if row[0] not in seen]
    for factor in (0, 1, 2):
        expected = []
        for prompt, _, answer in rows:
            edit = reference.setting(
                top_units(run, "head", 4),
                lambda site, layer, x, f=factor: f * x,
                slice(len(prompt) - 1, None),
            )
            expected.append(reference.logprob(prompt, answer, edit))
        stored = run["dose"].query("choice == 'top' and factor == @factor")
        assert stored["logprob"].item() == pytest.approx(np.mean(expected), abs=1e-3)
        assert stored["n"].item() == len(rows)


def test_doses_are_not_screened(finished):
    """Every screened sum is answered. The doses' are new ones."""
    run = finished["arithmetic"]
    intact = run["dose"].query("factor == 1")
    assert list(intact["gain"]) == list(intact["change"]) == [0, 0]
    assert intact["logprob"].iloc[0] != pytest.approx(run["knockout"]["logprob"][0], abs=1e-6)
    assert set(finished["typos"]["dose"]["input"]) == {"typo", "clean"}


@pytest.mark.parametrize(
    "links", [lambda n: n + 1, lambda n: n ^ 1, lambda n: (n + 1) % 8, lambda n: int(not n)]
)
def test_no_held_out_prompt_helps_to_choose_the_units_and_every_table_has_the_same_rows(trained, links):
    rows = [
        {"prompt": f"1 plus {n} is", "counterfactual": f"1 plus {links(n)} is", "answer": str(n + 1)}
        for n in range(8)
    ]
    run = run_pairs(rows, trained, stages=["knockout"], top=2)
    seen = {ids for row in rows_of(run, "identify") for ids in row[:2]}
    held_out = [prompt for prompt, _, _ in rows_of(run, "evaluate")]
    assert len(held_out) == 4 and not seen.intersection(held_out)
    assert set(run["knockout_tests"]["n"]) == set(run["knockout"]["n"]) == {4}
    assert len(run["samples"]) == 8 - run["dropped"]["count"].sum() >= 7


def test_two_tokenizers_hold_out_the_same_texts(tmp_path, trained):
    other = tiny.save(tiny.random_net("gpt2"), tmp_path, tiny.byte_level(bos=True, split_digits=False))
    rows = [
        {"prompt": f"{n} plus 10 is", "counterfactual": f"{n} plus 20 is", "answer": "one"} for n in range(12)
    ]
    first, second = (
        run_pairs(rows, model, hold_out=True, stages=[])["samples"] for model in (trained, other)
    )
    assert list(map(list, first["prompt_ids"])) != list(map(list, second["prompt_ids"]))
    assert list(first["role"]) == list(second["role"]) and (first["role"] == "evaluate").sum() == 6


def test_a_named_set_takes_a_mean_for_each_position_in_the_stage_and_the_panel(trained, reference):
    """The first tokens differ here, and so do the lengths, so that only names can line the positions up."""
    rows = [
        {"prompt": f"{a} and {wait}{b} is", "counterfactual": f"{b} and {wait}{a} is", "answer": "7"}
        for a, b, wait in ((1, 6, ""), (2, 5, ""), (3, 4, "then "))
    ]
    run, units = run_pairs(rows, trained, units="0.1,m1,n0.5"), parse_units("0.1,m1,n0.5")
    pairs = [sample.positioned for sample in read_targets(run["targets"])]

    def names(pair, side):
        found = {place: (at.name, at[side][-1] - place) for at in pair.positions for place in at[side]}
        return [("first", 0), *(found[place] for place in range(1, len(found)))]

    seen = [(names(pair, 1), reference.run(pair.prompt)[1]) for pair in pairs]
    seen += [(names(pair, 2), reference.run(pair.counterfactual)[1]) for pair in pairs]

    def means(pair, site, layer, x):
        return torch.stack(
            [
                torch.stack(
                    [values[site, layer][own.index(name)] for own, values in seen if name in own]
                ).mean(0)
                for name in names(pair, 1)
            ]
        )[[min(n, len(pair.prompt) - 1) for n in range(len(x))]]

    expected = [
        reference.logprob(p.prompt, p.answer, reference.setting(units, partial(means, p))) for p in pairs
    ]
    np.testing.assert_allclose(run["set_samples"].query("choice == 'top'")["logprob"], expected, atol=1e-4)
    panel = Panel(load_model(trained), run)
    live = [panel.preview(units, n)["answer_probability"].iloc[1] for n in range(3)]
    np.testing.assert_allclose(np.log(live), expected, atol=1e-3)


@pytest.mark.parametrize("action", ["zero", "resample", "scale"])
@pytest.mark.parametrize("where", ["difference 2", "difference 1,last"])
def test_a_change_acts_at_its_named_positions_and_nowhere_else(trained, reference, action, where):
    """The second difference is at another token in each row, and in the last row on each side too."""
    rows = [
        {"prompt": "1 and 6 is", "counterfactual": "2 and 6 is", "answer": "7"},
        {"prompt": "2 and 5 is", "counterfactual": "3 and 1 is", "answer": "7"},
        {"prompt": "3 and then 4 is", "counterfactual": "11 and then 5 is", "answer": "7"},
    ]
    how = {"scale_by": 3} if action == "scale" else {"ablation": action}
    run, units = run_pairs(rows, trained, units="0.1,m1,n0.5", where=where, **how), parse_units("0.1,m1,n0.5")
    expected = []
    for sample in read_targets(run["targets"])[where == "difference 2" :]:
        pair, named = sample.pair, [sample.positions[name] for name in where.split(",")]
        own, other = ([token for at in named for token in at[side]] for side in ("prompt", "counterfactual"))
        donor = reference.run(pair.counterfactual)[1]

        def value(site, layer, x, own=own, other=other, donor=donor):
            new = x * (3 if action == "scale" else 0)
            new[own] += donor[site, layer][other] if action == "resample" else 0
            return new

        expected.append(reference.logprob(pair.prompt, pair.answer, reference.setting(units, value, own)))
    rows = run["set_samples"]
    np.testing.assert_allclose(rows.query("choice == 'top'")["logprob"], expected, atol=1e-4)
    assert np.abs(rows.query("choice == 'none'")["logprob"] - expected).max() > 1e-3
    assert ("1 of 3 samples were left out" in " ".join(run.record["notes"]["set"])) == (len(expected) == 2)
    assert set(run["set_tests"]["where"]) == {where} and "no more" not in set(run["set_tests"]["verdict"])
    if action != "resample":
        asked = ask("3 and then 4 is ", trained, run=run, top=1000).set_index("id")["probability"]
        assert np.log(asked[pair.answer[0]]) == pytest.approx(expected[-1], abs=1e-3)


def test_a_position_that_no_sample_has_is_refused_with_those_that_they_have(trained):
    with pytest.raises(LesionError, match=r"no position “Z”\. Choose from: all, last, .*A"):
        run_arithmetic(trained, samples=8, units="1.2", where="Z")


def test_the_last_positions_mean_is_over_all_pairs_where_the_others_are_capped(trained, monkeypatch):
    """After the last layer's attention no token reads another, so only the last position's mean matters there."""
    monkeypatch.setattr("lesion.core.methods.means.MOST_PAIRS", 1)
    everywhere, last = (
        run_arithmetic(trained, samples=8, units="2.1", where=where, stages=["patch"])
        for where in ("all", "last")
    )
    assert "spread evenly" in everywhere.record["notes"]["set"][0] and "set" not in last.record["notes"]
    expected = last["set_samples"].query("choice == 'top'")["logprob"].to_numpy()
    np.testing.assert_allclose(
        everywhere["set_samples"].query("choice == 'top'")["logprob"], expected, atol=1e-5
    )
    shown = Panel(load_model(trained), everywhere).preview(parse_units("2.1"))
    assert np.log(shown["answer_probability"].iloc[1]) == pytest.approx(expected[0], abs=1e-4)


def test_neurons_are_ranked_by_their_total_effect_at_a_named_position(trained, reference):
    rows = [
        {"prompt": f"{a} plus 1 is", "counterfactual": f"{a + 3} plus 1 is", "answer": str(a + 1)}
        for a in (1, 2, 3)
    ]
    run = run_pairs(rows, trained, stages=["neurons"], neurons_at="difference 1", metric="kl")
    assert re.search("Neuron n\\S+ at “difference 1” has the largest total effect", run.findings["neurons"])
    assert "supports" not in run.findings["neurons"] and "against" not in run.findings["neurons"]
    run = run_pairs(rows, trained, stages=["neurons"], neurons_at="difference 1")
    best = run["neurons"].query("exact").nsmallest(1, "effect").iloc[0]
    unit, changes = Unit("neuron", best["layer"], best["neuron"]), []
    for prompt, other, answer in rows_of(run):
        seen = reference.run(other + answer[:1])[1]
        edit = reference.setting([unit], lambda site, layer, x, seen=seen: seen[site, layer], slice(0, 1))
        changes.append(reference.logprob(prompt, answer[:1], edit) - reference.logprob(prompt, answer[:1]))
    assert best["effect"] == pytest.approx(np.mean(changes), abs=1e-4) and best["effect"] < -1e-3
    with pytest.raises(LesionError, match=r"no position 'subject'.*difference 1"):
        run_pairs(rows, trained, stages=["neurons"], neurons_at="subject")


def test_repeated_prompts_count_once(trained):
    rows = pd.read_csv(PACKAGE / "core/data/examples/pairs.csv", dtype=str, keep_default_na=False)
    once, thrice = (
        run_pairs(pd.concat([rows] * copies), trained, units="1.2", stages=["patch"]) for copies in (1, 3)
    )
    for table in ("heads", "set_tests", "screening"):
        np.testing.assert_allclose(
            thrice[table][["low", "high"]],
            once[table][["low", "high"]],
            atol=1e-4,
        )
    assert set(thrice["set_tests"]["independent"]) == set(once["set_tests"]["independent"])


def test_a_p_just_above_the_level_is_not_shown_as_the_level():
    assert claims.p_value(0.0504) == "0.051"


def test_the_strongest_names_its_ties():
    table = pd.DataFrame({"layer": 0, "head": range(3), "effect": [-0.5, 0.45, 0.1], "n": 10})
    clear, close = (
        table.assign(low=table["effect"] - half, high=table["effect"] + half) for half in (0.01, 0.1)
    )
    assert ties(clear, largest_rows(clear, "effect", 1)) == ""
    assert ties(close, largest_rows(close, "effect", 1)) == " With 10 pairs, 1 other may be as strong."


@pytest.mark.parametrize(
    ("estimate", "words"),
    [
        ((-0.12, -0.2, -0.04, "accuracy"), "12 points lower [4, 20]"),
        ((0.01, -0.02, 0.07, "accuracy"), "1 point higher [2 lower, 7 higher]"),
        ((-0.003, -0.004, -0.002, "logprob"), "0.003 nats lower [0.002, 0.004]"),
        ((0.0, 0.0, 0.0, "logprob"), "the same"),
        ((0.0, -0.23, 0.23, "accuracy"), "the same, though a change of 23 points could be missed"),
        ((-3.217, -4.918, -1.706, "logprob"), "3.2 nats lower [1.7, 4.9]"),
        ((0.5, np.nan, np.nan, "logprob"), "0.50 nats higher"),
    ],
)
def test_a_difference_says_which_way_it_goes(estimate, words):
    assert claims.amount(*estimate) == words


@pytest.mark.parametrize(
    ("numbers", "form", "words"),
    [
        ((0.17667, 0.12668, 0.25458), ".3%", "18% [13%, 25%]"),
        ((0.00047, 0.00023, 0.00075), ".3%", "0.047% [0.023%, 0.075%]"),
        ((0.189, 0.118, 0.278), ".3f", "0.19 [0.12, 0.28]"),
        ((-0.001, -0.002, -0.0005), ".2f", "0.00 [0.00, 0.00]"),
        ((-0.25, np.nan, np.nan), ".2f", "−0.25"),
    ],
)
def test_a_number_has_only_the_digits_that_its_interval_supports(numbers, form, words):
    assert interval(dict(zip(("value", "low", "high"), numbers, strict=True)), "value", form) == words


def test_the_glossary_finds_its_words_and_leaves_the_text_whole():
    text = "Head 24.2, on held-out pairs: <b>62%</b> [51%, 73%], p = 0.05. A repair is no circuit-breaker."
    pieces = glossary.split_at_terms(text)
    assert "".join(piece for piece, _ in pieces) == text
    assert [term.name for _, term in pieces if term] == ["Head", "Held out", "Pair", "95% interval", "p"]


def test_typos_are_counted_as_made(finished):
    run = finished["typos"]
    made = run["curve_typos"].set_index("typos")
    assert list(made.loc[1, ["fewest", "made", "most"]]) == [1, 1, 1]
    assert made.loc[16, "made"] < 16
    assert f"{made.loc[16, 'made']:.1f} on average, of 16 asked for" in run.findings["curve"]


def test_the_sliders_neurons_are_the_stages(finished):
    run = finished["arithmetic"]
    helping = run["neurons"].query("exact and effect < 0")
    assert run["neurons_tests"]["count"][0] == len(helping)
    assert set(top_units(run, "neuron", len(helping))) == {
        Unit("neuron", r.layer, r.neuron) for r in helping.itertuples()
    }
