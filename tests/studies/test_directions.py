"""Directions against plain hooks: finding them, testing them, and using them wherever a head can be switched off."""

import json
import re
import shlex
import textwrap
from functools import partial
from itertools import combinations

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
from lesion.core.methods import prompting
from lesion.core.model.answers import Query
from lesion.core.model.directions import zero_in_words
from lesion.core.requests.request import Request
from lesion.core.runs import directions, sets
from lesion.core.runs.run import folder_of as folder_of_run
from lesion.core.runs.run import stage_tables
from lesion.core.runs.store import PACKAGE, Store
from lesion.core.stats import separation
from lesion.core.tasks.direction.texts import text_query
from lesion.core.tasks.registry import TASKS, from_record

PROMPT = "The sum of 3 and 4 is"
pytestmark = pytest.mark.filterwarnings("ignore:Along d")


def mean_logprob(reference, queries, *steering, **more):
    """A token's mean log-probability in some answers, under `steered`."""
    logprobs = [steered(reference, query.ids, *steering, **more).log_softmax(-1) for query in queries]
    return float(
        torch.cat(
            [
                p[range(len(q.prompt) - 1, len(q.ids)), q.answer]
                for p, q in zip(logprobs, queries, strict=True)
            ]
        ).mean()
    )


def steering_score(reference, sets, *steering, **more):
    return np.subtract(*(mean_logprob(reference, queries, *steering, **more) for queries in sets))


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
    for strength in (-1.5, None, "mean"):
        given = {"add": {"d:sums": strength}} if strength else {"zero": "d:sums"}
        hooked = partial(
            steered, reference, layer=layer, vector=vectors[0], strength=strength, level=second[layer]
        )
        expected = hooked(ids)[-1].softmax(-1)
        table = ask(PROMPT, model, top=5, **given)
        np.testing.assert_allclose(table["probability"], expected[table["id"].tolist()], rtol=1e-3)
        reply = []
        for _ in range(3):
            reply.append(int(hooked(ids + tuple(reply))[-1].argmax()))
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

    def score(texts, *steering):
        return steering_score(
            reference, [[text_query(llama.tokens, text) for text in some] for some in texts], *steering
        )

    # Three texts of each set find the direction, so its 19 controls are all the other ways to label those six.
    pooled = states(reference, llama.tokens, finding[0] + finding[1])[:, layer]
    every = [
        pooled[list(some)].mean(0) - np.delete(pooled, some, 0).mean(0) for some in combinations(range(6), 3)
    ]
    expected = np.array([score(testing, layer, v, 1) - score(testing, layer, v, -1) for v in every]) / 2
    draws = run["steering_draws"].pivot(index=["choice", "draw"], columns="strength", values="score")
    np.testing.assert_allclose(np.sort((draws[1] - draws[-1]) / 2), np.sort(expected), atol=1e-4)
    test = run["steering_tests"].iloc[0]
    assert (test["set_mean"], test["p"]) == pytest.approx(
        (expected[0], np.mean(expected >= expected[0] - 1e-6)), abs=1e-4
    )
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
    run = find_direction(sums, words, model, name="real", side_text="a b c")
    real, to_mean = run.findings, run["removal"].iloc[0]
    assert "steers the model" in real["steering"] and to_mean["move_high"] < 0
    assert (" moves held-out" in real["removal"]) == (to_mean["high"] < 0)
    assert all(len(textwrap.wrap(finding.splitlines()[0], 100)) <= 3 for finding in real.values())
    texts, passed = list(dict.fromkeys(tiny.corpus()[96:-9])), 0
    for seed in range(20):
        drawn = np.random.default_rng(seed).choice(texts, 24, replace=False).tolist()
        run = find_direction(
            drawn[:12], drawn[12:], model, name=f"half{seed}", stages=["steering"], side_text="a b c"
        )
        passed += run["steering_tests"]["steers"][0]
        assert ("steers the model" in run.findings["steering"]) == run["steering_tests"]["steers"][0]
        favoured, other = re.search("favours (.*?) over (.*?) by ", run.findings["steering"]).groups()
        ahead = favoured if run["steering_tests"]["set_mean"][0] >= 0 else other
        assert f"“{from_record(run.record).labels[0]}”" in ahead
    assert passed <= 3  # at a rate of 5%, four or more of twenty has a chance of 1.6%


