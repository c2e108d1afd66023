"""Units' cards against plain hooks."""

import json

import numpy as np
import pytest
import tiny
import torch
from reference import Reference

from lesion.core import LesionError, describe_unit, load_model
from lesion.core.cli.parser import main
from lesion.core.data.corpus import corpus_of
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.data.reading.texts import read_texts
from lesion.core.methods import survey
from lesion.core.model.units import Unit
from lesion.core.requests import cards
from lesion.core.runs.store import Store

TEXTS = [text[:60].strip() for text in unrelated_sentences()[:24]]


def test_examples_are_the_texts_and_tokens_that_plain_hooks_find(both):
    model, reference = both
    seen = [reference.run(model.tokens.encode(text))[1] for text in TEXTS]
    projection = reference.layers[1].get_submodule(reference.z)

    def activations(unit, values):
        own = values[unit.kind, unit.layer]
        if unit.kind == "head":
            alone = torch.zeros_like(own)
            alone[:, reference.columns(unit, own)] = own[:, reference.columns(unit, own)]
            return (projection(alone) - projection(0 * alone)).norm(dim=-1).detach()
        return own[:, unit.number] if unit.kind == "neuron" else own.norm(dim=-1)

    for name in ("n1.5", "1.2", "m2"):
        expected = {
            text: activations(Unit.parse(name), values)[1:] for text, values in zip(TEXTS, seen, strict=True)
        }
        examples = describe_unit(name, model, text=TEXTS)["examples"]
        peaks = sorted((float(values.max()) for values in expected.values()), reverse=True)
        np.testing.assert_allclose(
            [e["activation"] for e in examples if e["group"] == "top"], peaks[:8], atol=1e-4
        )
        assert len({e["text"] for e in examples}) == len(examples) and "moderate" in {
            e["group"] for e in examples
        }
        for example in examples:
            values = expected[example["text"]]
            assert example["position"] == 1 + (
                values.argmin() if example["group"] == "lowest" else values.argmax()
            )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_neuron_promotes_what_its_column_does_with_the_sign_of_its_gate(folder_of, family):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    mean = torch.cat([reference.run(model.tokens.encode(text))[1]["neuron", 1][1:] for text in TEXTS]).mean(0)
    for number in range(6):
        card, unit = describe_unit(f"n1.{number}", model, text=TEXTS), Unit("neuron", 1, number)
        ids, at = model.tokens.encode(card["examples"][0]["text"]), card["examples"][0]["position"]
        without = reference.run(ids, reference.setting([unit], lambda site, layer, x: mean.expand_as(x)))[1]
        written = (reference.run(ids)[1]["mlp", 1] - without["mlp", 1])[at]
        gain = (reference.net.base_model.ln_f if family == "gpt2" else reference.net.base_model.norm).weight
        logits = (reference.net.lm_head.weight @ (gain * (written - written.mean() * (family == "gpt2"))))[
            : model.tokens.size
        ]
        for name, sign in (("promotes", 1), ("suppresses", -1)):
            tokens = (sign * logits).topk(10).indices.tolist()
            assert [row["token"] for row in card[name]] == [model.tokens.text(token) for token in tokens]


def test_head_scores_equal_plain_attention(folder_of, llama):
    (sequences, half), reference = survey.repeated_sequences(llama), Reference(folder_of("llama"))
    maps = torch.stack([reference.run(ids)[1]["attention", 1][2] for ids in sequences]).mean(0)
    copies = [(query, sequences[0].index(sequences[0][query], 1)) for query in range(half + 1, 2 * half + 1)]
    assert describe_unit("1.2", llama, text=TEXTS)["scores"] == pytest.approx(
        {
            "previous_token": float(maps.diagonal(-1)[1:].mean()),
            "duplicate_token": np.mean([maps[query, earlier] for query, earlier in copies]),
            "induction": np.mean([maps[query, earlier + 1] for query, earlier in copies]),
        },
        abs=1e-5,
    )


