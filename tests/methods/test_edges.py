"""The edge pass and the searches, against the edge-by-edge reference and a toy worked out on paper."""

import math
from functools import cache

import jaxtyping
import numpy as np
import pytest
import tiny
import torch
from edge_reference import EdgeReference
from reference import Reference
from transformers import LlamaConfig, LlamaForCausalLM

from lesion.core import LesionError, load_model
from lesion.core.engine.edge_pass import as_mask
from lesion.core.methods.circuits import Recorded, check_edges, measure_circuits
from lesion.core.methods.search import eap_ig, learn_order, soft_top
from lesion.core.model.answers import Pair
from lesion.core.model.graph import Edge, Graph, graph_of

NO_EDGES = ("olmo2", "olmo3", "olmoe", "gpt_neo", "opt")
#: They differ from the third token on, from the first, and in the last alone. All outrun the sliding windows.
PAIRS = [
    Pair((5, 6, 7, 8, 9, 10, 11), (5, 6, 70, 8, 90, 10, 11), (12, 13), 14),
    Pair((20, 21, 22, 23, 24), (30, 21, 22, 23, 24), (25,), 26),
    Pair((5, 6, 7, 8, 9, 40), (5, 6, 7, 8, 9, 41), (42,), 43),
]


@pytest.fixture(scope="module")
def loaded(folder_of):
    return cache(lambda family: (load_model(folder_of(family)), EdgeReference(Reference(folder_of(family)))))


def by_name(graph, weights):
    return dict(zip(map(str, graph.edges(np.arange(len(graph)))), weights.tolist(), strict=True)).__getitem__


def logits_under(model, pairs, weights):
    recorded = Recorded(model, pairs, "logit")
    mask = as_mask(recorded.graph, weights)
    return torch.cat(recorded.each(lambda batch: model.logits(batch.masked(mask))))


def test_the_graph_has_the_published_sizes_and_names_each_edge_once():
    assert len(Graph(12, 12)) == 32_491
    assert len(Graph(32, 15)) == 367_521
    for graph in (Graph(3, 2), Graph(3, 2, parallel=True)):
        edges = graph.edges(np.arange(len(graph)))
        assert graph.numbers(Edge.parse(str(edge)) for edge in edges).tolist() == list(range(len(graph)))
        assert (Edge.parse("1.0->m1") in edges) != graph.parallel


@pytest.mark.parametrize(
    "text",
    [
        "1.0->1.1:q",
        "m1->m1",
        "9.0->logits",
        "0.0->1.0",
        "0.0->m1:q",
        "logits->m1",
        "m0->input",
        "n0.1->m1",
        "m0",
    ],
)
def test_what_is_no_edge_is_refused(text):
    with pytest.raises(LesionError):
        Graph(3, 2).numbers([Edge.parse(text)])


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in NO_EDGES])
def test_the_pass_equals_the_reference_under_a_random_mask(loaded, family):
    model, reference = loaded(family)
    graph, generator = graph_of(model.info), torch.Generator().manual_seed(0)
    weights = (3 * torch.rand(len(graph), generator=generator) - 1).clamp(
        0, 1
    )  # a third each of 0, 1 and between
    ours = logits_under(model, PAIRS, weights)[0]
    theirs = reference.circuit(PAIRS[0].prompt, PAIRS[0].counterfactual, by_name(graph, weights))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    for plain in (PAIRS[0].prompt, PAIRS[0].counterfactual):
        assert (theirs - reference.reference.run(plain)[0][-1]).abs().max() > 0.01
    assert check_edges(model, PAIRS)["error"].max() < 1e-4


@pytest.mark.parametrize("family", NO_EDGES)
def test_a_family_without_edges_is_refused_with_the_reason(folder_of, family):
    reason = "across all heads" if family.startswith("olmo") else "cannot yet take this family's layers apart"
    with pytest.raises(LesionError, match=reason):
        graph_of(load_model(folder_of(family)).info)


def test_the_self_check_refuses_a_layer_that_adds_something_else(folder_of):
    model = load_model(folder_of("llama"))
    with (
        model.layers[1].register_forward_hook(lambda _, __, out: out * 1.1),
        pytest.raises(LesionError, match="self-check"),
    ):
        check_edges(model, PAIRS)