@pytest.mark.slow
@pytest.mark.parametrize(("given", "strength"), [({"add": {"d:sums": 2}}, 2), ({"units": "d:sums"}, None)])
def test_any_task_tests_a_direction_against_its_controls(trained, given, strength, capsys):
    model, reference = load_model(trained), Reference(trained)
    _, layer, vectors = found(model)
    run = run_pairs(PACKAGE / "core/data/examples/pairs.csv", model, **given)
    query = read_targets(run["targets"])[0].inputs["prompt"]
    rows = run["set_samples"].query("sample == 0 and choice != 'none'")
    assert list(rows["choice"]) == ["top"] + ["shuffled"] * 19 and "19 control" in methods_paragraph(run)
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


def test_removal_equals_its_definitions_and_says_where_zero_lies(folder_of, llama):
    (run, layer, vectors), reference = (
        found(llama, ["layers", "removal"], side_text="a b c"),
        Reference(folder_of("llama")),
    )
    finding, testing = thirds(run, "find"), thirds(run, "test")
    level = states(reference, llama.tokens, finding[1]).mean(0)[layer]
    queries, table = (
        [[text_query(llama.tokens, text) for text in some] for some in testing],
        run["removal"].set_index("to"),
    )

    def final(texts, strength):
        seen = []
        with reference.net.model.norm.register_forward_hook(
            lambda _, args, out: seen.append(out[0, 1:].mean(0))
        ):
            for text in texts:
                steered(reference, llama.tokens.encode(text), layer, vectors[0], strength, level=level)
        return np.mean(seen, axis=0)

    gap = final(finding[0], 0) - final(finding[1], 0)
    for name, strength in (("mean", "mean"), ("zero", None)):
        scores = [
            steering_score(reference, queries, layer, vectors[0], x, level=level) for x in (strength, 0)
        ]
        prose = [
            mean_logprob(reference, [text_query(llama.tokens, "a b c")], layer, vectors[0], x, level=level)
            for x in (0, strength)
        ]
        move = (final(testing[0], strength) - final(testing[0], 0)) @ gap / (gap @ gap)
        expected = [np.subtract(*scores), np.subtract(*prose), move]
        assert list(table.loc[name, ["score", "loss", "move"]]) == pytest.approx(expected, abs=1e-3)
    zero = zero_in_words(level @ vectors[0] / (vectors[0] @ vectors[0]))
    with pytest.warns(UserWarning, match=f"Along d:sums, zero lies {zero}"):
        ask(PROMPT, llama, zero="d:sums")


def test_zero_is_placed_beyond_either_set_or_between_them():
    assert zero_in_words(0.55).startswith("0.55 gaps beyond the second set")
    assert zero_in_words(-1.5).startswith("0.50 gaps beyond the first set")
    assert zero_in_words(-0.25) == "between the two sets, 25% of the way from the second set to the first set"


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = tiny.save(tiny.random_net("llama"), tmp_path_factory.mktemp("chat"), chat=True)
    model = load_model(folder)
    return model, Reference(folder), model.tokens.framed(chat=True)


class TestInAChat:
    def assert_scored(self, run, reference, queries):
        steering = int(run["direction"]["layer"][0]), run["direction"]["values"][0].copy()
        expected = np.subtract(*(steering_score(reference, queries, *steering, x) for x in (1, 0)))
        assert run["steering"].query("choice == 'top' and strength == 1")["score"].item() == pytest.approx(
            expected, abs=1e-4
        )

    def test_a_bare_message_is_read_at_its_last_token_and_the_models_own_reply_is_scored(self, chatty):
        model, reference, tokens = chatty
        run, layer, vectors = found(model, ["layers", "steering"], chat=True, side_text="a b c")
        first, second = (
            np.mean(
                [reference.run(tokens.encode_prompt(text))[1]["resid", layer][-1] for text in texts], axis=0
            )
            for texts in thirds(run, "find")
        )
        np.testing.assert_allclose(vectors[0], first - second, atol=1e-4)

        def answered(text):
            ids = tokens.encode_prompt(text)
            return Query(ids, tuple(prompting.continuation(model, ids, 24)))

        self.assert_scored(run, reference, [list(map(answered, texts)) for texts in thirds(run, "test")])
        assert len(run["own_replies"]) == 6 and "replies to “first set” messages" in run.findings["steering"]
        for row in run["steering_replies"].query("change == 'Strength 2'").itertuples():
            assert row.reply == generate(row.prompt, model, chat=True, tokens=24, add="d:sums=2")["text"][1]
        for text in (unrelated_sentences()[0], "assistant"):
            query = text_query(tokens, text)
            assert tokens.decode(query.answer).strip() == text and "user" in tokens.decode(query.prompt)[-7:]

    def test_a_reply_that_is_given_is_what_is_read_and_scored(self, chatty):
        model, reference, tokens = chatty
        rows = pd.DataFrame(
            {"asked": [f"What of number {n}?" for n in range(9)], "sum": FIRST, "prose": SECOND}
        )
        columns = {"prompt": "asked", "first": "sum", "second": "prose"}
        run = find_direction(rows, None, model, name="x", chat=True, columns=columns, side_text="a b c")
        layer, samples = run["direction"]["layer"][0], run["samples"]

        def queries(third):
            for side in ("first", "not first"):
                some = samples.query(f"third == '{third}' and {side}")
                yield [
                    Query(tokens.encode_prompt(row.message), tokens.encode(row.prompt))
                    for row in some.itertuples()
                ]

        first, second = (
            np.mean(
                [
                    reference.run(q.prompt + q.answer)[1]["resid", layer][len(q.prompt) :].mean(0)
                    for q in some
                ],
                0,
            )
            for some in queries("find")
        )
        np.testing.assert_allclose(run["direction"]["values"][0], first - second, atol=1e-4)
        self.assert_scored(run, reference, list(queries("test")))
        assert "own_replies" not in run and run["steering_tests"]["independent"][0] == 3
        assert set(run["steering_replies"]["prompt"]) == set(samples.query("third == 'test'")["message"])