def test_one_pass_serves_all_units_resumes_and_does_not_grow(llama, monkeypatch):
    corpus = corpus_of([f"{n} {TEXTS[n % 24]}" for n in range(150)])
    monkeypatch.setattr(cards, "_SAVE_EVERY", 0)
    steps = cards.surveying(llama, corpus, Store())
    _, (done, early) = next(steps), next(steps)
    assert cards.stored_survey(llama, corpus, Store()) is None
    (resumed, _), *_, (_, state) = cards.surveying(llama, corpus, Store())
    assert resumed == done == 64 and {k: v.shape for k, v in state.items()} == {
        k: v.shape for k, v in early.items()
    }
    rows = {n: llama.tokens.encode(text) for n, text in enumerate(corpus.texts)}
    for name, values in survey.surveyed(llama, survey.Activations(llama), {}, rows).items():
        if not name.endswith("texts"):  # texts that begin alike can tie
            np.testing.assert_allclose(state[name], values, atol=1e-2, rtol=1e-4, err_msg=name)
    monkeypatch.setattr(survey, "surveyed", lambda *_: pytest.fail("read again"))
    survey.surveyed.__name__ = "surveyed"
    assert describe_unit("n2.3", llama, text=corpus.texts)["texts"] == 150


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", 'Größe, "so" long\nsecond one\n'.encode()),
        ("a.txt", '\ufeffGröße, "so" long  \r\n\r\nsecond one'.encode()),
        ("a", 'Größe, "so" long\rsecond one\r'.encode("utf-16")),
        ("a.csv", 'id;Sentence\n1;"Größe, ""so"" long"\n2;second one\n'.encode()),
        (
            "a.jsonl",
            b'{"text": "Gr\\u00f6\\u00dfe, \\"so\\" long", "label": 1}\n{"text": "second one", "label": 0}',
        ),
        ("a.txt", '```\nGröße, "so" long\nsecond one\n```\n'.encode()),
        ("a.csv", '\r\n```csv\r\ntext\r\nGröße, "so" long\r\nsecond one\r\n```'.encode()),
    ],
)
def test_texts_are_read_as_users_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [text for text, _ in read_texts(tmp_path / name, "").rows] == ['Größe, "so" long', "second one"]


def test_the_command_and_its_refusals(folder_of, tmp_path, capsys, llama):
    (tmp_path / "texts.txt").write_text("\n".join([*TEXTS, TEXTS[0], "a", "long " * 200]))
    command = ["unit", "1.2", "--model", folder_of("llama"), "--text", str(tmp_path / "texts.txt")]
    assert main([*command, "--json"]) == 0
    card = json.loads(capsys.readouterr().out)
    assert card == describe_unit("1.2", llama, text=tmp_path / "texts.txt")
    assert [note[-2:] for note in card["notes"] if note[-2].isdigit()] == ["1."] * 3
    assert main(command) == 0 and "[[" in capsys.readouterr().out
    for unit, text, message in (
        ("9.9", TEXTS, "has no 9.9"),
        ("1.1", [" "], "no texts"),
        ("1.1", ["a"], "two tokens"),
    ):
        with pytest.raises(LesionError, match=message):
            describe_unit(unit, llama, text=text)
    mixture = load_model(folder_of(next(iter(tiny.EXPERTS))))
    assert describe_unit("m1", mixture, text=TEXTS)["promotes"]


@pytest.mark.real
def test_gpt2s_previous_token_and_induction_heads_score_highest():
    scores = survey.head_scores(load_model("openai-community/gpt2"))
    ranked = {
        name: [f"{n // 12}.{n % 12}" for n in np.argsort(-values, axis=None)]
        for name, values in scores.items()
    }
    assert ranked["previous_token"][0] == "4.11"
    assert {"5.5", "6.9"} <= set(ranked["induction"][:5]) and "3.0" in ranked["duplicate_token"][:3]
