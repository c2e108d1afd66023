"""What Lesion 0.1 offered and stored means the same today."""

import argparse
import inspect
import json
import shutil
import subprocess
import sys

import pytest

import lesion.core
from lesion.core import diff_runs, open_run, run_pairs
from lesion.core.cli import parser as grammar
from lesion.core.export import archive
from lesion.core.methods.ablation import ablate
from lesion.core.model.spec import Identity
from lesion.core.requests.matching import outdated
from lesion.core.runs.run import folder_of, stage_versions
from lesion.core.runs.runner import shard_key
from lesion.core.runs.store import PACKAGE, Store
from lesion.core.tasks.registry import from_record

RUNS = ("arithmetic-19943784ce88", "pairs-11f578cae1fb", "typos-6b047550f5d6")


@pytest.fixture
def surface(fixtures):
    return json.loads((fixtures / "surface-0.1.json").read_text())


@pytest.fixture
def released(fixtures, store):
    shutil.copytree(fixtures / "store-format-1", store)


def test_every_released_flag_is_still_there(surface):
    for command, flags in surface["flags"].items():
        parser = grammar.parser()
        for word in command.split():
            parser = next(a for a in parser._actions if isinstance(a, argparse._SubParsersAction)).choices[
                word
            ]
        assert set(flags.split()) <= {flag for action in parser._actions for flag in action.option_strings}


def test_every_released_call_binds_as_it_did(surface):
    for name, released in surface["signatures"].items():
        now = list(inspect.signature(getattr(lesion.core, name)).parameters.values())
        written = [
            f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}") for p in now
        ]
        for place, old in enumerate(released):
            among = [written[place]] if old.startswith("POSITIONAL") else written
            assert any(new == old or ("=" not in old and new.startswith(f"{old}=")) for new in among), (
                name,
                old,
            )
        assert all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in now[len(released) :])


@pytest.mark.parametrize("run_id", RUNS)
def test_a_released_run_keeps_its_id_and_the_settings_that_it_had(released, run_id):
    record = open_run(run_id).record
    settings = json.loads(json.dumps(from_record(record).as_json()))
    assert record["id"] == run_id and record["settings"].items() <= settings.items()
    assert settings.get("mean_over", "counterfactuals") == "counterfactuals" and settings["bos"] is None


def test_a_shard_of_a_low_precision_made_the_old_way_is_not_reused():
    from lesion.core.seeds import digest

    for precision in ("bfloat16", "float16", "8bit"):
        identity = Identity("lab/model", "a" * 40, precision, 1000)
        assert shard_key(identity, ablate, {}) != digest(1, identity, "ablate", {})


@pytest.mark.parametrize("run_id", RUNS)
def test_a_released_run_has_its_sentences_and_says_what_it_lacks(released, run_id):
    run = open_run(run_id)
    assert set(run.record["stages"][1:]) <= set(run.findings)
    assert "no test of its chosen sets" in " ".join(outdated(run))
    assert "no test of its chosen sets" in run._repr_html_()
    assert not diff_runs(run, run)["difference"].any()


def test_a_run_of_an_older_version_is_kept_beside_the_new_one(trained, tmp_path):
    def run():
        return run_pairs(PACKAGE / "core/data/examples/pairs.csv", trained)

    old = run()
    (tmp_path / "new.zip").write_bytes(archive.pack(old))
    path = folder_of(old) / "patch" / "stage.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "version"}))
    new = run()
    assert new.id == run().id == open_run(tmp_path / "new.zip").id != old.id
    assert (stage_versions(old)["patch"], bool(outdated(old)), outdated(new)) == (1, True, [])

    (tmp_path / "old.zip").write_bytes(archive.pack(old))
    other = Store(tmp_path / "other")
    both = [archive.unpack(tmp_path / name, other) for name in ("new.zip", "old.zip")]
    assert [stage_versions(run)["patch"] for run in both] == [2, 1]


def test_opening_and_reading_a_run_imports_no_torch(released):
    script = f"""
import sys
from lesion.core import open_run
from lesion.core import figures
run = open_run({RUNS[0]!r})
assert len(run["heads"]) and run.findings and figures(run)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
