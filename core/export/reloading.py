"""Running a checkpoint with plain transformers, in float32, without holding it in memory.

Each module's weights are read from the disk for its own step, and dropped again. So a model that fits only when
quantised can be checked beside that quantised copy.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lesion.core.engine.model import Model
from lesion.core.errors import LesionError
from lesion.core.export.checkpoint import Tensors
from lesion.core.loading import loading
from lesion.core.model.hub import Source
from lesion.core.model.info import ModelInfo
from lesion.core.model.tokens import Ids

# accelerate warns whenever weights are left on the disk, which is the purpose here.
logging.getLogger("accelerate.big_modeling").addFilter(lambda record: "offloaded" not in record.getMessage())


def loader_of(config: Any) -> Any:
    """Return the class with which a user loads a checkpoint of this configuration."""
    multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def _device_map(module: nn.Module, name: str = "") -> dict[str, str]:
    """Leave every matrix on the disk. accelerate needs something in memory, which the final norm is."""
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if own or not any(parameter.dim() > 1 for parameter in module.parameters()):
        return {name: "disk" if any(parameter.dim() > 1 for parameter in module.parameters()) else "cpu"}
    maps = (_device_map(child, f"{name}.{part}".lstrip(".")) for part, child in module.named_children())
    return {path: device for found in maps for path, device in found.items()}


@contextmanager
def _on_disk(loader: Any, skeleton: Any, folder: Path, scratch: Path, **options: Any) -> Iterator[Any]:
    """Yield the net. Weights that transformers rearranges as it loads them, such as experts, go into `scratch`."""
    devices, names = _device_map(skeleton), {module: name for name, module in skeleton.named_modules()}
    embedding, unembedding = names[skeleton.get_input_embeddings()], names[skeleton.get_output_embeddings()]
    own = f".{embedding.rpartition('.')[2]}.weight"
    if not any(f".{key}".endswith(own) for key in Tensors(Source(str(folder), folder))):
        # transformers cannot tie an embedding to an unembedding that is on the disk.
        devices |= {embedding: "cpu", unembedding: "cpu"}
    with TemporaryDirectory(dir=scratch) as rearranged, loading.no_progress_bars():
        net, report = loader.from_pretrained(
            folder,
            dtype=torch.float32,
            device_map=devices,
            offload_folder=rearranged,
            attn_implementation="eager",
            output_loading_info=True,
            trust_remote_code=False,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise LesionError(
                f"The saved model would lack the weight {missing[0]}, so nothing was saved. Please report this."
            )
        yield net.eval().requires_grad_(False)


def saved_logits(folder: Path, ids: Ids, scratch: Path) -> Tensor:
    """Return the logits at every position, as the model in a folder gives them with none of Lesion's code."""
    loader = loader_of(config := transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    with torch.device("meta"):
        skeleton = loader.from_config(config, trust_remote_code=False)
    with _on_disk(loader, skeleton, folder, scratch) as net, torch.no_grad():
        return net(torch.tensor([ids]), use_cache=False).logits[0]


@contextmanager
def original(info: ModelInfo, scratch: Path) -> Iterator[Model]:
    """Yield the model with its checkpoint's own weights, whatever the precision in which it was studied."""
    with torch.device("meta"):
        skeleton = info.architecture(info.config)
    with _on_disk(info.architecture, skeleton, info.sources[0].folder, scratch, config=info.config) as net:
        model = Model(replace(info, identity=replace(info.identity, precision="float32"), device="cpu"), net)
        model.device = torch.device("cpu")
        yield model
