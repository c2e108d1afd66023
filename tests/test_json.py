"""Every command that prints a result takes `--json`, and then prints one JSON value and nothing else."""

import json

import pytest

from lesion.core import open_run
from lesion.core.cli import main, output

pytestmark = pytest.mark.slow


@pytest.fixture
def lesion(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_a_study_gives_its_findings_and_its_small_tables(lesion, trained, tmp_path, undrawn, monkeypatch):
    monkeypatch.setattr(output, "MOST_ROWS", 12)
    study = ("arithmetic", "--model", trained, "--samples", 8, "--stages", "patch")
    printed = lesion(*study, "--out", tmp_path / "out")
    run = open_run(printed["id"])
    assert printed["findings"] == dict(run.findings)
    assert [row["effect"] for row in printed["tables"]["heads"]] == pytest.approx(
        list(run["heads"]["effect"])
    )
    assert printed["tables_left_out"]["head_samples"] == len(run["head_samples"]) > 12
    assert {*printed["tables"], *printed["tables_left_out"]} == set(run)
    assert lesion("rerun", tmp_path / "out/run.json")["id"] == run.id
    assert lesion("runs", "import", tmp_path / "out/run.zip") == {"id": run.id}
    assert run.id in [row["id"] for row in lesion("runs", "list")]
    assert lesion("runs") == lesion("runs", "list")
    other = lesion(*study, "--estimate")["id"]
    assert len(lesion("diff", run.id, other)["units"]) == len(run["heads"])
    assert lesion("runs", "clean")["freed_bytes"] > 0


def test_the_commands_that_make_no_run(lesion, trained, tmp_path):
    saved = lesion("sets", "save", "off", "--units", "1.2", "--ablation", "zero", "--model", trained)
    assert lesion("sets") == [saved] and (saved["units"], saved["ablation"]) == ("1.2", "zero")
    assert lesion("save-model", tmp_path / "new", "--set", "off")["error"] < 1e-3
    checked = lesion("check", "--model", trained)
    assert checked["checks"] and all(check["passed"] for check in checked["checks"])
