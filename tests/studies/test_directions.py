"""Directions against plain hooks: finding them, testing them, and using them wherever a head can be switched off."""

import json
import shlex

import gguf
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tiny
import torch
from panel import Panel
from reference import Reference
from steering import FIRST, SECOND, found, steered

from lesion.core import LesionError, ask, find_direction, generate, load_model, open_run, run_pairs
from lesion.core.cli.parser import main
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.experiments.samples import read_targets
from lesion.core.export.methods import methods_paragraph
from lesion.core.requests.request import Request
from lesion.core.runs import sets
from lesion.core.runs.run import stage_tables
from lesion.core.runs.store import PACKAGE, Store
from lesion.core.stats import separation
from lesion.core.tasks.direction.texts import text_query
from lesion.core.tasks.registry import TASKS, from_record

PROMPT = "The sum of 3 and 4 is"


def states(reference, tokens, texts, site="resid"):
    seen = [reference.run(tokens.encode(text))[1] for text in texts]
    return np.array([[values[site, n][1:].mean(0) for n in range(3)] for values in seen])


def thirds(run, third):
    rows = run["samples"].query("third == @third")
    return [list(rows.query(side)["prompt"]) for side in ("first", "not first")]


@pytest.mark.parametrize(
    "family",
    [f if f in ("gpt2", "gemma2") else pytest.param(f, marks=pytest.mark.slow) for f in tiny.FAMILIES],
)
def test_a_direction_is_found_added_and_removed_as_plain_hooks_do(folder_of, family):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    run, layer, vectors = found(model)
    first, second = (states(reference, model.tokens, texts).mean(0) for texts in thirds(run, "find"))
    np.testing.assert_allclose(vectors[0], (first - second)[layer], atol=1e-4)
    ids = model.tokens.encode(PROMPT)
    for given, strength in (({"add": {"d:sums": -1.5}}, -1.5), ({"zero": "d:sums"}, None)):
        expected = steered(reference, ids, layer, vectors[0], strength)[-1].softmax(-1)
        table = ask(PROMPT, model, top=5, **given)
        np.testing.assert_allclose(table["probability"], expected[table["id"].tolist()], rtol=1e-3)
        reply = []
        for _ in range(3):
            reply.append(
                int(steered(reference, ids + tuple(reply), layer, vectors[0], strength)[-1].argmax())
            )
        assert generate(PROMPT, model, tokens=3, **given)["text"][1] == model.tokens.decode(tuple(reply))


def test_separation_steering_and_the_units_equal_their_definitions(folder_of, llama):
    (run, layer, vectors), reference = found(llama, stages=None), Reference(folder_of("llama"))
    finding, testing = thirds(run, "find"), thirds(run, "test")
    for stage, names in stage_tables(run).items():
        for name in names:
            assert set(run[name].columns) == set(TASKS["direction"].stages[stage].tables[name].columns), name
    differences = np.subtract(*(states(reference, llama.tokens, texts).mean(0) for texts in finding))
    first, second = ((states(reference, llama.tokens, texts) * differences).sum(-1) for texts in testing)
    np.testing.assert_allclose(run["layers"]["auc"], (first[:, None] > second).mean((0, 1)))
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), np.linalg.norm(vectors[0]), rtol=1e-5)

    sign = np.sign(
        np.subtract(*(states(reference, llama.tokens, texts, "neuron").mean(0) for texts in finding))
    )
    first, second = (states(reference, llama.tokens, texts, "neuron") * sign for texts in testing)
    cohen = (first.mean(0) - second.mean(0)) / np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / 2)
    np.testing.assert_allclose(run["neurons"]["effect"], cohen.ravel(), rtol=1e-3, atol=1e-3)

    def score(texts, at, vector, strength):
        means = []
        for rows in ([llama.tokens.encode(text) for text in some] for some in texts):
            logprobs = [steered(reference, ids, at, vector, strength).log_softmax(-1) for ids in rows]
            means.append(
                torch.cat(
                    [p[range(len(ids) - 1), ids[1:]] for p, ids in zip(logprobs, rows, strict=True)]
                ).mean()
            )
        return float(means[0] - means[1])

    draws, before = run["steering_draws"].query("strength == 1"), score(testing, layer, vectors[0], 0)
    expected = np.array([score(testing, layer, vector, 1) - before for vector in vectors])
    np.testing.assert_allclose(draws["score"], expected, atol=1e-4)
    assert run["steering_tests"]["p"][0] == np.mean(expected >= expected[0] - 1e-6)
    choosing = thirds(run, "choose")
    slopes = [
        (score(choosing, n, differences[n], 0.02) - score(choosing, n, differences[n], -0.02)) / 0.04
        for n in range(3)
    ]
    np.testing.assert_allclose(run["layers"]["estimate"], slopes, rtol=0.02, atol=2e-3)


