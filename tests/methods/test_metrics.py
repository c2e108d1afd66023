"""Every metric, total effects and paths into several receivers, against plain hooks on every family."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from reference import Reference

from lesion.core import load_model
from lesion.core.methods import receivers, total
from lesion.core.methods.metrics import METRICS
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Pair, Position
from lesion.core.model.units import Receiver, Unit

SETS = {"also_right": ((9, 3), (11,)), "also_wrong": (13,)}
POSITIONS = (Position("name", (2,), (3,)), Position("rest", (3, 4), (4, 5)), Position("last", (5,), (6,)))
UNEQUAL = Pair((1, 2, 3, 4, 5, 6), (1, 2, 7, 8, 4, 5, 6), (9, 10), 12, positions=POSITIONS, **SETS)
EQUAL = Pair((1, 2, 3, 4, 5, 6), (1, 2, 7, 4, 5, 6), (9, 10), 12, **SETS)


@pytest.fixture(scope="module", params=list(tiny.FAMILIES))
def every(request, folder_of):
    return load_model(folder_of(request.param)), Reference(folder_of(request.param))


def measured(metric, pair, reference, logits_after):
    """By the definitions. `logits_after(begun)` gives the patched logits once an answer's first tokens follow."""
    logits, right, wrong = logits_after(())[len(pair.prompt) - 1].double(), [9, 11], [12, 13]
    p, plain = logits.softmax(-1), reference.run(pair.prompt)[0][-1].double().softmax(-1)
    if metric == "answer-logprob":
        second = logits_after((9,))[-1].double().softmax(-1)
        return float((p[9] * (second[10] + second[3]) + p[11]).log())
    values = {
        "logit": logits[right].mean(),
        "logit-diff": logits[right].mean() - logits[wrong].mean(),
        "prob-diff": p[right].sum() - p[wrong].sum(),
        "logprob": p[right].sum().log(),
        "kl": -(plain * (plain / p).log()).sum(),
    }
    return float(values[metric])


@pytest.mark.parametrize("metric", METRICS)
def test_direct_effects(every, metric):
    (model, reference), pair, sender = every, UNEQUAL, Unit("head", 1, 1)

    def value(unit):
        def logits_after(begun):
            places = slice(-1 - len(begun), None)
            return reference.frozen(pair.prompt + begun, pair.counterfactual + begun, unit, places)[0]

        return measured(metric, pair, reference, logits_after)

    found = patch_to_logits(model, [pair], metric=metric)
    assert found["reference"][0] == pytest.approx(value(None), abs=1e-4)
    change = value(sender) - value(None)
    assert abs(change) > 1e-7
    assert found["change"][0, model.shape.flat(sender)] == pytest.approx(change, rel=0.01, abs=3e-6)


def total_value(reference, metric, unit, position, strength=1.0):
    pair = UNEQUAL

    def logits_after(begun):
        other = reference.run(pair.counterfactual + begun)[1]
        links = list(zip(position.prompt, position.counterfactual, strict=True))
        links += [(6, 7)] if begun and position.name == "last" else []

        def edit(site, layer, x):
            if (site, layer) == unit[:2]:
                part = slice(None) if site == "resid" else reference.columns(unit, x)
                for own, theirs in links:
                    x[own, part] += strength * (other[site, layer][theirs, part] - x[own, part])

        return reference.run(pair.prompt + begun, edit)[0]

    return measured(metric, pair, reference, logits_after)


