"""Every kind of patching against plain hooks, on every family."""

import numpy as np
import pytest

from lesion.core.methods.patching import patch_to_logits
from lesion.core.methods.receivers import estimate_to_receiver, patch_to_receiver
from lesion.core.methods.total import patch_positions
from lesion.core.model.answers import Pair
from lesion.core.model.units import Unit

ALIGNED = Pair((10, 11, 12, 13, 14, 15, 16), (10, 11, 40, 13, 41, 15, 16), (7,), 8)
UNEQUAL = Pair((20, 21, 22), (20, 30, 31, 32, 22), (9, 5), 3)
METRICS = {
    "logit": lambda logits, pair: float(logits[pair.answer[0]]),
    "logit-diff": lambda logits, pair: float(logits[pair.answer[0]] - logits[pair.wrong]),
    "logprob": lambda logits, pair: float(logits.log_softmax(-1)[pair.answer[0]]),
}


def change(reference, pair, sender, metric="logit", reverse=False, strength=1.0):
    rows = (pair.counterfactual, pair.prompt) if reverse else (pair.prompt, pair.counterfactual)
    patched, intact = reference.frozen(*rows, sender, strength=strength)[0], reference.run(rows[0])[0]
    return METRICS[metric](patched[-1], pair) - METRICS[metric](intact[-1], pair)


@pytest.mark.parametrize(
    ("metric", "reverse", "budget"), [("logit", False, 1000), ("logit-diff", True, 3), ("logprob", False, 1)]
)
def test_every_head_to_the_logits(both, metric, reverse, budget, monkeypatch):
    model, reference = both
    monkeypatch.setattr(model, "budget", budget)
    ours = patch_to_logits(model, [ALIGNED, UNEQUAL], metric=metric, reverse=reverse)
    expected = [
        [change(reference, pair, head, metric, reverse) for head in model.shape.units("head")]
        for pair in (ALIGNED, UNEQUAL)
    ]
    assert np.abs(expected).max() > 1e-2
    np.testing.assert_allclose(ours["change"], expected, atol=3e-5)
    ends = [
        METRICS[metric](reference.run(ids)[0][-1], UNEQUAL)
        for ids in (UNEQUAL.prompt, UNEQUAL.counterfactual)
    ]
    assert [ours["reference"][1], ours["other"][1]] == pytest.approx(
        ends[::-1] if reverse else ends, abs=3e-5
    )


@pytest.mark.parametrize("kind", ["head", "mlp", "neuron"])
def test_any_sender_exactly_and_its_estimate_as_the_slope(both, kind):
    model, reference = both
    senders = [Unit(kind, layer, 0 if kind == "mlp" else 3 - layer) for layer in (2, 0, 1)]
    ours = patch_to_logits(model, [ALIGNED, UNEQUAL], kind, exact=senders)
    np.testing.assert_allclose(
        ours["change"][1], [change(reference, UNEQUAL, unit) for unit in senders], atol=3e-5
    )
    slopes = np.array(
        [
            [
                (change(reference, pair, u, strength=0.01) - change(reference, pair, u, strength=-0.01))
                / 0.02
                for u in senders
            ]
            for pair in (ALIGNED, UNEQUAL)
        ]
    )
    np.testing.assert_allclose(ours["estimate"][ours["senders"]], slopes.sum(0), atol=1e-3)
    np.testing.assert_allclose(ours["magnitude"][ours["senders"]], np.abs(slopes).sum(0), atol=1e-3)


def test_the_estimate_chooses_by_mean_magnitude(llama):
    ours = patch_to_logits(llama, [ALIGNED, UNEQUAL], exact=5)
    assert list(ours["senders"]) == list(np.argsort(-ours["magnitude"])[:5])


@pytest.mark.parametrize("layer", [1, 2])
def test_paths_into_one_query_heads_q_k_and_v(both, layer):
    """The reference repeats keys and values for each query head, so its group is left alone."""
    model, reference = both
    receiver, senders = (
        Unit("head", layer, model.shape.heads - 3),
        [Unit("head", layer - 1, 2), Unit("head", 0, 1)],
    )
    intact = float(reference.run(ALIGNED.prompt)[0][-1, 7])

    def through(strength):
        rows = (ALIGNED.prompt, ALIGNED.counterfactual)
        return np.array(
            [
                [float(reference.into(*rows, s, receiver, x, strength)[7]) - intact for s in senders]
                for x in "qkv"
            ]
        )

    ours, expected = (
        patch_to_receiver(model, [ALIGNED], receiver, "qkv", senders, "logit", False),
        through(1.0),
    )
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(ours["change"][0], expected, atol=2e-5)
    estimates = estimate_to_receiver(model, [ALIGNED], receiver, "qkv", "logit", False)["estimate"]
    np.testing.assert_allclose(
        estimates[:, [model.shape.flat(s) for s in senders]],
        (through(0.01) - through(-0.01)) / 0.02,
        atol=5e-4,
    )


def test_activation_patching_by_layer_and_position(both):
    model, reference = both
    other, intact = reference.run(ALIGNED.counterfactual)[1], reference.run(ALIGNED.prompt)[0][-1, 7]

    def patched(layer, position):
        def edit(site, at, x):
            if (site, at) == ("resid", layer):
                x[position] = other[site, at][position]

        return float(reference.run(ALIGNED.prompt, edit)[0][-1, 7] - intact)

    expected = [patched(layer, position) for layer in range(3) for position in range(7)]
    np.testing.assert_allclose(
        patch_positions(model, [ALIGNED], "logit", False)["change"][0], expected, atol=3e-5
    )
