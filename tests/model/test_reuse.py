"""What is computed once and used again: a long shared prefix, a self-check, and a batch for several shards."""

import numpy as np
import pandas as pd
import pytest

from lesion.core import load_model, run_arithmetic, run_pairs
from lesion.core.engine import attention, batches
from lesion.core.engine.batches import by_first_layer
from lesion.core.engine.scoring import Baseline, score
from lesion.core.loading import loading
from lesion.core.methods.attribution import importance
from lesion.core.methods.behaviour import last_rows
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import Unit
from lesion.core.requests import execute
from lesion.core.runs import runner
from lesion.core.runs.checks import load_checked
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import TASKS

pytestmark = pytest.mark.slow

SHOTS = "".join(f"{a} plus {b} is {a + b}. " for a in range(1, 5) for b in range(1, 5))
ROWS = [
    {
        "prompt": f"{SHOTS}{a} plus {b} is",
        "counterfactual": f"{SHOTS}{a} plus {b + 3} is",
        "answer": str(a + b),
    }
    for a in range(1, 4)
    for b in range(1, 4)
]
STAGES = [name for name in TASKS["pairs"].stages if name not in ("samples", "graph")]
SMALL = {"units": "1.2", "top": 6, "receiver_samples": 2, "edge_steps": 2, "edge_seeds": 1, "stages": STAGES}


def test_a_long_prefix_gives_what_plain_passes_give(both, monkeypatch):
    model, reference = both
    monkeypatch.setattr(batches, "_LONG", 3)
    monkeypatch.setattr(model, "budget", 4)
    monkeypatch.setattr(model, "prefix", ((), {}))
    for shared in (tuple(range(5, 14)), tuple(range(5, 19)), (5, 6, 7, 8, 2), (9, 8, 7, 6)):
        queries = [Query((*shared, n, 3), (4, 2)) for n in (1, 2)]
        expected = [reference.logprob(query.prompt, query.answer) for query in queries]
        np.testing.assert_allclose(score(model, queries).logprob, expected, atol=1e-4)


@pytest.mark.parametrize("room", [1, 2**22])
def test_rows_that_read_one_copy_of_their_common_keys_get_what_plain_passes_give(both, monkeypatch, room):
    model, reference = both
    monkeypatch.setattr(attention, "_COMMON", 2)
    monkeypatch.setattr(model, "attention_values", room)
    shared, products = tuple(range(5, 14)), []
    common_product = attention._common_product
    monkeypatch.setattr(
        attention, "_common_product", lambda *both: products.append(1) or common_product(*both)
    )
    queries = [Query((*shared, *own), (4, 2)) for own in ((1, 3), (2,), (2, 30, 31, 32))]
    expected = [reference.logprob(query.prompt, query.answer) for query in queries]
    np.testing.assert_allclose(score(model, queries).logprob, expected, atol=1e-4)
    assert products

    found = (
        importance(model, queries)["importance"],
        last_rows(model, [q.ids for q in queries], [Unit("head", 1)]),
    )
    monkeypatch.setattr(attention, "_COMMON", 10**6)
    np.testing.assert_allclose(found[0], importance(model, queries)["importance"], rtol=1e-3, atol=1e-5)
    apart = last_rows(model, [query.ids for query in queries], [Unit("head", 1)])
    np.testing.assert_allclose(found[1]["attention"], apart["attention"], atol=1e-5)


@pytest.mark.parametrize(
    ("kept", "wanted", "shared"),
    [("last", "last", True), ("named", "last", True), ("last", "named", False), ("all", "last", False)],
)
def test_a_baseline_takes_anothers_plain_pass_only_if_that_has_all_it_needs(llama, kept, wanted, shared):
    def asked(where, order=(1, 2)):
        queries = [Query((5, 6, n, 8, 9), (4, 2), named=(("named", (2,)),)) for n in order]
        return queries, [Change(frozenset([Unit("head", 1, 2)]), "zero", where)]

    queries, changes = asked(wanted)
    others = [Baseline(llama, *asked(wanted, (2, 1))), Baseline(llama, *asked(kept))]
    baseline = Baseline(llama, queries, changes, others=others)
    assert [baseline._trace is other._trace for other in others] == [False, shared]
    expected = Baseline(llama, queries, changes).under(changes)
    np.testing.assert_allclose(baseline.under(changes).logprob, expected.logprob, atol=1e-5)


def test_in_every_stage_a_shared_prefix_runs_once(trained, tmp_path, monkeypatch):
    model, firsts = load_model(trained), []
    opening = model.tokens.encode(SHOTS)[:40]
    run = model.run

    def counted(pack, *args, **options):
        firsts.append(int(((pack.positions == 39) & (pack.tokens == opening[39])).sum()))
        return run(pack, *args, **options)

    monkeypatch.setattr(model, "run", counted)
    quick = run_pairs(ROWS, model, **SMALL)
    assert set(STAGES) <= set(quick.findings)
    assert sum(firsts) == 1

    monkeypatch.setattr(batches, "_LONG", 10**6)
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "slow"))
    slow = run_pairs(ROWS, model, **SMALL)
    assert sum(firsts) > 10
    for table, column in (
        ("heads", "effect"),
        ("knockout", "logprob"),
        ("position_spans", "effect"),
        ("dose", "logprob"),
    ):
        np.testing.assert_allclose(quick[table][column], slow[table][column], atol=1e-3)


def test_a_passed_self_check_is_remembered_for_that_model_and_precision_alone(folder_of, monkeypatch):
    checked = []
    monkeypatch.setattr(loading, "require_sound", checked.append)
    for family, precision in [("llama", "float32"), ("llama", "bfloat16"), ("gpt2", "float32")] * 2:
        load_checked(loading.describe(ModelSpec(folder_of(family), precision)), Store())
    assert len(checked) == 3


def test_shards_that_share_a_batch_keep_their_keys_and_their_rows(trained, store, tmp_path, monkeypatch):
    def made(root):
        calls.clear()
        monkeypatch.setenv("LESION_CACHE", str(root))
        run = run_arithmetic(trained, samples=80, stages=["patch", "knockout"])
        return run, len(calls), {path.name for path in root.glob("shards/*/*")}

    calls, compute = [], runner.compute
    monkeypatch.setattr(runner, "compute", lambda *args: calls.append(1) or compute(*args))
    apart, many, keys = made(store)
    monkeypatch.setattr(execute, "LocalPool", lambda load, together: runner.LocalPool(load, 3))
    joined, fewer, same_keys = made(tmp_path / "joined")
    assert fewer < many and keys <= same_keys
    for table in ("heads", "knockout_samples"):
        pd.testing.assert_frame_equal(joined[table], apart[table], atol=1e-4, rtol=1e-3)
    assert joined["heads"]["effect"].abs().max() != pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("tokens", "bands"), [(1, [[0, 0, 1, 2]]), (50, [[0, 0, 1], [2]]), (200, [[0, 0], [1], [2]])]
)
def test_changes_that_start_at_a_later_layer_get_a_pass_of_their_own_if_it_pays(llama, tokens, bands):
    layers = [0, 0, 1, 2]
    assert list(by_first_layer(llama, layers, [tokens] * 4, layers, list)) == bands
    assert not list(by_first_layer(llama, [], [], [], list))
