"""A saved model, loaded with plain transformers, equals plain hooks on the original."""

import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
from reference import Reference
from steering import found, steered

from lesion.core import LesionError, load_model, run_pairs, save_model
from lesion.core.cli.parser import main
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.export import checkpoint, weights
from lesion.core.loading import loading
from lesion.core.model.changes import Change
from lesion.core.model.units import parse_units
from lesion.core.runs import sets
from lesion.core.runs.store import PACKAGE, Store

IDS = (5, 300, 41, 77, 9, 640, 12)
SHORT = {"side_text": "The sum of 3 and 4 is 7\nSnow is white"}
NORM_AFTER = ("gemma2", "gemma3_text", "glm4", "olmo2", "olmo3")


def assert_equal(folder, logits, atol=2e-4):
    torch.testing.assert_close(Reference(folder).run(IDS)[0], logits, atol=atol, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES | tiny.HYBRIDS)
def test_scaled_units_and_a_removed_direction_equal_plain_hooks(folder_of, family, tmp_path):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    units = tiny.present(model, parse_units("1.1,1.3,n1.5,n2.0,m0"))
    save_model(tmp_path / "scaled", model, zero=map(str, units), scale=0.25, **SHORT)
    assert_equal(
        tmp_path / "scaled", reference.run(IDS, reference.setting(units, lambda site, layer, x: x / 4))[0]
    )
    _, layer, vectors = found(model)
    if family in NORM_AFTER:
        with pytest.raises(LesionError, match=r"a norm follows .* control vector"):
            save_model(tmp_path / "removed", model, zero="d:sums")
    else:
        save_model(tmp_path / "removed", model, zero="d:sums", **SHORT)
        assert_equal(tmp_path / "removed", steered(reference, IDS, layer, vectors[0], None))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "phi"])
def test_a_bias_holds_an_added_direction_and_a_mean(folder_of, family, tmp_path):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    _, layer, vectors = found(model)
    assert "first position too" in save_model(tmp_path / "added", model, add={"d:sums": 2}, **SHORT).report
    assert_equal(tmp_path / "added", steered(reference, IDS, layer, vectors[0], 2, first=0))
    units = parse_units("0.1,m1" + ",n2.3" * (family != "llama"))
    seen = [reference.run(model.tokens.encode(text))[1] for text in unrelated_sentences()]
    save_model(tmp_path / "mean", model, zero=map(str, units), ablation="mean", **SHORT)
    edit = reference.setting(
        units, lambda site, n, x: torch.cat([s[site, n][1:] for s in seen]).mean(0).expand_as(x)
    )
    assert_equal(tmp_path / "mean", reference.run(IDS, edit)[0])


def test_a_tied_sharded_16_bit_checkpoint_keeps_its_type_and_says_what_rounding_adds(tmp_path):
    net = tiny.random_net("llama", tie_word_embeddings=True).bfloat16()
    source = Path(tiny.save(net, tmp_path / "source", chat=True))
    (source / "model.safetensors").unlink()
    net.save_pretrained(source, max_shard_size="40KB")
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    model, reference = load_model(source, precision="4bit"), Reference(source)
    _, layer, vectors = found(model)
    assert "rounding" not in save_model(tmp_path / "zero", model, zero="1.2", **SHORT).report
    zeroed = reference.setting(parse_units("1.2"), lambda site, layer, x: 0 * x)
    assert_equal(tmp_path / "zero", reference.run(IDS, zeroed)[0])
    saved = save_model(tmp_path / "out", model, zero="d:sums", **SHORT)
    assert "rounding the new weights to bfloat16" in saved.report and 1e-4 < saved.error < 0.03
    assert_equal(saved.folder, steered(reference, IDS, layer, vectors[0], None), atol=0.1)
    tensors = [
        t for path in saved.folder.glob("*.safetensors") for t in safetensors.torch.load_file(path).values()
    ]
    assert {tensor.dtype for tensor in tensors} == {torch.bfloat16} and load_model(
        saved.folder
    ).tokens.has_template
    assert not json.loads((saved.folder / "config.json").read_text())["tie_word_embeddings"]
    assert before == {path.name: path.read_bytes() for path in source.iterdir()}


def test_the_command_writes_a_model_card_with_the_change_and_what_was_measured(trained, tmp_path, capsys):
    run = run_pairs(PACKAGE / "core/data/examples/pairs.csv", trained, units="1.2,m0", ablation="zero")
    related = "The sum of 1 and 2 is => 3"
    assert main(["save-model", str(tmp_path / "out"), "--run", run.id, "--related", related]) == 0
    card = (tmp_path / "out/README.md").read_text()
    for text in (
        "zeroing head 1.2 and MLP m0",
        run.record["model"]["revision"],
        run.id,
        "“3” goes from",
        "be spared",
    ):
        assert text in card
    assert str(Path(trained).parent) not in card and "Saved to" in capsys.readouterr().out


def test_what_weights_cannot_hold_is_refused_before_any_are_read(folder_of, tmp_path, monkeypatch):
    folder = folder_of("mistral")
    found(load_model(folder))
    for name, how in {"last": {"positions": "last"}, "resampled": {"action": "resample"}}.items():
        sets.save(Store(), name, folder, Change(parse_units("1.2"), **how))
    monkeypatch.delattr(loading, "load_weights")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    for out, given, message in (
        ("out", {"set": "last"}, r"only at the last position.* nearest .*--zero 1.2"),
        ("out", {"set": "resampled"}, "from other prompts"),
        ("out", {"zero": "1.2", "ablation": "mean"}, "needs a bias"),
        ("out", {"add": {"d:sums": 1}}, r"needs a bias.*--zero d:sums"),
        ("out", {}, "changes nothing"),
        ("out", {"zero": "9.9"}, "has no 9.9"),
        ("mine", {"zero": "1.2"}, "in the way"),
        ("mine/notes.txt", {"zero": "1.2"}, "in the way"),
        (folder, {"zero": "1.2"}, "in the way"),
        (f"{folder}/inside", {"zero": "1.2"}, "within the original"),
    ):
        with pytest.raises(LesionError, match=message):
            save_model(tmp_path / out, folder, **given)
    assert {path.name for path in tmp_path.iterdir()} == {"store", "mine"}


@pytest.mark.parametrize("fault", ["a wrong edit", "a full disk"])
def test_a_save_that_fails_leaves_nothing(llama, tmp_path, monkeypatch, fault):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "full")

    if fault == "a wrong edit":
        monkeypatch.setattr(weights.WeightEdits, "touches", lambda self, key: False)
    else:
        monkeypatch.setattr(checkpoint.shutil, "copyfile", full)
    with pytest.raises(LesionError, match="nothing was saved" if fault == "a wrong edit" else "disk is full"):
        save_model(tmp_path / "models/out", llama, zero="1.2", **SHORT)
    assert not list((tmp_path / "models").iterdir())


def test_a_killed_save_leaves_no_model_and_the_next_one_clears_up(folder_of, tmp_path):
    out = tmp_path / "models/out"
    code = (
        "import os; from lesion.core import save_model\n"
        f"save_model({str(out)!r}, {folder_of('gpt2')!r}, zero='1.2', tell=lambda s: 'again' in s and "
        "os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert not out.exists()
    save_model(out, folder_of("gpt2"), zero="1.2", **SHORT)
    assert [path.name for path in out.parent.iterdir()] == ["out"]