@pytest.mark.parametrize("metric", ["logit-diff", "answer-logprob", "kl"])
def test_total_effects_at_named_positions_of_unequal_prompts(every, metric):
    model, reference = every
    chosen = [(Unit("head", 0, 1), 0), (Unit("mlp", 1), 1), (Unit("head", 1, 0), 2)]
    found = total.patch_totals(model, [UNEQUAL], [(u, POSITIONS[n].name) for u, n in chosen], metric, False)
    intact = total_value(reference, metric, chosen[0][0], POSITIONS[0], 0)
    expected = [total_value(reference, metric, unit, POSITIONS[n]) - intact for unit, n in chosen]
    np.testing.assert_allclose(found["change"][0], expected, rtol=0.01, atol=1e-5)
    by_layer = total.patch_named_positions(model, [UNEQUAL], metric, False)["change"].reshape(-1, 3)
    assert by_layer[1, 0] == pytest.approx(
        total_value(reference, metric, ("resid", 1), POSITIONS[0]) - intact, abs=1e-4
    )


def test_estimates_are_the_slopes(both):
    (model, reference), head = both, Unit("head", 0, 1)

    def slope(unit, position):
        return (
            np.subtract(*(total_value(reference, "logit", unit, position, s) for s in (0.01, -0.01))) / 0.02
        )

    estimates = total.estimate_totals(model, [UNEQUAL], ["name"], "logit", False)["estimate"]
    assert estimates[0, model.shape.flat(head)] == pytest.approx(
        slope(head, POSITIONS[0]), rel=0.02, abs=2e-4
    )
    other = reference.run(EQUAL.counterfactual)[1]["resid", 1]

    def moved(strength):
        def edit(site, layer, x):
            if (site, layer) == ("resid", 1):
                x[2] += strength * (other[2] - x[2])

        return float(reference.run(EQUAL.prompt, edit)[0][-1, [9, 11]].mean())

    by_token = total.estimate_positions(model, [EQUAL], "logit", False)["estimate"].reshape(-1, 6)
    assert by_token[1, 2] == pytest.approx((moved(0.01) - moved(-0.01)) / 0.02, rel=0.02, abs=2e-4)
    assert not by_token[:, :2].any()


def test_paths_into_a_head_and_an_mlp_together(every):
    (model, reference), sender = every, Unit("head", 0, 2)
    head, mlp = Unit("head", 2, 1), Unit("mlp", 1)
    received = reference.frozen(EQUAL.prompt, EQUAL.counterfactual, sender, slice(None))[1]

    def edit(site, layer, x):
        if (site, layer) == ("v", 2):
            x[:, 1] = received["v", 2][:, 1]
        if (site, layer) == ("mlp", 1):
            x[:] = received["mlp", 1]

    values = [
        measured("prob-diff", EQUAL, reference, lambda _, e=e: reference.run(EQUAL.prompt, e)[0])
        for e in (edit, None)
    ]
    found = receivers.patch_to_receiver(
        model, [EQUAL], head, "v", [sender], "prob-diff", False, together=[Receiver(mlp, "mlp")]
    )
    assert found["change"][0, 0, 0] == pytest.approx(values[0] - values[1], rel=0.01, abs=1e-7)


def test_a_set_of_answers_costs_no_extra_pass(llama):
    def tokens_run(pair):
        counts = []
        with llama.layers[-1].mlp.register_forward_hook(lambda _, args, out: counts.append(out.shape[1])):
            patch_to_logits(llama, [pair], metric="prob-diff")
        return sum(counts)

    one = Pair(EQUAL.prompt, EQUAL.counterfactual, (9,), 12)
    assert tokens_run(one) == tokens_run(replace(one, also_right=tuple((n,) for n in range(20, 60))))


def test_many_pairs_in_one_shard_equal_several_shards(llama, monkeypatch):
    pairs = [Pair((1, 2, n), (1, 3, n), (4,)) for n in range(5, 10)]
    whole = patch_to_logits(llama, pairs, "neuron", exact=[Unit("neuron", 1, 3)])
    monkeypatch.setattr("lesion.core.methods.patching._AT_ONCE", 2)
    with torch.no_grad():
        parts = patch_to_logits(llama, pairs, "neuron", exact=[Unit("neuron", 1, 3)])
    for name, values in whole.items():
        np.testing.assert_allclose(parts[name], values, atol=1e-5)
