"""A real Ray with two workers, on this machine."""

import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from lesion.core import LesionError, run_typos
from lesion.core.model.spec import ModelSpec
from lesion.core.requests.execute import run_study
from lesion.core.runs import cluster
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.core.tasks.registry import from_record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def ray():
    with cluster.connected(None) as ray:
        yield ray


def started_here():
    return psutil.Process().children(recursive=True)


def assert_equals_local(run, trained, tmp_path):
    local = run_study(
        from_record(run.record), ModelSpec(trained), run.record["stages"], store=Store(tmp_path / "local")
    )
    assert (local.id, list(local), local.record["workers"]) == (run.id, list(run), [os.getpid()])
    for name in local:
        pd.testing.assert_frame_equal(run[name], local[name], atol=1e-4)


def test_two_workers_give_a_local_runs_tables(trained, words_file, tmp_path):
    run = run_typos(trained, words=words_file, workers=2, stages=["deltas", "ablation", "roles"])
    assert len(set(run.record["workers"]) - {os.getpid()}) == 2
    assert_equals_local(run, trained, tmp_path)


@pytest.mark.thorough
def test_a_worker_killed_part_way_changes_nothing(trained, tmp_path, store):
    killed = []

    class Killer(Progress):
        def advance(self, label, done, total):
            if label == "Patching heads" and done and not killed:
                shard = next(store.glob("shards/*/*.parquet")).stem
                killed.append(Store().read_shard(shard)[1])
                assert killed[0] in {child.pid for child in started_here()}
                os.kill(killed[0], signal.SIGKILL)

    run = run_study(
        ArithmeticSettings(samples=96),
        ModelSpec(trained),
        ["patch", "knockout"],
        workers=2,
        progress=Killer(),
        store=Store(),
    )
    assert killed[0] in run.record["workers"]
    assert_equals_local(run, trained, tmp_path)


def test_a_workers_refusal_reaches_the_user_as_its_sentence(trained, tmp_path, words_file):
    folder = shutil.copytree(trained, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(LesionError, match=r"^\S+ could not be loaded.*files are whole"):
        run_typos(folder, words=words_file, workers=1)


def test_a_local_cluster_listens_on_loopback_only():
    listening = []
    for child in started_here():
        with suppress(psutil.NoSuchProcess):  # Ray's idle workers come and go
            listening += [c.laddr.ip for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening


@pytest.mark.thorough
def test_joining_a_cluster_by_its_address(ray, trained, tmp_path):
    command = [
        sys.executable,
        "-m",
        "lesion.core.cli",
        "arithmetic",
        "--model",
        trained,
        "--samples=8",
        "--stages=patch",
    ]
    subprocess.run([*command, "--ray", ray.get_runtime_context().gcs_address], check=True)
    run = Store().runs()[0]
    assert len(run.record["workers"]) == 1
    assert_equals_local(run, trained, tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(LesionError, match="Nothing answers"):
            cluster._require_listening(f"127.0.0.1:{closed.getsockname()[1]}")


def test_more_workers_than_memory_are_refused(trained, words_file):
    with pytest.raises(LesionError, match="Use fewer workers"):
        run_typos(trained, words=words_file, workers=100_000)
