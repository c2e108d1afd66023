"""Loading: precisions, old checkpoints, unlisted architectures, and the sentence for each failure."""

import json
import shutil

import httpx2
import numpy as np
import pytest
import sentencepiece
import tiktoken
import tiny
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from lesion.core import LesionError, load_model
from lesion.core.methods.attribution import importance
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model import hardware, hub, legacy, loading, sizes
from lesion.core.model.answers import Pair, Query
from lesion.core.model.batches import FINAL, record
from lesion.core.model.families import FAMILIES
from lesion.core.model.spec import ModelSpec
from lesion.core.model.tokens import Tokens


def test_every_listed_family_is_tested():
    assert set(tiny.FAMILIES) == set(FAMILIES)


def test_auto_is_float32_and_never_the_checkpoints_own(tmp_path):
    folder = tiny.save(tiny.random_net("llama").bfloat16(), tmp_path)
    assert load_model(folder).net.dtype == torch.float32


def test_auto_falls_back_and_a_refusal_says_what_would_fit():
    def choose(wanted, gigabytes):
        return hardware.choose_precision("m", wanted, 7e9, 5e8, gigabytes * 1e9)

    assert (choose("auto", 40), choose("auto", 24)) == ("float32", "bfloat16")
    with pytest.raises(LesionError, match=r"16\.4 GB in bfloat16.*would fit in 8bit"):
        choose("auto", 12)
    with pytest.raises(LesionError, match="Even 8bit"):
        choose("float32", 4)


def test_a_model_too_large_is_refused_from_its_config_alone(tmp_path):
    AutoConfig.for_model(
        "llama", num_hidden_layers=400, hidden_size=16384, intermediate_size=65536
    ).save_pretrained(tmp_path)
    with pytest.raises(LesionError, match="smaller model"):
        loading.describe(ModelSpec(str(tmp_path)))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "phi"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "8bit"])
def test_low_precisions_follow_float32_with_gradients_too(folder_of, family, precision):
    pairs = [Pair((n, 20, 30, 40), (n + 9, 21, 30, 40), (7,)) for n in range(1, 9)]
    queries = [Query(pair.prompt, (7, 8)) for pair in pairs]
    results = []
    for model in (load_model(folder_of(family)), load_model(folder_of(family), precision=precision)):
        patched = patch_to_logits(model, pairs, exact=model.shape.units("head"))
        results.append([patched["change"], patched["estimate"], importance(model, queries)["importance"]])
    for exact, low in zip(*results, strict=True):
        assert low.dtype == np.float32
        assert np.corrcoef(exact.ravel(), low.ravel())[0, 1] > 0.9


def test_in_8_bit_a_result_does_not_depend_on_its_batch(folder_of):
    model = load_model(folder_of("llama"), precision="8bit")
    assert type(model.projection(0)).__name__ == "Linear8bitLt"
    pairs = [Pair(tuple(range(n, 3 * n + 2)), tuple(range(n + 50, 2 * n + 53)), (7,)) for n in range(1, 8)]
    itself = Pair((9, 8, 7, 6), (9, 8, 7, 6), (7,))
    together = patch_to_logits(model, [*pairs, itself])["change"]
    assert not together[-1].any()
    assert together[:-1].any()
    np.testing.assert_allclose(together[2], patch_to_logits(model, pairs[2:3])["change"][0], atol=1e-6)


def test_an_unlisted_architecture_is_accepted_only_if_it_passes_the_self_check(tmp_path):
    assert (
        load_model(
            tiny.save(tiny.random_net("gemma", num_key_value_heads=2), tmp_path / "gemma")
        ).shape.layers
        == 3
    )


@pytest.fixture(params=["qwen", "chatglm2"])
def original(request, fixtures, tmp_path):
    folder = shutil.copytree(fixtures / "legacy" / request.param, tmp_path / "model")
    for name in ("modeling_qwen", "configuration_qwen", "modeling_chatglm", "configuration_chatglm"):
        (folder / f"{name}.py").write_text("raise SystemExit('remote code was run')")
    (folder / "qwen.tiktoken").write_bytes(tiny.tiktoken_file())
    (folder / "tokenizer.model").write_bytes(tiny.sentencepiece_file())
    return folder


