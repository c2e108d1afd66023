"""What a configuration says of a model: its class, its family and its sizes. Remote code is never run."""

import copy
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from lesion.core.errors import LesionError
from lesion.core.loading import qwen_chatglm
from lesion.core.model.families import FAMILIES, Family, find_family
from lesion.core.model.hub import Source
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.model.units import UNIT_KINDS, Shape

SUPPORTED = f"Choose a model of the families {', '.join(FAMILIES)}, such as {DEFAULT_MODEL}."
#: The multimodal type whose text model we study alone.
MULTIMODAL = "gemma3"
_MLP_WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")


def _gemma3_text() -> Any:
    """A class that reads the text model of a multimodal checkpoint, and passes over the rest."""
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    name, base = "Gemma3TextOnlyForCausalLM", transformers.Gemma3ForCausalLM
    renames = {
        r"^language_model\.model\.": "model.",
        r"^language_model\.lm_head\.": "lm_head.",
        r"^model\.language_model\.": "model.",
    }
    mapping: list[Any] = [WeightRenaming(old, new) for old, new in renames.items()]
    register_checkpoint_conversion_mapping(name, mapping, overwrite=True)
    ignored = ["vision_tower", "multi_modal_projector"]
    return type(name, (base,), {"_keys_to_ignore_on_load_unexpected": ignored, "__module__": base.__module__})


def text_model(net: Any) -> Any:
    """A model itself; or, if it is multimodal, a language model that shares its text modules."""
    if net.config.model_type != MULTIMODAL:
        return net
    with torch.device("meta"):
        text = transformers.Gemma3ForCausalLM(net.config.text_config).eval()
    text.model, text.lm_head = net.model.language_model, net.lm_head
    text.config, text.generation_config = text.model.config, net.generation_config
    return text


def read(source: Source) -> tuple[Any, Any]:
    """The configuration, and the class that loads it."""
    name, raw = source.name, source.config
    kind = raw.get("model_type")
    if raw.get("quantization_config") or raw.get("quantization_bit"):
        raise LesionError(
            f"{name} is already quantised. Choose the original model, in precision 8bit or 4bit."
        )
    if kind in qwen_chatglm.FORMATS:
        return qwen_chatglm.FORMATS[kind].architecture(raw)
    if kind not in transformers.CONFIG_MAPPING:
        raise LesionError(
            f"{name} has the architecture {kind!r}, which transformers does not know, and Lesion never runs "
            f"a model's own code. {SUPPORTED}"
        )
    config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    if kind == MULTIMODAL:
        config.text_config.eos_token_id = raw.get("eos_token_id", config.text_config.eos_token_id)
        return config.text_config, _gemma3_text()
    encoder = (
        config.is_encoder_decoder
        or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        or getattr(config, "use_bidirectional_attention", False)
    )
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LesionError(f"{name} ({kind}) is not a decoder that predicts the next token. {SUPPORTED}")
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def family_of(net: Any) -> Family:
    if family := find_family(net.base_model):
        return family
    raise LesionError(f"Lesion cannot find the heads and MLPs of {net.config.model_type}. {SUPPORTED}")


def shape_of(net: Any, family: Family) -> Shape:
    def width(path: str) -> int:
        module = layers[0].get_submodule(path)
        return int(getattr(module, "in_features", None) or module.nx)  # GPT-2's Conv1D calls it nx

    config, layers = net.config, net.base_model.get_submodule(family.layers)
    limits = [getattr(config, "max_position_embeddings", None) or 2048]
    # Past this length Phi-3 rescales its rotary by the longest row, so a row would depend on its batch.
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    if config.model_type not in FAMILIES:  # the self-check's prompts are too short to try its window
        limits += [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")]
    return Shape(
        layers=len(layers),
        heads=config.num_attention_heads,
        head_width=width(UNIT_KINDS["head"].module(family)) // config.num_attention_heads,
        neurons=0 if family.experts else width(f"mlp.{family.down}"),
        hidden=config.hidden_size,
        context=min(limit for limit in limits if limit),
    )


def counts(net: Any) -> tuple[int, int]:
    """All parameters, and those that are never quantised: the embeddings', and any experts'."""
    kept = {net.get_input_embeddings().weight, net.get_output_embeddings().weight}
    kept |= {parameter for parameter in net.parameters() if parameter.dim() == 3}
    return sum(parameter.numel() for parameter in net.parameters()), sum(table.numel() for table in kept)


def tiny_copy(config: Any, architecture: Any, shape: Shape) -> Any | None:
    """A narrow model with random weights and all the other settings; `None` if it cannot be made to run."""
    by_layer = {
        key: value
        for key, value in vars(config).items()
        if isinstance(value, list) and len(value) == shape.layers and key != "architectures"
    }
    # Enough layers for one of each kind.
    firsts = [values.index(value) + 1 for values in by_layer.values() for value in values]
    layers, heads = min(shape.layers, max([3, *firsts])), min(shape.heads, 4)
    grouped = (getattr(config, "num_key_value_heads", None) or shape.heads) < shape.heads
    sizes: dict[str, Any] = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(1, heads // 2) if grouped else heads,
        "hidden_size": heads * (shape.hidden // shape.heads),
        "vocab_size": 128,
        "pad_token_id": None,
        **dict.fromkeys(_MLP_WIDTHS, 32),
        **{key: values[:layers] for key, values in by_layer.items()},
    }
    small = copy.deepcopy(config)
    try:
        small.update({key: value for key, value in sizes.items() if getattr(small, key, None) is not None})
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            net = architecture(small).float().eval()
            for parameter in net.parameters():  # so that every norm, gate and bias matters
                parameter.add_(torch.randn_like(parameter) / parameter.shape[-1:].numel() ** 0.5)
            net(torch.tensor([[1, 2]]), use_cache=False)
    except Exception:  # its sizes depend on each other in some other way, which says nothing against it
        return None
    return net
