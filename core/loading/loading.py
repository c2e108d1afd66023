"""Loading a model in two steps: `describe` reads its small files, and `load` reads and checks its weights."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import transformers
from transformers import BitsAndBytesConfig

from lesion.core.engine import adapters, hardware, upcast
from lesion.core.engine.model import Model
from lesion.core.engine.quantising import QuickQuantising
from lesion.core.errors import LesionError
from lesion.core.loading import architectures, quantised
from lesion.core.loading.self_check import given_logits, require_sound
from lesion.core.loading.tokenizers import read_tokens
from lesion.core.model import hub, nearest, sizes
from lesion.core.model.families import FAMILIES
from lesion.core.model.formats import FLOATS
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import GB, Identity, ModelSpec

_QUANTISATION: dict[str, dict[str, Any]] = {
    "8bit": {"load_in_8bit": True},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}
#: The parameters of each net that was loaded and is still in memory.
_LOADED: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
_WORTH_COLLECTING = 1e7
#: The models that were loaded by name, and to which something still refers.
_HANDLES: WeakSet[Model] = WeakSet()


def tiny_model(info: ModelInfo) -> Model | None:
    """Return a tiny copy of a model with random weights, on which an unlisted type is checked before any download."""
    if (net := architectures.tiny_copy(info.config, info.architecture, info.shape)) is None:
        return None
    identity, shape = replace(info.identity, precision="float32"), architectures.shape_of(net, info.family)
    return Model(replace(info, identity=identity, shape=shape, config=net.config), net)


def _precision(
    spec: ModelSpec, source: hub.Source, choices: tuple[str, ...] | None, size: sizes.Size, device: str | None
) -> str:
    """Resolve `auto`, and refuse what does not fit on the device. Only a quantised checkpoint has `choices`."""
    wanted, room = spec.precision, hardware.capacity(device) if device else None
    if choices and source.format:
        if wanted not in ("auto", *choices):
            raise LesionError(
                f"{source.name} is published in {source.format.label}, and {wanted} would round its weights a second "
                f"time. It can be used in {', '.join(choices[:-1])} or {choices[-1]}. {source.instead()}"
            )
        wanted = choices[0] if wanted == "auto" and choices[0] not in FLOATS else wanted
    first_gpu = hardware.capacity("cuda:0") if device == "cuda" else None
    narrow = hardware.sixteen_bits(device) if device else "bfloat16"
    try:
        return hardware.choose_precision(
            spec.name, wanted, size.parameters, size.unquantised, room, first_gpu, narrow
        )
    except LesionError as error:
        assert room is not None
        if size.memory("4bit") > room:
            reason = (
                str(error)
                if not choices
                else f"{spec.name} does not fit in {room / GB:.1f} GB in any precision."
            )
            raise LesionError(f"{reason} {nearest.that_fits(spec.name, room)}".strip()) from None
        if not choices:
            raise
        least, needed = min(choices, key=size.memory), size.memory(narrow if wanted == "auto" else wanted)
        remedy = (
            f"It would fit in {least}: choose that precision."
            if size.memory(least) <= room
            else source.instead()
        )
        raise LesionError(
            f"{spec.name} needs about {needed / GB:.1f} GB, and this device has {room / GB:.1f} GB. {remedy}"
        ) from None


def describe(spec: ModelSpec, here: bool = True) -> ModelInfo:
    """Read a model's small files, and refuse it before any large download if it cannot work.

    With `here` false the weights will be loaded on other machines, whose memory is theirs to check.
    """
    device = hardware.choose_device(spec.device) if here else spec.device
    sources = hub.locate(spec.name, spec.revision)
    with hub.explained(spec.name):
        if sources[0].is_adapter:
            adapters.require_lora(spec.name, sources[0].config)
        config, architecture = architectures.read(sources[-1])
        if sources[0].is_adapter:
            _import_bitsandbytes()  # PEFT imports it too
            config.vocab_size = adapters.vocabulary_of(sources[0]) or config.vocab_size
        skeleton = architectures.skeleton(spec.name, config, architecture)
        family, (parameters, unquantised) = architectures.family_of(skeleton), architectures.counts(skeleton)
        choices = quantised.precisions(sources, family) if sources[-1].is_quantised else None
        if choices and choices[0] not in FLOATS:
            unquantised = quantised.in_sixteen_bits(sources[-1], skeleton)
        size = sizes.Size(parameters, unquantised, download=0)
        precision = _precision(spec, sources[-1], choices, size, device if here else None)
        if sources[0].is_adapter:
            adapters.require_precision(spec.name, sources[0].config, precision)
        identity = Identity(spec.name, hub.revision_of(sources), precision, parameters)
        shape, tokens = architectures.shape_of(skeleton, family), read_tokens(sources, config)
    info = ModelInfo(
        identity, device, shape, family, tokens, config, architecture, unquantised, tuple(sources)
    )
    if config.model_type not in FAMILIES and (small := tiny_model(info)):
        require_sound(small)
    return info


def announcement(info: ModelInfo) -> str:
    """Return the sentence that tells the user how much a model will download, and how much memory it needs."""
    base = info.sources[-1]
    size = None if base.is_downloaded else sizes.size_of(base.name, base.commit)
    download = f"{size.download / GB:.1f} GB to download and " if size else ""
    slow = info.identity.precision == "float32" and not (base.is_quantised or info.family.experts)
    rounding = hardware.rounding_type("8bit", torch.device(info.device)) if slow else None
    quicker = "8bit" if rounding == torch.int8 else "bfloat16"
    hint = f" ({quicker} patches heads faster on this device)" if rounding else ""
    return (
        f"Loading {info.identity.name} in {info.identity.precision} on {info.device}, with {download}about "
        f"{info.memory / GB:.1f} GB of memory{hint}"
    )


def _device_map(info: ModelInfo) -> str:
    """One GPU when the model fits on it, else all of them."""
    if info.device != "cuda":
        return info.device
    return "cuda:0" if info.memory <= hardware.capacity("cuda:0") else "auto"


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars while weights are read from the disk."""
    shown = transformers.logging.is_progress_bar_enabled()
    if shown:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers.logging.enable_progress_bar()


