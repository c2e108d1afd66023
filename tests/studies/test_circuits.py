"""The `edges` and `graph` stages, their files, and the live panel's cuts."""

import json

import numpy as np
import pytest

from lesion.core import LesionError, load_model, run_arithmetic, run_pairs
from lesion.core.export.formats import tables_of
from lesion.core.live.circuit import CircuitBench
from lesion.core.runs.run import folder_of
from lesion.core.runs.store import Store
from lesion.core.studies.circuits.stored import stored_in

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
    bench, size = CircuitBench(load_model(trained), run, circuit), 16
    everything = {f"{row.sender}->{row.receiver}" for row in circuit.at(size).itertuples()}
    *_, table = bench.measured(size, everything)
    found = table.set_index("condition")["faithfulness"]
    stored_cut = run["edge_cuts"].query("order == 'learned' and edges == @size")["faithfulness"].item()
    expected = [1, circuit.measured(size)["faithfulness"], 0, stored_cut]
    assert list(found[["whole model", "circuit", "circuit, cut", "whole model, cut"]]) == pytest.approx(
        expected, abs=1e-4
    )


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


def test_a_graph_for_another_shape_is_refused_with_both(graph, trained, tmp_path):
    graph["cfg"]["n_layers"] = 12
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    with pytest.raises(LesionError, match=r"12 layers.*3 layers"):
        run_pairs(ROWS, trained, graph=tmp_path / "graph.json")


def test_unequal_pairs_are_named_and_can_be_left_out(trained):
    rows = [*ROWS, ROWS[0] | {"counterfactual": "The axolotl and 1 plus 2 is"}]
    with pytest.raises(LesionError, match=r"(?s)--drop-unequal.*row 10: the prompt has"):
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
