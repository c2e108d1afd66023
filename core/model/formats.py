"""The formats in which checkpoints are published quantised. This imports no torch."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

FLOATS = ("float32", "bfloat16", "float16")


class Format(NamedTuple):
    #: What a sentence calls it.
    label: str
    #: How it is read, or `None` if Lesion cannot read it.
    reader: Literal["bitsandbytes", "fp8", "mxfp4", "gguf"] | None = None
    #: The precision in which its weights stay in memory exactly as they are published, if there is one.
    precision: str | None = None


GGUF = Format("GGUF", "gguf")
_FP8 = Format("FP8", "fp8", "8bit")


def quantisation_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a model's configuration that says how it is quantised. It is empty for most models."""
    own = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return dict(own or {})


def _is_plain_fp8(compressed: Mapping[str, Any]) -> bool:
    """Return whether a checkpoint of compressed-tensors has only FP8 weights with scales, and nothing else to undo."""
    weights = [group.get("weights") or {} for group in (compressed.get("config_groups") or {}).values()]
    kinds = {(own.get("type"), own.get("num_bits"), own.get("strategy") == "group") for own in weights}
    return kinds == {("float", 8, False)} and not any(
        map(compressed.get, ("sparsity_config", "transform_config"))
    )


def format_of(config: Mapping[str, Any]) -> Format | None:
    """Return the format of a quantised checkpoint, or `None` for any other."""
    settings = quantisation_of(config)
    method = str(settings.get("quant_method", "")).lower()
    if method in ("", "bitsandbytes") and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        bits = 4 if settings.get("load_in_4bit") else 8
        return Format(f"bitsandbytes' {bits} bits", "bitsandbytes", f"{bits}bit")
    if method in ("fp8", "fbgemm_fp8") or (method == "compressed-tensors" and _is_plain_fp8(settings)):
        return _FP8
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":
        return Format("MXFP4", "mxfp4", "4bit")
    if method:
        return Format(method.upper() if len(method) <= 5 else f"a format of {method}")
    if config.get("quantization"):
        return Format("MLX's format")
    return Format("a format of its own") if settings or config.get("quantization_bit") else None
