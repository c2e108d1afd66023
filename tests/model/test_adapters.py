"""LoRA adapters, against the model that PEFT merges."""

import json

import peft
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from lesion.core import LesionError, load_model
from lesion.core.engine import adapters, kernels
from lesion.core.engine.batches import FINAL, record
from lesion.core.loading import loading, user_model
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model import hub, sizes
from lesion.core.model.answers import Pair
from lesion.core.model.spec import ModelSpec
from lesion.core.runs import upgrade

PAIRS = [Pair((n, 20, 30, 40), (n + 9, 21, 30, 40), (7,)) for n in range(1, 4)]


def merged_into_both(name, revision):
    return upgrade.merged_into_both({"name": name, "revision": revision, "precision": "float32"})


def effects(model):
    return patch_to_logits(model, PAIRS)["change"]


@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.03), ("8bit", 0.06), ("4bit", 0.5)]
)
def test_an_adapters_folder_equals_the_merged_model(folder_of, llama, tmp_path, precision, error):
    adapted = tiny.with_lora(folder_of("llama"))
    adapted.save_pretrained(tmp_path)
    model = load_model(tmp_path, precision=precision)
    expected = effects(load_model(adapted.merge_and_unload(), tiny.chat_tokenizer()))

    def distance(found):
        return torch.tensor(found - expected).norm() / torch.tensor(expected).norm()

    assert distance(effects(model)) < error < distance(effects(llama))
    assert model.info.identity.name == str(tmp_path)
    assert sizes.size_of(str(tmp_path)) == sizes.size_of(folder_of("llama"))


def test_an_adapter_of_a_multimodal_model_applies_to_its_text_model(tmp_path):
    adapted = tiny.with_lora(tiny.save(tiny.multimodal_net(), tmp_path / "base"))
    adapted.save_pretrained(tmp_path / "adapter")
    expected = effects(load_model(adapted.merge_and_unload(), tiny.chat_tokenizer()))
    assert effects(load_model(tmp_path / "adapter")) == pytest.approx(expected, abs=1e-5)


def test_a_peft_model_in_memory_equals_the_merged_model_and_is_left_unmerged(folder_of, llama):
    adapted = tiny.with_lora(folder_of("llama"))
    model = load_model(adapted, tiny.chat_tokenizer())
    found, matrix = effects(model), kernels.matrix(model.projection(1))
    assert model.info.identity.storable
    with adapted.disable_adapter():
        without = user_model.current(model)
        assert without.info.identity != model.info.identity
        assert effects(without) == pytest.approx(effects(llama), abs=1e-5)
    merged = load_model(adapted.merge_and_unload(), tiny.chat_tokenizer())
    assert found == pytest.approx(effects(merged), abs=1e-5)
    torch.testing.assert_close(matrix, merged.projection(1).weight)


