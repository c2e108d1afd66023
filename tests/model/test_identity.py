"""Which files and which names are one model."""

import hashlib
import os
import shutil
import time
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import tiny
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from lesion.core import run_pairs
from lesion.core.loading import loading
from lesion.core.model import folders, names, sizes
from lesion.core.model.spec import ModelSpec
from lesion.core.seeds import digest

LARGE = 100_000


@pytest.fixture
def folder(folder_of, tmp_path, monkeypatch):
    """A model whose weights count as a large file, and have an archive's fixed time."""
    monkeypatch.setattr(folders, "_LARGE", LARGE)
    monkeypatch.setattr(folders, "_SAMPLES", 1)  # the samples then miss an edit, as they do in 15 GB
    monkeypatch.setattr(folders.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    os.utime(folder / "model.safetensors", (0, 0))
    assert (folder / "model.safetensors").stat().st_size > LARGE
    return folder


def replace_weights(folder):
    """Zero one head, and keep the file's inode, size and time."""
    path = folder / "model.safetensors"
    weights, size = load_file(path), path.stat().st_size
    weights["model.layers.1.self_attn.o_proj.weight"][:, :6] = 0
    save_file(weights, folder / "new", metadata={"format": "pt"})
    time.sleep(0.02)  # the clock of a file system moves in steps
    path.write_bytes((folder / "new").read_bytes())
    os.utime(path, (0, 0))
    assert path.stat().st_size == size


def identity(name):
    return loading.describe(ModelSpec(str(name))).identity


def test_other_weights_of_the_same_size_and_time_give_a_new_run(folder):
    rows = [{"prompt": "3 plus 4", "counterfactual": "3 plus 5", "answer": "7"}]
    old = run_pairs(rows, folder, stages=[])
    loaded = identity(folder)
    assert names.folder_unchanged(old.record) and not names.was_replaced(loaded)
    replace_weights(folder)
    assert names.was_replaced(loaded)
    assert not names.folder_unchanged(old.record)
    assert not names.made_with(old.record, identity(folder))
    assert run_pairs(rows, folder, stages=[]).id != old.id


def test_the_same_weights_at_another_time_are_the_same_model(folder):
    before = identity(folder)
    (folder / "model.safetensors").touch()
    assert identity(folder) == before


def test_weights_are_read_once_and_never_for_a_page(folder, monkeypatch):
    read, content = [], folders._content
    monkeypatch.setattr(folders, "_content", lambda path: read.append(path.suffix) or content(path))
    assert sizes.on_disk(str(folder)) and sizes.size_of(str(folder))
    assert not folders.has_revision(folder, "0" * 40, datetime.now(UTC))
    assert ".safetensors" not in read
    revision = folders.folder_revision(folder)
    folders._DIGESTS.clear()  # as in a new process
    assert folders.folder_revision(folder) == revision and folders.has_revision(folder, revision)
    assert read.count(".safetensors") == 1


def test_an_earlier_releases_run_is_found_if_the_weights_were_not_written_since(folder):
    def mark(path):
        facts = path.stat()
        small = hashlib.sha256(path.read_bytes()).hexdigest()
        return (facts.st_size, facts.st_mtime_ns) if facts.st_size > LARGE else small

    stored = digest([(path.name, mark(path)) for path in sorted(folder.iterdir())])[:40]
    now, model = datetime.now(UTC), identity(folder)
    assert stored != model.revision

    def record(created):
        return {
            "model": asdict(model) | {"revision": stored},
            "created": created.isoformat(timespec="seconds"),
        }

    assert names.made_with(record(now), model)
    assert not names.made_with(record(now - timedelta(hours=1)), model)
    assert loading.describe(ModelSpec(str(folder), revision=stored)).identity == model


def in_cache(cache, name, commit, folder):
    repository = Path(cache, f"models--{name.replace('/', '--')}")
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def test_names_of_one_model(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name, commit in (("gpt2", "a"), ("old/model", "b"), ("new/model", "b"), ("other/model", "c")):
        in_cache(tmp_path, name, commit * 40, folder_of("gpt2"))
    folder = folder_of("gpt2")
    for first, second, same in (
        ("gpt2", "openai-community/gpt2", True),
        ("Lab/Model", "lab/model", True),
        ("old/model", "new/model", True),
        (folder, f"{folder}/../{Path(folder).name}/", True),
        ("./mine", "/any/where/mine", True),
        ("./mine", "lab/mine", False),
        ("gpt2", "someone/gpt2", False),
        ("old/model", "other/model", False),
        ("/gone/Model", "/gone/model", False),
    ):
        assert names.same_model(first, second) == names.same_model(second, first) == same
    # Downloaded under the old id alone, it serves both, with no request.
    model = identity("openai-community/gpt2")
    assert identity("gpt2") == model and model.name == "openai-community/gpt2"
    assert names.made_with({"model": {"name": "gpt2", "revision": "a" * 40}}, model)


def test_an_adapters_run_follows_its_base_models_weights(folder, tmp_path):
    tiny.with_lora(folder).save_pretrained(tmp_path / "adapter")
    record = {"model": asdict(identity(tmp_path / "adapter")), "created": datetime.now(UTC).isoformat()}
    assert names.folder_unchanged(record)
    replace_weights(folder)
    assert not names.folder_unchanged(record)