@pytest.mark.parametrize(
    ("circuit", "second"),
    [
        ("", 2),
        ("input->0.0:v 0.0->logits", 3),
        ("input->0.0:v 0.0->m0 m0->logits", 2.6),
        ("input->0.0:v 0.0->m0 m0->logits 0.0->logits", 3.6),
        ("input->0.0:q input->0.0:k 0.0->m0 m0->logits 0.0->logits input->logits", 2),
    ],
)
def test_a_toy_worked_out_on_paper(tmp_path, circuit, second):
    """One head averages the two tokens, and the MLP squares what is positive in its normalised input.

    The prompt is (1, 1), (−1, 1), so the head gives (0, 1), and the MLP (0, 4 / 2.5) from (−1, 2). The
    counterfactual begins with (1, −1), so the head gives (0, 0), and the MLP (0, 1) from (−1, 1). The logits
    read (−1, 1) plus one output of each: (−1, `second`).
    """
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    net = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=810, hidden_act="relu", rms_norm_eps=1e-12))
    with torch.no_grad():
        for name, weight in net.model.layers.named_parameters():
            if "proj" in name:
                weight.copy_(torch.eye(2) * ("q_proj" not in name))
        net.model.embed_tokens.weight[1:4] = torch.tensor([[1.0, 1], [1, -1], [-1, 1]])
        net.lm_head.weight[4] = torch.tensor([0.0, 1])
    model = load_model(tiny.save(net, tmp_path))
    edges = graph_of(model.info).numbers(map(Edge.parse, circuit.split()))
    metric = measure_circuits(model, [Pair((1, 3), (2, 3), (4,))], "logit", [edges], [])["metric"][0]
    assert metric == pytest.approx([y / math.sqrt((1 + y**2) / 2) for y in (3.6, 2, second)], abs=1e-5)


def test_small_circuits_their_complements_and_whole_answers_equal_the_reference(loaded):
    model, reference = loaded("gpt2")
    graph, pair = graph_of(model.info), PAIRS[0]
    names = {"input->0.1:v", "0.1->m1", "m1->2.0:k", "m1->logits", "2.0->logits", "1.3->m2", "input->m0"}
    edges = graph.numbers(map(Edge.parse, sorted(names)))
    assert {str(edge) for edge in graph.edges(edges[~graph.connected(edges)])} == {"1.3->m2", "input->m0"}
    scores = measure_circuits(model, PAIRS, "answer-logprob", [edges, edges[graph.connected(edges)]], [edges])
    plain = reference.reference.run(pair.prompt)[0][-1].log_softmax(-1)
    for column, weight in ((2, names.__contains__), (4, lambda edge: edge not in names)):
        first, second = (
            reference.circuit(pair.prompt + begun, pair.counterfactual + begun, weight).log_softmax(-1)
            for begun in ((), pair.answer[:1])
        )
        assert scores["metric"][0, column] == pytest.approx(float(first[12] + second[13]), abs=1e-4)
        assert scores["kl"][0, column] == pytest.approx(float(plain.exp() @ (plain - first)), abs=1e-4)
        assert scores["probability"][0, column] == pytest.approx(float(first[12].exp()), rel=1e-3)
    np.testing.assert_allclose(scores["metric"][:, 3], scores["metric"][:, 2], atol=1e-5)


def test_pairs_give_the_same_together_and_alone(loaded):
    model, _ = loaded("llama")
    weights = torch.rand(len(graph_of(model.info)), generator=torch.Generator().manual_seed(1))
    alone = torch.cat([logits_under(model, [pair], weights) for pair in PAIRS])
    torch.testing.assert_close(logits_under(model, PAIRS, weights), alone, atol=1e-4, rtol=0)


def test_eap_ig_is_the_mean_slope_of_each_edge_between_the_two_embeddings(loaded):
    model, reference = loaded("gpt2")
    graph, pair = graph_of(model.info), PAIRS[0]
    own, other = reference.run(pair.prompt)[1], reference.run(pair.counterfactual)[1]
    scores = by_name(graph, eap_ig(model, [pair], "logit")["scores"])
    moved = {"input->0.1:k", "0.2->1.3:q", "m0->2.0:v", "1.1->m1", "2.2->logits"}
    slopes = []
    for step in range(1, 6):
        embedding = other["input"].lerp(own["input"], step / 5)
        sent = reference.run(pair.prompt, embedding=embedding)[1]
        target = {sender: sent[sender] + other[sender] - own[sender] for sender in sent}

        def nudged(by, embedding=embedding, target=target):
            return reference.run(pair.prompt, lambda edge: 1 - by * (edge in moved), target, embedding)[0][12]

        slopes.append(float(nudged(0.01) - nudged(-0.01)) / 0.02)
    assert sum(map(scores, moved)) == pytest.approx(np.mean(slopes), rel=0.01)
    assert min(abs(scores(edge)) for edge in moved) > 0.01 * abs(np.mean(slopes))