def test_a_taken_name_is_replaced_on_request_and_every_result_follows(llama, folder_of, tmp_path, capsys):
    old, *_ = found(llama)
    assert (
        "[2/2 layers] Reading the texts" in capsys.readouterr().err
    )  # which is neither a terminal nor a notebook
    before, turned = ask(PROMPT, llama, add="d:sums=1"), ask(PROMPT, llama, add="d:sums=-1")
    with pytest.raises(LesionError, match="replace it with ‹replace=True›"):
        find_direction(SECOND, FIRST, llama, name="sums")
    with pytest.raises(LesionError, match="Shorten it"):
        find_direction([*SECOND, "a b " * 3000], FIRST, llama, name="sums", replace=True)
    pd.testing.assert_frame_equal(before, ask(PROMPT, llama, add="d:sums=1"))
    for name, texts in (("a.txt", SECOND), ("b.txt", FIRST)):
        (tmp_path / name).write_text("\n".join(texts))
    command = [
        "direction",
        str(tmp_path / "a.txt"),
        str(tmp_path / "b.txt"),
        "--name",
        "sums",
        "--model",
        folder_of("llama"),
    ]
    assert main(command) != 0 and "--replace" in capsys.readouterr().err
    assert main([*command, "--replace"]) == 0
    (new,), printed = directions.runs_named(Store(), "sums"), capsys.readouterr().out
    assert new.id != old.id and "replace" not in new.record["settings"]
    assert printed.count("the model writes:") == 5 and "Strength 2: " in printed and "Zeroed: " in printed
    assert (
        new["direction"]["layer"][0] == 2
    )  # the only layer to choose, so the new vector is the old one turned round
    pd.testing.assert_frame_equal(turned, ask(PROMPT, llama, add="d:sums=1"), atol=1e-5)


def test_an_earlier_releases_run_of_the_same_texts_is_kept_and_its_name_means_the_newer(llama):
    old, *_ = found(llama)
    stage, table = folder_of_run(old) / "layers" / "stage.json", old["direction"].drop(columns="second_mean")
    stage.write_text(json.dumps(json.loads(stage.read_text()) | {"version": 1}))
    table.assign(values=2 * table["values"]).to_parquet(stage.with_name("direction.parquet"))
    record = stage.parents[1] / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"created": "2020-01-01T00:00:00+00:00"}))
    assert main(["sets", "save", "old", "--add", "d:sums=1", "--model", llama.info.identity.name]) == 0
    new, *_ = found(llama)
    assert [run.id for run in directions.runs_named(Store(), "sums")] == [new.id, old.id]
    pd.testing.assert_frame_equal(ask(PROMPT, llama, set="old"), ask(PROMPT, llama, add="d:sums=2"))


def test_sets_too_small_to_shuffle_say_that_nothing_could_pass(llama):
    run = find_direction(FIRST[:6], SECOND[:6], llama, name="few", stages=["steering"], side_text="a b c")
    assert run["steering_tests"]["p"][0] > 0.05 and "no direction could pass" in run.findings["steering"]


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
