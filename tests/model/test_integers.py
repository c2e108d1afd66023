"""Integer products, against float64, and the probe that decides whether they are used."""

import numpy as np
import pytest
import tiny
import torch

from lesion.core import explain, load_model, patch_heads, run_pairs
from lesion.core.engine import hardware, integers, kernels
from lesion.core.methods.ablation import ablate
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Pair
from lesion.core.model.changes import Change

CPU = torch.device("cpu")
PAIRS = [Pair((n, 20, 30, 40), (n + 9, 21, 30, 40), (7,)) for n in range(1, 5)]


def true_sums(left, right):
    return (left.double() @ right.double()).int()


def saturating_sums(left, right):
    """As a kernel without dot products may: neighbouring products of an unsigned input are added in 16 bits."""
    products = (left.int() + 128)[:, :, None] * right.int()
    pairs = products.unflatten(1, (-1, 2)).sum(2).clamp(-(2**15), 2**15 - 1)
    return (pairs.sum(1) - 128 * right.int().sum(0)).int()


def missing_kernel(left, right):
    raise RuntimeError("not implemented")


@pytest.fixture
def used(monkeypatch):
    """Takes integer products on any processor, and lists the terms of each."""
    if not integers._exact():
        monkeypatch.setattr(torch, "_int_mm", true_sums)
    counts, product = [], integers.product
    monkeypatch.setattr(integers, "_passes_probe", lambda: True)
    monkeypatch.setattr(
        integers,
        "product",
        lambda terms, *weight: counts.append(len(terms.digits) // len(terms.step)) or product(terms, *weight),
    )
    return counts


def operands(rows, inputs=300, outputs=600):
    """Rows of any size, each with a value that is 30 times as large as the others."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(rows, inputs, generator=generator) * torch.logspace(-20, 20, rows)[:, None]
    values[:, 5] *= 30
    weight = torch.randint(-127, 128, (outputs, inputs), generator=generator, dtype=torch.int8)
    return values, weight, torch.rand(outputs, generator=generator)


def product(values, weight, scales, count=3):
    terms = integers.exact_terms(values) if count == 3 else integers.one_term(values.clone())
    return integers.product(terms, weight, scales)


def test_three_terms_add_up_to_the_value_at_every_carry():
    top = 127 * 256**2
    edges = [byte * 256**place + step for byte in (0, 127, 128) for place in (0, 1) for step in (-1, 0, 1)]
    wholes = torch.tensor([[*edges, *(-n for n in edges), top - 1, top, -top]])
    digits, step = integers.exact_terms(wholes.float())
    assert step == 256**2
    assert torch.equal(digits[0].long() * 256**2 + digits[1].long() * 256 + digits[2].long(), wholes[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_terms_are_shared_only_while_the_input_is_the_same(mode):
    shared = integers.SharedTerms(integers.exact_terms)
    with mode():
        values = operands(4)[0]
        first = shared(values)
        assert (shared(values.view(4, -1)) is first) == (mode is torch.no_grad)
        for changed in (values.neg_, lambda: values[:2], lambda: values[2:], lambda: -values[2:]):
            other = changed()
            assert torch.equal(shared(other).digits, integers.exact_terms(other).digits)


@pytest.mark.parametrize(("count", "error"), [(1, 0.1), (3, 2e-6)])
@pytest.mark.parametrize("rows", [1, 7, 700])
def test_a_product_is_near_float64s_at_any_size(used, rows, count, error):
    values, weight, scales = operands(rows)
    expected = values.double() @ weight.double().T * scales
    found = product(values, weight, scales, count=count)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < error
    assert not product(0 * values, weight, scales, count=count).any()


@pytest.mark.parametrize("count", [1, 3])
def test_a_row_has_the_same_bits_in_any_batch(used, count):
    values, weight, scales = operands(700, outputs=640)
    together = product(values, weight, scales, count=count)
    for rows in (slice(0, 1), slice(300, 305)):
        assert torch.equal(product(values[rows], weight, scales, count=count), together[rows])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_stays_visible_and_in_its_row(used, value):
    values, weight, scales = operands(3)
    values[1, 0] = value
    assert product(values, weight, scales).isfinite().any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("kernel", "speed", "chosen"),
    [
        (true_sums, 3.4, True),
        (true_sums, 0.07, False),
        (saturating_sums, 3.4, False),
        (missing_kernel, 3.4, False),
    ],
)
def test_the_probe_takes_only_a_kernel_that_is_exact_and_fast(monkeypatch, kernel, speed, chosen):
    monkeypatch.setattr(integers, "_passes_probe", integers._passes_probe.__wrapped__)
    monkeypatch.setattr(torch, "_int_mm", kernel)
    monkeypatch.setattr(kernels, "speed", lambda dtype: speed if dtype == torch.int8 else 0.5)
    assert integers.worthwhile(CPU) == chosen
    assert hardware.rounding_type("8bit", CPU) == (torch.int8 if chosen else None)
    assert not integers.worthwhile(torch.device("cuda"))


def test_knockouts_equal_those_by_widened_weights(folder_of, used, monkeypatch):
    model = load_model(folder_of("llama"), precision="8bit")
    heads, queries = model.shape.units("head"), [pair.query for pair in PAIRS]
    changes = [Change(frozenset(heads[n::5]), "zero", where) for n in range(3) for where in ("last", "all")]
    used.clear()
    found = ablate(model, queries, changes)["logprob"]
    assert set(used) == {3}
    used.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    np.testing.assert_allclose(found, ablate(model, queries, changes)["logprob"], atol=1e-5)
    assert not used


def test_a_tiny_effect_is_as_accurate_as_a_large_one(tmp_path, used, monkeypatch):
    net = tiny.random_net("llama")
    net.model.layers[0].self_attn.v_proj.weight.data[:6] *= 2e-4
    model = load_model(tiny.save(net, tmp_path), precision="8bit")
    # Over only a few pairs, one head's error is mostly chance.
    pairs = [Pair((n, 20, 30, 40), (n + 9, 21, 30, 40), (7,)) for n in range(1, 41)]
    rounded = patch_to_logits(model, pairs)["change"]
    assert set(used) == {1, 3}
    monkeypatch.setattr(hardware, "rounding_type", lambda precision, device: None)
    exact = patch_to_logits(model, pairs)["change"]
    assert np.abs(exact[:, 0]).max() < 1e-3
    errors = np.linalg.norm(rounded - exact, axis=0) / np.linalg.norm(exact, axis=0)
    assert 1e-4 < np.median(errors) < 0.02
    assert errors[0] < 0.02


def test_a_pairs_effects_do_not_depend_on_the_other_pairs(tmp_path, used):
    """The model is wide and deep enough for a last bit of attention to change how some difference is rounded."""
    net = tiny.random_net("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=6, head_dim=32)
    model = load_model(tiny.save(net, tmp_path), precision="8bit")
    pairs = [Pair(tuple(range(n, 9 * n)), tuple(range(n + 50, 9 * n + 50)), (7,)) for n in range(1, 5)]
    alone = np.concatenate([patch_to_logits(model, [pair])["change"] for pair in pairs])
    np.testing.assert_allclose(patch_to_logits(model, pairs)["change"], alone, atol=1e-5)


TEXTS = [
    {"prompt": "Snow is", "counterfactual": "Coal is", "answer": " white"},
    {"prompt": "The sky is", "counterfactual": "The sun is", "answer": " blue"},
]


@pytest.mark.parametrize("settings", [{}, {"receiver": "2.1:v"}])
def test_a_run_says_whether_its_differences_were_rounded(folder_of, used, settings):
    for precision in ("8bit", "float32"):
        used.clear()
        model = load_model(folder_of("llama"), precision=precision)
        run = run_pairs(TEXTS, model, stages=["patch"], **settings)
        assert (
            ("rounded the differences" in " ".join(run.record["notes"].get("patch", [])))
            == (1 in used)
            == (precision == "8bit")
        )


def test_nothing_is_rounded_where_no_note_would_say_so(folder_of, used):
    model = load_model(folder_of("llama"), precision="8bit")
    explain("Snow is", model)  # after which the self-check, which rounds, is stored
    used.clear()
    explain("The sky is", model)
    patch_heads(TEXTS, model, lambda logits, answers: logits[:, 0])
    assert set(used) == {3}
