"""Every write of a run, an export, an import and a deletion fails in turn, and nothing is lost."""

import io
import json
import shutil
from itertools import count

import pandas as pd
import pytest
from faults import contents, failing, hidden, killed_states

from lesion.core import LesionError
from lesion.core.export import archive, folder, formats
from lesion.core.requests.execute import run_study
from lesion.core.runs import space
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.runs.writer import RunWriter
from lesion.core.tasks.pairs.settings import PairSettings

pytestmark = pytest.mark.slow

ID = "pairs-11f578cae1fb"
MINE = {"notes.txt": b"mine", "figures/mine.png": b"mine too"}


def with_mine(place):
    for name, data in MINE.items():
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (place / name).write_bytes(data)
    return place


def each_fault(operation, start, scratch):
    """Copies of `start` after each possible error of the operation, and then after each possible kill."""
    for number in count():
        place = shutil.copytree(start, scratch / f"failed-{number}")
        with failing(number) as failed:
            try:
                operation(place)
            except LesionError as error:
                assert "the disk is full" in str(error)
        if not failed:
            break
        yield "error", place
    assert number > 3
    for place in killed_states(operation, shutil.copytree(start, scratch / "running"), scratch):
        yield "kill", place


@pytest.fixture
def small(fixtures, tmp_path, monkeypatch):
    """Makes a run of two small stages. What is drawn and said of it is stubbed, since only the writes matter."""
    record = json.loads((fixtures / "store-format-1/runs" / ID / "run.json").read_text())
    monkeypatch.setattr(archive, "figures", lambda run: {})
    monkeypatch.setattr(archive, "findings", lambda run: {})
    monkeypatch.setattr(
        folder, "_pictures", lambda run, _: [("figures/a.svg", formats.as_csv(run["samples"]))]
    )

    def make(name):
        recording = RunWriter(Store(tmp_path / f"store-{name}"), record)
        for order, table in enumerate(["samples", name]):
            tables = {table: pd.DataFrame({name: [1]})}
            recording.add(table, tables, order=order, seconds=0, workers=[], notes=[])
        return Run(recording.folder)

    return make


def test_a_run_keeps_whole_stages_and_goes_on_to_the_same_tables(llama, tmp_path):
    def run(place):
        settings = PairSettings(rows=(("a b", "a c", "d", ""),))
        return run_study(settings, llama, ["patch"], store=Store(place))

    expected = dict(run(tmp_path / "clean"))
    for _, place in each_fault(run, with_mine(tmp_path / "start"), tmp_path):
        assert not Store(place).damaged()
        for stored in map(Run, place.glob("runs/[!.]*")):
            assert all(table.equals(expected[name]) for name, table in stored.items())
        resumed = run(place)
        assert all(resumed[name].equals(table) for name, table in expected.items())
        assert all(path.suffix == ".lock" and not path.stat().st_size for path in hidden(place))
        space.free(Store(place))
        assert not hidden(place)
        assert MINE.items() <= contents(place).items()


def test_an_export_leaves_the_old_one_or_the_new_one(small, tmp_path):
    start, second = with_mine(tmp_path / "start"), small("second")
    folder.export_run(small("first"), start)
    folder.export_run(second, with_mine(tmp_path / "new"))
    old, new, inside_the_swap = contents(start), contents(tmp_path / "new"), 0
    assert "first.csv" in old.keys() - new.keys()
    for fault, place in each_fault(lambda place: folder.export_run(second, place), start, tmp_path):
        found = contents(place)
        assert MINE.items() <= found.items()
        if fault == "kill" and found not in (
            old,
            new,
        ):  # between two renames: never a mixture, and no run.json
            inside_the_swap += 1
            assert "run.json" not in found
            assert found.items() <= old.items() or found.items() <= new.items()
            folder.prepare(place)
            found = contents(place)
        assert found in (old, new)
        folder.export_run(second, place)
        assert contents(place) == new
        assert not hidden(place)
    assert inside_the_swap


@pytest.mark.parametrize("stored", ["nothing", "a damaged copy"])
def test_an_import_adds_a_whole_run_or_mends_one_stage_by_stage(small, tmp_path, stored):
    packed, start = archive.pack(small("extra")), with_mine(tmp_path / "start")
    Store(start).mark()

    def load(place):
        archive.unpack(io.BytesIO(packed), Store(place))

    load(with_mine(tmp_path / "new"))
    if stored == "a damaged copy":
        load(start)
        (start / "runs" / ID / "extra/extra.parquet").write_bytes(b"cut")
    old, new = contents(start), contents(tmp_path / "new")
    without_the_damage = {name: data for name, data in old.items() if "/extra/" not in name}
    for _, place in each_fault(load, start, tmp_path):
        assert contents(place) in (old, without_the_damage, new)
        load(place)
        assert contents(place) == new
        assert not hidden(place) or space.usage(Store(place)).leftovers == 0


def test_a_deletion_takes_all_of_a_run_or_none(small, tmp_path):
    small("extra")
    start = with_mine(tmp_path / "store-extra")
    old = contents(start)
    new = {name: data for name, data in old.items() if not name.startswith("runs/")}
    for fault, place in each_fault(lambda place: Store(place).delete(ID), start, tmp_path):
        assert contents(place) in (old, new)
        space.free(Store(place))
        assert fault == "error" or not hidden(place)
