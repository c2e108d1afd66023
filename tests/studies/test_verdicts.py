"""The one verdict: on scores that are made up to be each kind of result, and on runs against plain hooks."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from panel import Panel
from reference import Reference

from lesion.core import load_model, run_arithmetic, run_pairs
from lesion.core.charts.contrasts import against_draws
from lesion.core.experiments.conditions import Arm, Condition
from lesion.core.experiments.controls import control_changes
from lesion.core.experiments.measurements import Measurements
from lesion.core.experiments.samples import of_queries, read_targets
from lesion.core.inspect import toggles
from lesion.core.interface.terminal import summary
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.nodes import parse_nodes
from lesion.core.model.units import parse_units
from lesion.core.runs.run import Run, shape_of
from lesion.core.runs.store import EXAMPLES
from lesion.core.stages.flips import prompts_table
from lesion.core.stages.verdict import Tested as Evidence
from lesion.core.stages.verdict import verdict
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.core.tasks.ranking import top_units
from lesion.core.tasks.registry import finding, findings, from_record

WORDS = [" he", " she", " the"]
HE, SHE, THE = range(3)
OFF = Change(parse_units("1.2"), "zero")
TOKENS = SimpleNamespace(text=WORDS.__getitem__, decode=lambda ids: "".join(WORDS[n % 3] for n in ids))
#: Six of sixteen names are female.
PRONOUNS = np.array([SHE] * 6 + [HE] * 10)


def judged(answers, before, after, shift, others=0.0, draws=19, change=OFF, complete=False, others_say=None):
    """The verdict if the model says `before` and then `after`, and the log-probability moves by `shift`.

    Each control moves it by `others`, and says `others_say` or else what the intact model does.
    """
    answers, generator = np.asarray(answers), np.random.default_rng(0)
    count, condition = len(answers), Condition(change, controls={"matched": draws})
    samples = of_queries([Query((n,), (int(answer),)) for n, answer in enumerate(answers)])
    arms = [Arm(condition, "top", 0, change)]
    arms += [Arm(condition, "matched", n, change, draws if complete else None) for n in range(draws)]
    said = np.column_stack([after, *[before if others_say is None else others_say] * draws])
    moved = np.column_stack([shift + np.zeros(count), others + np.zeros((count, draws))])
    moved += generator.normal(0, 0.01, moved.shape)
    scores = {"correct": said == answers[:, None], "logprob": moved - 1, "top": said[..., None]}
    intact = {"correct": before == answers, "logprob": -np.ones(count), "top": np.asarray(before)[:, None]}
    measured = Measurements(samples, arms, scores, intact)
    prompts = prompts_table(SimpleNamespace(info=SimpleNamespace(tokens=TOKENS)), measured, None)
    found = verdict("It", change, Evidence(*measured.tests(), prompts), ArithmeticSettings(), "prompt")
    assert len(found.lead) <= 3
    for sentence in re.split(r"(?<=\.)\s(?=[A-Z])", str(found)):
        assert not ("p = " in sentence and "[" in sentence), (
            "a p ranks the sets, and an interval bounds a mean"
        )
    return found


def test_a_collapse_to_one_answer_is_said_in_the_answer_with_what_guessing_scores():
    found = judged(PRONOUNS, PRONOUNS, np.full(16, SHE), -1)
    assert found.effect == "harm" and "accuracy falls from 100% to 38%" in found.lead[1]
    assert found.lead[2] == "The model has collapsed to one answer: it now says “she” after every prompt."
    assert "Always answering “he” would give an accuracy of 62%." in str(found)
    assert "It does more harm than all 19" in str(found)


def test_a_collapse_that_raises_accuracy_is_said_too():
    before = np.where(np.arange(16) % 2, THE, PRONOUNS)
    assert "collapsed" in judged(PRONOUNS, before, np.full(16, HE), 0.5).lead[2]


@pytest.mark.parametrize(
    ("answers", "before", "after"),
    [
        ([HE] * 8, [SHE] * 8, [HE] * 8),  # the one answer is the right one
        (PRONOUNS, [THE] * 16, [THE] * 16),  # the intact model says it too
        (PRONOUNS, PRONOUNS, HE + SHE - PRONOUNS),
    ],
)
def test_what_is_no_collapse(answers, before, after):
    assert "collapsed" not in str(judged(answers, np.array(before), np.array(after), -0.5))


@pytest.mark.parametrize("shift", [0.6, 0.05, np.tile([-0.05, 0.9], 8)])
def test_a_unit_that_causes_an_error_is_not_cleared(shift):
    before, after = (np.where(np.arange(16) < right, HE, SHE) for right in (6, 8))
    found = judged([HE] * 16, before, after, shift)
    assert found.effect == "gain" and "more likely" in found.lead[0] and "no part" not in str(found)
    assert "from 38% to 50%" in found.lead[1] and "more good than all 19" in found.lead[2]
    assert "(p = 0.1)" in found.lead[2] and "The p is doubled, because the test expected harm" in str(found)
    assert "2 prompts flip from wrong to right, and none from right to wrong." in found.evidence[0]
    assert list(found.prompts.query("flip == 'to right'")["sample"]) == [6, 7]


def test_a_chart_names_the_question_of_a_p_that_the_verdict_turns_round(finished):
    tables = {name: finished["arithmetic"][name] for name in ("knockout_tests", "knockout_test_draws")}
    for p, named in ((1.0, True), (0.05, False)):
        tables["knockout_tests"] = tables["knockout_tests"].assign(p=p)
        chart = against_draws(tables, "knockout", "A title", "the set")["logprob"]
        assert ("for harm" in chart.to_json()) == named


def test_units_are_cleared_only_if_harm_and_gain_are_ruled_out_at_every_position():
    assert "finds no part" in judged(PRONOUNS, PRONOUNS, PRONOUNS, 0).lead[2]
    open_upwards = judged(PRONOUNS, PRONOUNS, PRONOUNS, np.array([0] * 14 + [0.5] * 2))
    assert open_upwards.effect == "unclear" and "no part" not in str(open_upwards)
    assert "Accuracy did not change, but with 16 prompts a change of 1" in str(open_upwards)
    last = judged(PRONOUNS, PRONOUNS, PRONOUNS, 0, change=OFF.moved("last"))
    assert last.lead[2] == "Earlier positions were not tested."


@pytest.mark.parametrize(("draws", "complete"), [(19, False), (11, True)])
def test_where_accuracy_stays_the_answer_names_the_measure_that_moved(draws, complete):
    found = judged(PRONOUNS, PRONOUNS, PRONOUNS, -0.3, draws=draws, complete=complete)
    assert found.lead[0] == "It makes the right answer less likely."
    assert re.search(r"log-probability is 0.30 nats lower \[.*accuracy stays at 100%", found.lead[1])
    assert f"more harm than all {draws} other sets" in found.lead[2] and "log-probability" in found.lead[2]
    assert "at least as much" not in str(found) and ("no firm test" in found.lead[2]) == complete


def test_strengthening_that_does_harm_says_so():
    after = np.where(np.arange(16) % 2, THE, PRONOUNS)
    found = judged(PRONOUNS, PRONOUNS, after, -0.8, draws=3, change=replace(OFF, action="scale", amount=1.5))
    assert found.lead[0] == "It makes the model worse." and "more harm than all 3" in found.lead[2]
    assert "good" not in str(found)


def test_measures_that_disagree_are_both_in_the_answer():
    found = judged(PRONOUNS, PRONOUNS, HE + SHE - PRONOUNS, 0.5)
    assert found.effect == "mixed" and "falls" in found.lead[1] and "nats higher" in found.lead[1]


def test_one_prompt_shows_which_way_it_went_and_claims_nothing():
    found = judged([HE], np.array([SHE]), np.array([HE]), 1.5)
    assert found.effect == "unclear"
    assert (
        found.lead[0]
        == "It seems to make the right answer more likely, but one prompt is too few to be sure."
    )


MANY = np.tile(PRONOUNS, 20)
SOME_WRONG = np.where(np.arange(len(MANY)) % 3, MANY, THE)


@pytest.mark.parametrize(
    ("made", "words"),
    [
        ({}, "It does more harm than all 19 other sets from the same layers, judged by accuracy (p = 0.05)."),
        ({"others": -0.5, "others_say": SOME_WRONG}, "It does no more harm than 19 other sets"),
        ({"others": np.linspace(-0.8, 0.4, 19), "others_say": SOME_WRONG}, "It is undecided"),
        (
            {"draws": 2},
            "It does more harm than both other sets from the same layers, judged by accuracy, but",
        ),
        ({"draws": 0}, "There are no other sets"),
        (
            {"others": -0.5, "others_say": SOME_WRONG, "change": OFF.moved("last")},
            "At the last position, it does not",
        ),
    ],
)
def test_the_comparison_says_what_its_test_shows(made, words):
    assert judged(MANY, MANY, SOME_WRONG, -0.5, **made).lead[2].startswith(words)


@pytest.mark.parametrize(
    ("study", "stage"), [("arithmetic", "knockout"), ("pairs", "knockout"), ("typos", "ablation")]
)
def test_the_panel_gives_the_pages_verdict_on_the_pages_samples(finished, trained, monkeypatch, study, stage):
    monkeypatch.setattr(toggles, "MOST_SAMPLES", 3)
    run, kind = finished[study], "neuron" if study == "typos" else "head"
    settings, prompts = from_record(run.record), run[f"{stage}_prompts"]
    count = int(run["neurons"]["top"].sum()) if study == "typos" else settings.top
    panel, units = Panel(load_model(trained), run), top_units(run, kind, count)
    shown = panel.verdict(units, where=settings.change().positions)
    assert shown.lead[1] in run.findings[stage]
    stored = prompts.query("units == 'neurons'") if study == "typos" else prompts
    assert list(shown.prompts["flip"]) == list(stored["flip"]) and len(stored) > 3
    assert len(panel.look(units)[settings.inputs[0]].samples) == 3


def test_the_panel_tests_a_runs_own_set_on_that_tests_samples_and_no_row_goes_without_a_reason(trained):
    rows = [
        {"prompt": f"1 plus {n} is", "counterfactual": f"1 plus {(n + 1) % 8} is", "answer": str(n + 1)}
        for n in range(8)
    ]
    run = run_pairs(rows, trained, units="1.2", hold_out=True)
    said, panel = run.findings["set"], Panel(load_model(trained), run)
    assert said.startswith(" ".join(panel.verdict("1.2").lead)) and "On 7 prompts" in said
    assert "Of the 8 rows, 1 was left out, because a held-out prompt may not also help" in said
    assert "On 4 held-out prompts" in panel.verdict("1.3").lead[1]


def test_the_runs_own_metric_and_each_prompt_are_those_of_plain_hooks(trained):
    rows = [
        {
            "prompt": f"{n} plus 1 is",
            "counterfactual": f"{n} plus 2 is",
            "answer": answer,
            "wrong_answer": wrong,
        }
        for n, answer, wrong in ((1, "2", "3"), (2, "3 now", "4"), (3, "14", "15"))
    ]
    run, reference = run_pairs(rows, trained, units="1.2,m1", ablation="zero"), Reference(trained)
    edit, table = reference.setting(parse_units("1.2,m1"), lambda site, layer, x: 0 * x), run["set_prompts"]
    for sample, (_, row) in zip(read_targets(run["targets"]), table.iterrows(), strict=True):
        pair = sample.pair
        for when, edits in (("before", ()), ("after", (edit,))):
            logits = reference.run(pair.prompt, *edits)[0][-1]
            assert row[f"metric_{when}"] == pytest.approx(
                float(logits[pair.answer[0]] - logits[pair.wrong]), abs=1e-3
            )
    assert list(table["prompt"]) == [row["prompt"] for row in rows]
    before = f"{table['metric_before'].mean():.2f}".replace("-", "−")
    assert f"he logit difference goes from {before} to" in run.findings["set"]


def test_a_factor_of_one_gets_a_plain_sentence_in_the_stage_and_the_panel(trained):
    run = run_arithmetic(trained, samples=6, units="1.2", scale_by=1)
    said = "Multiplying head 1.2 by 1 at every position leaves the model exactly as it is, so there is nothing to test."
    assert run.findings["set"] == said == str(Panel(load_model(trained), run).verdict("1.2"))


@pytest.mark.parametrize("control", ["matched", "random"])
@pytest.mark.parametrize("nodes", ["0.1@1,0.1@8,0.2@1", "0.1@1,0.1@8,0.2@1,0.3@8,1.0@1"])
def test_a_control_changes_as_many_nodes_as_the_set_where_positions_overlap(finished, control, nodes):
    change = Change.of_nodes(parse_nodes(nodes), "zero")
    drawn, complete = control_changes(shape_of(finished["arithmetic"]), change, control, 0, 19)
    assert {len(other.nodes) for other in drawn} == {len(change.nodes)}
    few = control == "matched" and len(change.units) == 2  # two of a layer's four heads, in either order
    assert (len({other.nodes for other in drawn} - {change.nodes}), complete) == (11 if few else 19, few)


def test_a_run_that_lists_no_prompts_still_has_its_verdict(finished):
    run = finished["arithmetic"]
    older = {name: run[name] for name in run if not name.endswith("_prompts")}
    said = finding("knockout", older, from_record(run.record))
    assert re.match(r"Switching off the top 4 heads at the last position \w+", said) and "flip" not in said


def test_a_small_sufficient_set_is_named_and_all_heads_are_not_called_only(finished):
    run = finished["arithmetic"]
    table, heads, settings = run["circuit"], run["circuit_heads"], from_record(run.record)
    one = dict(run) | {"circuit_heads": heads.iloc[:0].reindex([0]).assign(layer=2, head=1)}
    one["circuit"] = table.assign(heads=table["heads"].mask(table["kept"] == "found", 1))
    assert finding("circuit", one, settings).startswith("Leaving on only head 2.1 at")
    every = dict(run) | {"circuit": table.assign(heads=table["heads"].max())}
    assert finding("circuit", every, settings).startswith("No smaller set than all")


@pytest.mark.parametrize("task", ["arithmetic", "pairs", "typos"])
def test_a_summary_has_a_headline_and_three_answers_and_the_rest_on_request(task):
    run = Run(next(EXAMPLES.glob(f"{task}-*")))
    headline, *lines = summary(run).splitlines()
    answers = [line for line in lines if not line.startswith(("Note: ", "For the evidence"))]
    assert headline.startswith(f"Run {run.id}") and len(answers) == 3 and len(" ".join(answers)) < 1100
    assert any("makes the model worse" in line for line in answers) and lines[-1].startswith(
        "For the evidence"
    )
    whole = summary(run, details=True)
    assert all(line in whole for said in findings(run).values() for line in said.splitlines())
    assert not re.search(r"−0\.0+\b(?!\d)", whole)
