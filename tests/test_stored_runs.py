"""Every run that release a212b1c stored opens whole."""

import json
import shutil
from html import escape

import pandas as pd
import pytest

from lesion.core import figures, open_run
from lesion.core.export import archive
from lesion.core.export.report import report
from lesion.core.model.units import parse_units
from lesion.core.runs import sets
from lesion.core.runs.store import Store, is_example
from lesion.core.tasks.registry import from_record

#: Each run's stages after `samples`, and how many tables and figures that release had for it.
RUNS = {
    "arithmetic-5dad599a6f65": (
        "patch knockout behaviour transfer receivers operations neurons circuit counterfactuals set total dose "
        "edges graph",
        77,
        39,
    ),
    "typos-ceab8dd4d533": ("deltas ablation curve many kinds damage roles set dose", 47, 24),
    "pairs-a8228c3811e5": (
        "patch knockout receivers neurons circuit positions set total dose edges graph",
        57,
        26,
    ),
    "pairs-9ef1763d0a06": ("patch set", 13, 4),
}
each_run = pytest.mark.parametrize("run_id", RUNS)


@pytest.fixture(autouse=True)
def released(fixtures, store):
    shutil.copytree(fixtures / "store-a212b1c", store)


def test_the_store_lists_its_runs_and_its_set_and_finds_no_damage():
    assert {run.id for run in Store().runs() if not is_example(run)} == set(RUNS)
    assert not Store().damaged()
    assert sets.find(Store(), "Key heads", "tiny-llama").change.units == parse_units("1.2,n2.5")


@each_run
def test_a_run_has_its_stages_and_every_column_that_was_stored(store, run_id):
    run, (stages, tables, _) = open_run(run_id), RUNS[run_id]
    assert (run.id, run.record["stages"], len(run)) == (run_id, ["samples", *stages.split()], tables)
    for path in (store / "runs" / run_id).glob("*/*.parquet"):
        stored = pd.read_parquet(path)
        pd.testing.assert_frame_equal(run[path.stem][stored.columns], stored)


@each_run
def test_a_run_keeps_its_settings_whatever_the_defaults_are_now(run_id):
    """`lesion rerun` goes on with these settings."""
    record = open_run(run_id).record
    stored, now = dict(record["settings"]), json.loads(json.dumps(from_record(record).as_json()))
    assert (stored.pop("bos"), now["bos"]) == (True, None)  # both mean as the tokenizer does
    assert {name: now[name] for name in stored} == stored
    if record["study"] == "pairs":
        assert now["mean_over"] == "counterfactuals"
    if stored.get("metric") == "logit-diff":
        assert now["effect_scale"] == "mean"


@each_run
def test_a_run_has_its_findings_its_figures_and_its_report(run_id):
    run, (stages, _, count) = open_run(run_id), RUNS[run_id]
    findings, charts = run.findings, figures(run)
    assert set(stages.split()) <= set(findings)
    assert len(charts) >= count
    assert all(chart.to_dict(validate=False)["datasets"] for chart in charts.values())
    page = report(run, lambda name: b"")
    assert page.count("<figure>") == len(charts)
    assert all(escape(line) in page for finding in findings.values() for line in finding.splitlines())


@each_run
def test_a_run_is_exported_and_imported_under_its_id(tmp_path, run_id):
    run = open_run(run_id)
    (tmp_path / "run.zip").write_bytes(archive.pack(run))
    copy = archive.unpack(tmp_path / "run.zip", Store(tmp_path / "other"))
    assert (copy.id, list(copy)) == (run_id, list(run))
