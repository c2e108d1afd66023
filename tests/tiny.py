"""Small tokenizers and models, built on the spot."""

import base64
import io
from functools import cache
from importlib.metadata import version
from itertools import islice

import sentencepiece
import torch
from packaging.version import Version
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lesion.core.data.papers import arithmetic
from lesion.core.data.papers.typos import Question
from lesion.core.data.papers.words import DEFAULT_PROMPT, SLOT, starter_words
from lesion.core.model.tokens import Tokens

WORDS = starter_words()[:24]
_TEMPLATES = [
    *(t for group in ("addition", "unseen", "subtraction") for t in arithmetic.templates(group)),
    *(t for operation in arithmetic.OPERATIONS for t in arithmetic.operation_templates(operation)),
]


@cache
def corpus():
    pools = {slot: text.split()[:3] for slot, text in arithmetic.definitions()["pools"].items()}
    pools |= {"name2": pools["name"], "YYY": ["173", "181"]}
    swapped = [other for t in arithmetic.templates("addition") for other in t.swapped()]
    sums = [
        p.prompt + p.answer for t in _TEMPLATES + swapped for p in islice(arithmetic.problems(t, pools, 0), 8)
    ]
    return (
        [DEFAULT_PROMPT.replace(SLOT, w.definition) + w.word + '".' for w in WORDS] * 4
        + sums
        + ["Größe 雪山"] * 9
    )


@cache
def byte_level(bos=False, split_digits=True):
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True)] * split_digits
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=800, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    return tokenizer


@cache
def sentencepiece_file():
    """A real SentencePiece BPE model with byte fallback, trained as Llama's was."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([line.replace("\n", " ") for line in corpus() if "雪" not in line]),
        model_writer=file,
        model_type="bpe",
        vocab_size=750,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return file.getvalue()


def llama_style(folder):
    """That model as transformers loads it: with a dummy prefix and BOS."""
    from transformers import LlamaTokenizer

    (folder / "tokenizer.model").write_bytes(sentencepiece_file())
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True).backend_tokenizer


def tiktoken_ranks():
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = sorted(byte_level(split_digits=False).get_vocab().items(), key=lambda entry: entry[1])[1:]
    return {bytes(byte_of[c] for c in token): rank for rank, (token, _) in enumerate(vocabulary)}


def tiktoken_file():
    return b"".join(base64.b64encode(token) + b" %d\n" % rank for token, rank in tiktoken_ranks().items())


def word_level():
    """A tokenizer that alters text, as it knows no spaces."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\s"), "removed")
    return tokenizer


_GROUPED = {"num_key_value_heads": 2}
_MIXED_WINDOWS = {
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
#: Each dense family's awkward settings: grouped heads, a head width that is not hidden / heads, caps, windows.
AWKWARD = {
    "gpt2": {"n_inner": 48, "scale_attn_by_inverse_layer_idx": True},
    "llama": {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 6,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": _GROUPED | {"head_dim": 16},
    "mistral": _GROUPED | {"sliding_window": 4},
    "gemma2": _GROUPED
    | {
        "head_dim": 12,
        "sliding_window": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 5,
    },
    "glm": _GROUPED | {"head_dim": 12},
    "glm4": _GROUPED | {"head_dim": 12},
    "phi": _GROUPED | {"qk_layernorm": True},
    "phi3": _GROUPED | {"sliding_window": 4},
    "gpt_neox": {"use_parallel_residual": True},
    "gemma3_text": _GROUPED | _MIXED_WINDOWS | {"head_dim": 12, "query_pre_attn_scalar": 5},
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | _MIXED_WINDOWS,
    "granite": _GROUPED
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "smollm3": _GROUPED | _MIXED_WINDOWS | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "ministral3": _GROUPED
    | {
        "head_dim": 12,
        "rope_parameters": {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4},
    },
    "gptj": {"n_inner": 48, "rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "num_layers": 3, "window_size": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "activation_function": "gelu"},
    "cohere": _GROUPED | {"use_qk_norm": True, "logit_scale": 0.7},
}
_ROUTED = _GROUPED | {"num_experts_per_tok": 2}
#: The same for mixtures of experts, which have heads and MLPs but no neurons.
EXPERTS = {
    "mixtral": _ROUTED | {"num_local_experts": 4, "sliding_window": 4},
    "qwen3_moe": _ROUTED
    | {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0], "head_dim": 16},
    "olmoe": _ROUTED | {"num_experts": 4, "clip_qkv": 1.5},
    "gpt_oss": _ROUTED | _MIXED_WINDOWS | {"num_local_experts": 4, "head_dim": 12},
}
#: Listed families that the installed transformers cannot serve. Its GPT-J computes attention in its own code.
TOO_NEW = {"gptj"} if Version(version("transformers")) < Version("5.27") else set()
for name in TOO_NEW:
    del AWKWARD[name]
FAMILIES = AWKWARD | EXPERTS
_RECURRENT = _GROUPED | {
    "num_hidden_layers": 5,
    "layer_types": ["linear_attention", "full_attention"] * 2 + ["linear_attention"],
    "head_dim": 16,
    **{
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
_SPARSE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_CONVOLVING = _GROUPED | {
    "num_hidden_layers": 5,
    "layer_types": ["conv", "full_attention"] * 2 + ["conv"],
    "conv_bias": True,
}
#: Families in which only some layers have heads.
HYBRIDS = {
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT | _SPARSE,
    "qwen3_next": _RECURRENT | _SPARSE,
    "lfm2": _CONVOLVING | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLVING
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_dense_layers": 1},
}
_TWO_WIDTHS = _GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 5.0,
}
#: Families whose heads are wider in some layers than in others.
UNEVEN = {
    "gemma4_text": _TWO_WIDTHS
    | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 810, "num_kv_shared_layers": 2},
    "gemma4_unified_text": _TWO_WIDTHS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}


def present(model, units):
    """Those of these units that the model has: in a mixture of experts, all but the neurons."""
    return type(units)(unit for unit in units if unit.kind != "neuron" or model.shape.neurons)


def random_net(family, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
    sizes |= {
        "vocab_size": 810,
        "max_position_embeddings": 160,
        "pad_token_id": None,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    net = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **sizes | (FAMILIES | HYBRIDS | UNEVEN).get(family, {}) | changes)
    )
    with torch.no_grad():  # large enough that every head, norm and bias matters
        for parameter in net.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
        for name, buffer in net.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    return net.eval()


def noisy_net(bias):
    """A Qwen2 whose first layer has large biases on the slowest rotations of q and k, as Qwen 2.5's has."""
    sizes = {
        "hidden_size": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "use_sliding_window": False,
    }
    net = random_net("qwen2", **sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.mul_(0.4 if parameter.dim() == 2 else 1)
        for projection in (net.model.layers[0].self_attn.q_proj, net.model.layers[0].self_attn.k_proj):
            projection.bias.view(-1, 2, 64)[..., -4:] = bias
    return net


_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 4,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
_SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]},
    "head_dim": 8,
}
#: For each multimodal type: its text model's family and settings, and its own.
MULTIMODAL = {
    "gemma3": ("gemma3_text", {}, {"vision_config": _VISION | {"image_size": 8}, "mm_tokens_per_image": 4}),
    "mistral3": (
        "mistral",
        {},
        {"vision_config": _VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False},
    ),
    "qwen2_5_vl": ("qwen2", _SECTIONS, {"vision_config": _QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_vl": ("qwen3", _SECTIONS, {"vision_config": _QWEN_VISION}),
    "qwen3_5": ("qwen3_5_text", {}, {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, {"vision_config": _QWEN_VISION}),
    "gemma4": (
        "gemma4_text",
        {"pad_token_id": 1},
        {"vision_config": _VISION | {"num_key_value_heads": 1, "head_dim": 8}},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"use_bidirectional_attention": "vision", "pad_token_id": 1},
        {},
    ),
}


def multimodal_net(kind="gemma3"):
    """A vision tower beside a text model, as Gemma 3 is from 4B up."""
    family, changes, own = MULTIMODAL[kind]
    text = random_net(family, **changes)
    settings = {
        key: value
        for key, value in text.config.to_dict().items()
        if key != "model_type" or kind == "mistral3"
    }
    net = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, text_config=settings, **own))
    net.model.language_model.load_state_dict(text.model.state_dict())
    return net.eval()


