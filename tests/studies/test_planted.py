"""With no setting, Lesion finds a circuit that was written into a model by hand, and nothing else."""

import re
from types import SimpleNamespace

import numpy as np
import planted
import pytest
import tiny
from panel import Panel
from planted import COLOURS, COPIER, FETCHER
from verdicts import named, names_no_unit

from lesion.core import ask, figures, generate, load_model, run_pairs
from lesion.core.model.units import parse_units
from lesion.core.stages.pairs.baseline import judged
from lesion.core.stats.intervals import Bootstrap

#: This tokenizer spells other prose letter by letter, which is slow. The tests of defaults use it all the same.
PROSE = "the box is old"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(tiny.save(planted.net(), tmp_path_factory.mktemp("planted"), planted.tokenizer()))


def test_exactly_the_planted_heads_are_found_each_where_it_acts(model):
    found = run_pairs(planted.pairs(), model).findings
    assert found["samples"].startswith("The model gets 24 of 24 prompts right.")
    assert (
        found["patch"].startswith(f"Head {FETCHER} matters most")
        and "So it supports the answer" in found["patch"]
    )
    assert "comes from 1 of the 72 heads" in found["patch"] and "supported by" not in found["patch"]
    assert named(found["total"], at="after difference 1") == [COPIER]
    assert named(found["total"], at="last") == [FETCHER]
    assert len(named(found["total"])) == 2 and not named(found["total"], "opposed")


def test_a_head_that_carries_everything_has_an_effect_of_the_whole_gap(model):
    heads = run_pairs(planted.pairs(), model, stages=["patch"])["heads"]
    assert heads["effect"].min() == pytest.approx(-1, abs=0.01) and set(heads["scale"]) == {"gap"}
    as_before = run_pairs(planted.pairs(), model, stages=["patch"], effect_scale="mean")["heads"]
    assert as_before["effect"].min() == pytest.approx(-2, abs=0.02)


@pytest.mark.parametrize("unit", [COPIER, FETCHER])
def test_a_planted_head_that_the_user_names_matters(model, unit):
    run = run_pairs(planted.pairs(), model, units=unit)
    assert "at every position" in run.findings["set"]
    assert "does more harm than all 19 other sets from the same layers" in run.findings["set"]
    assert set(run["set_tests"]["draws"]) == {19}


@pytest.mark.parametrize("units", ["0.4", "1.0,2.5", "m0", "m1,n0.3"])
def test_idle_units_are_acquitted(model, units):
    said = run_pairs(planted.pairs(), model, units=units).findings["set"]
    assert "stays at 100%" in said and "finds no part for these units" in said


@pytest.mark.parametrize("units", [COPIER, "0.4", "m1"])
def test_the_panel_gives_the_stages_verdict(model, units):
    run = run_pairs(planted.pairs(), model, units=units, side_text=PROSE)
    verdict = Panel(model, run).verdict(parse_units(units))
    assert run.findings["set"].startswith(str(verdict))
    assert verdict.effect == ("harm" if units == COPIER else "none")


def test_a_head_that_was_ablated_at_the_last_position_only_is_not_cleared(model):
    run = run_pairs(planted.pairs(), model, units=COPIER, where="last")
    said = run.findings["set"]
    assert "stays at 100%" in said and "Earlier positions were not tested" in said
    assert "no more" not in said and "no part" not in said
    assert "no more" not in set(run["set_tests"]["verdict"])


def test_the_mean_removes_the_answer_and_writes_in_no_other(model):
    """All counterfactuals are of one class, so their mean alone is that class."""
    rows = [row for row in planted.pairs() if row["answer"] == "red"]
    both, one_sided = (
        run_pairs(rows, model, units=FETCHER, side_text=PROSE, **given)
        for given in ({}, {"mean_over": "counterfactuals"})
    )

    removed, swapped = (
        ask(rows[0]["prompt"], model, run=run).set_index("token")["probability"] for run in (both, one_sided)
    )
    assert removed[" blue"] == pytest.approx(removed[" red"], rel=0.01)
    assert swapped[" blue"] > 0.95
    assert (
        "writes the counterfactual in"
        in run_pairs(rows, model, units=FETCHER, ablation="resample", side_text=PROSE).findings["set"]
    )


