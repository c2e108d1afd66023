"""Every stage on a pretend second device, which fails when devices mix; and where Ray's actors go."""

from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pretend
import pytest
import tiny
import torch

from lesion.core import LesionError, activations, generate, load_model
from lesion.core.engine import hardware
from lesion.core.engine.model import Model
from lesion.core.loading.self_check import require_sound
from lesion.core.methods.ablation import ablate, unit_means
from lesion.core.methods.attribution import importance
from lesion.core.methods.means import MeanPlan
from lesion.core.methods.pruning import Gated
from lesion.core.methods.search import eap_ig
from lesion.core.model.answers import Pair, Query
from lesion.core.model.changes import Change
from lesion.core.model.spec import GB, Identity
from lesion.core.model.units import Unit
from lesion.core.requests import crosscheck
from lesion.core.runs.cluster import placement

pytestmark = pytest.mark.slow


@pytest.fixture
def models(trained):
    """The pretend device, the model on it, and the model on the CPU."""
    here, there = load_model(trained), load_model(trained)
    with pretend.second_device() as device:
        yield device, Model(replace(there.info, device="meta"), pretend.moved(there.net)), here


def test_the_pretend_device_fails_as_a_real_one_does(models):
    remote = torch.ones(3).to(pretend.DEVICE)
    assert (2 * remote)[torch.tensor([0])].cpu().item() == 2
    for mixed in (lambda: remote + torch.ones(3), lambda: torch.ones(3)[remote.long()], remote.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            mixed()


@pytest.mark.parametrize("number", range(3))
def test_every_stage_agrees_with_the_cpu(models, number):
    _, remote, here = models
    settings = crosscheck.small_studies()[number]
    if settings.study == "typos":
        settings = settings.changed(rows=[(word.word, word.definition) for word in tiny.WORDS], typos=3)
    else:  # more key heads than the first layer holds, so that `receivers` has one to work on
        settings = settings.changed(top=here.shape.heads + 1)
    if settings.study == "arithmetic":
        settings = settings.changed(side_samples=6, estimate=True, metric="prob-diff", ablation="resample")
    found = list(crosscheck.compared(remote, here, settings))
    assert len(found) >= 10
    assert not [str(agreement) for agreement in found if agreement.error is None or agreement.error > 1e-3]


def test_the_check_of_stages_fails_for_a_model_that_computes_something_else(trained):
    other = load_model(trained)
    other.net.model.layers[1].mlp.down_proj.weight.data *= 1.5
    assert not next(
        iter(list(crosscheck.compared(other, load_model(trained), crosscheck.small_studies()[0]))[1:])
    ).passed


def patching(model, reference):
    """The verdict on the stage that path-patches heads."""
    _, found = islice(crosscheck.compared(model, reference, crosscheck.small_studies()[0]), 2)
    assert found.stage == "pairs patch"
    return found


@pytest.mark.parametrize(
    "spoil", [pretend.flip_the_ten_strongest_heads, pretend.give_nan, pretend.give_one_nan]
)
def test_the_check_of_stages_fails_for_a_few_wrong_numbers_and_for_nan(tmp_path, spoil):
    """The model has 48 heads, so that most are right even when ten are wrong."""
    folder = tiny.save(tiny.random_net("llama", num_hidden_layers=6), tmp_path / "model")
    model, reference = load_model(folder), load_model(folder)
    assert patching(model, reference).passed
    with pretend.faulty(model, "patch_to_logits", spoil):
        found = patching(model, reference)
    assert not found.passed and str(found).startswith("FAILED") and "patch_to_logits" in str(found)


def test_a_device_whose_passes_give_nan_fails_each_stage_with_the_reason(trained):
    model = load_model(trained)
    model.net.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output * torch.nan)
    found = patching(model, load_model(trained))
    assert not found.passed and "overflowed" in str(found)


