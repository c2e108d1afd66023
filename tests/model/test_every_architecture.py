"""Every causal language model that transformers lists is checked on a tiny copy, or is refused with its reason.

This takes minutes, so it runs only with `LESION_EVERY_MODEL=1`. With `-s` it prints each outcome.
"""

import os
import re
import resource

import pytest
import tiny
import torch
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lesion.core import LesionError
from lesion.core.engine.batches import FINAL, record
from lesion.core.loading import loading
from lesion.core.model.spec import ModelSpec

KINDS = (
    list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) if os.environ.get("LESION_EVERY_MODEL") else ["gemma", "mamba"]
)
#: Settings without which the default configuration of a type does not run.
COMPLETED = {
    "deepseek_v2": {"num_experts_per_tok": 2, "n_routed_experts": 4},
    **{kind: {"head_dim": 128} for kind in ("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe")},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "nemotron": {"num_key_value_heads": 8},
}
REASONS = (
    "not a decoder|recurrent layers|in its own code|cannot find the heads|among other parts|an input of its own|"
    "failed the self-check|cannot run the self-check|transformers cannot (build|read)|different numbers of heads"
)


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_its_own_forward_pass_or_is_refused_before_any_weights(kind, tmp_path):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        AutoConfig.for_model(kind, **COMPLETED.get(kind, {})).save_pretrained(tmp_path)
    except Exception:  # some types have no default configuration
        (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    PreTrainedTokenizerFast(tokenizer_object=tiny.byte_level()).save_pretrained(tmp_path)
    try:
        model = loading.tiny_model(loading.describe(ModelSpec(str(tmp_path), "float32", "cpu"), here=False))
    except LesionError as error:
        print(f"\nOUTCOME {kind}: refused. {str(error).partition('Choose')[0]}")
        assert re.search(REASONS, str(error))
    else:
        print(f"\nOUTCOME {kind}: accepted.")
        if model is None and kind.startswith(
            "gemma4"
        ):  # its sizes differ by layer; test_uneven.py has tiny ones
            return
        ids = tuple(range(3, 40))
        with torch.no_grad():
            expected = model.net(torch.tensor([ids]), use_cache=False).logits[0]
            ours = model.logits(record(model, [ids], [0], [])[FINAL])
        assert (ours - expected).square().mean().sqrt() < 1e-4 * expected.std()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss <= max(peak, 2e6)  # kB
