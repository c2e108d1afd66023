"""A saved model, loaded with plain transformers, equals plain hooks on the original."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import gguf
import pytest
import safetensors.torch
import tiny
import torch
from reference import Reference
from steering import found, steered
from transformers import AutoModelForImageTextToText

from lesion.benchmarks import shapes
from lesion.core import LesionError, load_model, save_model
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.export import checking, checkpoint, companions, reloading, weights
from lesion.core.loading import loading
from lesion.core.model.spelling import parse_change
from lesion.core.model.units import parse_units
from lesion.core.runs import sets
from lesion.core.runs.store import Store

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
        with pytest.raises(LesionError, match="A norm follows"):
            save_model(tmp_path / "removed", model, zero="d:sums")
    else:
        save_model(tmp_path / "removed", model, zero="d:sums", **SHORT)
        assert_equal(tmp_path / "removed", steered(reference, IDS, layer, vectors[0], None))


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {key: tensor for path in files for key, tensor in safetensors.torch.load_file(path).items()}


def at_one_mean(reference, model, units):
    seen = [reference.run(model.tokens.encode(text))[1] for text in unrelated_sentences()]
    edit = reference.setting(
        units, lambda site, n, x: torch.cat([s[site, n][1:] for s in seen]).mean(0).expand_as(x)
    )
    return reference.run(IDS, edit)[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("gpt2", "llama", "gpt_neox", "phi", "granite")),
        ("llama", {"attention_bias": False, "mlp_bias": False}),
    ],
)
def test_a_bias_holds_an_added_direction_and_a_mean_and_is_added_where_it_can_be(family, settings, tmp_path):
    source = tiny.save(tiny.random_net(family, **settings), tmp_path / "source")
    model, reference = load_model(source), Reference(source)
    _, layer, vectors = found(model)
    told = []
    saved = save_model(tmp_path / "added", model, add={"d:sums": 2}, tell=told.append, **SHORT)
    assert "the first included" in told[0] and "the first included" in saved.report
    assert ("turns on mlp_bias" in saved.report) == (family == "granite" or bool(settings))
    assert_equal(tmp_path / "added", steered(reference, IDS, layer, vectors[0], 2, first=0))
    units = parse_units("0.1,n0.7,m1,n1.2,n2.3")
    save_model(tmp_path / "mean", model, zero=map(str, units), ablation="mean", **SHORT)
    assert_equal(tmp_path / "mean", at_one_mean(reference, model, units))


def test_a_multimodal_model_gains_a_bias_in_its_text_model_only(tmp_path):
    source = tiny.save(tiny.multimodal_net("qwen3_vl"), tmp_path / "source")
    saved = save_model(tmp_path / "out", source, zero="1.2", ablation="mean", **SHORT)
    gained = tensors_in(saved.folder).keys() - tensors_in(source).keys()
    assert len(gained) == 3 * 4 and all("language_model" in key for key in gained)
    assert AutoModelForImageTextToText.from_pretrained(saved.folder).config.text_config.attention_bias


def test_a_model_studied_in_4bit_is_saved_exactly_from_its_files_with_no_second_copy(tmp_path, monkeypatch):
    net = tiny.random_net("llama", tie_word_embeddings=True).bfloat16()
    source = Path(tiny.save(net, tmp_path / "source", chat=True))
    (source / "model.safetensors").unlink()
    net.save_pretrained(source, max_shard_size="40KB")
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    model, reference = load_model(source, precision="4bit"), Reference(source)
    _, layer, vectors = found(model)
    in_memory = []

    def on_disk(*arguments, real=reloading._on_disk, **options):
        with real(*arguments, **options) as loaded:
            yield loaded
            in_memory.append([name for name, p in loaded.named_parameters() if p.dim() > 1 and not p.is_meta])

    monkeypatch.setattr(reloading, "_on_disk", contextmanager(on_disk))
    monkeypatch.setattr(checkpoint, "_FILE_BYTES", 20_000)
    monkeypatch.delattr(loading, "load_weights")
    saved = save_model(tmp_path / "zero", model, zero="1.2", **SHORT)
    assert in_memory == [[], []] and len(list(saved.folder.glob("*.safetensors"))) > 2
    assert "studied and measured in 4bit" in saved.report and "stored in float32" not in saved.report
    assert {tensor.dtype for tensor in tensors_in(saved.folder).values()} == {torch.bfloat16}
    zeroed = reference.setting(parse_units("1.2"), lambda site, layer, x: 0 * x)
    assert_equal(saved.folder, reference.run(IDS, zeroed)[0])

    saved = save_model(tmp_path / "removed", model, zero="d:sums", **SHORT)
    assert_equal(saved.folder, steered(reference, IDS, layer, vectors[0], None))
    wide = {key.split(".")[-2] for key, t in tensors_in(saved.folder).items() if t.dtype == torch.float32}
    assert wide == {"embed_tokens", "o_proj", "down_proj"} and "stored in float32" in saved.report
    assert not json.loads((saved.folder / "config.json").read_text())["tie_word_embeddings"]
    assert before == {path.name: path.read_bytes() for path in source.iterdir()}


@pytest.mark.parametrize(
    "has", ["a head of its own", "only the head", "a pickle of one table under two names"]
)
def test_a_direction_is_removed_however_a_tied_checkpoint_keeps_its_two_tables(tmp_path, has):
    net = tiny.random_net("llama", tie_word_embeddings=True)
    source = Path(tiny.save(net, tmp_path / "source"))
    tensors = {key: tensor.clone() for key, tensor in tensors_in(source).items()}
    (source / "model.safetensors").unlink()
    if "pickle" in has:
        torch.save(net.state_dict(), source / "pytorch_model.bin")
    else:
        table = "model.embed_tokens.weight"
        tensors["lm_head.weight"] = tensors.pop(table) if "only" in has else tensors[table].flip(0)
        safetensors.torch.save_file(tensors, source / "model.safetensors", {"format": "pt"})
    model = load_model(source)
    _, layer, vectors = found(model)
    saved = save_model(tmp_path / "out", model, zero="d:sums", **SHORT)
    assert_equal(saved.folder, steered(Reference(source), IDS, layer, vectors[0], None))


def test_a_control_vector_from_a_file_is_added_after_each_of_its_layers(folder_of, tmp_path):
    vectors = {layer: torch.randn(32, generator=torch.Generator().manual_seed(layer)) for layer in (1, 2)}
    writer = gguf.GGUFWriter(path := tmp_path / "theirs.gguf", "controlvector")
    for layer, vector in vectors.items():
        writer.add_tensor(f"direction.{layer}", vector.numpy())
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    saved = save_model(tmp_path / "out", folder_of("gpt2"), add={str(path): 0.5}, **SHORT)

    def added(site, layer, x):
        if site == "mlp" and layer in vectors:
            x += 0.5 * vectors[layer]

    assert_equal(saved.folder, Reference(folder_of("gpt2")).run(IDS, added)[0])


def test_a_model_that_magnifies_rounding_is_saved_and_a_wrong_edit_of_it_is_not(tmp_path, monkeypatch):
    """Its first layer has Qwen 2.5's large biases. With no fixed limit, only its own noise decides."""
    monkeypatch.setattr(checking, "_OF_SPREAD", 0)
    model = load_model(shapes.write("small", tmp_path / "source"))
    found(model)
    assert 0 < save_model(tmp_path / "out", model, zero="d:sums", **SHORT).error < 1e-3
    monkeypatch.setattr(weights.WeightEdits, "_edit_weight", lambda *arguments: None)
    with pytest.raises(LesionError, match="nothing was saved"):
        save_model(tmp_path / "wrong", model, zero="d:sums", **SHORT)


