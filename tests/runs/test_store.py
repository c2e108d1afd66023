"""Nothing is lost: resuming, damage, a full disk, two processes, and other formats."""

import errno
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from lesion.core import LesionError, figures, open_run, run_arithmetic, run_typos
from lesion.core.errors import Cancelled
from lesion.core.export.report import report
from lesion.core.model.spec import ModelSpec
from lesion.core.model.units import parse_units
from lesion.core.requests.execute import run_study
from lesion.core.requests.matching import matches
from lesion.core.runs import runner, sets
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.core.tasks.registry import from_record

pytestmark = pytest.mark.slow

STAGES = ["patch", "knockout"]


def study(model, **options):
    return run_arithmetic(model, samples=40, stages=STAGES, **options)


def assert_same(run, expected):
    assert list(run) == list(expected)
    for name in expected:
        pd.testing.assert_frame_equal(run[name], expected[name], atol=1e-4)


@pytest.fixture(scope="module")
def expected(trained, tmp_path_factory):
    return run_study(
        ArithmeticSettings(samples=40),
        ModelSpec(trained),
        STAGES,
        store=Store(tmp_path_factory.mktemp("clean")),
    )


@pytest.fixture
def computed(monkeypatch):
    """The tasks that really ran."""
    names, compute = [], runner.compute
    monkeypatch.setattr(
        runner,
        "compute",
        lambda model, task, arguments: names.append(task.__name__) or compute(model, task, arguments),
    )
    return names


def command(trained):
    return [
        sys.executable,
        "-m",
        "lesion.core.cli",
        "arithmetic",
        "--model",
        trained,
        "--samples",
        "40",
        "--stages",
        ",".join(STAGES),
    ]


def test_arrays_come_back_as_they_went():
    arrays = {
        "a": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "b": np.array(True),
        "c": np.zeros((0, 4), int),
    }
    Store().write_shard("abc", arrays, 7)
    read, worker = Store().read_shard("abc")
    assert worker == 7
    for name, array in arrays.items():
        np.testing.assert_array_equal(read[name], array, strict=True)


def test_a_cancelled_run_shows_partial_tables_and_resumes(trained, expected, computed):
    class Stop(Progress):
        def partial(self, tables):
            if tables()["heads"]["n"][0] == 16:
                raise Cancelled

    with pytest.raises(Cancelled):
        run_study(ArithmeticSettings(samples=40), ModelSpec(trained), STAGES, progress=Stop(), store=Store())
    computed.clear()
    assert_same(study(trained), expected)
    assert (computed.count("screen"), computed.count("patch_to_logits")) == (0, 1)


@pytest.mark.parametrize(
    ("name", "extra"), [("arithmetic", ["patch_to_logits"]), ("typos", 4 * ["delta_sums"])]
)
def test_a_first_look_comes_before_screening_ends_and_repeats_and_changes_nothing(
    finished, trained, computed, tmp_path, name, extra
):
    settings, seen = from_record(finished[name].record), []

    class Looking(Progress):
        def partial(self, tables):
            seen.append((tables()["heads"], len(computed)))

    plain = run_study(settings, ModelSpec(trained), [], store=Store(tmp_path / "plain"))
    needed = list(computed)
    computed.clear()
    assert_same(run_study(settings, ModelSpec(trained), [], progress=Looking(), store=Store()), plain)
    ((heads, before),) = seen
    assert list(heads["n"]) == [4] * 12
    assert before < len(computed) and sorted(computed) == sorted(needed + extra)


def test_a_killed_process_resumes_to_the_same_tables(trained, expected, store):
    with subprocess.Popen(command(trained), stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and len(list(store.glob("shards/*/*.parquet"))) < 4:
            time.sleep(0.005)
        child.kill()
    assert not list(store.glob("runs/*/knockout"))
    assert_same(study(trained), expected)


def test_two_processes_share_a_store(trained, expected, computed):
    children = [
        subprocess.Popen(command(trained), stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        for _ in range(2)
    ]
    assert [child.wait() for child in children] == [0, 0]
    assert_same(study(trained), expected)
    assert computed == []


def test_a_stage_is_keyed_only_by_what_it_uses(trained, words_file, computed):
    first = run_typos(trained, words=words_file, stages=["ablation"])
    computed.clear()
    assert run_typos(trained, words=words_file, stages=["ablation"], neuron_share=0.1).id != first.id
    assert set(computed) == {"ablate"}


def test_precision_and_a_folders_files_are_in_the_key(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    first = run_arithmetic(folder, stages=[])
    assert matches(first, ArithmeticSettings(), ModelSpec(str(folder)), Store())
    assert not matches(first, ArithmeticSettings(), ModelSpec(str(folder), "bfloat16"), Store())
    assert run_arithmetic(folder, stages=[], precision="bfloat16").id != first.id
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-4}))
    assert not matches(first, ArithmeticSettings(), ModelSpec(str(folder)), Store())
    assert run_arithmetic(folder, stages=[]).id != first.id


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:70] + bytes([data[70] ^ 1]) + data[71:],
    ],
)
def test_damaged_files_are_made_again(trained, expected, store, damage):
    run = study(trained)
    for path in [*store.glob("shards/*/*.parquet"), *store.glob("runs/*/*/*.parquet")]:
        path.write_bytes(damage(path.read_bytes()))
    (store / "runs" / run.id / "run.json").write_text("{")
    assert_same(study(trained), expected)


def test_a_full_disk_gets_a_sentence_and_loses_nothing(trained, expected, store, monkeypatch):
    write = pq.write_table

    def write_until_full(table, path, **options):
        if len(list(store.glob("shards/*/*.parquet"))) >= 3:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(table, path, **options)

    with (
        monkeypatch.context() as patch,
        pytest.raises(LesionError, match=r"No space left.*finished work is kept"),
    ):
        patch.setattr(pq, "write_table", write_until_full)
        study(trained)
    assert len([path for path in store.rglob("*") if path.is_file() and path.stat().st_size]) == 3
    assert_same(study(trained), expected)


def test_a_newer_format_is_refused_and_left_alone(trained, store):
    run = study(trained)
    for path in (
        store / "runs" / run.id / "patch" / "stage.json",
        store / "runs" / run.id / "run.json",
        store / "store.json",
    ):
        path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 2}))
        with pytest.raises(LesionError, match=r"format 2.*Upgrade"):
            study(trained)
        assert path.read_text() == newer


def test_a_store_of_format_1_opens_whole(fixtures, store):
    shutil.copytree(fixtures / "store-format-1", store)
    for folder in (store / "runs").iterdir():
        run = open_run(folder.name)
        assert set(run) == {path.stem for path in folder.glob("*/*.parquet")}
        assert all(len(table.columns) for table in run.values())
        assert from_record(run.record).seed == 0
        assert report(run, lambda name: b"").count("<figure>") == len(figures(run)) > 5
    assert {run.study for run in Store().runs() if run.title == "Format 1"} == {
        "arithmetic",
        "typos",
        "pairs",
    }
    assert sets.find(Store(), "Key heads").change.units == parse_units("1.2,n2.5")
