"""Hooks, threads, overflow and memory."""

import threading

import pytest
import tiny
import torch

from lesion.core import LesionError, ask, load_model
from lesion.core.engine.lock import TurnLock, interruptible
from lesion.core.engine.packing import Row, pack
from lesion.core.engine.scoring import score, score_under
from lesion.core.errors import Cancelled
from lesion.core.model.answers import Query
from lesion.core.model.changes import Change
from lesion.core.model.units import Unit

QUERIES = [Query(tuple(range(n, n + 12)), (3,)) for n in range(1, 9)]


def test_an_error_inside_a_pass_leaves_nothing_behind(llama):
    before, modules = score(llama, QUERIES).logprob, list(llama.net.modules())

    def fail(_):
        raise KeyError

    with pytest.raises(KeyError):
        llama.run(
            pack([Row((1, 2))]),
            {("neuron", 2): fail, ("head", 1): lambda z: z * 0},
            resume=(1, torch.ones(2, 32)),
        )
    assert list(llama.net.modules()) == modules
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    assert llama.net.config._attn_implementation == "eager"
    assert (score(llama, QUERIES).logprob == before).all()


def test_another_threads_ablation_never_reaches_a_baseline(llama):
    expected, stop = score(llama, QUERIES).logprob, threading.Event()

    def ablate():
        while not stop.is_set():
            score_under(llama, QUERIES, [Change(frozenset(llama.shape.units("head")))])

    thread = threading.Thread(target=ablate)
    thread.start()
    try:
        assert all((score(llama, QUERIES).logprob == expected).all() for _ in range(30))
    finally:
        stop.set()
        thread.join()


def test_an_urgent_turn_comes_first_and_the_others_keep_their_order():
    lock, order, threads = TurnLock(), [], []

    def take(name):
        with lock.locked(urgent=name == "toggle"):
            order.append(name)

    with lock.locked():
        for name in ("first", "second", "toggle"):
            threads.append(threading.Thread(target=take, args=(name,)))
            threads[-1].start()
            while len(lock._waiting) < len(threads):
                threading.Event().wait(0.001)
    take("the job again")
    assert order == ["toggle", "first", "second", "the job again"]


def test_a_job_can_be_stopped_between_batches(llama):
    llama.budget, turns = 12, []

    def checkpoint():
        turns.append(1)
        if len(turns) == 3:
            raise Cancelled

    with pytest.raises(Cancelled), interruptible(checkpoint):
        score(llama, QUERIES)
    assert len(score(llama, QUERIES).logprob) == len(QUERIES)


def test_float16_has_float32s_range_and_past_that_a_sentence(folder_of):
    def scaled(precision, factor):
        model = load_model(folder_of("llama"), precision=precision)
        return score_under(model, QUERIES, [Change(frozenset([Unit("mlp", 1)]), "scale", amount=factor)])

    assert scaled("float16", 60000).logprob == pytest.approx(scaled("float32", 60000).logprob, abs=0.01)
    with pytest.raises(LesionError, match=r"overflowed. Lower any scaling"):
        scaled("float16", 3e38)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_batches_halve_when_memory_runs_out_and_nothing_is_lost(llama, error):
    interventions = [Change(), Change(frozenset([Unit("head", 0, 1)]))]
    expected, room = score_under(llama, QUERIES, interventions).logprob, [30]

    def allocate(module, args):
        if args[0].shape[1] > room[0]:
            raise error

    llama.layers[1].mlp.register_forward_pre_hook(allocate)
    assert score_under(llama, QUERIES, interventions).logprob == pytest.approx(expected, abs=1e-5)
    room[0] = 5
    with pytest.raises(LesionError, match=r"smallest possible batch, in float32\. Choose bfloat16"):
        score(llama, QUERIES)


def test_a_prompt_past_the_context_is_refused(llama):
    with pytest.raises(LesionError, match="at most 160"):
        ask("a " * 400, llama)


def test_layers_under_accelerates_device_hooks_give_the_same_effects():
    """What `device_map` attaches for several GPUs, here with the CPU as every device."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module
    from transformers import PreTrainedTokenizerFast

    from lesion.core.methods.patching import patch_to_logits
    from lesion.core.model.answers import Pair

    model = load_model(tiny.random_net("gemma2"), PreTrainedTokenizerFast(tokenizer_object=tiny.byte_level()))
    pairs = [Pair((1, 2, 3), (4, 5, 3), (6,))]
    expected = patch_to_logits(model, pairs)["change"]
    for layer in model.layers:
        add_hook_to_module(layer, AlignDevicesHook(execution_device="cpu"))
    assert (patch_to_logits(model, pairs)["change"] == expected).all()
