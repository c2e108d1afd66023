"""Low precisions, against a float32 model that has the same rounded weights."""

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lesion.core import load_model
from lesion.core.engine import hardware, integers, kernels, quantising, stored
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.upcast import Widened
from lesion.core.methods.attribution import importance
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Pair, Query

PAIRS = [Pair((n, 20, 30, 40), (n + 9, 21, 30, 40), (7,)) for n in range(1, 5)]


@pytest.fixture(autouse=True)
def bfloat16_instructions(monkeypatch):
    """Differences are rounded only on a device that has them, and these tests must not depend on this one."""
    monkeypatch.setattr(hardware, "faster_in_bfloat16", lambda device: True)


def measured(model):
    patched = patch_to_logits(model, PAIRS, exact=model.shape.units("head"))
    return patched | importance(model, [Query(pair.prompt, (7, 8)) for pair in PAIRS])


def in_float32(model, folder):
    """The same stored weights, widened once and for all."""
    net = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, parameter in net.named_parameters():
        owner = model.net.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, stored.Quantised) and name.endswith("weight"):
            matrix = kernels.matrix(owner)
            parameter.data = matrix.T if net.config.model_type == "gpt2" else matrix
        else:
            parameter.data = model.net.get_parameter(name).float()
    return load_model(net, tiny.chat_tokenizer())


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *((family, precision) for family in ("gpt2", "llama") for precision in ("bfloat16", "8bit", "4bit")),
        ("phi", "float16"),
        ("cohere", "bfloat16"),
        ("olmo2", "4bit"),
        ("qwen3_moe", "bfloat16"),
        ("mixtral", "8bit"),
    ],
)
def test_only_the_weights_are_rounded(folder_of, monkeypatch, family, precision):
    model = load_model(folder_of(family), precision=precision)
    expected = measured(in_float32(model, folder_of(family)))
    monkeypatch.setattr(stored, "_CPU_BLOCK", 700)  # several blocks a weight
    monkeypatch.setattr(stored, "_ROWS", 1)
    ours = measured(model)
    for name in ("reference", "other", "estimate", "importance"):
        np.testing.assert_allclose(ours[name], expected[name], atol=3e-5, rtol=1e-4)
    share = {torch.int8: 0.02, torch.bfloat16: 0.01}.get(model.rounding)
    rounding = share * np.abs(expected["change"]).max() if share else 3e-5
    np.testing.assert_allclose(ours["change"], expected["change"], atol=rounding)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_widened_product_is_the_plain_one_on_any_number_of_threads(monkeypatch, threads, rows, transposed):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(stored, "_CPU_BLOCK", 700)
    generator = torch.Generator().manual_seed(0)
    weight, values = (
        torch.randn(300, 20, generator=generator).bfloat16(),
        torch.randn(rows, 20, generator=generator),
    )
    weight = weight.T.contiguous().T if transposed else weight
    torch.testing.assert_close(Widened().product(values, stored.Stored(weight)), values @ weight.float().T)


@pytest.mark.parametrize(
    ("precision", "bytes_a_weight", "error"), [("bfloat16", 2, 0.003), ("8bit", 1, 0.01), ("4bit", 0.5, 0.11)]
)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_weight_is_stored_narrow_and_is_near_its_original(
    folder_of, family, precision, bytes_a_weight, error
):
    original = kernels.matrix(load_model(folder_of(family)).projection(1))
    layer = load_model(folder_of(family), precision=precision).projection(1)
    assert layer.weight.nbytes == bytes_a_weight * original.numel()
    assert error / 3 < (kernels.matrix(layer) - original).norm() / original.norm() < error


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_in_bfloat16_a_tiny_effect_is_as_accurate_as_a_large_one(tmp_path, family):
    net = tiny.random_net(family)
    if family == "gpt2":
        net.transformer.h[0].attn.c_proj.weight.data[:8] *= 1e-2
    else:
        net.model.layers[0].self_attn.o_proj.weight.data[:, :6] *= 5e-3
    folder = tiny.save(net.bfloat16(), tmp_path)
    exact, rounded = (
        patch_to_logits(load_model(folder, precision=precision), PAIRS)["change"]
        for precision in ("float32", "bfloat16")
    )
    assert np.abs(exact[:, 0]).max() < 2**-7  # less than bfloat16's step at a logit of 1
    errors = np.linalg.norm(rounded - exact, axis=0) / np.linalg.norm(exact, axis=0)
    assert 1e-4 < np.median(errors) < 0.01  # above float32's, so the products were in bfloat16
    assert errors[0] < 0.02


