"""A store that is damaged, full, read-only or changed by another process, and freeing its space."""

import errno
import io
import os
import shutil
import time
from contextlib import ExitStack

import numpy as np
import pytest
from faults import before_each_write, contents, hidden

from lesion.core import LesionError, export_run, open_run
from lesion.core.cli import main
from lesion.core.export import archive
from lesion.core.model.changes import Change
from lesion.core.model.units import parse_units
from lesion.core.requests.execute import run_study
from lesion.core.runs import drafts, sets, space
from lesion.core.runs.run import folder_of
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.tasks.pairs.settings import PairSettings

pytestmark = pytest.mark.slow

ID = "pairs-11f578cae1fb"
SETTINGS = PairSettings(rows=(("a b", "a c", "d", ""),))


@pytest.fixture
def good(fixtures):
    """An archive that Lesion 0.1 wrote."""
    return fixtures / "export-format-1/run.zip"


def test_an_archive_of_format_1_opens_whole(good, fixtures):
    run = open_run(good)
    assert run.record["stages"] == ["samples", "patch"]
    stored = contents(fixtures / "store-format-1/runs" / ID)
    assert len(run) == 7 and contents(folder_of(run)).items() <= stored.items()


@pytest.mark.parametrize(
    ("file", "left"),
    [
        ("patch/heads.parquet", b"PAR1"),
        ("patch/heads.parquet", None),
        ("patch/stage.json", b'{"format": 1, "tab'),
        ("patch/stage.json", b'{"format": 1, "tables": []}'),
        ("patch/stage.json", None),
        ("run.json", b"{"),
        ("run.json", b'{"format": 1}'),
        ("run.json", None),
        ("title.json", b""),
    ],
)
def test_a_damaged_run_is_named_refused_mended_and_deleted(good, tmp_path, capsys, monkeypatch, file, left):
    monkeypatch.setattr(archive, "figures", lambda run: {})
    folder = folder_of(open_run(good))
    whole = contents(folder)

    def damage():
        (folder / file).unlink() if left is None else (folder / file).write_bytes(left)

    damage()
    assert Store().damaged() == {ID: [file]}
    assert main(["runs", "list"]) == 0
    assert f"{ID} is damaged in {file}" in capsys.readouterr().err
    for target in ("out", "out.zip"):
        assert main(["runs", "export", ID, str(tmp_path / target)]) == 2
        assert file in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    open_run(good)
    assert contents(folder) == whole
    damage()
    assert main(["runs", "delete", ID]) == 0
    assert not list(folder.parent.iterdir())


def test_a_flipped_bit_stops_an_export_and_an_import_mends_it(good, tmp_path):
    run = open_run(good)
    path = folder_of(run) / "patch/heads.parquet"
    data = path.read_bytes()
    path.write_bytes(data[:50] + bytes([data[50] ^ 1]) + data[51:])
    with pytest.raises(LesionError, match=r"damaged in patch/heads\.parquet"):
        export_run(run, tmp_path / "out")
    open_run(good)
    assert path.read_bytes() == data


def test_an_import_replaces_nothing_that_a_newer_lesion_wrote(good):
    path = folder_of(open_run(good)) / "patch/stage.json"
    path.write_text('{"format": 2}')
    with pytest.raises(LesionError, match="Upgrade"):
        open_run(good)
    assert path.read_text() == '{"format": 2}'


def test_a_run_deleted_while_it_runs_gets_one_sentence_and_stays_deleted(llama, store):
    class Deleting(Progress):
        def advance(self, label, done, total):
            for folder in store.glob("runs/*"):
                Store().delete(folder.name)

    with pytest.raises(LesionError, match="was deleted while it ran"):
        run_study(SETTINGS, llama, ["patch"], progress=Deleting(), store=Store())
    assert not list(store.glob("runs/*"))


def test_a_missing_table_is_a_key_error_with_a_sentence(good):
    run = open_run(good)
    assert run.get("knockout") is None
    with pytest.raises(LesionError, match=r"^The run .* has no table 'knockout'.*heads"):
        run["knockout"]
    Store().delete(ID)
    with pytest.raises(KeyError, match="has been deleted"):
        run["heads"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (errno.ENOSPC, "is full"),
        (errno.EDQUOT, "is full"),
        (errno.EROFS, "read-only"),
        (errno.EACCES, "read-only"),
    ],
)
def test_a_store_that_cannot_be_written_says_why(good, llama, store, code, cause):
    packed = good.read_bytes()
    open_run(good)
    sets.save(Store(), "kept", "model", Change(parse_units("1.2")))
    before = contents(store)

    def refuse():
        raise OSError(code, os.strerror(code))

    for attempt in (
        lambda: run_study(SETTINGS, llama, ["patch"], store=Store()),
        lambda: archive.unpack(io.BytesIO(packed), Store()),
        lambda: Store().delete(ID),
        lambda: Store().rename(ID, "New"),
        lambda: sets.delete(Store(), "kept"),
    ):
        with pytest.raises(LesionError, match=cause), before_each_write(refuse):
            attempt()
    assert contents(store) == before


def test_a_damaged_set_is_named_and_can_be_saved_again(store):
    sets.save(Store(), "adders", "model", Change(parse_units("1.2")))
    next(store.glob("sets/*")).write_text("{")
    with pytest.raises(LesionError, match="'adders' is damaged"):
        sets.find(Store(), "adders")
    sets.save(Store(), "adders", "model", Change(parse_units("2.1")))
    assert sets.find(Store(), "adders").change.units == parse_units("2.1")


def test_cleaning_frees_shards_and_dead_drafts_and_nothing_else(fixtures, store, capsys):
    shutil.copytree(fixtures / "store-format-1", store)
    (store / "shards/aa").mkdir(parents=True)
    (store / "shards/aa/theirs.parquet").write_text("not a shard")
    kept = contents(store)
    for key in ("a" * 64, "b" * 64):
        Store().write_shard(key, {"x": np.arange(1000)}, 1)
    with drafts.draft_in(store / "shards/aa") as dead:
        pass
    holder = ExitStack()
    live, elsewhere = (
        holder.enter_context(drafts.draft_in(store / "runs")),
        store / f".00000000-{'0' * 32}.draft",
    )
    stale = store / "runs" / ID / f".00000000-1-{'1' * 32}.draft"
    for draft in (live, elsewhere, dead, stale):
        draft.write_bytes(b"12345")
    for path in (stale, Store().shard_path("a" * 64)):
        os.utime(path, (0, time.time() - 3 * 86400))

    shard = Store().shard_path("a" * 64).stat().st_size
    usage = space.usage(Store())
    assert (usage.shards, usage.leftovers) == (2 * shard, 10)
    assert main(["runs"]) == 0
    assert f"`lesion runs clean` frees {space.readable(2 * shard + 10)}" in capsys.readouterr().err
    assert space.free(Store(), older_than=2) == shard + 10
    assert Store().read_shard("b" * 64)
    assert main(["runs", "clean"]) == 0
    assert contents(store) == kept
    assert set(hidden(store)) == {live, live.with_suffix(".lock"), elsewhere}
    holder.close()
    assert [space.readable(size) for size in (0, 1500, 12_300_000_000)] == ["0 B", "1.50 kB", "12.3 GB"]
