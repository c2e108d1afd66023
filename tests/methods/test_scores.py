"""Δ scores, gradients and behaviour against plain hooks, on every family."""

import numpy as np
import pytest
import torch

from lesion.core.data.papers.typos import INPUTS, Span, TypoInputs
from lesion.core.methods import behaviour
from lesion.core.methods.attribution import importance, resampling_estimates
from lesion.core.methods.deltas import delta_sums, focus
from lesion.core.model.units import Unit

SAMPLES = [
    TypoInputs(
        (1, 2, 3, 4, 5, 6),
        (1, 2, 30, 31, 32, 4, 5, 6),
        (1, 2, 40, 41, 42, 4, 5, 6),
        (7, 8),
        (Span(2, 3, 2, 5),),
    ),
    TypoInputs(
        (1, 2, 9, 10, 6),
        (1, 50, 51, 9, 52, 53, 6),
        (1, 60, 61, 9, 62, 63, 6),
        (7,),
        (Span(1, 2, 1, 3), Span(3, 4, 4, 6)),
    ),
]


def test_focus_is_0_for_uniform_attention_and_1_for_one_token():
    rows = torch.tensor([[[0.25, 0.25, 0.25, 0.25]], [[0, 1, 0, 0]], [[0.5, 0.5, 0, 0]]])
    assert focus(rows, torch.tensor([3, 3, 3]))[:, 0].tolist() == pytest.approx([0, 1, 0.5], abs=1e-6)


@pytest.mark.parametrize(("head_score", "budget"), [("mean", 1000), ("sum", 1)])
def test_running_sums_of_both_scores(both, head_score, budget, monkeypatch):
    model, reference = both
    monkeypatch.setattr(model, "budget", budget)
    scores = [
        [reference.typo_scores(sample.ids(name), sample.marked(name)) for sample in SAMPLES]
        for name in INPUTS
    ]
    ours = delta_sums(model, SAMPLES, head_score)
    for kind, pick in (
        ("neuron", lambda found: found[0]),
        ("head", lambda found: getattr(found[1], head_score)(0)),
    ):
        clean, typo, split = np.array([[pick(found) for found in row] for row in scores])
        expected = np.sum([clean, typo, split, (typo - clean) ** 2, (typo - split) ** 2], axis=1)
        np.testing.assert_allclose(ours[kind], expected, atol=1e-4)


def test_importance_is_each_prompts_own_gradient(both):
    model, reference = both
    expected = np.concatenate([reference.importance(sample.clean, sample.answer) for sample in SAMPLES])
    np.testing.assert_allclose(
        importance(model, [s.query("clean") for s in SAMPLES])["importance"], expected, rtol=1e-3
    )


def test_carrying_maps_a_spans_last_token_and_shifts_the_rest():
    assert SAMPLES[0].carried("typo").donor.positions == (-1, -1, -1, -1, 2, 3, 4, 5, 6)
    assert SAMPLES[1].carried("split").donor.positions == (-1, -1, 1, 2, -1, 3, 4)
    assert SAMPLES[1].carried("split", SAMPLES[1].typo).donor.positions == (-1, -1, 2, 3, -1, 5, 6)


def test_role_estimates_are_the_slope_of_the_real_intervention(both):
    model, reference = both
    queries = [sample.carried("typo") for sample in SAMPLES]
    ours = resampling_estimates(model, queries)

    def moved(query, unit, strength):
        donor, sources = reference.run(query.donor.ids)[1], [*query.donor.positions, -1]
        positions = [n for n, source in enumerate(sources) if source >= 0]
        edit = reference.setting(
            [unit], lambda site, layer, x: x + strength * (donor[site, layer][sources] - x), positions
        )
        return reference.logprob(query.prompt, query.answer, edit)

    for unit in (Unit("head", 1, 2), Unit("neuron", 0, 5)):
        slopes = np.array([moved(query, unit, 0.02) - moved(query, unit, -0.02) for query in queries]) / 0.04
        assert list(ours[unit.kind][:, model.shape.flat(unit)]) == pytest.approx(
            [slopes.sum(), (slopes**2).sum()], abs=1e-3
        )


def test_attention_writing_and_activations(both):
    model, reference = both
    rows, head, neuron = [SAMPLES[0].typo, SAMPLES[0].clean], Unit("head", 1, 2), Unit("neuron", 1, 4)
    seen = [reference.run(row)[1] for row in rows]
    last = behaviour.last_rows(model, rows, [head])
    np.testing.assert_allclose(
        last["attention"][:, model.shape.flat(head)],
        torch.cat([s["attention", 1][2, -1] for s in seen]),
        atol=1e-5,
    )
    weight = reference.layers[1].get_submodule(reference.z).weight.detach()
    weight = weight if model.net.config.model_type == "gpt2" else weight.T
    part, unembedding = (
        reference.columns(head, seen[0]["head", 1]),
        reference.net.get_output_embeddings().weight.detach(),
    )
    writes = [
        unembedding[list(row)] @ (s["head", 1][-1, part] @ weight[part])
        for row, s in zip(rows, seen, strict=True)
    ]
    np.testing.assert_allclose(last["writes"][:, 0], torch.cat(writes), atol=1e-4)
    np.testing.assert_allclose(
        behaviour.attention_maps(model, rows, [head])["1"][0], seen[1]["attention", 1][2], atol=1e-5
    )
    activations = behaviour.neuron_activations(model, rows, [neuron])["activation"][:, 0]
    np.testing.assert_allclose(activations, torch.cat([s["neuron", 1][:, 4] for s in seen]), atol=1e-5)
