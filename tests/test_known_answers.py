"""With no setting but the model and the data, GPT-2 gives the published answers, in the sentences that a user reads.

The heads' classes are those of Wang et al. (2022) and Olsson et al. (2022), and the MLPs those of Hanna et al. (2023).
The rows are model-written.
"""

import csv
import re

import pytest
from verdicts import named, names_no_unit

from lesion.core import ask, load_model, open_run, run_pairs
from lesion.core.cli import main
from lesion.core.data.templates.builtin import TEMPLATES
from lesion.core.runs.store import Store

pytestmark = pytest.mark.real
GPT2 = "openai-community/gpt2"
LANGUAGES = {"France": "French", "Germany": "German", "Spain": "Spanish", "Italy": "Italian"}
LANGUAGES |= {"Russia": "Russian", "Japan": "Japanese", "Poland": "Polish", "Sweden": "Swedish"}
SPEAKS = "He was born in {} and speaks fluent"


@pytest.fixture(scope="module")
def model():
    return load_model(GPT2)


def as_file(rows):
    """Rows as a user's own file has them: with no slots, and no metric to go with them."""
    return [
        dict(zip(("prompt", "counterfactual", "answer", "wrong_answer"), row, strict=False)) for row in rows
    ]


def own(task, count):
    return as_file(TEMPLATES[task].rows(count).rows)


def languages(counterfactual):
    countries = list(LANGUAGES)
    return as_file(
        (SPEAKS.format(country), counterfactual(country, countries[n - 1]), LANGUAGES[country])
        for n, country in enumerate(countries)
    )


def test_the_command_finds_the_classes_of_the_indirect_object_circuit(tmp_path, capsys):
    rows = own("ioi", 12)
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert main(["patch", str(tmp_path / "pairs.csv"), "--model", GPT2, "--details"]) == 0
    found = open_run(Store().runs()[0].id).findings
    assert found["total"].replace("\n", "\n  ") in capsys.readouterr().out
    assert {"9.9", "9.6", "10.0"} <= set(named(found["patch"]))  # name movers
    assert named(found["patch"], "opposed")[:2] == ["10.7", "11.10"]  # negative name movers
    assert {"7.3", "7.9", "8.6", "8.10"} <= set(named(found["total"], at="last"))  # S-inhibition
    assert {"10.10", "10.6"} <= set(named(found["total"], at="last"))  # backup name movers
    assert {"5.5", "6.9", "3.0"} <= set(
        named(found["total"], at="difference 1")
    )  # induction, duplicate token


@pytest.mark.thorough
def test_the_previous_token_head_is_found_where_the_counterfactual_changes_the_first_mention(model):
    """It acts before the name is repeated, so a counterfactual that changes only the repeat cannot show it."""
    rows = [row for row in own("ioi", 32) if row["prompt"].split()[1] == row["answer"]][:12]
    rows = [row | {"counterfactual": row["prompt"].replace(row["wrong_answer"], "Robert", 1)} for row in rows]
    assert "4.11" in named(run_pairs(rows, model).findings["total"], at="after difference 1")


@pytest.mark.parametrize(
    "units", [pytest.param("0.1,3.0,4.11,5.5,6.9,5.8,5.9", marks=pytest.mark.thorough), "0.1,0.10,3.0"]
)
def test_the_upstream_heads_matter_when_they_are_named(model, units):
    said = run_pairs(own("ioi", 10), model, units=units).findings["set"]
    assert "does more harm than all 19 other sets from the same layers" in said and "no more than" not in said


def test_the_late_mlps_carry_greater_than(model):
    run = run_pairs(own("greater-than", 8), model)
    mlps = [unit for unit in named(run.findings["total"], at="last") if unit.startswith("m")]
    assert set(mlps[:4]) == {"m8", "m9", "m10", "m11"}
    assert re.search(r"Head 9.1 matters most[^\n]* So it supports", run.findings["patch"])
    assert "begin it with a space" not in str(run)


@pytest.mark.thorough
def test_the_induction_heads_carry_repeated_random_tokens(model):
    found = run_pairs(own("induction", 8), model).findings
    heads = [unit for unit in named(found["total"], at="last") if not unit.startswith("m")]
    assert len({"5.1", "5.5", "6.9", "7.2", "7.10"} & set(heads)) >= 3


def test_agreement_names_the_heads_that_logit_diff_names_with_or_without_wrong_answers(model):
    nouns = ["key", "book", "lamp", "chair", "cup", "pen", "bag", "shoe"]
    rows = [(f"The {noun}s near the door", f"The {noun} near the door", " are", " is") for noun in nouns]
    for width, metric in ((4, "logit-diff"), (3, "logprob")):
        run = run_pairs(as_file(row[:width] for row in rows), model, stages=["patch"])
        assert run.record["settings"]["metric"] == metric
        said = re.findall(r"(?<![\w.])(\d+\.\d+)(?= \(| matters most)", run.findings["patch"])
        assert set(said) == {"7.4", "8.5", "10.5", "10.9", "11.10"}


def test_an_idle_mlp_is_acquitted_though_its_first_position_is_huge(model):
    said = run_pairs(languages(lambda _, other: SPEAKS.format(other)), model, units="m2").findings["set"]
    assert "at every position" in said and "finds no part for these units" in said


def test_a_fact_is_traced_to_the_first_mlp_at_its_subject_and_its_heads_harm_a_related_prompt(model):
    rows, sushi = languages(lambda _, other: SPEAKS.format(other)), "Sushi is a traditional dish from"
    run = run_pairs(rows, model, stages=["patch", "total", "neurons"])
    assert re.search("MLP m0 at “difference 1” matters most[^\n]* So it supports", run.findings["total"])
    assert "MLP m0 at “difference 1” is the strongest" in run.findings["neurons"]
    before, after = (
        ask(sushi, model, **given).set_index("token")["probability"].get(" Japan", 0)
        for given in ({}, {"run": run})
    )
    assert after < before / 2


def test_counterfactuals_that_keep_the_answer_find_nothing(model):
    run = run_pairs(languages(lambda country, _: f"She grew up in {country} and speaks fluent")[:4], model)
    assert "The pairs do not contrast" in run.findings["patch"] and names_no_unit(run)


@pytest.mark.thorough
def test_sums_that_the_model_cannot_do_find_nothing(model):
    run = run_pairs(own("two-digit-sums", 4), model)
    assert next(iter(run.findings.values())).startswith("The model gets 0 of 4 prompts right")
    assert "SmolLM2-360M" in run.findings["samples"] and names_no_unit(run)