def test_one_counterfactual_for_all_rows_still_gives_each_position_its_own_mean(model):
    rows = [
        row | {"counterfactual": "the blue old box is"} for row in planted.pairs() if row["answer"] == "red"
    ]
    run = run_pairs(rows, model, units=COPIER, mean_over="counterfactuals", side_text=PROSE)
    assert ask(rows[0]["prompt"], model, run=run)["token"][0] == " blue"


def test_pairs_that_keep_the_answer_find_nothing(model):
    rows = [row | {"counterfactual": row["prompt"].replace("box", "is")} for row in planted.pairs()]
    run = run_pairs(rows, model, hold_out=True, stages=["patch", "total", "knockout", "neurons"])
    assert "The pairs do not contrast" in run.findings["samples"] and names_no_unit(run)
    assert set(run["heads"]["scale"]) == {"raw"}
    assert figures(run)["heads"].to_dict()["layer"][0]["encoding"]["color"]["scale"]["domain"][-1] >= 1


def test_a_task_that_the_model_cannot_do_finds_nothing(model):
    rows = [
        {
            "prompt": f"the old {a} box is",
            "counterfactual": f"the old {b} box is",
            "answer": "big",
            "wrong_answer": "new",
        }
        for a, b in zip(COLOURS, COLOURS[::-1], strict=True)
    ]
    run = run_pairs(rows, model)
    assert next(iter(run.findings.values())).startswith("The model gets 0 of 6 prompts right")
    assert "SmolLM2-360M" in run.findings["patch"] and names_no_unit(run)


def test_side_effects_are_measured_on_the_users_own_prompts_and_the_sentence_follows_them(model):
    related = [
        ("the green big box is", "green"),
        ("the pink old box is", "pink"),
        ("the red new box is", "red"),
    ]
    given = {"related": related, "side_text": "the box is old\nthe box is new"}
    harmful, idle = (run_pairs(planted.pairs(), model, units=units, **given) for units in (COPIER, "0.4"))
    assert (harmful["set_related"]["before"] > 0.9).all() and (harmful["set_related"]["after"] < 0.3).all()
    assert (
        "these units also serve that text" in harmful.findings["set"]
        and "On your own text" in harmful.findings["set"]
    )
    assert re.search(r"related prompts, [^\n]*? So it costs less than 0.1 nats there", idle.findings["set"])
    assert harmful["set_unrelated"]["sentences"].iloc[0] == 2


@pytest.mark.parametrize(
    "given", [{"units": COPIER}, {"hold_out": True, "top": 1, "stages": ["patch", "knockout"]}]
)
def test_ask_and_generate_apply_the_very_change_that_a_run_tested(model, given):
    run = run_pairs(planted.pairs(), model, **given)
    tested = (
        run["set_samples"].query("choice == 'top'")
        if "units" in given
        else run["knockout_samples"].query("order == 'effect' and k == 1")
    )
    for row in tested.merge(run["samples"][["sample", "prompt", "answer"]])[:3].itertuples():
        asked = ask(row.prompt, model, run=run.id).set_index("token")["probability"]
        assert asked[f" {row.answer}"] == pytest.approx(np.exp(row.logprob), rel=1e-3) and row.logprob < -1
        replies = generate(row.prompt, model, run=run, tokens=1)["text"]
        assert list(replies) == [f" {row.answer}", asked.index[0]]


@pytest.mark.parametrize(
    ("metric", "prompt", "other", "answered", "verdict"),
    [
        ("logit-diff", 3.0, -3.0, False, "contrast"),  # a rare verb is preferred in its right form
        ("logit-diff", -1.0, -3.0, False, "cannot do"),
        ("logprob", -3.0, -7.0, False, "contrast"),
        ("logprob", -8.0, -11.0, False, "cannot do"),
        ("logprob", -4.0, -4.2, False, "cannot do"),
        ("logprob", -0.4, -0.7, True, "no contrast"),
    ],
)
def test_when_pairs_count_as_showing_the_task(metric, prompt, other, answered, verdict):
    scores, settings = np.tile([prompt, other], (8, 1)), SimpleNamespace(metric=metric, task=None)
    assert judged(np.full((8, 2), answered), scores, Bootstrap(8, 0), settings, "gpt2")["verdict"] == verdict