@pytest.mark.parametrize("precision", ["bfloat16", "8bit", "4bit"])
def test_a_result_does_not_depend_on_its_batch(folder_of, precision):
    model = load_model(folder_of("llama"), precision=precision)
    pairs = [Pair(tuple(range(n, 3 * n + 2)), tuple(range(n + 50, 2 * n + 53)), (7,)) for n in range(1, 8)]
    together = patch_to_logits(model, [*pairs, Pair((9, 8, 7, 6), (9, 8, 7, 6), (7,))])["change"]
    alone = patch_to_logits(model, pairs[2:3])["change"][0]
    assert np.abs(together[-1]).max() < 5e-6 < np.abs(alone).min()
    np.testing.assert_allclose(together[2], alone, atol=5e-6 if model.rounding == torch.int8 else 1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "8bit"])
def test_a_backward_pass_keeps_no_widened_weight(folder_of, precision):
    model, kept = load_model(folder_of("llama"), precision=precision), set()
    tree = pack([Row((1, 2, 3))])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(tuple(x.shape)) or x, lambda x: x):
        model.run(tree, embeddings=model.embed(tree).requires_grad_(), grad=True)
    assert kept
    assert not kept & {(32, 48), (48, 32)}


@pytest.mark.parametrize(
    ("precision", "in_bfloat16"), [("bfloat16", False), ("8bit", False), ("4bit", False), ("8bit", True)]
)
def test_a_device_without_the_instructions_falls_back(folder_of, monkeypatch, precision, in_bfloat16):
    monkeypatch.setattr(hardware, "faster_in_bfloat16", lambda device: in_bfloat16)
    monkeypatch.setattr(integers, "_passes_probe", lambda: False)
    monkeypatch.delattr(integers, "product")
    model = load_model(folder_of("llama"), precision=precision)
    expected = measured(in_float32(model, folder_of("llama")))["change"]
    rounding = 0.01 * np.abs(expected).max() if in_bfloat16 else 3e-5
    np.testing.assert_allclose(measured(model)["change"], expected, atol=rounding)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("code", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(40, 64), (37, 24), (200, 33)])
def test_blocks_of_a_4bit_weight_are_what_bitsandbytes_unpacks(folder_of, monkeypatch, shape, code, nested):
    load_model(folder_of("llama"), precision="4bit")  # which imports bitsandbytes quietly
    from bitsandbytes import functional, nn

    torch.manual_seed(0)
    layer = nn.Linear4bit(shape[1], shape[0], quant_type=code, compress_statistics=nested).to("cpu")
    state = layer.weight.quant_state
    state.shape = torch.Size((1, shape[0] * shape[1]))
    expected = functional.dequantize_4bit(layer.weight.data, state).view(shape)
    monkeypatch.setattr(stored, "_CPU_BLOCK", 100)
    monkeypatch.setattr(stored, "_ROWS", 1)
    blocks = list(stored.Quantised(layer).stored().blocks())
    assert len(blocks) > 1
    assert torch.equal(torch.cat(blocks), expected)


@pytest.mark.parametrize(("kernel", "option"), [("_int8", "load_in_8bit"), ("_nf4", "load_in_4bit")])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_quick_quantising_gives_bitsandbytes_own_bits(folder_of, monkeypatch, family, kernel, option):
    load_model(folder_of(family), precision="4bit")  # which imports bitsandbytes quietly

    def quantised():
        settings = BitsAndBytesConfig(**{option: True}, bnb_4bit_quant_type="nf4")
        net = AutoModelForCausalLM.from_pretrained(
            folder_of(family), dtype=torch.bfloat16, device_map="cpu", quantization_config=settings
        )
        return net.state_dict()

    expected, calls, ours = quantised(), [], getattr(quantising, kernel)
    monkeypatch.setattr(quantising, kernel, lambda *given: calls.append(given) or ours(*given))
    monkeypatch.setattr(quantising, "_BLOCK", 200)
    with quantising.QuickQuantising():
        torch.testing.assert_close(quantised(), expected, rtol=0, atol=0)
    assert calls
