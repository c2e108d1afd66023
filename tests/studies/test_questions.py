"""Answer sets, whole answers, chats, named positions, own typos and the notebook's functions, end to end."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from panel import Panel
from reference import Reference

from lesion.core import (
    LesionError,
    activations,
    ask,
    diff_runs,
    generate,
    load_model,
    run_arithmetic,
    run_pairs,
    run_typos,
)
from lesion.core.data.pairs import tokenise_pair
from lesion.core.data.positions import named_positions
from lesion.core.data.templates import builtin
from lesion.core.experiments.samples import ids_of
from lesion.core.inspect.playground import Playground
from lesion.core.methods.prompting import Applied
from lesion.core.model.changes import Change
from lesion.core.model.tokens import Tokens
from lesion.core.model.units import Unit
from lesion.core.runs.store import Store
from lesion.core.tasks.diff import diff_finding

SUMS = [
    {
        "prompt": f"{a} plus {b} is",
        "counterfactual": f"{a} plus {b + 1} is",
        "answer": str(a + b),
        "wrong_answer": str(a + b + 1),
    }
    for a, b in ((3, 4), (2, 2), (1, 5), (4, 1), (2, 6), (1, 1))
]


def rows(**cells):
    return [SUMS[0] | cells]


def notes(run):
    return " ".join(run.record["notes"].get("samples", []))


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return tiny.save(tiny.random_net("llama"), tmp_path_factory.mktemp("chat"), chat=True)


def spelt(tokens, *parts):
    return [tokens.decode(ids).strip() for ids in parts]


def test_members_follow_the_prompts_own_tokens(tokens):
    years = tuple(f"{n:02}" for n in range(30, 35))
    pair, _ = tokenise_pair(tokens, 99, ("from 1729 to 17", "from 1701 to 17", years, ""), True)
    assert pair.prompt == tokens.encode("from 1729 to 17")
    assert [tokens.decode(answer) for answer in pair.target.right] == list(years)


def test_a_set_is_the_same_with_its_spaces_or_without(tokens):
    ways = [("3 plus 4 is", ("7", "8")), ("3 plus 4 is", (" 7", " 8")), ("3 plus 4 is ", ("7", "8"))]
    pairs = {
        tokenise_pair(tokens, 99, (prompt, prompt, answers, ("5", "6")), True)[0] for prompt, answers in ways
    }
    (pair,) = pairs
    assert tokens.decode(pair.prompt + pair.answer).strip().endswith("3 plus 4 is 7")
    assert spelt(tokens, *pair.target.right, *pair.target.wrong) == ["7", "8", "5", "6"]


def test_a_row_is_answered_by_any_member_whole(trained):
    reference, tokens = Reference(trained), load_model(trained).tokens
    prompt = tokens.encode("3 plus 4 is ")
    said = tokens.text(int(reference.run(prompt)[0][-1].argmax()))
    other = "1" if said != "1" else "2"
    answers = [[other, said], [other, said + "9999"]]
    run = run_pairs([rows(answer=members, wrong_answer="")[0] for members in answers], trained, stages=[])
    assert list(run["samples"]["correct"]) == [True, False]
    expected = np.logaddexp(*(reference.logprob(prompt, tokens.encode(text)) for text in answers[0]))
    assert run["samples"]["logprob"][0] == pytest.approx(expected, abs=1e-4)
    again = run_pairs(run["samples"][["prompt", "counterfactual", "answer"]], trained, stages=[])
    assert again["targets"]["right_ids"].equals(run["targets"]["right_ids"])


def test_tokens_that_both_answers_share_must_be_given_too(trained):
    reference, tokens = Reference(trained), load_model(trained).tokens
    said = tokens.text(int(reference.run(tokens.encode("3 plus 4 is the farm "))[0][-1].argmax()))
    run = run_pairs(rows(answer=f"the farm {said}", wrong_answer="the farm 0"), trained, stages=[])
    assert spelt(tokens, ids_of(run["samples"]["answer_ids"][0])) == [said.strip()]
    assert not run["samples"]["correct"][0]


def test_an_added_token_follows_the_prompt_directly():
    backend = tiny.byte_level()
    backend.add_tokens(["<city>"])
    tokens = Tokens(backend)
    pair, spaced = tokenise_pair(tokens, 99, ("I live in", "I work in", "<city>", ""), True)
    assert (pair.prompt, pair.answer, spaced) == (
        tokens.encode("I live in"),
        (backend.token_to_id("<city>"),),
        False,
    )


@pytest.mark.parametrize(
    ("cells", "options", "sentence"),
    [
        ({"answer": ["7", ""]}, {}, r"row 1.*empty"),
        ({"answer": ["7", "8"], "wrong_answer": ["8", "9"]}, {}, r"row 1.*(both|also)"),
        (
            {"answer": None, "answer_id": 10**6},
            {"columns": {"answer": "answer_id"}},
            r"row 1: the token id 1000000 is outside",
        ),
        ({}, {"chat": True}, "no chat template. Turn off"),
        ({"wrong_answer": ""}, {"metric": "prob-diff"}, "row 1, column wrong_answer"),
    ],
)
def test_a_row_that_cannot_be_asked_gets_its_remedy(trained, cells, options, sentence):
    with pytest.raises(LesionError, match=f"(?s){sentence}"):
        run_pairs(rows(**cells), trained, **options)


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (
            {"answer": "seventy one", "wrong_answer": ""},
            "In 1 of 1 rows an answer has several tokens.*answer-logprob",
        ),
        ({"prompt": "3 4 5 6", "counterfactual": "1 2 3 4"}, "“…3 4 5 67”.*begin it with a space"),
    ],
)
def test_what_is_cut_joined_or_unused_is_said(trained, cells, note):
    assert pd.Series([notes(run_pairs(rows(**cells), trained, stages=[]))]).str.contains(note).item()


def test_wrong_answers_are_used_unless_another_metric_is_chosen(trained):
    assert run_pairs(rows(), trained, stages=[]).record["settings"]["metric"] == "logit-diff"
    assert (
        run_pairs(rows() + rows(wrong_answer=""), trained, stages=[]).record["settings"]["metric"]
        == "logprob"
    )
    assert "does not use the wrong answers" in notes(run_pairs(rows(), trained, stages=[], metric="logprob"))


def test_a_finding_opens_with_how_few_prompts_are_answered(trained):
    assert (
        run_pairs(rows(answer="farm"), trained)
        .findings["patch"]
        .startswith("The model gets 0 of 1 prompt right")
    )


def test_kl_needs_no_answer_and_reports_only_exact_values(trained, monkeypatch):
    bare = [{name: row[name] for name in ("prompt", "counterfactual")} for row in SUMS]
    exact = run_pairs(bare, trained, metric="kl", stages=["patch", "knockout", "neurons", "total"], top=2)
    assert (exact["heads"]["effect"] < 1e-6).all() and exact["heads"]["effect"].min() < -1e-3
    assert exact["knockout"]["accuracy"][0] == 1
    for table in (exact["neurons"], exact["total"]):
        assert table["effect"].notna().equals(table["exact"])


def test_a_function_is_the_metric_of_every_stage_and_sees_its_row(trained):
    def weighted(logits, answers, rows):
        weights = torch.tensor([float(row["weight"]) for row in rows])
        return weights * logits[range(len(answers)), answers]

    stages, data = (
        ["patch", "receivers", "neurons", "positions", "total"],
        [row | {"weight": 3} for row in SUMS],
    )
    own, plain = (run_pairs(data, trained, metric=metric, stages=stages) for metric in (weighted, "logit"))
    for table in ("heads", "mlps", "position_spans", "total"):
        np.testing.assert_allclose(own[table]["effect"], 3 * plain[table]["raw"], atol=1e-3)
    assert "the metric “weighted”" in own.findings["patch"]
    assert run_pairs(data, trained, metric=weighted).id != own.id


@pytest.mark.parametrize("metric", ["logit-diff", "prob-diff", "logprob", "answer-logprob", "kl"])
def test_the_live_panel_shows_the_runs_metric(trained, metric):
    run = run_pairs(rows(answer=["7", "6"]), trained, metric=metric)
    shown = Panel(load_model(trained), run).preview([Unit("mlp", 0)])
    intact, ablated = shown["metric"]
    assert intact == pytest.approx(run["head_samples"]["reference"][0], abs=1e-4)
    assert ablated != pytest.approx(intact, abs=5e-6)


@pytest.mark.parametrize("bos", [True, False])
def test_a_chat_is_the_tokenizers_own_template_with_no_space_added(chatty, bos):
    run = run_pairs(SUMS[:2], chatty, chat=True, system="Add.", bos=bos, stages=["patch", "total"])
    tokens, sample = load_model(chatty).tokens, run["samples"].iloc[0]
    text = tokens.decode(ids_of(sample["prompt_ids"]))
    assert text.count("<|endoftext|>") == bos
    assert text.endswith("system: Add.<|end|>user: 3 plus 4 is<|end|>assistant:\n")
    assert tokens.decode(ids_of(sample["answer_ids"])) == "7"
    assert list(run["total"]["position"].unique()) == [
        "all",
        "beginning",
        "difference 1",
        "after difference 1",
        "last",
    ]
    assert "‹chat=True›" in notes(run_pairs(SUMS[:1], chatty, stages=[]))


def test_typos_in_a_chat_go_only_into_the_users_text(chatty):
    from lesion.core.data.papers.typos import Question
    from lesion.core.data.papers.words import SLOT, Word

    tokens = load_model(chatty).tokens.framed(True, "a farm animal")
    question = Question(tokens, SLOT, Word("cow", "a farm animal"))
    inputs = question.with_typos([1.0] * len(question.ids), 9, "insert", 0)
    before, _, after = tokens.decode(inputs.typo).partition("user: ")
    assert before.endswith("system: a farm animal<|end|>") and after.endswith("<|end|>assistant:\n")
    assert not after.startswith("a farm animal")


@pytest.mark.parametrize("task", builtin.TEMPLATES)
def test_a_templates_positions_are_its_slots(tokens, task):
    found = builtin.TEMPLATES[task].rows(4)
    for row, slots in zip(found.rows, found.spans, strict=True):
        pair = tokenise_pair(tokens, 999, (*row[:2], "x", ""), True)[0]
        positions = named_positions(tokens, pair, row[:2], slots)
        places = [n for position in positions for n in position.prompt]
        assert places == sorted(set(places)) and positions[-1][:2] == ("last", (len(pair.prompt) - 1,))
        for name, start, end, *_ in slots:
            for position in (p for p in positions if p.name == name):
                text = tokens.decode(tuple(pair.prompt[n] for n in position.prompt)).strip()
                assert text in row[0][max(0, start - 3) : end + 3]


def test_plain_pairs_of_unequal_length_are_aligned(tokens):
    texts = ("The cat sat on the farm and", "The axolotl sat on the farm and")
    pair = tokenise_pair(tokens, 99, (*texts, "3", ""), True)[0]
    named = {p.name: p for p in named_positions(tokens, pair, texts)}
    *_, after, last = named.values()
    assert after.name.startswith("after") and len(after.prompt) > 2
    assert [pair.prompt[n] for n in after.prompt] == [pair.counterfactual[n] for n in after.counterfactual]
    assert (last.prompt, last.counterfactual) == ((len(pair.prompt) - 1,), (len(pair.counterfactual) - 1,))


def test_the_total_stage_averages_only_the_rows_that_have_a_position(trained):
    two = {"prompt": "2 plus 2 is", "counterfactual": "3 plus 5 is", "answer": "4"}
    both, alone = (run_pairs(data, trained, stages=["total"])["total"] for data in ([SUMS[0], two], [two]))
    assert dict(both.groupby("position")["n"].first())["difference 2"] == 1
    both, alone = (table.query("position == 'difference 2'").reset_index() for table in (both, alone))
    exact = both["exact"] & alone["exact"]
    assert exact.any()
    np.testing.assert_allclose(both["effect"][exact], alone["effect"][exact], atol=1e-5)


def test_estimated_positions_are_exact_where_they_say_so(trained, monkeypatch):
    monkeypatch.setattr("lesion.core.stages.pairs.positions.EXACT_UNITS", 5)
    exact, quick = (
        run_pairs(SUMS, trained, stages=["positions"], estimate=e)["positions"] for e in (False, True)
    )
    assert quick["exact"].sum() == 5
    np.testing.assert_allclose(quick["effect"][quick["exact"]], exact["effect"][quick["exact"]], atol=1e-5)


def test_typos_on_ones_own_prompts_and_misspellings(trained):
    from lesion.core.data.papers.words import DEFAULT_PROMPT, SLOT

    prompts = [DEFAULT_PROMPT.replace(SLOT, word.definition) for word in tiny.WORDS[:12]]
    data = pd.DataFrame({"prompt": prompts, "answer": [word.word for word in tiny.WORDS[:12]]})
    data["misspelt"] = [text.replace("means", "maens") if n % 2 else "" for n, text in enumerate(prompts)]
    run, tokens = (
        run_typos(trained, words=data, stages=["deltas", "ablation"], draws=1),
        load_model(trained).tokens,
    )
    # The tiny vocabulary has no split for two of the drawn typos. Each given misspelling has one.
    assert len(run["samples"]) == 10 and set(prompts[1::2]) < set(run["samples"]["definition"])
    assert run["dropped"].to_numpy().tolist() == [["no typo could be matched by a split", 2]]
    for _, row in run["samples"].merge(data, left_on="definition", right_on="prompt").iterrows():
        clean, typo, split = (
            tokens.decode(ids_of(row[f"{name}_ids"])) for name in ("clean", "typo", "split")
        )
        assert clean == split == row["prompt"] != typo
        assert typo == (row["misspelt"] or typo)
        assert len(row["typo_ids"]) == len(row["split_ids"])


def test_replies_equal_greedy_decoding_with_plain_hooks(both):
    (model, reference), unit = both, Unit("head", 1, 1)
    found = generate("The cat", model, zero="1.1", scale=3, tokens=12)
    for row, units in zip(found.itertuples(), ([], [unit]), strict=True):
        ids = prompt = model.tokens.encode("The cat")
        for _ in range(row.tokens):
            ids += (
                int(
                    reference.run(ids, reference.setting(units, lambda site, layer, x: 3 * x))[0][-1].argmax()
                ),
            )
        assert row.text == model.tokens.decode(ids[len(prompt) : -1 if row.finished else None])
        assert row.finished or row.tokens == 12
    *_, streamed = Playground(
        model, {}, lambda ids: Applied(Change(frozenset([unit]), "scale", amount=3))
    ).replies("The cat", 12)
    assert [text for text, _ in streamed] == list(found["text"])


def test_activations_equal_plain_hooks(both):
    model, reference = both
    seen = reference.run(model.tokens.encode("The cat sat"))[1]
    for kind, site in (
        ("heads", "head"),
        ("neurons", "neuron"),
        ("residual", "resid"),
        ("attention", "attention"),
    ):
        labels, values = activations("The cat sat", model, kind)
        assert len(labels) == len(seen["resid", 0]) and len(values) == model.shape.layers
        np.testing.assert_allclose(values[1].reshape(seen[site, 1].shape), seen[site, 1], atol=1e-4)


def test_a_space_at_the_prompts_end_is_pointed_out_and_both_tables_follow_one_prompt(trained):
    with pytest.warns(UserWarning, match="ends in a space"):
        ask("The cat sat on the ", trained)
    model = load_model(trained)
    best = ask("The cat sat on the", model, top=999).query("token == ' farm'").iloc[0]
    found = Playground(model, {}).next_tokens("The cat sat on the ", best["token"].strip())
    assert "joins to the answer" in found.note
    assert found.probabilities[0] == pytest.approx(best["probability"], rel=1e-3)
    assert found.prompt[-1] == "␣the"


def test_the_difference_of_two_runs_is_paired(trained, tmp_path):
    net = tiny.AutoModelForCausalLM.from_pretrained(trained)
    net.model.layers[1].self_attn.o_proj.weight.data *= 0.9
    first, second = (
        run_pairs(SUMS, model, metric="logprob") for model in (trained, tiny.save(net, tmp_path / "m"))
    )
    table = diff_runs(first, second.id)
    changes = [
        run["head_samples"]
        .pivot(index="sample", columns=["layer", "head"], values="change")
        .sort_index(axis=1)
        for run in (first, second)
    ]
    paired = (changes[1] - changes[0]).to_numpy()
    np.testing.assert_allclose(table["difference"], paired.mean(0), atol=1e-5)
    np.testing.assert_allclose(
        table["high"] - table["difference"], 2.5706 * paired.std(0, ddof=1) / 6**0.5, atol=1e-4
    )
    assert "No head clearly differs" in diff_finding(diff_runs(first, first))
    for other, cause in (
        (run_pairs(SUMS[1:], trained), "different samples"),
        (run_pairs(SUMS, trained), "one metric"),
    ):
        with pytest.raises(LesionError, match=cause):
            diff_runs(first, other)


def test_a_run_displays_its_findings_as_text(trained):
    run = run_pairs(rows(prompt="<b>3</b> 4", answer="5"), trained)
    assert "heads" in run._repr_html_() and "<b>3" not in run._repr_html_()
    assert run.findings["patch"].splitlines()[0] in str(run)


def test_a_hooked_model_gets_its_own_results_and_none_are_stored(trained):
    from transformers import AutoTokenizer

    net = tiny.AutoModelForCausalLM.from_pretrained(trained)
    model = load_model(net, AutoTokenizer.from_pretrained(trained))
    before = run_pairs(SUMS, model)
    stored = len(Store().runs())
    with net.model.layers[1].mlp.register_forward_hook(lambda _, args, output: 2 * output):
        hooked = run_pairs(SUMS, model)
    assert len(Store().runs()) == stored and "not in the store" in notes(hooked)
    assert run_pairs(SUMS, model).id == before.id
    net.model.layers[1].mlp.down_proj.weight.data *= 2
    doubled = run_pairs(SUMS, model)["heads"]["raw"]
    assert np.allclose(hooked["heads"]["raw"], doubled, atol=1e-5)
    assert not np.allclose(before["heads"]["raw"], doubled, atol=1e-3)
    net.train()
    with pytest.raises(LesionError, match="training mode"):
        run_pairs(SUMS, model)


def test_inference_mode_changes_nothing(trained, tmp_path, monkeypatch):
    outside = run_arithmetic(trained, samples=6, estimate=True, stages=["patch"])["heads"]
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "other"))
    with torch.inference_mode():
        inside = run_arithmetic(trained, samples=6, estimate=True, stages=["patch"])["heads"]
    pd.testing.assert_frame_equal(inside, outside)
