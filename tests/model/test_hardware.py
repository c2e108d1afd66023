"""Devices and batch sizes, with stand-ins for what CUDA and its driver report."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lesion.core import LesionError, load_model
from lesion.core.engine import hardware
from lesion.core.engine.batches import in_batches
from lesion.core.engine.scoring import score
from lesion.core.model import memory
from lesion.core.model.answers import Query
from lesion.core.model.spec import Identity
from lesion.core.model.units import Shape


def pretend(monkeypatch, gpus, working=True, mps=False):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: working and gpus > 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)


def test_the_device_is_a_gpu_where_there_is_one(monkeypatch):
    for gpus, mps, expected in ((0, True, "mps"), (0, False, "cpu"), (2, False, "cuda")):
        pretend(monkeypatch, gpus, mps=mps)
        assert hardware.choose_device("auto") == expected
    with pytest.raises(LesionError, match=r"no device 'cuda:2'. Choose auto, cpu, cuda:0, cuda:1"):
        hardware.choose_device("cuda:2")


def test_a_gpu_with_an_old_driver_is_counted_but_not_used(monkeypatch):
    pretend(monkeypatch, 1, working=False)
    assert hardware.choose_device("auto") == "cpu"
    with pytest.raises(LesionError, match="suits the NVIDIA driver"):
        hardware.choose_device("cuda")


def test_batches_follow_the_gpus_that_hold_the_model_its_precision_and_gradients(llama, monkeypatch):
    free, asked = {0: 0.1e9, 1: 19e9, 2: 19e9, 3: 2.5e9}, set()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: asked.add(gpu.index) or (free[gpu.index], 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: 0)

    def tokens(gpus, precision="bfloat16", grad=False):
        qwen_32b = replace(
            llama.info,
            identity=Identity("qwen", "", precision, int(32.8e9)),
            shape=Shape(64, 40, 128, 27648, 5120, 32768),
            config=SimpleNamespace(vocab_size=152064),
        )
        devices = {torch.device("cuda", n) for n in gpus}
        return (
            hardware.tokens_in_memory(qwen_32b, devices, grad)
            if grad
            else hardware.batch_tokens(qwen_32b, devices)
        )

    assert tokens([1]) == 1024
    assert asked == {1}
    # A token keeps 4 bytes × 64 layers × (8 × 5,120 + 3 × 27,648) for a backward pass, which is 32 MB.
    assert tokens([1], grad=True) == pytest.approx(19e9 / 3 / 32e6, rel=0.15)
    assert tokens([1, 2], grad=True) == pytest.approx(2 * tokens([1], grad=True), rel=0.1)
    assert tokens([3], "4bit") < 0.6 * tokens([3], "float32")  # a widened weight takes 1.1 of its 2.5 GB


def test_batches_grow_again_once_memory_is_back(llama):
    llama.budget, room, tried = 32, [8], []

    def work(batch):
        tried.append(len(batch))
        if len(batch) > room[0]:
            raise torch.OutOfMemoryError
        return len(batch)

    assert max(in_batches(llama, range(4000), [1] * 4000, work)) == 8
    assert sum(size > 8 for size in tried) < 0.03 * len(tried)
    room[0] = 1000
    assert list(in_batches(llama, range(4000), [1] * 4000, work))[-2] == 32


def test_a_small_remainder_joins_the_last_batch_and_late_layers_take_more_but_only_within_memory(llama):
    def sizes(count, share=1):
        return list(in_batches(llama, range(count), [1] * count, len, share=share))

    llama.budget = 20
    assert (sizes(45), sizes(46), sizes(120, share=0.25)) == ([20, 25], [20, 20, 6], [80, 40])
    llama.memory_budget = 22
    assert (sizes(45), sizes(50, share=0.25)) == ([20, 22, 3], [22, 22, 6])


def test_a_cpus_own_budget_lowers_the_models_and_never_raises_it(llama):
    llama.budget = 20
    assert list(in_batches(llama, range(40), [1] * 40, len, on_cpu=10)) == [10] * 4
    assert list(in_batches(llama, range(40), [1] * 40, len, on_cpu=100)) == [20] * 2


@pytest.mark.parametrize("bad", [[torch.inf], [-torch.inf], [torch.nan], [torch.inf, -torch.inf]])
def test_any_value_that_is_not_finite_is_refused_and_large_ones_are_not(llama, bad):
    values = torch.full((1000,), 60_000, dtype=torch.float16)
    assert llama.finite(values) is values
    with pytest.raises(LesionError, match="overflowed"):
        llama.finite(torch.cat([values, torch.tensor(bad)]))


def test_work_with_gradients_has_its_own_budget(llama):
    llama.budget, llama.gradient_budget = 100, 5
    assert list(in_batches(llama, range(20), [2] * 20, len, kept=[1] * 20)) == [5] * 4
    assert list(in_batches(llama, range(20), [2] * 20, len)) == [20]


@pytest.mark.parametrize(
    ("precision", "advice"),
    [
        ("float32", "bfloat16, 8bit or a"),
        ("bfloat16", "8bit, 4bit or a"),
        ("8bit", "4bit or a"),
        ("4bit", "a smaller model,"),
    ],
)
def test_advice_on_memory_names_only_smaller_precisions(precision, advice):
    assert f"Choose {advice}" in hardware.no_room(precision)


@pytest.fixture
def restored():
    """monkeypatch cannot undo these, as they are not plain attributes."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    before = [backend.fp32_precision for backend in backends]
    yield
    for backend, precision in zip(backends, before, strict=True):
        backend.fp32_precision = precision


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tf32_is_suspended_and_then_restored(restored, device):
    backend = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    backend.fp32_precision = "tf32"
    with hardware.true_float32(torch.device(device)):
        assert backend.fp32_precision == "ieee"
    assert backend.fp32_precision == "tf32"


def test_the_callers_autocast_and_matmul_precision_change_no_result(folder_of, llama, restored):
    queries = [Query(tuple(range(n, n + 40)), (3,)) for n in range(1, 9)]
    expected = score(llama, queries).logprob
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    with torch.autocast("cpu"):
        assert (score(load_model(folder_of("llama")), queries).logprob == expected).all()


@pytest.mark.skipif(os.name == "nt", reason="The stand-in for nvidia-smi is a shell script.")
def test_a_models_room_is_its_gpus_and_not_the_ram(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert memory.room().bytes == memory.ram()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU-aa, 24576'\necho 'GPU-bb, 81920'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert memory.room().words == "112 GB on 2 GPUs"
    assert memory.room("cuda:0").words == "26 GB on its GPU"
    assert memory.room("cpu").words.endswith("GB of RAM")
    for visible, expected in (("1", 80 * 2**30), ("GPU-a", 24 * 2**30), ("", memory.ram())):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert memory.room().bytes == expected


def test_mps_gets_a_gpus_batches_and_auto_prefers_one_gpu(llama):
    large = replace(llama.info, identity=Identity("m", "", "float32", int(362e6)))
    assert [hardware.batch_tokens(large, {torch.device(name)}) for name in ("cpu", "mps")] == [640, 8192]
    assert hardware.batch_tokens(large, {torch.device("cpu")}, brief=True) == 303
    chosen = [hardware.choose_precision("m", "auto", 8e9, 1e9, 2 * one, one) for one in (24e9, 40e9)]
    assert chosen == ["bfloat16", "float32"]
