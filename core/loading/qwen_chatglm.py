"""Qwen-7B and ChatGLM2-6B, read from their original files into transformers' own classes.

Their remote code does not run on transformers 5, and Lesion would not run it if it did.
"""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, processors

from lesion.core.errors import LesionError

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205))]
_CHATGLM_SPECIALS = ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"]


def _converting(base: Any, name: str, renames: dict[str, str], fused: str) -> Any:
    """A subclass that renames weights as it loads them, and cuts the fused one into Q, K and V."""
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Split, WeightConverter, WeightRenaming

    mapping: list[Any] = [WeightRenaming(old, new) for old, new in renames.items()]
    for part in ("weight", "bias"):
        targets = [f"self_attn.{which}_proj.{part}" for which in "qkv"]
        mapping.append(WeightConverter(f"{fused}.{part}", targets, operations=[Split(dim=0)]))
    register_checkpoint_conversion_mapping(name, mapping, overwrite=True)
    ignored = {"_keys_to_ignore_on_load_unexpected": ["inv_freq"], "__module__": base.__module__}
    return type(name, (base,), ignored)


def _require(raw: dict[str, Any], **expected: Any) -> None:
    """Refuse the relatives of these two models whose arithmetic differs."""
    for key, value in expected.items():
        if raw.get(key, value) != value:
            raise LesionError(
                f"This {raw['model_type']} checkpoint sets {key} to {raw[key]!r}, and Lesion reads only the "
                f"layout in which it is {value!r}. Choose Qwen/Qwen-7B or zai-org/chatglm2-6b."
            )


def _qwen(raw: dict[str, Any]) -> tuple[Any, Any]:
    from transformers import Qwen2Config, Qwen2ForCausalLM

    _require(raw, no_bias=True, rotary_pct=1.0, scale_attn_weights=True, visual=None)
    config = Qwen2Config(
        vocab_size=raw["vocab_size"],
        hidden_size=raw["hidden_size"],
        intermediate_size=raw["intermediate_size"] // 2,
        num_hidden_layers=raw["num_hidden_layers"],
        num_attention_heads=raw["num_attention_heads"],
        num_key_value_heads=raw["num_attention_heads"],
        # Past seq_length the original rescales its rotary and its attention, and Qwen2 does not.
        max_position_embeddings=raw["seq_length"],
        rms_norm_eps=raw["layer_norm_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": float(raw["rotary_emb_base"])},
        tie_word_embeddings=False,
    )
    renames = {
        r"transformer\.wte\.": "model.embed_tokens.",
        r"transformer\.ln_f\.": "model.norm.",
        r"transformer\.h\.": "model.layers.",
        r"\.ln_1\.": ".input_layernorm.",
        r"\.ln_2\.": ".post_attention_layernorm.",
        r"\.attn\.c_proj\.": ".self_attn.o_proj.",
        r"\.mlp\.w1\.": ".mlp.up_proj.",
        r"\.mlp\.w2\.": ".mlp.gate_proj.",
        r"\.mlp\.c_proj\.": ".mlp.down_proj.",
    }
    return config, _converting(Qwen2ForCausalLM, "OriginalQwenForCausalLM", renames, "attn.c_attn")


def _chatglm2(raw: dict[str, Any]) -> tuple[Any, Any]:
    from transformers import GlmConfig, GlmForCausalLM

    _require(
        raw,
        rmsnorm=True,
        post_layer_norm=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        rope_ratio=1,
        position_encoding_2d=False,
        pre_seq_len=None,
    )
    heads = raw["num_attention_heads"]
    config = GlmConfig(
        vocab_size=raw["padded_vocab_size"],
        hidden_size=raw["hidden_size"],
        intermediate_size=raw["ffn_hidden_size"],
        num_hidden_layers=raw["num_layers"],
        num_attention_heads=heads,
        num_key_value_heads=raw["multi_query_group_num"] if raw["multi_query_attention"] else heads,
        head_dim=raw["kv_channels"],
        max_position_embeddings=raw["seq_length"],
        rms_norm_eps=raw["layernorm_epsilon"],
        attention_bias=raw["add_qkv_bias"],
        pad_token_id=None,
        eos_token_id=raw["eos_token_id"],
    )
    renames = {
        r"transformer\.embedding\.word_embeddings\.": "model.embed_tokens.",
        r"transformer\.encoder\.final_layernorm\.": "model.norm.",
        r"transformer\.encoder\.layers\.": "model.layers.",
        r"transformer\.output_layer\.": "lm_head.",
        r"\.self_attention\.dense\.": ".self_attn.o_proj.",
        r"\.dense_h_to_4h\.": ".gate_up_proj.",
        r"\.dense_4h_to_h\.": ".down_proj.",
    }
    fused = "self_attention.query_key_value"
    return config, _converting(GlmForCausalLM, "OriginalChatGlmForCausalLM", renames, fused)


def _qwen_tokenizer(path: Path) -> Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    # Read here because tiktoken's reader keeps a copy by path, and would miss a change to the file.
    lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    converter: Any = TikTokenConverter(str(path), _QWEN_PATTERN, extra_special_tokens=_QWEN_SPECIALS)
    converter.load_tiktoken_bpe = lambda _: ranks
    tokenizer = converter.converted()
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _chatglm2_tokenizer(path: Path) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2
    from transformers.tokenization_utils_base import generate_merges

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise LesionError(f"{path} is not a BPE model, as ChatGLM2's is. Use the original tokenizer.model.")
    vocabulary = {entry.piece: n for n, entry in enumerate(proto.pieces)}
    scores = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    merges = generate_merges(vocabulary, scores)
    # Bracketed, and in the plain vocabulary, so that no text (such as "people") can yield one.
    specials = {f"<{name}>": len(vocabulary) + n for n, name in enumerate(_CHATGLM_SPECIALS)}
    unknown = proto.trainer_spec.unk_piece
    tokenizer = Tokenizer(
        models.BPE(vocabulary | specials, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    spec = proto.normalizer_spec
    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<[gMASK]> <sop> $A",
        special_tokens=[(name, specials[name]) for name in ("<[gMASK]>", "<sop>")],
    )
    return tokenizer


@dataclass(frozen=True)
class Format:
    architecture: Callable[[dict[str, Any]], tuple[Any, Any]]
    tokenizer_file: str
    tokenizer: Callable[[Path], Tokenizer]


FORMATS = {
    "qwen": Format(_qwen, "qwen.tiktoken", _qwen_tokenizer),
    "chatglm": Format(_chatglm2, "tokenizer.model", _chatglm2_tokenizer),
}