def test_a_set_is_saved_as_its_own_change(llama, folder_of, tmp_path):
    _, layer, vectors = found(llama)
    change = parse_change("--units d:sums@every-token --add d:sums=-1 --ablation zero --where all")
    sets.save(Store(), "mine", folder_of("llama"), change)
    saved = save_model(tmp_path / "out", llama, set="mine", **SHORT)
    assert_equal(saved.folder, steered(Reference(folder_of("llama")), IDS, layer, vectors[0], -1, first=0))


def test_what_weights_cannot_hold_is_refused_before_any_are_read(folder_of, tmp_path, monkeypatch):
    folder, llama = folder_of("mistral"), folder_of("llama")
    found(load_model(folder)), found(load_model(llama))
    for name, (model, flags) in {
        "last": (folder, "--units 1.2 --scale-by 0.5 --where last"),
        "one elsewhere": (folder, "--units 1.2,m0@last --ablation zero --where all"),
        "resampled": (folder, "--units 1.2 --ablation resample --where all"),
        "mean": (llama, "--units 1.2 --ablation mean --where all"),
        "zero": (llama, "--units 1.2 --ablation zero --where all"),
        "to its mean": (llama, "--units d:sums --add d:sums=mean --ablation zero --where all"),
        "added": (llama, "--units d:sums --add d:sums=2 --ablation zero --where all"),
    }.items():
        sets.save(Store(), name, model, parse_change(flags))
    quantised = Path(shutil.copytree(folder, tmp_path / "mine/quantised"))
    config = json.loads((quantised / "config.json").read_text())
    config["_name_or_path"] = "lab/original"
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    (quantised / "config.json").write_text(json.dumps(config))
    monkeypatch.delattr(loading, "load_weights")
    (tmp_path / "mine/notes.txt").write_text("mine")
    for out, given, message in (
        ("out", {"set": "last"}, r"only at some positions.* give only ‹zero='1.2'› ‹scale=0.5›\.$"),
        ("out", {"set": "one elsewhere"}, r"only at some positions.*‹zero='1.2,m0'›"),
        (
            "out",
            {"set": "resampled"},
            "from other prompts.* nearest .* is zeroing head 1.2 at every position",
        ),
        ("out", {"set": "mean", "model": llama}, "each position a mean of its own.* nearest .* is zeroing"),
        ("out", {"set": "mean", "model": llama, "ablation": "mean"}, "each position a mean of its own"),
        ("out", {"set": "zero", "model": llama, "ablation": "mean"}, "says how its units are changed"),
        ("out", {"set": "added", "model": llama}, "first token.* the first included.*‹add={'d:sums': 2.0}›"),
        ("out", {"set": "to its mean", "model": llama}, "second set's mean.* Zero lies.*‹zero='d:sums'›"),
        ("out", {"add": "d:sums=mean", "model": llama}, "second set's mean"),
        ("out", {"zero": "1.2", "ablation": "mean"}, "needs a bias.*‹zero='1.2'›"),
        ("out", {"add": {"d:sums": 1}}, r"needs a bias(?!.*nearest).*direction\.gguf"),
        ("out", {"zero": "1.2", "model": quantised}, "quantised.* lab/original"),
        ("out", {"zero": "1.2", "chat": True}, "no chat template"),
        ("out", {}, "changes nothing"),
        ("out", {"zero": "9.9"}, "has no 9.9"),
        ("mine", {"zero": "1.2"}, "in the way"),
        ("mine/notes.txt", {"zero": "1.2"}, "in the way"),
        (folder, {"zero": "1.2"}, "in the way"),
        (f"{folder}/inside", {"zero": "1.2"}, "within the original"),
    ):
        with pytest.raises(LesionError, match=message):
            save_model(tmp_path / out, **{"model": folder} | given)
    assert {path.name for path in tmp_path.iterdir()} == {"store", "mine"}


@pytest.mark.parametrize("fault", ["a wrong edit", "a full disk", "other weights in memory"])
def test_a_save_that_fails_leaves_nothing(llama, tmp_path, monkeypatch, fault):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "full")

    if fault == "a wrong edit":
        monkeypatch.setattr(weights.WeightEdits, "_edited", lambda *arguments: None)
    elif fault == "a full disk":
        monkeypatch.setattr(companions.shutil, "copyfile", full)
    else:
        llama.net.lm_head.weight.data = -llama.net.lm_head.weight.data
    with pytest.raises(LesionError, match="disk is full" if fault == "a full disk" else "nothing was saved"):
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