def test_rounding_fails_no_stage_though_it_may_reorder_edges_that_are_nearly_tied(trained):
    model, generator = load_model(trained), torch.Generator().manual_seed(0)
    for weight in model.net.parameters():
        weight.data *= 1 + 1e-6 * torch.randn(weight.shape, generator=generator)
    found = list(crosscheck.compared(model, load_model(trained), crosscheck.small_studies()[0]))
    assert all(agreement.passed for agreement in found)
    assert max(agreement.error or 0 for agreement in found) > 0


def test_the_self_check_and_single_prompts(models):
    _, remote, here = models
    require_sound(remote)
    assert generate("3 plus", remote, zero="1.2").equals(generate("3 plus", here, zero="1.2"))
    assert activations("3 plus", remote).values == pytest.approx(activations("3 plus", here).values, abs=1e-5)


def test_a_knockout_shard_waits_for_the_device_under_fifty_times(models):
    device, remote, _ = models
    queries = [Query((1, 2, 3 + n, 4, 5), (6,)) for n in range(32)]
    means = unit_means(remote, MeanPlan([query.prompt for query in queries], "last"))
    heads = remote.shape.units("head")
    interventions = [Change(frozenset(heads[a:b]), "mean", "last") for a in range(5) for b in range(5, 13)]
    device.waits = 0
    ablate(remote, queries, interventions, means)
    assert 0 < device.waits < 50


@pytest.mark.parametrize(
    ("gigabytes", "gpus", "workers", "expected"),
    [
        (10, [2, 1], None, (3, 1)),
        (40, [4, 3], None, (3, 2)),
        (10, [1], 2, (2, 0.5)),
        (40, [1, 1, 1], None, "2 of this cluster's GPUs, and no node has more than 1"),
        (20, [2], 3, "at most 2 workers"),
    ],
)
def test_actors_are_placed_by_the_gpus_that_the_model_needs(gigabytes, gpus, workers, expected):
    info = SimpleNamespace(identity=Identity("big", "", "bfloat16", 0), memory=gigabytes * GB)
    nodes = [{"Alive": True, "Resources": {"GPU": count}} for count in gpus]
    if isinstance(expected, str):
        with pytest.raises(LesionError, match=expected):
            placement(info, nodes, workers, 24 * GB)
    else:
        assert placement(info, nodes, workers, 24 * GB) == expected


_LONG = tuple(100 + n * n % 97 for n in range(496))
_PAIRS = [Pair((*_LONG, n, 20, 30, 40), (*_LONG, n + 50, 21, 30, 40), (7,)) for n in range(1, 41)]
_APART = [
    Pair((*_LONG[:470], n, *_LONG[:29]), (*_LONG[:470], n + 50, *_LONG[:29]), (7,)) for n in range(1, 13)
]
_KNOCKOUTS = [
    Change(frozenset([Unit("head", 0, n % 4), Unit("neuron", 1, n)]), "zero", "last") for n in range(40)
]
_WORK = {
    "knockouts": lambda model: ablate(model, [pair.query for pair in _PAIRS[:24]], _KNOCKOUTS),
    "gradients": lambda model: importance(model, [Query((n, *_LONG), (7,)) for n in range(6)]),
    "pruning": lambda model: Gated(
        model, [pair.query for pair in _PAIRS * 6], np.zeros((3, 3, 64), np.float32), "last"
    ).with_only(np.arange(6)),
    "edges": lambda model: eap_ig(model, _APART, "logit"),
}


@pytest.mark.parametrize("work", _WORK)
def test_500_token_prompts_stay_within_the_free_memory(trained, monkeypatch, work):
    """Each needs several times this memory if its rows run all at once."""
    free, there = 60_000_000, load_model(trained)
    monkeypatch.setattr(hardware, "_free", lambda device: free)
    with pretend.second_device() as device:
        model = Model(replace(there.info, device="meta"), pretend.moved(there.net))
        _WORK[work](model)
    assert free / 20 < device.peak < free
