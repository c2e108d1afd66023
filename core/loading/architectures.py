"""What a configuration says of a model: its class, its family and its sizes. Remote code is never run."""

import copy
import re
import sys
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from lesion.core.errors import LesionError, first_line
from lesion.core.loading import qwen_chatglm
from lesion.core.model import nearest
from lesion.core.model.families import FAMILIES, MULTIMODAL, Family, find_family, listed_rows
from lesion.core.model.hub import Source
from lesion.core.model.units import UNIT_KINDS, Shape

#: How multimodal checkpoints begin the names of their text model's weights, and how a language model does.
_TEXT_NAMES = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}
#: The sizes that a tiny copy has, under each name that a configuration may give them.
_TINY = {
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("shared_intermediate_size", "prefix_dense_intermediate_size", "ffn_dim", "n_inner"), 32),
    "vocab_size": 128,
    "pad_token_id": None,
}
_MOST_TINY_PARAMETERS = 1.5e8


def _text_config(config: Any) -> Any:
    """Return the configuration of a multimodal model's text model, as a language model by itself has it."""
    text = copy.deepcopy(config.text_config)
    if kind := MULTIMODAL[config.model_type]:
        values = {key: value for key, value in text.to_dict().items() if key != "model_type"}
        values["rope_parameters"] = {
            k: v for k, v in text.rope_parameters.items() if "mrope" not in f"{k}{v}"
        }
        text = AutoConfig.for_model(kind, **values)
    text.tie_word_embeddings = getattr(
        config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False)
    )
    return text


def text_name(module: str) -> str:
    """Return a module's name in the text model alone, given its name in any checkpoint."""
    name = f"{module}."
    for old, new in _TEXT_NAMES.items():
        name = re.sub(old, new, name)
    return name.removesuffix(".")


def _text_only(base: Any) -> Any:
    """Return a class that reads the text model of a multimodal checkpoint, and passes over the rest."""
    from transformers.conversion_mapping import (
        get_checkpoint_conversion_mapping,
        register_checkpoint_conversion_mapping,
    )
    from transformers.core_model_loading import WeightRenaming

    name = f"TextOnly{base.__name__}"
    mapping: list[Any] = [WeightRenaming(old, new) for old, new in _TEXT_NAMES.items()]
    mapping += get_checkpoint_conversion_mapping(base.config_class.model_type) or []
    register_checkpoint_conversion_mapping(name, mapping, overwrite=True)
    ignored = [
        "vision_tower",
        "visual",
        "audio_tower",
        "embed_vision",
        "embed_audio",
        "multi_modal_projector",
        "^mtp",
    ]
    return type(name, (base,), {"_keys_to_ignore_on_load_unexpected": ignored, "__module__": base.__module__})


def text_model(net: Any) -> Any:
    """Return a model itself or, if it is multimodal, a language model that shares its text modules."""
    if net.config.model_type not in MULTIMODAL:
        return net
    config = _text_config(net.config)
    architecture: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        text = architecture(config).eval()
    text.model, text.lm_head = net.model.language_model, net.lm_head
    text.config, text.generation_config = text.model.config, net.generation_config
    return text


def read(source: Source) -> tuple[Any, Any]:
    """Return a model's configuration, without any quantisation, and the class that loads it."""
    name, raw = source.name, source.config
    kind = raw.get("model_type")
    source.require_readable()
    if kind in qwen_chatglm.FORMATS:
        return qwen_chatglm.FORMATS[kind].architecture(raw)
    if not source.gguf and kind not in transformers.CONFIG_MAPPING:
        raise LesionError(
            f"{name} has the architecture {kind!r}, which transformers does not know, and Lesion never runs "
            f"a model's own code. {nearest.of_type(kind)}"
        )
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False, gguf_file=source.gguf)
    except Exception as error:  # a stranger's configuration can raise anything
        remedy = source.instead() if source.gguf else "Mend its config.json."
        raise LesionError(
            f"transformers cannot read the configuration of {name} ({first_line(error)}). {remedy}"
        ) from error
    for own in (config, getattr(config, "text_config", None) or config):
        vars(own).pop("quantization_config", None)
    if config.model_type not in MULTIMODAL:
        return config, architecture_of(name, config)
    text = _text_config(config)
    text.eos_token_id = raw.get("eos_token_id", text.eos_token_id)
    return text, _text_only(architecture_of(name, text))


def architecture_of(name: str, config: Any) -> Any:
    """Return the class of a language model, or refuse one of which the configuration says that it cannot work."""
    kind, text = config.model_type, getattr(config, "text_config", None) or config
    encoder = (
        config.is_encoder_decoder
        or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        or getattr(config, "use_bidirectional_attention", False) in (True, "all")
    )
    uneven = getattr(text, "hidden_size_per_layer_input", 0) or getattr(text, "num_kv_shared_layers", 0)
    if uneven and kind not in FAMILIES:
        why = (
            "gives each layer an input of its own, or shares keys and values between layers, and of such models "
            "Lesion runs only Gemma 4"
        )
    elif text is not config and not encoder:
        why = f"has its language model ({text.model_type}) among other parts, and Lesion cannot take that one out"
    elif encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        why = "is not a decoder that predicts the next token"
    else:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    raise LesionError(f"{name} ({kind}) {why}. {nearest.of_type(kind)}")


