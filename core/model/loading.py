"""From a model's name to its card, and from the card to a checked model. Remote code is never run."""

import gc
import hashlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig

from lesion.core.errors import LesionError
from lesion.core.model import hardware, hub, legacy, sizes
from lesion.core.model.card import Card
from lesion.core.model.chat import ChatTemplate
from lesion.core.model.check import require_sound
from lesion.core.model.families import FAMILIES, Family, find_family
from lesion.core.model.model import Model
from lesion.core.model.spec import (
    DEFAULT_MODEL,
    GB,
    IN_MEMORY,
    Identity,
    ModelSpec,
    local_folder,
    memory_needed,
)
from lesion.core.model.tokens import Tokens
from lesion.core.model.units import Shape

_SUPPORTED = f"Choose a model of the families {', '.join(FAMILIES)}, such as {DEFAULT_MODEL}."


def _source(name: str, revision: str) -> dict[str, Any]:
    return {"revision": None if local_folder(name) else revision, "trust_remote_code": False}


def _architecture(name: str, raw: dict[str, Any], revision: str) -> tuple[Any, Any]:
    """The configuration, and the class that loads it."""
    kind = raw.get("model_type")
    if raw.get("quantization_config") or raw.get("quantization_bit"):
        raise LesionError(f"{name} is already quantised. Choose the original model, with precision 8bit.")
    if kind in legacy.FORMATS:
        return legacy.FORMATS[kind].architecture(raw)
    if kind not in transformers.CONFIG_MAPPING:
        raise LesionError(
            f"{name} has the architecture {kind!r}, which transformers does not know, and Lesion never runs "
            f"a model's own code. {_SUPPORTED}"
        )
    config = AutoConfig.from_pretrained(name, **_source(name, revision))
    encoder = config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LesionError(f"{name} ({kind}) is not a decoder that predicts the next token. {_SUPPORTED}")
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _shape(skeleton: Any, family: Family) -> Shape:
    def width(path: str) -> int:
        module = layers[0].get_submodule(path)
        return int(getattr(module, "in_features", None) or module.nx)  # GPT-2's Conv1D calls it nx

    config, layers = skeleton.config, skeleton.base_model.get_submodule(family.layers)
    limits = [getattr(config, "max_position_embeddings", None) or 2048]
    # Past this length Phi-3 rescales its rotary by the longest row, so a row would depend on its batch.
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    if config.model_type not in FAMILIES:  # the self-check's prompts are too short to try its window
        limits += [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")]
    return Shape(
        layers=len(layers),
        heads=config.num_attention_heads,
        head_width=width(f"{family.attention}.{family.projection}") // config.num_attention_heads,
        neurons=0 if family.experts else width(f"mlp.{family.down}"),
        hidden=config.hidden_size,
        context=min(limit for limit in limits if limit),
    )


def _endings(*sources: Any) -> set[int]:
    """The EOS ids of a tokenizer and of configurations, each of which may have none, one or a list."""
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return {
        token for ids in found for token in (ids if isinstance(ids, list) else [ids]) if token is not None
    }


def _tokens(name: str, tokenizer: Any, *configs: Any) -> Tokens:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Given no files, transformers builds a tokenizer of special tokens alone.
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise LesionError(f"{name} has no tokenizer that Lesion can read. Put its tokenizer.json beside it.")
    template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
    return Tokens(backend, template, _endings(tokenizer, *configs))


def _family(net: Any) -> Family:
    if family := find_family(net.base_model):
        return family
    raise LesionError(f"Lesion cannot find the heads and MLPs of {net.config.model_type}. {_SUPPORTED}")


def _counts(net: Any) -> tuple[int, int]:
    """All parameters, and those of the embedding and the unembedding."""
    tables = {net.get_input_embeddings().weight, net.get_output_embeddings().weight}
    return sum(parameter.numel() for parameter in net.parameters()), sum(table.numel() for table in tables)


def describe(spec: ModelSpec, here: bool = True) -> Card:
    """Read a model's small files, and refuse it before any large download if it cannot work.

    With `here` false the weights will be loaded on other machines, whose memory is theirs to check.
    """
    device = hardware.choose_device(spec.device) if here else spec.device
    with hub.explained(spec.name):
        raw, revision = hub.read_config(spec.name, spec.revision)
        config, architecture = _architecture(spec.name, raw, revision)
        with torch.device("meta"):
            skeleton = architecture(config)
        family, (parameters, embeddings) = _family(skeleton), _counts(skeleton)
        room = hardware.capacity(device) if here else None
        precision = hardware.choose_precision(spec.name, spec.precision, parameters, embeddings, room)
        identity = Identity(spec.name, revision, precision, parameters)
        if old := legacy.FORMATS.get(raw["model_type"]):
            tokens = Tokens(
                old.tokenizer(hub.fetch(spec.name, revision, old.tokenizer_file)), endings=_endings(config)
            )
        else:
            tokens = _tokens(
                spec.name, AutoTokenizer.from_pretrained(spec.name, **_source(spec.name, revision)), config
            )
        return Card(
            identity, device, _shape(skeleton, family), family, tokens, config, architecture, embeddings
        )


def announcement(card: Card) -> str:
    """What loading will take, to say before it starts."""
    name, precision = card.identity.name, card.identity.precision
    size = None if sizes.on_disk(name) else sizes.size_of(name)
    download = f"{size.download / GB:.1f} GB to download and " if size else ""
    memory = memory_needed(card.identity.parameters, card.embeddings, precision) / GB
    return f"Loading {name} in {precision} on {card.device}, with {download}about {memory:.1f} GB of memory"


def _device_map(card: Card) -> str:
    """One GPU when the model fits on it, else all of them."""
    if card.device != "cuda":
        return card.device
    need = memory_needed(card.identity.parameters, card.embeddings, card.identity.precision)
    return "cuda:0" if need <= hardware.capacity("cuda:0") else "auto"


@contextmanager
def _no_progress_bars(hide: bool) -> Iterator[None]:
    """A download deserves its bar; reading from the disk does not."""
    hide = hide and transformers.logging.is_progress_bar_enabled()
    if hide:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            transformers.logging.enable_progress_bar()


def load_weights(card: Card) -> Model:
    """Load a model without checking it. Any that nothing refers to any more is freed first."""
    _release_memory()
    name, precision = card.identity.name, card.identity.precision
    options: dict[str, Any] = {"dtype": torch.float32 if precision == "8bit" else getattr(torch, precision)}
    if precision == "8bit":
        # With an outlier threshold, a row's result would depend on the other rows of its batch.
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast at every matmul
        warnings.filterwarnings("ignore", message="MatMul8bitLt")
    with hub.explained(name), _no_progress_bars(bool(sizes.on_disk(name))):
        net, report = card.architecture.from_pretrained(
            name,
            config=card.config,
            attn_implementation="eager",
            device_map=_device_map(card),
            output_loading_info=True,
            **_source(name, card.identity.revision),
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise LesionError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random. Choose a "
            "checkpoint of the whole language model."
        )
    if any(parameter.is_meta for parameter in net.parameters()) or (
        card.device == "cuda" and "cpu" in getattr(net, "hf_device_map", {}).values()
    ):
        raise LesionError(f"{name} does not fit in the GPUs' free memory. Free them, or choose 8bit.")
    return Model(card, net.eval().requires_grad_(False))


def load(card: Card) -> Model:
    """Load a model, and refuse it if it fails the self-check."""
    model = load_weights(card)
    require_sound(model)
    return model


def adopt(net: Any, tokenizer: Any) -> Model:
    """Check a model that the user loaded. It may have been changed in memory, so its weights are its revision."""
    if not isinstance(net, transformers.PreTrainedModel) or net.get_output_embeddings() is None:
        raise LesionError("That is not a language model. Load it with AutoModelForCausalLM.")
    if net.training or getattr(net, "is_quantized", False):
        raise LesionError(
            "The model is in training mode or quantised. Call model.eval(), or give Lesion its name."
        )
    precision, name = str(net.dtype).removeprefix("torch."), net.name_or_path or net.config.model_type
    ModelSpec(name, precision)
    family, (parameters, embeddings) = _family(net), _counts(net)
    weights = hashlib.sha256(net.config.to_json_string().encode())
    for parameter in net.parameters():
        weights.update(parameter.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    identity = Identity(name, f"{IN_MEMORY}{weights.hexdigest()[:32]}", precision, parameters)
    shape, tokens = _shape(net, family), _tokens(name, tokenizer, net.config, net.generation_config)
    model = Model(
        Card(identity, str(net.device), shape, family, tokens, net.config, type(net), embeddings), net
    )
    require_sound(model)
    return model


def _release_memory() -> None:
    """Hand back what a dropped model held."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
