"""Every stage of every study, in each lower precision."""

import numpy as np
import pytest

from lesion.core import load_model, run_arithmetic, run_pairs, run_typos
from lesion.core.runs.run import stage_tables
from lesion.core.tasks.registry import default_stages, from_record

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "precision",
    ["bfloat16", "8bit", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("float16", "4bit"))],
)
def test_whole_studies_run_and_follow_float32(finished, trained, words_file, precision):
    model = load_model(trained, precision=precision)
    small = {"draws": 1, "top": 5, "receiver_samples": 1, "receiver_exact": 2, "related": "1 plus 1 is => 2"}
    typos = run_typos(model, words=words_file, samples=24, typos=3, draws=1, curve=[1], role_units=1)
    sums = run_arithmetic(model, samples=8, side_samples=6, **small)
    pairs = run_pairs(
        finished["pairs"]["samples"][["prompt", "counterfactual", "answer"]], model, hold_out=True, **small
    )
    for run in (typos, sums, pairs):
        assert run.record["model"]["precision"] == precision
        whole = stage_tables(finished[run.study])
        # A stage with nothing to work on is listed too, so each must have made its tables.
        assert stage_tables(run) == {
            stage: whole[stage] for stage in ["samples", *default_stages(from_record(run.record))]
        }
    for run, table, column in (
        (typos, "neurons", "clean"),
        (typos, "heads", "clean"),
        (pairs, "heads", "raw"),
    ):
        assert np.corrcoef(run[table][column], finished[run.study][table][column])[0, 1] > 0.95
    assert typos["ablation"]["accuracy"][0] == sums["knockout"]["accuracy"][0] == 1
