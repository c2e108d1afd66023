"""The self-check on a model in which float32 itself is noisy, as it is in Qwen 2.5's first layer."""

import pytest
import tiny
import torch
from transformers import AttentionInterface

from lesion.core import LesionError, load_model
from lesion.core.engine import attention
from lesion.core.loading import self_check


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Its q · k is about 7e5."""
    return tiny.save(tiny.noisy_net(bias=300), tmp_path_factory.mktemp("noisy"))


def test_the_limit_follows_the_models_own_noise(noisy, llama):
    first = self_check.run_check(load_model(noisy))[0]
    assert 1e-4 < first.error < first.tolerance < 0.02
    assert self_check.own_noise(llama) < 1e-5
    assert {made.tolerance for made in self_check.run_check(llama)} == {1e-4}


def test_noise_does_not_turn_the_tensor_cores_off(noisy):
    model = load_model(noisy, precision="bfloat16")
    model.split = torch.bfloat16
    self_check.settle_arithmetic(model)
    assert model.split == torch.bfloat16


@pytest.mark.parametrize("fault", ["scores a tenth too large", "a window of three tokens"])
def test_a_planted_fault_is_still_caught(noisy, monkeypatch, fault):
    def faulty(*args, scaling, **options):
        if fault.startswith("scores"):
            return attention.attend(*args, **options | {"scaling": 1.1 * scaling})
        return attention.attend(*args, **options | {"scaling": scaling, "sliding_window": 3})

    monkeypatch.setitem(AttentionInterface._global_mapping, attention.NAME, faulty)
    with pytest.raises(LesionError, match="'our pass equals the model's own logits' is off"):
        load_model(noisy)
