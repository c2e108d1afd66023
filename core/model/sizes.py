"""How large a model is, known before its weights are downloaded and without importing torch."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import get_safetensors_metadata, scan_cache_dir
from huggingface_hub.errors import CacheNotFound
from safetensors import safe_open

from lesion.core.errors import LesionError
from lesion.core.model import hub
from lesion.core.model.families import FAMILIES, MULTIMODAL
from lesion.core.model.spec import DEFAULT_MODEL, GB, full_name, local_folder, memory_needed
from lesion.core.model.units import Shape


@dataclass(frozen=True)
class Size:
    parameters: float
    unquantised: float  # the parameters of embeddings and experts
    download: float  # bytes
    gated: bool = False
    #: Its layers, heads and neurons, if its configuration gives them under the usual names.
    shape: Shape | None = None

    def memory(self, precision: str) -> float:
        return memory_needed(self.parameters, self.unquantised, precision)


#: The models that the sidebar offers: ours, then the thirteen of the two papers. Sizes are rounded.
LISTED = {
    DEFAULT_MODEL: Size(362e6, 47e6, 0.72 * GB),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Size(1.71e9, 101e6, 3.4 * GB),
    "google/gemma-2-2b": Size(2.6e9, 590e6, 10.5 * GB, gated=True),
    "google/gemma-2-9b": Size(9.2e9, 918e6, 37 * GB, gated=True),
    "google/gemma-2-27b": Size(27.2e9, 1180e6, 109 * GB, gated=True),
    "meta-llama/Llama-3.2-1B": Size(1.24e9, 263e6, 2.5 * GB, gated=True),
    "meta-llama/Llama-3.2-3B": Size(3.2e9, 394e6, 6.4 * GB, gated=True),
    "meta-llama/Llama-3.1-8B": Size(8.0e9, 1051e6, 16 * GB, gated=True),
    "Qwen/Qwen2.5-3B": Size(3.1e9, 311e6, 6.2 * GB),
    "Qwen/Qwen2.5-7B": Size(7.6e9, 1090e6, 15 * GB),
    "Qwen/Qwen2.5-14B": Size(14.8e9, 1557e6, 30 * GB),
    "Qwen/Qwen2.5-32B": Size(32.8e9, 1557e6, 66 * GB),
    "meta-llama/Llama-2-7b-hf": Size(6.7e9, 262e6, 13.5 * GB, gated=True),
    "Qwen/Qwen-7B": Size(7.7e9, 1245e6, 15 * GB),
    "zai-org/chatglm2-6b": Size(6.2e9, 533e6, 12.5 * GB),
}


def on_disk(name: str, revision: str | None = None) -> Path | None:
    """The folder that holds a model's weights, if all of them are on this machine. It makes no request."""
    try:
        sources = hub.locate(name, revision, download=False)
        with hub.explained(name):
            return sources[0].folder if sources and all(source.is_downloaded for source in sources) else None
    except LesionError:
        return local_folder(name)  # nothing to download; loading says what is wrong with it


def _parameters(key: str, dtype: str, values: int) -> int:
    """Return how many parameters a tensor holds: two in each byte of a 4-bit weight, and none in its scales."""
    if re.search(r"\.weight\.|\.SCB$|_format$|layer_scalar$|_scales?(_inv)?$", key):
        return 0
    return 2 * values if dtype == "U8" else values


def _tensors(source: hub.Source) -> dict[str, tuple[int, int]]:
    """Return each tensor's parameters and bytes to download, from the headers here or on the hub."""
    if source.is_downloaded or local_folder(source.name):
        counts: dict[str, tuple[int, int]] = {}
        for path in source.folder.glob("*.safetensors"):
            with safe_open(path, "np") as file:
                for key in list(file.keys()):
                    tensor = file.get_slice(key)
                    counts[key] = _parameters(key, tensor.get_dtype(), math.prod(tensor.get_shape())), 0
        return counts
    try:
        files = get_safetensors_metadata(source.name, revision=source.revision).files_metadata
    except Exception:  # such as a checkpoint of .bin files, which still loads
        return {}
    return {
        key: (_parameters(key, own.dtype, own.parameter_count), own.data_offsets[1] - own.data_offsets[0])
        for file in files.values()
        for key, own in file.tensors.items()
    }


def _shape(config: Mapping[str, Any]) -> Shape | None:
    """Return enough of a shape to tell which units a model has, without importing transformers."""
    config = config.get("text_config", config)
    if str(config.get("model_type")).startswith(
        ("lfm2", "gemma4")
    ):  # only transformers knows their MLPs' widths
        return None
    layers, heads, hidden = (
        config.get(name) or config.get(gpt2)
        for name, gpt2 in (
            ("num_hidden_layers", "num_layers" if "num_layers" in config else "n_layer"),
            ("num_attention_heads", "num_heads" if "num_heads" in config else "n_head"),
            ("hidden_size", "n_embd"),
        )
    )
    if not (type(layers) is int and type(heads) is int and type(hidden) is int):
        return None
    neurons = config.get("intermediate_size") or config.get("n_inner") or config.get("ffn_dim") or 4 * hidden
    recurrent = [n for n, kind in enumerate(config.get("layer_types") or []) if kind == "linear_attention"]
    return Shape(layers, heads, hidden // heads, neurons, hidden, 0, tuple(recurrent))


def downloaded() -> list[str]:
    """Return the models of the listed families that the hub's cache holds whole."""
    try:
        names = sorted(repo.repo_id for repo in scan_cache_dir().repos if repo.repo_type == "model")
    except CacheNotFound:
        return []
    found = []
    for name in filter(on_disk, names):
        with suppress(LesionError, OSError, ValueError):
            if hub.locate(name, None)[-1].config.get("model_type") in FAMILIES | MULTIMODAL:
                found.append(full_name(name))
    return list(dict.fromkeys(found))


def size_of(name: str, revision: str | None = None) -> Size | None:
    """Return a model's size from `LISTED`, its files or the hub's headers, or `None` if none of them gives it.

    An adapter has its base model's size.
    """
    if name in LISTED:
        return LISTED[name]
    source = hub.locate(name, revision)[-1]
    with hub.explained(name):
        source.require_readable()
        kinds = source.config.get("architectures") or []
        if source.config.get("is_encoder_decoder") or any(
            str(kind).endswith("ForMaskedLM") for kind in kinds
        ):
            raise LesionError(
                f"{name} is not a decoder that predicts the next token. Choose one, such as {DEFAULT_MODEL}."
            )
        if source.gguf:
            return None
        tensors = _tensors(source)
    used = {
        key: count
        for key, (count, _) in tensors.items()
        if not re.search("vision|visual|audio|multi_modal|^mtp", key)
    }
    packed_experts = any(
        key.endswith("_blocks") for key in used
    )  # as gpt-oss is published, with nothing else packed
    wide = r"^(?!.*_blocks$)" if packed_experts else r"embed|wte|lm_head|\.experts\."
    unquantised = [count for key, count in used.items() if re.search(wide, key)]
    download = sum(size for _, size in tensors.values())
    return Size(sum(used.values()), sum(unquantised), download, shape=_shape(source.config)) if used else None
