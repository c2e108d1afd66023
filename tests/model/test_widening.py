"""Low precisions, against a float32 model that has the same rounded weights."""

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from lesion.core import load_model
from lesion.core.engine import hardware, kernels, upcast
from lesion.core.engine.packing import Row, pack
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
        if isinstance(owner, upcast.Quantised) and name.endswith("weight"):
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
    monkeypatch.setattr(upcast, "_CPU_BLOCK", 1000)  # several blocks a weight
    model = load_model(folder_of(family), precision=precision)
    ours, expected = measured(model), measured(in_float32(model, folder_of(family)))
    for name in ("reference", "other", "estimate", "importance"):
        np.testing.assert_allclose(ours[name], expected[name], atol=3e-5, rtol=1e-4)
    rounding = 0.01 * np.abs(expected["change"]).max() if precision == "bfloat16" else 3e-5
    np.testing.assert_allclose(ours["change"], expected["change"], atol=rounding)


@pytest.mark.parametrize(
    ("precision", "bytes_a_weight", "error"), [("bfloat16", 2, 0.003), ("8bit", 1, 0.01), ("4bit", 0.5, 0.11)]
)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_weight_is_stored_narrow_and_is_near_its_original(
    folder_of, family, precision, bytes_a_weight, error
):
    original = kernels.matrix(load_model(folder_of(family)).projection(1))
    stored = load_model(folder_of(family), precision=precision).projection(1)
    assert stored.weight.nbytes == bytes_a_weight * original.numel()
    assert error / 3 < (kernels.matrix(stored) - original).norm() / original.norm() < error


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
    np.testing.assert_allclose(together[2], alone, atol=1e-3 if precision == "bfloat16" else 5e-6)


@pytest.mark.parametrize("precision", ["bfloat16", "8bit"])
def test_a_backward_pass_keeps_no_widened_weight(folder_of, precision):
    model, kept = load_model(folder_of("llama"), precision=precision), set()
    tree = pack([Row((1, 2, 3))])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(tuple(x.shape)) or x, lambda x: x):
        model.run(tree, embeddings=model.embed(tree).requires_grad_(), grad=True)
    assert kept
    assert not kept & {(32, 48), (48, 32)}


def test_a_device_without_bfloat16_instructions_multiplies_in_float32(folder_of, monkeypatch):
    monkeypatch.setattr(hardware, "faster_in_bfloat16", lambda device: False)
    model = load_model(folder_of("llama"), precision="bfloat16")
    expected = measured(in_float32(model, folder_of("llama")))
    np.testing.assert_allclose(measured(model)["change"], expected["change"], atol=3e-5)
