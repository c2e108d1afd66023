"""Loading: precisions, old checkpoints, unlisted architectures, and the sentence for each failure."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from lesion.core import LesionError, generate, load_model
from lesion.core.engine import hardware
from lesion.core.engine.batches import FINAL, record
from lesion.core.loading import architectures, loading, qwen_chatglm
from lesion.core.model import nearest, sizes
from lesion.core.model.families import FAMILIES, MULTIMODAL
from lesion.core.model.spec import PRECISIONS, ModelSpec
from lesion.core.model.tokens import Tokens
from lesion.core.model.units import Shape
from lesion.core.seeds import digest


def test_every_listed_family_is_tested():
    assert set(tiny.FAMILIES | tiny.HYBRIDS | tiny.UNEVEN) == set(FAMILIES) - tiny.TOO_NEW


def test_auto_is_float32_and_never_the_checkpoints_own(tmp_path):
    folder = tiny.save(tiny.random_net("llama").bfloat16(), tmp_path)
    assert load_model(folder).net.dtype == torch.float32


def test_auto_falls_back_and_a_refusal_says_what_would_fit():
    def choose(wanted, gigabytes):
        return hardware.choose_precision("m", wanted, 7e9, 5e8, gigabytes * 1e9)

    assert (choose("auto", 40), choose("auto", 24)) == ("float32", "bfloat16")
    with pytest.raises(LesionError, match=r"16\.4 GB in bfloat16.*would fit in 8bit"):
        choose("auto", 12)
    with pytest.raises(LesionError, match="Even 4bit"):
        choose("float32", 4)


def test_a_model_too_large_is_refused_from_its_config_alone(tmp_path):
    AutoConfig.for_model(
        "llama", num_hidden_layers=400, hidden_size=16384, intermediate_size=65536
    ).save_pretrained(tmp_path)
    with pytest.raises(LesionError, match=r"smaller model.* would fit in 8bit"):
        loading.describe(ModelSpec(str(tmp_path)))


@pytest.mark.parametrize("name", ["google/gemma-2-27b", "Qwen/Qwen2.5-32B"])
def test_the_papers_largest_models_fit_24_gigabytes_in_4_bits(name):
    size = sizes.LISTED[name]
    assert hardware.choose_precision(name, "4bit", size.parameters, size.unquantised, 24e9) == "4bit"
    with pytest.raises(LesionError, match="would fit in 4bit"):
        hardware.choose_precision(name, "auto", size.parameters, size.unquantised, 24e9)


def test_experts_are_counted_as_never_quantised(folder_of):
    model = load_model(folder_of("mixtral"), precision="8bit")
    wide = sum(p.numel() for p in model.net.parameters() if p.dtype != torch.int8)
    assert model.info.unquantised == sizes.size_of(folder_of("mixtral")).unquantised
    assert model.info.unquantised == pytest.approx(wide, rel=0.01)  # norms and routers are the rest


def test_an_unlisted_architecture_is_accepted_if_it_passes_the_self_check(tmp_path):
    assert load_model(tiny.save(tiny.random_net("gemma", num_key_value_heads=2), tmp_path)).shape.layers == 3


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["diffllama", "bitnet"])
def test_heads_that_are_not_independent_are_refused_before_the_weights(tmp_path, family, precision):
    tiny.save(tiny.random_net(family, num_key_value_heads=4), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(LesionError, match="each head has its own columns"):
        loading.describe(ModelSpec(str(tmp_path), precision))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "8bit", "4bit"])
def test_the_check_of_the_loaded_model_is_as_strict_in_every_precision(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(architectures, "tiny_copy", lambda *_: None)
    with pytest.raises(LesionError, match="each head has its own columns"):
        load_model(tiny.save(tiny.random_net("diffllama"), tmp_path), precision=precision)


def test_the_tiny_copy_of_a_large_model_is_small_and_has_each_kind_of_layer():
    config = AutoConfig.for_model("smollm3")  # 3B parameters; every fourth layer has no rotary
    shape = Shape(36, 16, 128, 11008, 2048, 4096)
    state = torch.get_rng_state()
    net = architectures.tiny_copy(config, transformers.SmolLM3ForCausalLM, shape)
    assert net.config.no_rope_layers == [1, 1, 1, 0]
    assert net.num_parameters() < 5e6
    assert config.num_hidden_layers == 36
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("family", ["gemma3_text", "olmo3"])
def test_sliding_layers_do_not_limit_the_context(folder_of, family):
    assert loading.describe(ModelSpec(folder_of(family))).shape.context == 160


@pytest.mark.parametrize("way", ["saved", "saved under new names", "in memory"])
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_model_gives_its_text_models_logits(tmp_path, kind, way):
    net, ids = tiny.multimodal_net(kind), tuple(range(3, 15))
    if way == "in memory":
        model = load_model(net, tiny.chat_tokenizer())
    else:
        tiny.save(net, tmp_path)
        net.save_pretrained(tmp_path, save_original_format=way == "saved")
        model = load_model(tmp_path)
        assert sizes.size_of(str(tmp_path)).parameters == model.info.identity.parameters
    with torch.no_grad():
        ours = model.logits(record(model, [ids], [0], [])[FINAL])
        torch.testing.assert_close(ours, net(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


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
    ours, ranks = Tokens(qwen_chatglm.FORMATS["qwen"].tokenizer(tmp_path / "file")), tiny.tiktoken_ranks()
    theirs = tiktoken.Encoding(
        "q", pat_str=qwen_chatglm._QWEN_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    assert [list(ours.encode(text)) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.encode("<|endoftext|>") == (len(ranks),)


def test_the_chatglm2_tokenizer_equals_sentencepiece_after_its_opening(tmp_path):
    (tmp_path / "file").write_bytes(tiny.sentencepiece_file())
    ours = Tokens(qwen_chatglm.FORMATS["chatglm"].tokenizer(tmp_path / "file"))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_file())
    opening = [theirs.vocab_size() + 1, theirs.vocab_size() + 3]
    assert [list(ours.encode(text)) for text in TEXTS] == [opening + theirs.encode(text) for text in TEXTS]


@pytest.mark.parametrize(
    ("config", "sentence"),
    [
        ({"model_type": "bert"}, "not a decoder"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "not a decoder"),
        ({"model_type": "t5"}, "not a decoder"),
        ({"model_type": "novel"}, "never runs a model's own code"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "as OPT-350M does"),
        ({"model_type": "starcoder2"}, "cannot find the heads"),
        ({"model_type": "bloom"}, "attention in its own code"),
        ({"model_type": "mamba"}, "recurrent layers"),
        ({"model_type": "gemma3n"}, "an input of its own"),
        ({"model_type": "llama4"}, "among other parts"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "cannot turn back into plain weights"),
        ({"model_type": "chatglm", "rope_ratio": 16}, "rope_ratio"),
    ],
)
def test_a_model_of_the_wrong_sort_is_refused_before_its_weights(tmp_path, config, sentence):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LesionError, match=sentence):
        loading.describe(ModelSpec(str(tmp_path)))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("gemma3n", "google/gemma-4"), ("mamba", "LiquidAI/LFM2"), ("bert", "openai-community/gpt2")],
)
def test_a_refusal_names_the_nearest_model(tmp_path, kind, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(LesionError, match=f"nearest model that Lesion can use is {name}"):
        loading.describe(ModelSpec(str(tmp_path)))


def test_a_model_that_is_too_large_is_replaced_by_the_largest_of_its_line_that_fits():
    assert nearest.that_fits("Qwen/Qwen2.5-72B", 15e9).startswith("Qwen/Qwen2.5-7B would fit in 8bit")
    assert nearest.that_fits("google/gemma-2-27b", 15e9).startswith("google/gemma-2-9b would")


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
    (folder / "model.safetensors").unlink()
    with pytest.raises(LesionError, match="has no weights"):
        load_model(folder)
    with pytest.raises(LesionError, match="only a model on the hub has revisions"):
        loading.describe(ModelSpec(str(folder), revision="step1000"))
    with pytest.raises(LesionError, match="is no revision"):
        ModelSpec("a/b", revision="../main")


def test_a_folders_size_is_read_without_loading_it(folder_of):
    assert (
        sizes.size_of(folder_of("llama")).parameters
        == load_model(folder_of("llama")).info.identity.parameters
    )


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "additional_chat_templates/default.jinja", "tokenizer.model.v3"]
)
def test_an_edit_of_any_file_that_the_tokenizer_reads_gives_a_new_identity(tmp_path, name):
    spec, path = ModelSpec(tiny.save(tiny.random_net("llama"), tmp_path, chat=True)), tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(tiny.CHAT)
    before = loading.describe(spec)
    (tmp_path / "README.md").write_text("A note changes nothing.")
    assert loading.describe(spec).identity == before.identity
    path.write_text(tiny.CHAT.replace("assistant:", "robot:"))
    assert loading.describe(spec).identity != before.identity
    with pytest.raises(LesionError, match="have changed"):
        loading.describe(before.spec)


def test_weights_that_an_index_keeps_in_another_folder_are_part_of_the_identity(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    (folder / "parts").mkdir()
    (folder / "model.safetensors").rename(folder / "parts/all.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "parts/all.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    before = load_model(folder).info.identity
    save_file({name: 2 * weight for name, weight in weights.items()}, folder / "parts/all.safetensors")
    assert load_model(folder).info.identity != before


@pytest.mark.parametrize("chat", [False, True])
def test_a_stored_revision_that_left_out_the_template_still_finds_its_folder(tmp_path, chat):
    name = tiny.save(tiny.random_net("llama"), tmp_path, chat=chat)
    files = sorted(path for path in tmp_path.iterdir() if path.suffix != ".jinja")
    stored = digest([(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files])[:40]
    assert (loading.describe(ModelSpec(name, revision=stored)).identity.revision == stored) != chat


def test_a_reply_ends_at_a_token_that_only_the_generation_config_names(tmp_path):
    net, tokens = tiny.random_net("llama"), Tokens(tiny.byte_level())
    prompt = torch.tensor([tokens.encode("Snow is")])
    net.generation_config.eos_token_id = [0, int(net.generate(prompt, max_new_tokens=3)[0, -1])]
    folder = tiny.save(net, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=9)
    *reply, _ = theirs[0, prompt.shape[1] :].tolist()
    assert len(reply) in (1, 2)
    assert generate("Snow is", folder, tokens=9)["text"].item() == tokens.decode(tuple(reply))
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(LesionError, match=r"generation_config\.json .* is damaged"):
        load_model(folder)