def test_a_run_is_tied_to_the_adapter_and_to_its_base(tmp_path):
    base = tiny.save(tiny.random_net("llama"), tmp_path / "base")
    tiny.with_lora(base).save_pretrained(tmp_path / "adapter")
    spec = ModelSpec(str(tmp_path / "adapter"))
    info = loading.describe(spec)
    assert loading.describe(info.spec).identity == info.identity
    tiny.save(tiny.random_net("llama", rms_norm_eps=0.1), base)
    assert loading.describe(spec).identity != info.identity
    with pytest.raises(LesionError, match=r"is an adapter on .* have changed"):
        loading.describe(info.spec)


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING, and Lesion reads only LoRA"),
        ({"task_type": "SEQ_CLS"}, "not trained to predict the next token"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/away"}, "adapter on /moved/away.*neither a folder"),
        ({"r": 3}, "does not fit its base model"),
        ({"target_modules": ["o_proj", "k_proj"]}, "does not fit its base model .it lacks"),
        ({"target_modules": ["o_proj"]}, "does not fit its base model .the model has no"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(folder_of, tmp_path, change, sentence):
    tiny.with_lora(folder_of("llama")).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(LesionError, match=sentence):
        load_model(tmp_path)


def test_prompt_tuning_in_memory_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(LesionError, match="kind PROMPT_TUNING"):
        load_model(peft.get_peft_model(tiny.random_net("llama"), config).eval(), tiny.chat_tokenizer())


#: Adapters that change the embedding, the unembedding or both.
ENDS = {
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "both": {"target_modules": r".*(embed_tokens|lm_head)"},
    "both, tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "head, by DoRA": {"target_modules": ["lm_head"], "use_dora": True},
    "a trained copy of the head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}
quiet_peft = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Its weights are exact in bfloat16."""
    net = tiny.random_net("llama", tie_word_embeddings=True).bfloat16().float()
    return tiny.save(net, tmp_path_factory.mktemp("tied"))


def trained_on(base, folder, **options):
    """An adapter as PEFT itself loads it from its folder."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(r=2, **options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder).eval()


@quiet_peft
@pytest.mark.parametrize("how", ["float32", "bfloat16", "held"])
@pytest.mark.parametrize("end", ENDS)
def test_an_adapter_on_tied_embeddings_gives_pefts_own_logits(tied, tmp_path, end, how):
    adapted, ids = trained_on(tied, tmp_path, **ENDS[end]), (5, 20, 30, 40)
    expected = adapted(torch.tensor([ids])).logits[0, -1].detach()
    model = (
        load_model(adapted, tiny.chat_tokenizer()) if how == "held" else load_model(tmp_path, precision=how)
    )
    with model.locked():
        final = record(model, [ids], [3], [])[FINAL]
        every, some = model.logits(final)[0], model.logit(final.expand(3, -1), [7, 8, 9])
    error = 0.02 if (end, how) == ("a trained copy of the head", "bfloat16") else 1e-4  # the copy is rounded
    torch.testing.assert_close(every, expected, atol=error, rtol=0)
    torch.testing.assert_close(some, expected[7:10], atol=error, rtol=0)


@quiet_peft
def test_the_self_check_refuses_a_merge_that_changes_the_model(tied, tmp_path, monkeypatch):
    trained_on(tied, tmp_path, **ENDS["embedding"])
    monkeypatch.setattr(adapters, "merged", lambda adapted: adapted.merge_and_unload())
    with pytest.raises(LesionError, match="'our pass equals the model's own logits' is off"):
        load_model(tmp_path)


def test_the_self_check_runs_the_wrapper_that_the_user_gave(folder_of):
    adapted = tiny.with_lora(folder_of("llama"))
    adapted.register_forward_hook(lambda _, args, output: type(output)(logits=2 * output.logits))
    with pytest.raises(LesionError, match="'our pass equals the model's own logits' is off"):
        load_model(adapted, tiny.chat_tokenizer())


@quiet_peft
@pytest.mark.parametrize("end", ["head", "embedding", "both", "both, tied", "a trained copy of the head"])
def test_what_was_stored_of_a_merge_into_both_ends_is_not_served(tied, folder_of, tmp_path, end):
    """Such a run names the two revisions alone. Any other adapter keeps that name, and so its results."""
    for base in (tied, folder_of("llama")):
        trained_on(base, tmp_path, **ENDS[end])
        name, wrong = str(tmp_path), base == tied and "copy" not in end
        stored = "+".join(source.revision for source in hub.locate(name, None))
        info = loading.describe(ModelSpec(name, revision=stored))
        assert (info.identity.revision != stored) == wrong == merged_into_both(name, stored)
        assert loading.describe(info.spec).identity == info.identity
        assert not merged_into_both(name, info.identity.revision)


KINDS = {
    "DoRA": {"use_dora": True},
    "LoRA on the head": {"target_modules": ["lm_head", "q_proj"]},
    "trainable tokens": {"trainable_token_indices": [20, 30, 7]},
    "PiSSA": {"init_lora_weights": "pissa"},
    "added tokens": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "added tokens, saved with the base": {},
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "8bit", "4bit"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_equals_peft_or_gets_the_true_reason(tmp_path, kind, precision):
    tied = kind in ("trainable tokens", "added tokens, saved with the base")
    base = tiny.save(tiny.random_net("llama", tie_word_embeddings=tied).bfloat16(), tmp_path / "base")
    net, ids = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), (5, 20, 30, 40)
    if kind.startswith("added"):
        net.resize_token_embeddings(816, mean_resizing=False)
        ids += (815,)
    adapted = peft.get_peft_model(
        net, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"]} | KINDS[kind])
    )
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
            parameter.add_(0.3 * torch.randn_like(parameter))
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=kind.endswith("the base"))
        expected = adapted.eval()(torch.tensor([ids])).logits[0]
    if (kind == "PiSSA" and precision != "float32") or (kind == "DoRA" and precision.endswith("bit")):
        with pytest.raises(
            LesionError, match=f"{kind}.* computed from the base model's own weights.* float32"
        ):
            loading.describe(ModelSpec(str(tmp_path / "adapter"), precision))
        return
    model = load_model(tmp_path / "adapter", precision=precision)
    found = model.logits(record(model, [ids], [0], [])[FINAL])
    limit = {"float32": 1e-4, "bfloat16": 0.01, "8bit": 0.06, "4bit": 0.6}[precision]
    assert (found - expected).norm() < limit * expected.norm()
    assert model.info.config.vocab_size == expected.shape[1]


@quiet_peft
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("trained", [["embed_tokens", "lm_head"], ["embed_tokens"], ["lm_head"]])
def test_added_tokens_that_are_saved_with_pefts_defaults_give_pefts_own_logits(tmp_path, tied, trained):
    base, ids = tiny.save(tiny.random_net("llama", tie_word_embeddings=tied), tmp_path / "base"), (5, 815, 30)

    def resized():
        net = AutoModelForCausalLM.from_pretrained(base)
        net.resize_token_embeddings(816, mean_resizing=False)
        return net

    adapted = peft.get_peft_model(
        resized(), peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=trained)
    )
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    adapted.save_pretrained(tmp_path / "adapter")
    expected = (
        peft.PeftModel.from_pretrained(resized(), tmp_path / "adapter").eval()(torch.tensor([ids])).logits[0]
    )
    model = load_model(tmp_path / "adapter")
    torch.testing.assert_close(
        model.logits(record(model, [ids], [0], [])[FINAL]), expected, atol=1e-4, rtol=0
    )
