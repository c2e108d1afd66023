"""Checkpoints that are published quantised give the logits of their dequantised weights."""

import json
from pathlib import Path

import gguf
import peft
import pytest
import tiny
import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from lesion.core import LesionError, load_model
from lesion.core.engine.batches import FINAL, record
from lesion.core.loading import loading
from lesion.core.methods.attribution import importance
from lesion.core.model import names, sizes
from lesion.core.model.answers import Query
from lesion.core.model.spec import ModelSpec

IDS = tuple(range(3, 15))
WIDE = {"hidden_size": 64, "intermediate_size": 96}


def assert_logits(model, net):
    with torch.no_grad():
        expected = net.float()(torch.tensor([IDS])).logits[0]
        torch.testing.assert_close(
            model.logits(record(model, [IDS], [0], [])[FINAL]), expected, atol=2e-4, rtol=0
        )


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def in_bitsandbytes(net, folder, kind=AutoModelForCausalLM, **options):
    """Saves the model as transformers quantises it, and gives `net` the dequantised weights."""
    tiny.save(net, folder / "plain")
    config = BitsAndBytesConfig(**options)
    narrow = kind.from_pretrained(
        folder / "plain", quantization_config=config, dtype=net.dtype, device_map="cpu"
    )
    name = tiny.save(narrow, folder / "published")
    net.float()
    for path, module in narrow.named_modules():
        weight = getattr(module, "weight", None)
        if state := getattr(weight, "quant_state", None):
            state.shape, state.dtype = torch.Size((1, state.shape.numel())), torch.float32
            plain = dequantize_4bit(weight.data, state).view(module.out_features, -1)
        elif getattr(weight, "SCB", None) is not None:
            plain = weight.data * weight.SCB[:, None] / 127
        else:
            continue
        net.get_submodule(path).weight.data = plain
    return name


BITSANDBYTES = {
    "8bit": {"load_in_8bit": True},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "4bit in fp4, with the head and without one MLP": {
        "load_in_4bit": True,
        "llm_int8_skip_modules": ["model.layers.1.mlp"],
    },
}


@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize("kind", BITSANDBYTES)
def test_bitsandbytes(tmp_path, kind, precision):
    net = tiny.random_net("llama", **WIDE).half()  # so that bfloat16 would round what is not quantised
    folder = in_bitsandbytes(net, tmp_path, **BITSANDBYTES[kind])
    model = load_model(folder, precision=precision)
    assert model.info.identity.precision == (kind[:4] if precision == "auto" else precision)
    assert sizes.size_of(folder).parameters == net.num_parameters()
    assert_logits(model, net)


def test_the_text_model_of_a_multimodal_checkpoint_in_bitsandbytes(tmp_path):
    net, skipped = (
        tiny.multimodal_net("gemma3"),
        ["lm_head", "vision_tower", "model.language_model.layers.1.mlp"],
    )
    options = BITSANDBYTES["4bit"] | {"llm_int8_skip_modules": skipped}
    assert_logits(load_model(in_bitsandbytes(net, tmp_path, AutoModelForImageTextToText, **options)), net)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_an_adapter_on_a_base_in_bitsandbytes(tmp_path, precision):
    net = tiny.random_net("llama", **WIDE)
    base = in_bitsandbytes(net, tmp_path, **BITSANDBYTES["4bit"])
    adapted = peft.get_peft_model(
        net, peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    )
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(tmp_path / "adapter")
    assert_logits(load_model(tmp_path / "adapter", precision=precision), adapted.eval())


