"""The `edges` and `graph` stages, their files, and the live panel's cuts."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from lesion.core import LesionError, load_model, run_arithmetic, run_pairs
from lesion.core.data.reading import graphs
from lesion.core.export.formats import tables_of
from lesion.core.inspect.circuit import LiveCircuit
from lesion.core.methods.circuits import measure_circuits
from lesion.core.model.graph import Graph
from lesion.core.requests.matching import outdated
from lesion.core.runs.run import Run, folder_of
from lesion.core.runs.store import Store
from lesion.core.seeds import digest
from lesion.core.stages.edges import orders
from lesion.core.stages.edges import search as edges
from lesion.core.stages.edges.stored import cut_from, edge_table, edges_of, is_cut, stored_in
from lesion.core.tasks.registry import from_record

ROWS = [
    {"prompt": f"{a} plus {b} is", "counterfactual": f"{a} plus {b + 3} is", "answer": str(a + b)}
    for a in range(1, 4)
    for b in range(1, 4)
]
SMALL = {"stages": ["edges"], "edge_steps": 4, "edge_seeds": 1}


@pytest.fixture(scope="module")
def run(finished):
    return finished["arithmetic"]


@pytest.fixture
def graph(run):
    return json.loads(dict(tables_of(run))["graph.json"])


def test_faithfulness_and_its_areas_follow_from_the_metrics_means(run):
    curves, setup = run["faithfulness"], run["edge_setup"].iloc[0]
    expected = (curves["metric"] - setup["metric_none"]) / (setup["metric_all"] - setup["metric_none"])
    np.testing.assert_allclose(curves["faithfulness"], expected, atol=1e-5)
    whole = curves[curves["edges"] == setup["edges"]]
    assert list(whole["order"]) == ["learned", "eap-ig", "random"]
    np.testing.assert_allclose(whole[["faithfulness", "kl"]], [[1, 0]] * 3, atol=1e-4)

    shares = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
    learned = dict(curves.query("order == 'learned'").set_index("edges")["faithfulness"]) | {0: 0}
    f, summary = (
        np.array([learned[int(share * setup["edges"])] for share in shares]),
        run["edge_summary"].iloc[0],
    )
    assert [summary["cpr"], summary["cmd"]] == pytest.approx(
        [np.trapezoid(f, shares), np.trapezoid(abs(1 - f), shares)], abs=1e-5
    )


def test_the_learned_order_is_nearer_the_model_than_a_random_one(run):
    kl = run["faithfulness"].pivot(index="edges", columns="order", values="kl").loc[32:128]
    assert (kl["learned"] < kl["random"]).all()
    assert list(run["edges"]["rank"]) == list(range(1, len(run["edges"]) + 1))
    assert run["edges"]["score"].is_monotonic_decreasing
    assert set(run["edge_pairs"]["role"]) == {"identify", "evaluate"}


def test_live_cuts_equal_the_stored_measurements(run, trained):
    circuit = stored_in(run)
    bench, size = LiveCircuit(load_model(trained), run, circuit), 16
    everything = {f"{row.sender}->{row.receiver}" for row in circuit.at(size).itertuples()}
    *_, table = bench.measured(size, everything)
    found = table.set_index("condition")["faithfulness"]
    stored_cut = run["edge_cuts"].query("order == 'learned' and edges == @size")["faithfulness"].item()
    expected = [1, circuit.measured(size)["faithfulness"], 0, stored_cut]
    assert list(found[["whole model", "circuit", "circuit, cut", "whole model, cut"]]) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("node", ["logits", "input"])
def test_a_cut_node_loses_its_edges_that_are_not_drawn_too(run, trained, node):
    *_, table = LiveCircuit(load_model(trained), run, stored_in(run)).measured(2, {node})
    assert table.set_index("condition")["faithfulness"]["whole model, cut"] == pytest.approx(0, abs=1e-4)


def test_the_edges_that_a_cut_takes_from_the_model_are_those_found_by_name():
    graph, cut = Graph(3, 4), {"1.2", "m0", "input->2.1:k", "9.9", "8.8->logits", "a->b"}
    everything = edge_table(graph, np.arange(len(graph)))
    assert list(cut_from(graph, cut)) == list(np.flatnonzero(is_cut(everything, cut)))


def test_an_exported_graph_is_imported_and_measures_the_same(run, graph, trained, tmp_path):
    assert graph["cfg"] | {"d_model": 0} == {
        "n_layers": 3,
        "n_heads": 4,
        "parallel_attn_mlp": False,
        "d_model": 0,
    }
    assert {"input", "a2.h3", "m0", "logits"} <= set(graph["nodes"])
    assert set(graph["edges"]["a0.h1->a2.h3<v>"]) == {"score", "in_graph"}
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    again = run_arithmetic(trained, samples=24, edge_samples=12, graph=tmp_path / "graph.json")
    assert again.record["stages"] == ["samples", "graph"]
    assert stored_in(again).measured()["faithfulness"] == pytest.approx(
        stored_in(run).measured()["faithfulness"], abs=1e-5
    )
    assert "The file marks" in again.findings["graph"]


def test_an_8b_models_graph_is_read_back_and_all_its_edges_would_fit_the_limit():
    graph = Graph(36, 32, False)  # Qwen3-8B
    numbers = np.arange(len(graph))[::-400]
    scores = np.linspace(1, 1e-3, len(numbers)) / 3
    data = graphs.as_file(graph, 4096, graph.edges(numbers), scores.tolist(), (scores > 0.3).tolist())
    assert 1e8 < len(data) * 400 < graphs.MAX_BYTES
    read = graphs.unpack(graphs.read(data))
    assert (read.graph, list(read.order)) == (graph, list(numbers))
    assert set(read.circuit) == set(numbers[scores > 0.3])


def test_a_graph_for_another_shape_is_refused_with_both(graph, trained, tmp_path):
    graph["cfg"]["n_layers"] = 12
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    with pytest.raises(LesionError, match=r"12 layers.*3 layers"):
        run_pairs(ROWS, trained, graph=tmp_path / "graph.json")


def test_unequal_pairs_are_named_and_can_be_left_out(trained):
    rows = [*ROWS, ROWS[0] | {"counterfactual": "The axolotl and 1 plus 2 is"}]
    with pytest.raises(LesionError, match=r"(?s)‹drop_unequal=True›.*row 10: the prompt has"):
        run_pairs(rows, trained, **SMALL)
    run = run_pairs(rows, trained, drop_unequal=True, **SMALL)
    assert "row 10" in run.record["notes"]["edges"][0]
    assert len(run["edge_pairs"]) == 9


def test_prompts_that_score_like_their_counterfactuals_have_no_faithfulness(trained):
    run = run_pairs(ROWS, trained, metric=lambda logits, answers: 0 * logits[:, 0] + 1, **SMALL)
    assert run["faithfulness"]["faithfulness"].isna().all() and run["faithfulness"]["kl"].notna().all()
    assert "no circuit has a faithfulness" in run.findings["edges"]


def test_a_search_resumes_from_its_shards(trained, monkeypatch):
    first = run_pairs(ROWS, trained, **SMALL)
    expected = first["edges"]
    Store().delete(folder_of(first).name)
    monkeypatch.delattr("lesion.core.runs.runner.compute")
    assert run_pairs(ROWS, trained, **SMALL)["edges"].equals(expected)


def test_a_family_without_edges_is_refused_before_any_work(folder_of, store):
    with pytest.raises(LesionError, match="across all"):
        run_pairs(ROWS, folder_of("olmo2"), **SMALL)
    assert not list(store.rglob("*.parquet"))


@pytest.mark.parametrize("unscored", [0, 60])
def test_signed_scores_give_cpr_by_their_order_and_cmd_by_their_magnitudes(
    run, graph, trained, tmp_path, unscored
):
    """MIB gives an edge that the file leaves out a score of 0, which ranks above every negative one."""
    listed = list(graph["edges"].items())[: len(graph["edges"]) - unscored]
    graph["edges"] = {
        name: {"score": entry["score"] * (-1 if rank % 3 == 0 else 1)}
        for rank, (name, entry) in enumerate(listed)
    }
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    again = run_arithmetic(trained, samples=24, edge_samples=12, graph=tmp_path / "graph.json")

    circuit, model = stored_in(run), load_model(trained)
    scores = np.zeros(len(circuit.graph))
    scores[circuit.graph.numbers(edges_of(circuit.edges))[: len(listed)]] = [
        entry["score"] for entry in graph["edges"].values()
    ]
    shares = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])

    def curve(scores):
        kept = [np.argsort(-scores, kind="stable")[: int(share * len(scores))] for share in shares]
        pairs, metric = stored_in(again).tested()[1], again.record["settings"]["metric"]
        whole, empty, *means = measure_circuits(model, pairs, metric, kept, [])["metric"].mean(axis=0)
        return (np.array(means) - empty) / (whole - empty)

    signed, by_magnitude, summary = curve(scores), curve(abs(scores)), again["graph_summary"].iloc[0]
    assert abs(np.trapezoid(signed - by_magnitude, shares)) > 0.1
    assert [summary["cpr"], summary["cmd"]] == pytest.approx(
        [np.trapezoid(signed, shares), np.trapezoid(abs(1 - by_magnitude), shares)], abs=1e-4
    )
    assert summary["cpr_low"] <= summary["cpr"] <= summary["cpr_high"]
    assert "signed scores" in again.findings["graph"] and not outdated(again)
    saved = stored_in(again).file()
    assert graphs.parse(saved).signed_order.tolist() == np.argsort(-scores, kind="stable").tolist()


def test_a_stored_graph_that_lost_its_signs_says_so(fixtures):
    run = Run(fixtures / "store-a212b1c/runs/arithmetic-5dad599a6f65")
    assert any("negative scores" in sentence for sentence in outdated(run))


def plan(steps):
    trial = SimpleNamespace(graph=Graph(12, 12, False), pairs=list(range(50)))
    return list(orders._plan(trial, 0, steps))


@pytest.mark.parametrize("steps", [2, 4, 20, 41, 60, 100, 400])
def test_the_second_half_of_a_search_has_hard_masks(steps):
    hard = [step[-1] for shard in plan(steps) for step in shard["steps"]]
    assert hard == [False] * (steps - steps // 2) + [True] * (steps // 2)


@pytest.mark.parametrize(("steps", "released"), [(200, "52c80f54447fe50c"), (400, "d7c395c2a90b90a0")])
def test_the_released_plans_of_the_examples_are_unchanged(steps, released):
    assert digest(plan(steps)).startswith(released)


def test_the_methods_say_how_many_steps_had_a_hard_mask(run, fixtures):
    stored = Run(fixtures / "store-a212b1c/runs/arithmetic-5dad599a6f65")
    assert "hard in the last 10 steps" in edges.methods(run, from_record(run.record))
    assert "soft in every step" in edges.methods(stored, from_record(stored.record))
    assert "0 of its 20 steps" in edges.finding(stored, from_record(stored.record))
    assert "earlier Lesion" not in run.findings["edges"]