def test_the_auc_counts_ties_as_halves_and_is_never_certain():
    result = separation.auc(np.array([[1, 5], [2, 6], [3, 7.0]]), np.array([[1, 0], [2, 1], [3, 2.0]]), 0)
    assert list(result["auc"]) == [0.5, 1] and result["low"][1] < 0.7


@pytest.mark.slow
def test_a_real_difference_steers_and_random_halves_seldom_do(trained):
    model = load_model(trained)
    sums, words = tiny.corpus()[96:-9:11][:18], [text[:70] for text in tiny.corpus()[:18]]
    assert (
        "steers the model"
        in find_direction(sums, words, model, name="real", side_text="a b c").findings["steering"]
    )
    texts, passed = list(dict.fromkeys(tiny.corpus()[96:-9])), 0
    for seed in range(20):
        drawn = np.random.default_rng(seed).choice(texts, 24, replace=False).tolist()
        run = find_direction(drawn[:12], drawn[12:], model, name=f"half{seed}", side_text="a b c")
        passed += run["steering_tests"]["steers"][0]
        assert ("steers the model" in run.findings["steering"]) == run["steering_tests"]["steers"][0]
    assert passed <= 3  # at a rate of 5%, four or more of twenty has a chance of 1.6%


@pytest.mark.slow
@pytest.mark.parametrize(("given", "strength"), [({"add": {"d:sums": 2}}, 2), ({"units": "d:sums"}, None)])
def test_any_task_tests_a_direction_against_its_controls(trained, given, strength, capsys):
    model, reference = load_model(trained), Reference(trained)
    _, layer, vectors = found(model)
    run = run_pairs(PACKAGE / "core/data/examples/pairs.csv", model, **given)
    query = read_targets(run["targets"])[0].inputs["prompt"]
    rows = run["set_samples"].query("sample == 0 and choice != 'none'")
    assert list(rows["choice"]) == ["top"] + [
        "shuffled"
    ] * 19 and "19 label-shuffled sets" in methods_paragraph(run)
    places = range(len(query.prompt) - 1, len(query.ids))
    expected = [
        steered(reference, query.ids, layer, v, strength).log_softmax(-1)[places, query.answer].sum()
        for v in vectors
    ]
    np.testing.assert_allclose(rows["logprob"], expected, atol=1e-3)
    assert (
        main(
            shlex.split(
                Request.of_run(run)
                .command()
                .replace("pairs.json", str(PACKAGE / "core/data/examples/pairs.csv"))
            )[1:]
        )
        == 0
    )
    assert run.id in capsys.readouterr().out
    live = Panel(model, run).look("d:sums", add="d:sums=2" if strength else "")["prompt"]
    assert live.scores["logprob"][0, 1] == pytest.approx(float(expected[0]), abs=1e-3)
    sets.save(Store(), "kept", trained, from_record(run.record).set_change)
    pd.testing.assert_frame_equal(ask(PROMPT, model, set="kept"), ask(PROMPT, model, run=run))


