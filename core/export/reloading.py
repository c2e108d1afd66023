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


def _with_narrow_unembedding(architecture: Any, dtype: torch.dtype) -> Any:
    """Return the class with its unembedding in this type, so that loading does not hold both tables in float32."""

    def build(self: Any, *arguments: Any, **options: Any) -> None:
        architecture.__init__(self, *arguments, **options)
        weight = self.get_output_embeddings().weight
        weight.data = weight.data.to(dtype)

    return type(
        architecture.__name__, (architecture,), {"__init__": build, "__module__": architecture.__module__}
    )


@contextmanager
def _on_disk(skeleton: Any, folder: Path, scratch: Path, **options: Any) -> Iterator[Any]:
    """Yield a folder's net. Weights that transformers rearranges as it loads them, such as experts, go to `scratch`."""
    architecture, devices, tensors = (
        type(skeleton),
        _device_map(skeleton),
        Tensors(Source(str(folder), folder)),
    )
    names = {module: name for name, module in skeleton.named_modules()}
    tables = names[skeleton.get_input_embeddings()], names[skeleton.get_output_embeddings()]
    embedding, unembedding = (
        next((key for key in tensors if f".{key}".endswith(f".{table.rpartition('.')[2]}.weight")), None)
        for table in tables
    )
    if embedding is None:  # transformers cannot tie it to an unembedding that is on the disk
        devices |= dict.fromkeys(tables, "cpu")
    elif unembedding and not getattr(skeleton.config, "tie_word_embeddings", False):
        architecture = _with_narrow_unembedding(architecture, tensors[unembedding].dtype)
    with TemporaryDirectory(dir=scratch) as rearranged, loading.no_progress_bars():
        net, report = architecture.from_pretrained(
            folder,
            dtype=torch.float32,
            device_map=devices,
            offload_folder=rearranged,
            attn_implementation="eager",
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise LesionError(
                f"The saved model would lack the weight {missing[0]}, so nothing was saved. Please report this."
            )
        net.get_output_embeddings().float()
        yield net.eval().requires_grad_(False)


def saved_logits(folder: Path, ids: Ids, scratch: Path) -> Tensor:
    """Return the logits at every position, as the model in a folder gives them with none of Lesion's code."""
    loader = loader_of(config := transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    with torch.device("meta"):
        skeleton = loader.from_config(config, trust_remote_code=False)
    with _on_disk(skeleton, folder, scratch) as net, torch.no_grad():
        return net(torch.tensor([ids]), use_cache=False).logits[0]


class _OnDisk(Model):
    """A model that takes hooks, and otherwise computes just as plain transformers does."""

    def __init__(self, info: ModelInfo, net: Any) -> None:
        super().__init__(
            replace(info, identity=replace(info.identity, precision="float32"), device="cpu"), net
        )
        self.device = torch.device("cpu")

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        """Lesion's faster kernels would round in another way, and make a second copy of each weight."""
        yield


@contextmanager
def original(info: ModelInfo, scratch: Path) -> Iterator[Model]:
    """Yield the model with its checkpoint's own weights, whatever the precision in which it was studied."""
    with torch.device("meta"):
        skeleton = info.architecture(info.config)
    with _on_disk(skeleton, info.sources[0].folder, scratch, config=info.config) as net:
        yield _OnDisk(info, net)