def in_fp8(net, folder, config, tile, scale="weight_scale_inv"):
    """Saves the model with a scale for each tile, in which `None` is a whole side. Returns the dequantised model."""
    weights = load_file(Path(tiny.save(net, folder), "model.safetensors"))
    plain = dict(weights)
    for key in [key for key in weights if key.endswith("_proj.weight") and "vision" not in key]:
        rows, columns = (own or size for own, size in zip(tile, weights[key].shape, strict=True))
        grid = (
            torch.rand(-(-weights[key].shape[0] // rows), -(-weights[key].shape[1] // columns)) / 100 + 0.01
        )
        spread = torch.kron(grid, torch.ones(rows, columns))[: len(weights[key]), : weights[key].shape[1]]
        weights[key] = (weights[key] / spread).to(torch.float8_e4m3fn)
        plain[key] = weights[key].float() * spread
        weights[key.replace("weight", scale)] = grid if any(tile) else grid[0, 0]
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    dequantised = type(net).from_pretrained(folder)
    for parameter in dequantised.parameters():  # which would else be read from the file that is replaced next
        parameter.data = parameter.data.clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return dequantised


COMPRESSED = {"config_groups": {"all": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}}
FP8 = {
    "tiles, with a ragged edge": ({"quant_method": "fp8", "weight_block_size": [40, 40]}, (40, 40)),
    "one scale": ({"quant_method": "fp8", "weight_block_size": None}, (None, None)),
    "a scale for each row": ({"quant_method": "compressed-tensors"} | COMPRESSED, (1, None), "weight_scale"),
}


@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize("kind", FP8)
def test_fp8(tmp_path, kind, precision):
    net = in_fp8(tiny.random_net("qwen3", **WIDE), tmp_path, *FP8[kind])
    model = load_model(tmp_path, precision=precision)
    assert model.layers[0].mlp.up_proj.weight.element_size() == (1 if precision == "auto" else 4)
    assert_logits(model, net)


@pytest.mark.parametrize("kind", ["multimodal", "experts"])
def test_fp8_in_other_layouts(tmp_path, kind):
    net = tiny.multimodal_net("mistral3") if kind == "multimodal" else tiny.random_net("qwen3_moe")
    net = in_fp8(net, tmp_path, {"quant_method": "fp8", "weight_block_size": [16, 16]}, (16, 16))
    assert_logits(load_model(tmp_path), net)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_mxfp4(tmp_path, precision):
    net = tiny.random_net("gpt_oss", **WIDE)
    weights = load_file(Path(tiny.save(net, tmp_path), "model.safetensors"))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in weights if key.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        exponents = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
        weights |= {f"{key}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{key}_scales": exponents}
        plain = torch.cat([magnitudes, -magnitudes])[codes.long()] * 2 ** (exponents[..., None] - 127.0)
        net.get_parameter(key).data = plain.flatten(2).mT.contiguous()
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model = load_model(tmp_path, precision=precision)
    assert any(weight.dtype == torch.uint8 for weight in model.net.parameters()) == (precision == "auto")
    assert sizes.size_of(str(tmp_path)).parameters == net.num_parameters()
    assert_logits(model, net)
    query, held = [Query(IDS, (7,))], load_model(net, tiny.chat_tokenizer())
    torch.testing.assert_close(importance(model, query), importance(held, query), atol=1e-4, rtol=1e-3)


def test_a_gguf_file(tmp_path):
    net, path = tiny.random_net("qwen2", **WIDE, use_sliding_window=False), tmp_path / "small.gguf"
    file, vocabulary = gguf.GGUFWriter(path, "qwen2"), json.loads(tiny.byte_level().to_str())["model"]
    for name, value in {
        "block_count": 3,
        "context_length": 160,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "head_count": 4,
        "head_count_kv": 2,
        "layer_norm_rms_eps": net.config.rms_norm_eps,
        "rope_freq_base": net.config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "token_list": [*vocabulary["vocab"], *map("unused{}".format, range(len(vocabulary["vocab"]), 810))],
        "token_types": [3] + [1] * 809,
        "token_merges": list(map(" ".join, vocabulary["merges"])),
        "eos_token_id": 0,
    }.items():
        getattr(file, f"add_{name}")(value)
    their_names, kind = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 3), gguf.GGMLQuantizationType.Q8_0
    for key, weight in net.state_dict().items():
        name = their_names.get_name(key, (".weight", ".bias"))
        if weight.dim() == 2:
            file.add_tensor(name, packed := gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
            weight.copy_(torch.tensor(gguf.dequantize(packed, kind)))
        else:
            file.add_tensor(name, weight.numpy())
    for write in (
        file.write_header_to_file,
        file.write_kv_data_to_file,
        file.write_tensors_to_file,
        file.close,
    ):
        write()
    model = load_model(path)
    assert_logits(model, net)
    assert model.tokens.decode(model.tokens.encode("Snow is")) == "Snow is"
    assert not names.was_replaced(model.info.identity)
    with pytest.raises(LesionError, match="give its path"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("method", "label"), [("gptq", "GPTQ"), ("awq", "AWQ"), ("compressed-tensors", "a format")]
)
def test_a_format_that_cannot_be_read_is_refused_with_the_original_model(tmp_path, method, label):
    config = {"model_type": "qwen2", "quantization_config": {"quant_method": method, "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "README.md").write_text("---\nbase_model:\n- lab/original\n---\n")
    for attempt in (load_model, sizes.size_of):
        with pytest.raises(LesionError, match=f"published in {label}.*the original model, lab/original"):
            attempt(str(tmp_path))


def test_weights_are_never_rounded_twice(tmp_path):
    config = {"model_type": "qwen2", "num_hidden_layers": 1, "_name_or_path": "lab/original"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": BITSANDBYTES["4bit"]}))
    with pytest.raises(LesionError, match=r"8bit would round.*used in 4bit, float32.*lab/original"):
        loading.describe(ModelSpec(str(tmp_path), "8bit"))