def test_the_gradient_of_a_mask_equals_a_difference_of_two_passes(loaded):
    model, _ = loaded("gemma2")
    recorded, generator = Recorded(model, PAIRS, "logit"), torch.Generator().manual_seed(2)
    weights, direction = torch.rand(2, len(recorded.graph), generator=generator)

    def gradient(batch):
        with model.hooked({}, grad=True):
            leaf = weights.clone().requires_grad_()
            return torch.autograd.grad(
                batch.measure(batch.masked(as_mask(recorded.graph, leaf))).sum(), leaf
            )[0]

    ends = [
        logits_under(model, PAIRS, weights + by * direction)[range(3), [12, 25, 42]].sum()
        for by in (0.005, -0.005)
    ]
    assert float(sum(recorded.each(gradient)) @ direction) == pytest.approx(
        float(ends[0] - ends[1]) / 0.01, rel=0.01
    )


def test_the_soft_mask_keeps_its_sum_whichever_score_moves():
    scores = -torch.arange(1.0, 2001).log().requires_grad_()
    mask = soft_top(scores, 40.5)
    assert float(mask.detach().sum()) == pytest.approx(40.5, abs=0.01)
    assert torch.autograd.grad(mask.sum(), scores)[0].abs().max() < 1e-4


def test_a_search_in_two_shards_equals_one(loaded):
    model, _ = loaded("gpt2")
    start = {"scores": -np.log(np.arange(1, len(graph_of(model.info)) + 1))}
    steps = [
        ((0, 1), 20.0, 0.1, False),
        ((2,), 60.0, 0.1, False),
        ((1, 2), 30.0, 0.05, True),
        ((0,), 90.0, 0.05, True),
    ]
    whole = learn_order(model, PAIRS, "logit", start, steps, (1.0, 1.0))
    half = learn_order(model, PAIRS, "logit", start, steps[:2], (1.0, 1.0))
    np.testing.assert_allclose(
        learn_order(model, PAIRS, "logit", half, steps[2:], (1.0, 1.0))["scores"], whole["scores"], atol=1e-5
    )
    assert np.abs(whole["scores"] - half["scores"]).max() > 0.05


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("budget", [10_000, 70, 1])
def test_steps_that_share_a_pass_have_the_gradients_that_each_has_alone(folder_of, family, budget):
    model = load_model(folder_of(family))
    start = {"scores": -np.log(np.arange(1, len(graph_of(model.info)) + 1))}
    steps = [((0, 1), 20.0, 0.1, False), ((0,), 60.0, 0.2, False), ((0, 2), 90.0, 0.05, True)]
    expected = torch.tensor(start["scores"], dtype=torch.float32)
    adam = torch.optim.Adam([expected])
    for step in steps:
        alone = learn_order(model, PAIRS, "answer-logprob", start, [step], (1.0, 1.0))
        expected.grad = torch.tensor(alone["exp_avg"]) / 0.1  # after one step, Adam's mean is a tenth of it
        adam.param_groups[0]["lr"] = step[2]
        adam.step()

    model.budget = budget  # at the smaller ones, a step's pairs fall into different batches
    found = learn_order(model, PAIRS, "answer-logprob", start, steps, (1.0, 1.0), at_once=3)
    mean = adam.state[expected]["exp_avg"].numpy()
    np.testing.assert_allclose(found["exp_avg"], mean, atol=1e-4 * np.abs(mean).max())
    moved = np.abs(mean) > 1e-2 * np.abs(mean).max()  # Adam would magnify the others' rounding
    np.testing.assert_allclose(found["scores"][moved], expected.numpy()[moved], atol=1e-3)
    in_turn = learn_order(model, PAIRS, "answer-logprob", start, steps, (1.0, 1.0))
    assert np.abs(in_turn["exp_avg"] - mean).max() > 1e-3 * np.abs(mean).max()


def test_shapes_are_checked_against_their_annotations():
    with pytest.raises(jaxtyping.TypeCheckError):
        soft_top(torch.ones(2, 2), 1)