@pytest.mark.slow
def test_the_command_reads_files_or_a_table_and_exports_the_vector(folder_of, tmp_path, capsys, monkeypatch):
    (tmp_path / "sums.txt").write_text("\n".join(FIRST))
    (tmp_path / "prose.txt").write_text("\n".join(SECOND))
    table = [{"sentence": text, "label": int(text in FIRST)} for text in SECOND + FIRST]
    pd.DataFrame(table).to_csv(tmp_path / "both.csv", index=False)
    model, out = ["--model", folder_of("llama")], tmp_path / "out"
    files = [str(tmp_path / name) for name in ("sums.txt", "prose.txt")]
    assert main(["direction", *files, "--name", "a", "--out", str(out), *model]) == 0
    assert main(["direction", str(tmp_path / "both.csv"), "--name", "b", *model]) == 0
    layers = pd.read_csv(out / "layers.csv")
    assert list(layers.columns[:5]) == ["layer", "auc", "low", "high", "chosen"]
    vector = safetensors.numpy.load_file(out / "direction.safetensors")["direction"]
    (tensor,) = gguf.GGUFReader(out / "direction.gguf").tensors
    assert (
        tensor.name == f"direction.{layers.query('chosen')['layer'].item() - 1}"
        and (tensor.data == vector).all()
    )

    def asked(*flags):
        capsys.readouterr()
        assert main(["ask", PROMPT, "--json", *model, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    added = asked("--add", "d:a=2", "--zero", "1.2,m0")
    assert added == asked("--add", "d:b=2", "--zero", "1.2", "--zero", "m0") != asked("--zero", "1.2,m0")
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "elsewhere"))
    open_run(out / "run.zip")
    assert added == asked("--add", "d:a=2", "--zero", "1.2,m0")


def test_in_a_chat_the_state_is_the_last_tokens_and_the_message_is_scored(tmp_path):
    folder = tiny.save(tiny.random_net("llama"), tmp_path / "chat", chat=True)
    model, reference = load_model(folder), Reference(folder)
    (run, layer, vectors), tokens = found(model, chat=True), model.tokens.framed(chat=True)
    first, second = (
        np.mean([reference.run(tokens.encode_prompt(text))[1]["resid", layer][-1] for text in texts], axis=0)
        for texts in thirds(run, "find")
    )
    np.testing.assert_allclose(vectors[0], first - second, atol=1e-4)
    for text in (unrelated_sentences()[0], "assistant"):
        query = text_query(tokens, text)
        assert tokens.decode(query.answer).strip() == text and "user" in tokens.decode(query.prompt)[-7:]


def test_what_cannot_be_a_direction_is_refused_with_the_reason(llama, folder_of):
    found(llama)
    for call, message in (
        (
            lambda: find_direction([], SECOND, llama, name="x"),
            "The first set cannot be used. It has no texts",
        ),
        (lambda: find_direction(FIRST, FIRST, llama, name="x"), "Every text of one set is in the other"),
        (lambda: find_direction(FIRST[:3], SECOND, llama, name="x"), "too few different texts: 3"),
        (lambda: find_direction(FIRST, None, llama, name="x"), "column class"),
        (lambda: find_direction(FIRST, SECOND, llama), "needs a name"),
        (lambda: find_direction(SECOND, FIRST, llama, name="sums"), "already has a direction d:sums"),
        (lambda: ask(PROMPT, folder_of("gpt2"), add={"d:sums": 1}), "means nothing in"),
        (lambda: ask(PROMPT, llama, zero="d:none"), "the store has: d:sums"),
        (lambda: ask(PROMPT, llama, add={"d:sums": float("nan")}), "one strength"),
        (lambda: ask(PROMPT, llama, add={"d:sums": 1}, zero="d:sums"), "both removed and added"),
        (lambda: run_pairs(task="ioi", model=llama, units="d:sums", ablation="mean"), "has no mean"),
    ):
        with pytest.raises(LesionError, match=message):
            call()
