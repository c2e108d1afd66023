"""A run's record, its report and its difference from another say what was really done."""

import json
import re

import pytest
import tiny

from lesion.core import LesionError, ask, diff_runs, generate, run_pairs
from lesion.core.charts.catalogue import captions
from lesion.core.cli import main
from lesion.core.export.methods import methods_paragraph
from lesion.core.model.spec import ModelSpec
from lesion.core.requests.matching import matches, outdated
from lesion.core.runs.store import Store
from lesion.core.tasks.diff import diff_finding
from lesion.core.tasks.registry import from_record

ROWS = [
    {
        "prompt": f"{a} plus 1 is",
        "counterfactual": f"{a + 4} plus 1 is",
        "answer": str(a + 1),
        "wrong_answer": str(a + 5),
    }
    for a in range(1, 5)
]


@pytest.fixture(scope="module")
def unopened(tmp_path_factory):
    """As GPT-2: the tokenizer has a BOS token, and does not add it."""
    folder = tmp_path_factory.mktemp("unopened")
    tiny.random_net("gpt2").save_pretrained(folder)
    tiny.chat_tokenizer(bos=False).save_pretrained(folder)
    return str(folder)


def test_the_record_says_whether_prompts_began_with_bos_and_one_can_be_added(unopened):
    plain = run_pairs(ROWS, unopened, stages=[])
    assert plain.record["began_with_bos"] is False and plain.record["settings"]["bos"] is None
    assert "bos" in " ".join(plain.record["notes"]["samples"])
    assert "No BOS token was put" in methods_paragraph(plain)
    opened = run_pairs(ROWS, unopened, stages=[], bos=True)
    assert opened.record["began_with_bos"] is True and "--bos" not in " ".join(
        opened.record["notes"]["samples"]
    )
    assert list(opened["samples"]["prompt_ids"][0]) == [0, *plain["samples"]["prompt_ids"][0]]


def test_both_flags_for_bos_reach_the_model(unopened, capsys):
    said = []
    for flags in ([], ["--no-bos"], ["--bos"]):
        assert main(["ask", "1 plus", "--model", unopened, "--json", *flags]) == 0
        said.append(json.loads(capsys.readouterr().out)[0]["probability"])
    assert (
        said[0] == said[1] != said[2] == pytest.approx(ask("<|endoftext|>1 plus", unopened)["probability"][0])
    )


def test_an_empty_reply_of_a_chat_model_that_was_not_asked_as_one_has_a_hint(unopened, monkeypatch):
    monkeypatch.setattr("lesion.core.methods.prompting.replies", lambda *given: iter([[(0,)]]))
    with pytest.warns(UserWarning, match="reply is empty.*chat"):
        assert generate("Hello", unopened)["text"][0] == ""


def test_the_report_describes_this_run_and_all_of_it(trained):
    run = run_pairs(task="capitals", model=trained, samples=8, stages=["patch", "knockout"], top=2)
    paragraph = methods_paragraph(run)
    for fact in (
        "The capital of {country.name} is",
        "No BOS token",
        "answer for 0 of 8 rows",
        "chosen on 4 pairs, and tested on the other 4",
        "No row was left out",
        "prompts and counterfactuals together",
    ):
        assert fact in paragraph
    assert not any("Figure" in caption or "raw logit" in caption for caption in captions(run).values())


def test_a_difference_names_what_differs_and_compares_like_with_like(trained):
    def run(**given):
        return run_pairs(ROWS, trained, stages=["patch"], **given)

    forward, back = run(metric="logit"), run(metric="logit", reverse=True)
    table = diff_runs(forward, back)
    assert list(table["first"]) == list(forward["heads"]["raw"]) and list(table["second"]) == list(
        -back["heads"]["raw"]
    )
    assert ((table["low"] + table["high"]) / 2).to_numpy() == pytest.approx(
        table["difference"].to_numpy(), abs=1e-5
    )
    assert re.match(r"The runs differ in ‹reverse› .*opposite sign.*raw changes", diff_finding(table))
    table = diff_runs(run(effect_scale="raw"), run(effect_scale="mean"))
    assert not table["difference"].any() and set(table["scale"]) == {"raw"}
    assert diff_finding(table).startswith("The runs differ in ‹effect_scale› (raw and mean).")


def test_a_run_whose_means_pooled_the_first_token_says_so_and_is_not_served_again(fixtures):
    runs = Store(fixtures / "store-a212b1c").runs()
    (pooled,) = (run for run in runs if run.record["settings"].get("where") == "all")
    assert "pooled the first token" in " ".join(outdated(pooled))
    sums = next(run for run in runs if run.study == "arithmetic")
    served = [
        matches(run, from_record(run.record), ModelSpec(run.record["model"]["name"]), Store())
        for run in (pooled, sums)
    ]
    assert served == [False, True]


@pytest.mark.parametrize("name", ["related.txt", "related.csv"])
def test_related_prompts_are_read_from_lines_or_a_table(trained, tmp_path, name):
    text = (
        "1 plus 1 is => 2\r\n\r\n2 plus 1 is 3.\r\n"
        if name.endswith("txt")
        else "Prompt;Answer\n1 plus 1 is;2\n2 plus 1 is;3\n"
    )
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    table = run_pairs(ROWS, trained, units="1.2", related=str(tmp_path / name))["set_related"]
    assert table[["prompt", "answer"]].to_numpy().tolist() == [["1 plus 1 is", "2"], ["2 plus 1 is", "3"]]
    with pytest.raises(LesionError, match=r"relatd\.txt"):
        run_pairs(ROWS, trained, units="1.2", related="relatd.txt")


def test_an_empty_file_of_side_texts_is_refused_and_hidden_characters_are_named(trained, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(LesionError, match="is empty"):
        run_pairs(ROWS, trained, units="1.2", side_text=tmp_path / "empty.txt")
    run = run_pairs(ROWS, trained, units="1.2", related="1\xa0plus 1 is => 2")
    assert re.search("related prompts.*no-break", " ".join(run.record["notes"]["set"]), re.IGNORECASE)
