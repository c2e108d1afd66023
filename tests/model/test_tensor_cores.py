"""Products of 16-bit terms, as a GPU makes them. The arithmetic is the same on a CPU, where it is tested."""

import numpy as np
import pretend
import pytest
import tiny
import torch
from scipy.stats import spearmanr

from lesion.core import load_model
from lesion.core.engine import hardware, upcast
from lesion.core.engine.stored import Stored
from lesion.core.loading.self_check import require_sound
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Pair

PAIRS = [Pair((n, 20, 30, 40), (n + 9, 21, 30, 40), (7,)) for n in range(1, 4)]


@pytest.mark.parametrize("split", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
def test_two_terms_are_hundreds_of_times_nearer_than_one_at_any_size(split, stored):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4, 512, generator=generator) * torch.tensor([1e-7, 1, 1e3, 1e7])[:, None]
    weight = ((25 if stored == torch.int8 else 0.05) * torch.randn(64, 512, generator=generator)).to(stored)
    exact = values.double() @ weight.double().T
    errors = (upcast.split_product(values, weight, split) - exact).norm(dim=1) / exact.norm(dim=1)
    assert (
        errors.max()
        < 1e-5
        < (values.bfloat16().double() @ weight.double().T - exact).norm() / exact.norm() / 100
    )
    assert not upcast.split_product(0 * values, weight, split).any()


@pytest.mark.parametrize(
    ("precision", "split"),
    [
        ("bfloat16", torch.bfloat16),
        ("bfloat16", torch.float16),
        ("8bit", torch.float16),
        ("4bit", torch.bfloat16),
    ],
)
def test_heads_keep_their_ranks_and_their_gradients(tmp_path, monkeypatch, precision, split):
    monkeypatch.setattr(hardware, "rounding_type", lambda precision, device: None)
    model = load_model(
        tiny.save(tiny.random_net("llama", num_hidden_layers=6), tmp_path), precision=precision
    )
    plain = patch_to_logits(model, PAIRS, exact=model.shape.units("head"))
    model.split = split
    require_sound(model)
    found = patch_to_logits(model, PAIRS, exact=model.shape.units("head"))
    assert model.split == split and not np.array_equal(found["change"], plain["change"])
    assert spearmanr(found["change"].mean(0), plain["change"].mean(0))[0] >= 0.999
    np.testing.assert_allclose(found["estimate"], plain["estimate"], atol=2e-4)


@pytest.mark.parametrize("fault", [lambda a, b: (a @ b.T).float(), lambda a, b: a @ b.T.float()])
def test_a_device_that_rounds_or_cannot_multiply_them_goes_back_to_float32(folder_of, monkeypatch, fault):
    model = load_model(folder_of("llama"), precision="bfloat16")
    model.split = torch.bfloat16
    monkeypatch.setattr(upcast, "_summed_in_float32", fault)
    with pytest.warns(UserWarning, match="float32 ones are used"):
        require_sound(model)
    assert model.split is None


@pytest.mark.parametrize(
    ("precision", "capability", "split"),
    [
        ("bfloat16", (9, 0), torch.bfloat16),
        ("4bit", (8, 0), torch.bfloat16),
        ("float16", (9, 0), torch.float16),
        ("bfloat16", (7, 5), torch.float16),
        ("bfloat16", (6, 0), None),
        ("float32", (9, 0), None),
    ],
)
def test_each_gpu_gets_the_type_that_its_tensor_cores_have(monkeypatch, precision, capability, split):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.split_type(precision, {torch.device("cuda", 0)}) == split
    assert hardware.split_type(precision, {torch.device("cpu")}) is None


@pytest.mark.parametrize(("ampere", "precision"), [(True, "bfloat16"), (False, "float16")])
def test_before_ampere_auto_prefers_float16(monkeypatch, ampere, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: ampere)
    narrow = hardware.sixteen_bits("cuda")
    assert hardware.choose_precision("a 4B model", "auto", 4e9, 4e8, 15e9, narrow=narrow) == precision
    assert hardware.sixteen_bits("cpu") == "bfloat16"


@pytest.mark.parametrize(("dtype", "traffic"), [(torch.float16, 2), (torch.int8, 5), (torch.bfloat16, 6)])
def test_on_a_t4_a_weight_is_cast_at_most_once(monkeypatch, dtype, traffic):
    """Counts the bytes that one token's product reads and writes for each weight. Widening to float32 takes 9 or 10."""
    summed = upcast._summed_in_float32

    def by_tensor_cores(left, right):
        before = device.traffic
        result = summed(left, right)
        device.traffic = before + left.nbytes + right.nbytes + result.nbytes
        return result

    monkeypatch.setattr(upcast, "_summed_in_float32", by_tensor_cores)
    with pretend.second_device() as device:
        values, weight = (
            torch.ones(1, 512).to(pretend.DEVICE),
            torch.ones(1024, 512, dtype=dtype).to(pretend.DEVICE),
        )
        scales = torch.ones(1024).to(pretend.DEVICE) if dtype == torch.int8 else None
        device.traffic = 0
        result = upcast.Widened(split=torch.float16).product(values, Stored(weight, scales))
        assert device.traffic / weight.numel() == pytest.approx(traffic, abs=0.2)
        assert (result.cpu() == 512).all()