def skeleton(name: str, config: Any, architecture: Any) -> Any:
    """Return the model's modules, with no weights."""
    try:
        with torch.device("meta"):
            return architecture(config)
    except Exception as error:  # a stranger's configuration can raise anything
        raise LesionError(
            f"transformers cannot build {name} from its configuration ({first_line(error)}). "
            f"{nearest.of_type(config.model_type)}"
        ) from error


def _obstacle(net: Any, family: Family | None) -> str | None:
    """Return what keeps Lesion's passes from running a model, to follow its name."""
    if net.config.model_type == "opt" and (
        family is None or net.config.word_embed_proj_dim != net.config.hidden_size
    ):
        return "normalises or projects its residual stream itself, as OPT-350M does, so no unit simply adds to it"
    if family in listed_rows(net.config.model_type):
        return None
    classes = " ".join({type(module).__name__ for module in net.modules()})
    if found := re.search(
        r"\w*(Mamba|Rwkv|LSTM|Recurrent|ShortConv|Delta|LinearAtt|LightningAtt)\w*", classes
    ):
        return f"has recurrent layers ({found[0]}), and of those Lesion runs only Qwen 3.5's, Qwen3-Next's and LFM2's"
    if "ALL_ATTENTION_FUNCTIONS" not in vars(sys.modules[type(net).__module__]):
        return "computes attention in its own code, and not through the interface by which Lesion reads and packs it"
    if (
        family
        and len({module.weight.shape for name, module in net.named_modules() if name.endswith(".o_proj")}) > 1
    ):
        return "has layers with different numbers of heads, and Lesion's maps need the same in each"
    if family is None:
        lacked = (FAMILIES.get(net.config.model_type) or Family()).lacking(net.base_model)
        return f"is laid out as no family that Lesion knows, so it cannot find the heads and MLPs: it lacks `{lacked}`"
    return None


def family_of(net: Any) -> Family:
    family = find_family(net.base_model)
    if why := _obstacle(net, family):
        raise LesionError(
            f"This model ({net.config.model_type}) {why}. {nearest.of_type(net.config.model_type)}"
        )
    assert family is not None
    return family


def shape_of(net: Any, family: Family) -> Shape:
    """Return a model's sizes. If its MLPs differ in width it has no neurons, as a map needs the same in each layer."""

    def widths(path: str) -> set[int]:
        modules = [layer.get_submodule(path) for layer in layers if not family.is_recurrent(layer)]
        return {
            int(getattr(own, "in_features", None) or own.nx) for own in modules
        }  # GPT-2's Conv1D calls it nx

    config, layers = net.config, net.base_model.get_submodule(family.layers)
    limits = [getattr(config, "max_position_embeddings", None) or 2048]
    # Past this length Phi-3 rescales its rotary by the longest row, so a row would depend on its batch.
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    if config.model_type not in FAMILIES and config.model_type.removesuffix("_text") not in MULTIMODAL:
        # The self-check's prompts are too short to try its window.
        limits += [
            getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "index_topk")
        ]
    return Shape(
        layers=len(layers),
        heads=config.num_attention_heads,
        head_width=max(widths(UNIT_KINDS["head"].module(family))) // config.num_attention_heads,
        neurons=0 if family.experts or len(widths(family.down)) > 1 else max(widths(family.down)),
        hidden=config.hidden_size,
        context=min(limit for limit in limits if limit),
        recurrent=tuple(number for number, layer in enumerate(layers) if family.is_recurrent(layer)),
    )


def counts(net: Any) -> tuple[int, int]:
    """All parameters, and those that are never quantised: the embeddings', and any experts'."""
    kept = {module.weight for module in net.modules() if isinstance(module, torch.nn.Embedding)}
    kept.add(net.get_output_embeddings().weight)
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
        **_TINY,
        **{key: values[:layers] for key, values in by_layer.items()},
    }
    small = copy.deepcopy(config)
    try:
        small.update({key: value for key, value in sizes.items() if getattr(small, key, None) is not None})
        for tower in filter(None, (getattr(small, name, None) for name in ("vision_config", "audio_config"))):
            tower.update({depth: 1 for depth in ("num_hidden_layers", "num_blocks") if hasattr(tower, depth)})
        with torch.device("meta"):
            if architecture(small).num_parameters() > _MOST_TINY_PARAMETERS:
                return None
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            net = architecture(small).float().eval()
            for parameter in net.parameters():  # so that every norm, gate and bias matters
                parameter.add_(torch.randn_like(parameter) / parameter.shape[-1:].numel() ** 0.5)
            net(torch.tensor([[1, 2]]), use_cache=False)
    except Exception:  # its sizes depend on each other in some other way, which says nothing against it
        return None
    return net
