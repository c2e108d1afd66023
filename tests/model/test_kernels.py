"""oneDNN's linear layers, against float64 and against PyTorch's default."""

import numpy as np
import pytest
import torch

from lesion.core import load_model
from lesion.core.engine import kernels, scoring
from lesion.core.engine.batches import FINAL, record
from lesion.core.methods.attribution import importance
from lesion.core.methods.patching import patch_to_logits
from lesion.core.methods.search import learn_order
from lesion.core.model.answers import Pair
from lesion.core.model.graph import graph_of

pytestmark = pytest.mark.skipif(not kernels.PRESENT, reason="This build of PyTorch has no oneDNN.")


@pytest.fixture
def calls(monkeypatch):
    """Takes oneDNN on any processor and for any width, and lists the rows of each product."""
    rows, linear = [], kernels.linear
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(kernels, "_SMALLEST", 0)
    monkeypatch.setattr(
        kernels, "linear", lambda x, *rest: rows.append(x[..., 0].numel()) or linear(x, *rest)
    )
    return rows


@pytest.mark.parametrize("shape", [(), (1,), (2, 50), (101,), (3, 70)])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_a_product_equals_float64s(shape, biased, strided):
    torch.manual_seed(0)
    values, weight, bias = torch.randn(*shape, 74)[..., ::2], torch.randn(19, 37), torch.randn(19) * biased
    weight = weight.T.contiguous().T if strided else weight
    expected = values.double() @ weight.double().T + bias
    found = kernels.linear(values, weight, bias if biased else None)
    torch.testing.assert_close(found, expected.float(), atol=1e-5, rtol=1e-5)


def test_every_family_keeps_its_logits(both, calls):
    model, reference = both
    for row in [model.tokens.encode("Snow is"), tuple(range(5, 125))]:
        with model.locked():
            ours = model.logits(record(model, [row], [0], [])[FINAL])
        torch.testing.assert_close(ours, reference.run(row)[0], atol=1e-4, rtol=0)
        assert len(row) in calls


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral"])
def test_gradients_are_the_same_and_the_switch_turns_it_off(folder_of, family, calls, monkeypatch):
    model, pairs = load_model(folder_of(family)), [Pair((5, 6, 7), (5, 8, 7), (9,))]

    def computed():
        start = {"scores": np.linspace(0, 1, len(graph_of(model.info)))}
        learned = learn_order(model, pairs, "logit", start, [([0], 20, 0.1, False)], (1, 1))["exp_avg"]
        return patch_to_logits(model, pairs, exact=3), importance(model, [pairs[0].query]), learned

    rerouted = computed()
    assert calls
    calls.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(rerouted, computed(), atol=1e-4, rtol=0)
    assert not calls


@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, True), (0.9, False), (2, False)])
def test_onednn_is_taken_only_where_it_is_clearly_faster(monkeypatch, seconds, chosen):
    monkeypatch.setattr(kernels, "_onednn_is_faster", kernels._onednn_is_faster.__wrapped__)
    monkeypatch.setattr(
        kernels, "_seconds", lambda product, dtype: seconds if product is kernels.linear else 1
    )
    assert (kernels.float32_linear(torch.device("cpu"), 960**2) is kernels.linear) == chosen


def test_timing_a_kernel_leaves_the_threads_as_they_were():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert kernels.speed.__wrapped__(torch.bfloat16) > 0
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("size", [100, 5120, 50257])
def test_the_likeliest_tokens_are_those_of_a_plain_search(size):
    logprobs = torch.randn(4, size, generator=torch.Generator().manual_seed(0))
    logprobs[0, -3:] += 9  # after the last whole block
    logprobs[1, :7] += 9  # all in one block
    torch.testing.assert_close(tuple(scoring._likeliest(logprobs)), tuple(logprobs.topk(5)), rtol=0, atol=0)
