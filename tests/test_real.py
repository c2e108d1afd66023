"""Pretrained models: the reference effects, GPT-2's exactness, the stored examples and the manual's Python."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from reference import Reference

from lesion.core import find_direction, load_model, run_arithmetic, run_pairs, run_typos
from lesion.core.cli import main
from lesion.core.data.papers.typos import INPUTS
from lesion.core.data.papers.words import starter_words
from lesion.core.engine.batches import FINAL, record
from lesion.core.methods.ablation import ablate
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit
from lesion.core.requests.matching import outdated
from lesion.core.runs.store import EXAMPLES, PACKAGE, Store, is_example
from lesion.core.tasks.registry import all_stages, from_record


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture
def examples():
    return {run.study: run for run in Store().runs() if is_example(run)}


@pytest.mark.real
@pytest.mark.usefixtures("undrawn")
def test_patch_agrees_with_the_reference_effects(fixtures, tmp_path):
    assert (
        main(
            [
                "patch",
                str(fixtures / "addition-pairs.csv"),
                "--metric",
                "logit",
                "--stages",
                "patch",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    both = pd.read_csv(fixtures / "addition-effects.csv").merge(
        pd.read_csv(tmp_path / "heads.csv"), on=["layer", "head"]
    )
    assert len(both) == 15
    np.testing.assert_allclose(both["effect_y"], both["effect_x"], atol=1e-4)


@pytest.mark.real
def test_gpt2_gives_a_short_prompt_the_same_logits_among_long_ones():
    model, reference = load_model("openai-community/gpt2"), Reference("openai-community/gpt2")
    texts = [
        "Snow is",
        "Snow <|endoftext|> is",
        "The long winter had ended, and the last of the snow on the hills was",
    ]
    rows = [model.tokens.encode(text) for text in texts]

    def final(batch):
        return record(model, batch, [len(row) - 1 for row in batch], [])[FINAL]

    batched = final(rows)
    together, alone = batched[:2], torch.cat([final([row]) for row in rows[:2]])
    # GPT-2's logits are near -100, where a float32 unembedding alone rounds by 2e-4, whatever the batch.
    unembedding = model.net.lm_head.weight.double()
    torch.testing.assert_close(
        together.double() @ unembedding.T, alone.double() @ unembedding.T, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        model.logits(together).softmax(-1), model.logits(alone).softmax(-1), atol=1e-4, rtol=0
    )
    expected = torch.stack([reference.run(row)[0][-1] for row in rows])
    torch.testing.assert_close(model.logits(batched), expected, atol=0, rtol=1e-5)


@pytest.mark.real
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_gpt2_passes_the_self_check_in_16_bits(precision):
    assert load_model("openai-community/gpt2", precision=precision).info.identity.precision == precision


@pytest.mark.real
@pytest.mark.thorough
@pytest.mark.parametrize("example", ["glad", "french", "formal"])
def test_each_packaged_direction_steers_the_default_model(model, example):
    assert find_direction(model=model, example=example, stages=["steering"])["steering_tests"]["steers"][0]


def test_the_examples_are_small_whole_current_and_of_the_standard_size(examples):
    assert sum(path.stat().st_size for path in EXAMPLES.rglob("*")) < 10_000_000
    assert [examples[study].record["settings"]["samples"] for study in ("arithmetic", "typos")] == [256, 300]
    assert examples["pairs"].record["settings"]["task"] == "ioi"
    for run in examples.values():
        assert run.record["stages"] == all_stages(from_record(run.record))
        assert not outdated(run)
    assert examples["typos"]["ablation_tests"].query("units == 'neurons'")["draws"].max() == 19
    assert set(examples["typos"]["samples"]["definition"]) <= {word.definition for word in starter_words()}


@pytest.mark.real
@pytest.mark.thorough
def test_a_slice_of_the_arithmetic_example_is_recomputed(examples, model):
    stored = examples["arithmetic"]
    assert list(run_arithmetic(model, samples=6, stages=[])["samples"]["prompt"]) == list(
        stored["samples"]["prompt"][:6]
    )
    pairs = stored["samples"].query("role == 'identify'")[:2]
    rows = stored["head_samples"][stored["head_samples"]["sample"].isin(pairs["sample"])]
    again = run_pairs(pairs[["prompt", "counterfactual", "answer"]], model, metric="logit", stages=["patch"])[
        "heads"
    ].set_index(["layer", "head"])["raw"]
    expected = rows.groupby(["layer", "head"])["change"].mean()
    np.testing.assert_allclose(again[expected.index], expected, atol=1e-3)


@pytest.mark.real
def test_a_slice_of_the_typo_example_is_recomputed(examples, model):
    stored = examples["typos"]
    rows = stored["samples"].query("role == 'evaluate'")[:3]
    again = run_typos(model, words=rows[["word", "definition"]], stages=[])["samples"].set_index("word")
    for name in INPUTS:
        assert list(map(list, again[f"{name}_ids"][rows["word"]])) == list(map(list, rows[f"{name}_ids"]))
    top = stored["neurons"].query("top")
    units = frozenset(Unit("neuron", *unit) for unit in zip(top["layer"], top["neuron"], strict=True))
    queries = [Query(tuple(row.typo_ids), tuple(row.answer_ids), True) for row in rows.itertuples()]
    expected = stored["ablation_samples"].query("units == 'neurons' and choice == 'top' and input == 'typo'")
    found = ablate(model, queries, [Change(units, "zero", "all")])["logprob"][:, 0]
    np.testing.assert_allclose(found, expected["logprob"][:3], atol=1e-3)


@pytest.mark.real
@pytest.mark.usefixtures("undrawn")
def test_the_manuals_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, page = {}, (PACKAGE / "docs/python.md").read_text()
    page = page.replace("SmolLM2-360M", "SmolLM2-135M-Instruct").replace(
        "24.9", "24.8"
    )  # a third of the time
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert (tmp_path / "results/report.html").exists()
    assert len(names["effects"]) == 270 and len(names["why"]["links"])


@pytest.mark.real
def test_the_manuals_chat_investigation_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (PACKAGE / "docs/chat.md").read_text()
    template, find, switch_off, replies = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    (tmp_path / "capitals.toml").write_text(template)
    assert main([*shlex.split(find)[1:], "--stages", "patch"]) == 0
    assert Store().runs()[0]["heads"]["effect"].min() == pytest.approx(-0.54, abs=0.01)
    top = Store().runs()[0]["heads"].nsmallest(5, "effect")
    assert switch_off.split()[-1] == ",".join(f"{row.layer}.{row.head}" for row in top.itertuples())
    capsys.readouterr()
    assert main(shlex.split(switch_off)[1:]) == 0
    assert capsys.readouterr().out.strip() == replies.strip()