@pytest.mark.parametrize(
    ("precision", "weights", "tolerance"),
    [("float32", "safetensors", 1e-4), ("float32", "bin", 1e-4), ("8bit", "safetensors", 0.25)],
)
def test_original_checkpoints_give_their_own_codes_logits(original, precision, weights, tolerance):
    if weights == "bin":
        torch.save(load_file(original / "model.safetensors"), original / "pytorch_model.bin")
        (original / "model.safetensors").unlink()
    expected = json.loads((original / "expected.json").read_text())
    model = load_model(original, precision=precision)
    rows = [tuple(row) for row in expected["input_ids"]]
    logits = model.logits(record(model, rows, [len(row) - 1 for row in rows], [])[FINAL])
    np.testing.assert_allclose(logits, expected["last_logits"], atol=tolerance)


TEXTS = ["The sum of 34 and 4 is ", "people say sop, eop", "Größe 雪山 🦉", "  two  spaces\nand a line"]


def test_the_qwen_tokenizer_equals_tiktoken(tmp_path):
    (tmp_path / "file").write_bytes(tiny.tiktoken_file())
    ours, ranks = Tokens(legacy.FORMATS["qwen"].tokenizer(tmp_path / "file")), tiny.tiktoken_ranks()
    theirs = tiktoken.Encoding("q", pat_str=legacy._QWEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert [list(ours.encode(text)) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.encode("<|endoftext|>") == (len(ranks),)


def test_the_chatglm2_tokenizer_equals_sentencepiece_after_its_opening(tmp_path):
    (tmp_path / "file").write_bytes(tiny.sentencepiece_file())
    ours = Tokens(legacy.FORMATS["chatglm"].tokenizer(tmp_path / "file"))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_file())
    opening = [theirs.vocab_size() + 1, theirs.vocab_size() + 3]
    assert [list(ours.encode(text)) for text in TEXTS] == [opening + theirs.encode(text) for text in TEXTS]


def response(status):
    return httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1/"))


@pytest.mark.parametrize(
    ("error", "sentence"),
    [
        (errors.GatedRepoError("", response=response(403)), "is gated. Accept its terms.*hf auth login"),
        (errors.RepositoryNotFoundError("", response=response(404)), "Check its spelling"),
        (errors.LocalEntryNotFoundError(""), "hub cannot be reached"),
    ],
)
def test_the_hubs_refusals_become_sentences(monkeypatch, error, sentence):
    def refuse(*args, **kwargs):
        raise error

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    for attempt in (load_model, sizes.size_of):
        with pytest.raises(LesionError, match=sentence):
            attempt("someone/model")


@pytest.mark.parametrize(
    ("config", "sentence"),
    [
        ({"model_type": "bert"}, "not a decoder"),
        ({"model_type": "t5"}, "not a decoder"),
        ({"model_type": "novel"}, "never runs a model's own code"),
        ({"model_type": "opt"}, "cannot find the heads"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "already quantised"),
        ({"model_type": "chatglm", "rope_ratio": 16}, "rope_ratio"),
    ],
)
def test_a_model_of_the_wrong_sort_is_refused_before_its_weights(tmp_path, config, sentence):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LesionError, match=sentence):
        loading.describe(ModelSpec(str(tmp_path)))


def test_broken_folders_get_a_sentence(folder_of, tmp_path):
    with pytest.raises(LesionError, match="neither a folder nor a hub id"):
        load_model(tmp_path / "nowhere")
    with pytest.raises(LesionError, match=r"has no config\.json"):
        load_model(tmp_path)
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: value for name, value in weights.items() if "layers.1.mlp" not in name},
        folder / "model.safetensors",
    )
    with pytest.raises(LesionError, match="which would be random"):
        load_model(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(LesionError, match="files are whole"):
        load_model(folder)


def test_a_folders_size_is_read_without_loading_it(folder_of):
    assert (
        sizes.size_of(folder_of("llama")).parameters
        == load_model(folder_of("llama")).card.identity.parameters
    )