def with_lora(folder):
    """The model in a folder, under an adapter that changes it much."""
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()


#: A chat template that writes BOS and today's date, and trims messages, as Llama 3.2's does.
CHAT = (
    "{{ bos_token }}{{ strftime_now('%d %b %Y') }}\n"
    "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def chat_tokenizer(template=CHAT, bos=True):
    """`byte_level` with a template. Its one more token, `<|end|>`, has a row in every tiny model."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_level(bos=bos), bos_token="<|endoftext|>", eos_token="<|endoftext|>"
    )
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def save(net, folder, tokenizer=None, chat=False):
    net.save_pretrained(folder)
    wrapped = (
        chat_tokenizer() if chat else PreTrainedTokenizerFast(tokenizer_object=tokenizer or byte_level())
    )
    wrapped.save_pretrained(folder)
    return str(folder)


_CASTS = (torch.Tensor.to, torch.Tensor.float)


class _InFloat64(TorchFunctionMode):
    """Undoes the casts to float32 in a Llama's norms and rotary embedding."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return args[0].double() if func in _CASTS and result.dtype == torch.float32 else result


def trained_net():
    """A Llama taught the 24 words and a little arithmetic, so that whole studies have samples to work on.

    It learns in float64. In float32 each processor's rounding grows into a different model.
    """
    tokens, end = Tokens(byte_level()), byte_level().token_to_id('".')
    questions = [Question(tokens, DEFAULT_PROMPT, word) for word in WORDS]
    words = [(q.ids, (*q.answer, end)) for q in questions]
    problems = islice(arithmetic.drawn_evenly(_TEMPLATES, arithmetic.pools(tokens), 1), 1500)
    sums = [
        (query.prompt, query.answer)
        for problem in problems
        if len((query := problem.query(tokens)).prompt) < 26
    ]
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    net = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", **sizes, intermediate_size=80, vocab_size=810)
    ).double()
    optimiser = torch.optim.AdamW(net.parameters(), 3e-3)
    for step in range(160):
        batch = words[step % 2 :: 2] + [sums[n] for n in torch.randint(len(sums), (20,))]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + a) for p, a in batch], batch_first=True)
        rows, places = torch.tensor(
            [(n, len(p) - 1 + k) for n, (p, a) in enumerate(batch) for k in range(len(a))]
        ).T
        with _InFloat64():
            logits = net.lm_head(net.model(ids, use_cache=False).last_hidden_state[rows, places])
        torch.nn.functional.cross_entropy(logits, ids[rows, places + 1]).backward()
        optimiser.step()
        optimiser.zero_grad()
    return net.float().eval()