def _import_bitsandbytes() -> None:
    """Import bitsandbytes, and keep it from asking the hub for a kernel that we never use, as it does on some CPUs."""
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    log.setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]  # so that importing it fails
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def _read_net(info: ModelInfo) -> Any:
    name, precision = info.identity.name, info.identity.precision
    config = architectures.read(info.sources[-1])[0] if info.sources[0].is_adapter else info.config
    architecture, options = info.architecture, {"config": config, "dtype": precision}
    if info.sources[-1].is_quantised:
        architecture, options = quantised.reading(info, config)
    elif precision in _QUANTISATION:
        options |= {
            "dtype": torch.bfloat16,
            "quantization_config": BitsAndBytesConfig(**_QUANTISATION[precision]),
        }
    no_room = LesionError(
        f"{name} does not fit in the free memory of {info.device}, in {precision}. Close other programs that "
        f"use it, or choose {hardware.smaller(precision)}."
    )
    try:
        with QuickQuantising() if precision in _QUANTISATION else nullcontext():
            net, report = architecture.from_pretrained(
                info.sources[-1].folder,
                attn_implementation="eager",
                device_map=_device_map(info),
                output_loading_info=True,
                trust_remote_code=False,
                **options,
            )
    except (MemoryError, RuntimeError, ValueError) as error:
        if hardware.out_of_memory(error) or "dispatched on the CPU or the disk" in str(error):
            raise no_room from None
        raise
    if missing := sorted(report["missing_keys"]):
        raise LesionError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random. Choose a "
            "checkpoint of the whole language model."
        )
    if any(parameter.is_meta for parameter in net.parameters()) or (
        info.device == "cuda" and "cpu" in getattr(net, "hf_device_map", {}).values()
    ):
        raise no_room
    return net


def load_weights(info: ModelInfo) -> Model:
    """Load a model without checking it. Models that are no longer used are freed first."""
    release_memory()
    for source in info.sources:
        source.fetch_weights()
    with hub.explained(info.identity.name), no_progress_bars(), torch.inference_mode(False):
        narrow, published = info.identity.precision in _QUANTISATION, info.sources[-1].is_quantised
        if narrow or published or info.sources[0].is_adapter:  # PEFT imports it too
            _import_bitsandbytes()
        net, unmerged_logits = _read_net(info), None
        if published and not narrow:
            upcast.multiply_in_float(net)
            quantised.widen(net, getattr(torch, info.identity.precision))
        if info.sources[0].is_adapter:
            if net.config.vocab_size != info.config.vocab_size:  # the adapter has every row of the new tables
                net.resize_token_embeddings(info.config.vocab_size, mean_resizing=False)
            adapted = adapters.applied(net, info.sources[0])
            if info.identity.precision == "float32":
                unmerged_logits = given_logits(Model(info, net))
                net = adapters.merged(adapted)
        if narrow:
            upcast.multiply_in_float(net)
            quantised.widen_unembedding(net)
    _LOADED[net] = info.identity.parameters
    model = Model(info, net.eval().requires_grad_(False))
    model.unmerged_logits = unmerged_logits
    _HANDLES.add(model)
    return model


def load(info: ModelInfo) -> Model:
    """Load a model, and refuse it if it fails the self-check."""
    model = load_weights(info)
    require_sound(model)
    return model


def unload_all() -> None:
    """Free every model that was loaded by name. Its handle keeps only `info`, until `reloaded` is called on it."""
    while _HANDLES:
        model = _HANDLES.pop()
        with model.lock.locked():
            model.__dict__ = {"info": model.info}
    release_memory(collect_above=0)


def reloaded(model: Model) -> Model:
    """Return a handle, with its weights loaded again if `unload_all` freed them."""
    if not hasattr(model, "net"):
        vars(model).update(vars(load(describe(model.info.spec))))
        _HANDLES.add(model)
    return model


def release_memory(collect_above: float = _WORTH_COLLECTING) -> None:
    """Free the memory of models that are no longer used. Collecting garbage is slow, so tiny models skip it."""
    if sum(_LOADED.values()) > collect_above:
        gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
