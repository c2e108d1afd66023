"""The benchmark's entries agree with Lesion, and it refuses to compare ones that do not.

The entries run through plain transformers here. The peers themselves are checked whenever the benchmark runs.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from lesion.benchmarks import clock, compare, engine, limit, worker, workloads
from lesion.core import load_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks read memory from /proc."),
]


@pytest.mark.thorough
def test_every_entry_gives_lesions_result(trained):
    jobs = workloads.jobs(load_model(trained), dict.fromkeys(workloads.SIZES, 8))
    with (
        worker.started(sys.executable, "Lesion", trained) as ours,
        worker.started(sys.executable, "Lesion, 8bit", trained) as narrow,
        worker.started(sys.executable, "transformers", trained) as plain,
    ):
        rows = compare.one_round(
            {"Lesion": ours, "Lesion, 8bit": narrow, "transformers": plain},
            jobs,
            ["transformers"],
            1,
            whole=True,
        )
    times, ratios = compare.summary(rows)
    assert len(times) == 19
    assert times["ranks"].min() > 0.9
    assert times["difference"].max() < 1e-4
    assert list(ratios.index) == list(workloads.SIZES)


@pytest.mark.parametrize("values", [[1.0, 2.01], [np.nan, np.nan], [1.0, np.inf]])
def test_a_different_or_empty_result_stops_the_benchmark(values):
    assert compare.difference("sweep", "A peer", [np.nan, 2.0], [1.0, 2.0]) == 0
    with pytest.raises(SystemExit, match="A peer differs"):
        compare.difference("sweep", "A peer", values, [1.0, 2.0])


@pytest.mark.parametrize(("whole", "turns"), [(False, [0, 4, 8]), (True, list(range(10)))])
def test_skipped_turns_are_charged_at_the_mean_of_those_that_ran(whole, turns, monkeypatch):
    ran = []
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: 3.0 * len(ran)))
    timer = clock.Clock(whole)
    for number, _ in timer.sampled("abcdefghij", 4):
        ran.append(number)
    assert ran == turns
    assert timer.read()["seconds"] == pytest.approx(30)


def test_the_sweeps_operations_count_a_shared_prefix_once(llama):
    def operations(counterfactual):
        return limit.sweep_operations(llama, {"prompts": [[1, 2, 3]], "counterfactuals": [counterfactual]})

    a_token = 2 * sum(parameter.numel() for parameter in llama.layers.parameters())
    assert operations([1, 9, 3]) - operations([1, 2, 3]) == 2 * a_token


@pytest.mark.thorough
def test_batched_replies_equal_those_of_transformers_generate(tmp_path, capsys):
    folder = tiny.save(tiny.random_net("llama", intermediate_size=128), tmp_path, chat=True)
    engine.replies(str(folder), 1)
    assert "with Lesion's matmul" in capsys.readouterr().out
