"""A model that the user holds, and changes after handing it over."""

import pytest
import tiny
import torch

from lesion.core import LesionError, ask, load_model
from lesion.core.loading import user_model
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.answers import Pair

PAIRS = [Pair((1, 2, 3), (4, 5, 3), (6,))]


@pytest.fixture
def net():
    return tiny.random_net("llama")


@pytest.fixture
def model(net):
    return load_model(net, tiny.chat_tokenizer())


class Doubled(torch.nn.SiLU):
    def forward(self, values):
        return 2 * super().forward(values)


KNOWABLE = {
    "weights": lambda net: net.model.layers[1].mlp.up_proj.weight.data.mul_(2),
    "a buffer": lambda net: net.model.rotary_emb.inv_freq.mul_(2),
    "an attribute": lambda net: setattr(net.model.layers[1].self_attn, "scaling", 2.0),
    "a module of torch's": lambda net: setattr(net.model.layers[1].mlp, "act_fn", torch.nn.Tanh().eval()),
    "the precision": lambda net: net.bfloat16(),
}
UNKNOWABLE = {
    "a hook": lambda net: net.model.layers[1].mlp.register_forward_hook(lambda _, args, out: 2 * out),
    "a hook before": lambda net: net.model.layers[1].mlp.register_forward_pre_hook(
        lambda _, args: 2 * args[0]
    ),
    "a patched forward": lambda net: setattr(net.model.layers[1].mlp, "forward", lambda values: values),
    "a module of the user's": lambda net: setattr(net.model.layers[1].mlp, "act_fn", Doubled().eval()),
}


@pytest.mark.parametrize("change", KNOWABLE | UNKNOWABLE)
def test_a_changed_model_has_another_identity(net, model, change):
    before = patch_to_logits(model, PAIRS)["change"]
    (KNOWABLE | UNKNOWABLE)[change](net)
    now = user_model.current(model)
    assert now.info.identity != model.info.identity
    assert abs(patch_to_logits(now, PAIRS)["change"] - before).max() > 1e-4
    assert now.info.identity.storable == (change in KNOWABLE)
    assert (user_model.current(now).info.identity == now.info.identity) == (change in KNOWABLE)


def test_a_hook_on_every_module_and_a_patched_class_are_seen(net, model, monkeypatch):
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not user_model.current(model).info.identity.storable
    assert user_model.current(model) is model
    monkeypatch.setattr(type(net.model.layers[0].mlp), "forward", lambda self, values: values)
    assert not user_model.current(model).info.identity.storable


def test_using_a_model_does_not_change_its_identity(net, model):
    patch_to_logits(model, PAIRS, exact=2)
    net(torch.tensor([[1, 2]]), output_hidden_states=True)
    net.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
    assert user_model.current(model) is model
    assert load_model(tiny.random_net("llama"), tiny.chat_tokenizer()).info.identity == model.info.identity
    assert load_model(net, tiny.chat_tokenizer(bos=False)).info.identity != model.info.identity


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_family_is_taken_for_the_users_own_code(family):
    assert not user_model._runs_own_code(tiny.random_net(family))


def test_a_hook_that_our_passes_would_misapply_is_refused(net, model):
    def steer_last_token(_, args, output):
        output[:, -1] += 1

    steered = net.model.layers[1].mlp.register_forward_hook(steer_last_token)
    with steered, pytest.raises(LesionError, match="treat every token alike"):
        user_model.current(model)
    doubled = net.model.layers[0].register_forward_pre_hook(lambda _, args: (2 * args[0],))
    with doubled, pytest.raises(LesionError, match="hook an MLP or a projection"):
        user_model.current(model)


def test_training_mode_is_refused_even_in_one_module():
    net = tiny.random_net("gpt2")
    model = load_model(net, tiny.chat_tokenizer())
    expected = ask("Snow is", model)
    net.transformer.h[1].mlp.train()
    for attempt in (lambda: ask("Snow is", model), lambda: user_model.current(model)):
        with pytest.raises(LesionError, match=r"training mode.*model\.eval\(\)"):
            attempt()
    net.eval()
    assert ask("Snow is", model).equals(expected)


def test_a_model_loaded_by_name_in_inference_mode_has_gradients(folder_of, llama):
    with torch.inference_mode():
        model, users_own = load_model(folder_of("llama")), tiny.random_net("llama")
    estimates = [patch_to_logits(each, PAIRS, exact=1)["estimate"] for each in (model, llama)]
    assert (estimates[0] == estimates[1]).all()
    with pytest.raises(LesionError, match="Load it outside that mode"):
        patch_to_logits(load_model(users_own, tiny.chat_tokenizer()), PAIRS, exact=1)


def test_two_handles_to_one_model_take_turns(net, model):
    assert load_model(net, tiny.chat_tokenizer()).lock is model.lock


def test_a_change_of_the_special_tokens_is_seen(net):
    tokenizer = tiny.chat_tokenizer()
    model = load_model(net, tokenizer)
    net.generation_config.eos_token_id = [0, 77]
    assert 77 in (model := user_model.current(model)).tokens.endings
    tokenizer.bos_token = "<|end|>"
    assert user_model.current(model).tokens.framed(chat=True).prompt("Hello").startswith("<|end|>")


def test_asking_again_reads_no_weights_first_and_still_follows_every_change(net, model, monkeypatch):
    before = ask("3 plus 4 is", model)
    with monkeypatch.context() as patch:
        patch.delattr(user_model, "_revision")
        net.model.norm.weight.data.mul_(2)
        after = ask("3 plus 4 is", model)
    assert not after.equals(before) and after.equals(
        ask("3 plus 4 is", load_model(net, tiny.chat_tokenizer()))
    )

    def steer_last_token(_, args, output):
        output[:, -1] += 1

    with (
        net.model.layers[1].mlp.register_forward_hook(steer_last_token),
        pytest.raises(LesionError, match="alike"),
    ):
        ask("3 plus 4 is", model)
