"""Writing a changed checkpoint, a tensor at a time, so that it takes little memory beside the model that is loaded."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from lesion.core.errors import LesionError, first_line
from lesion.core.loading import qwen_chatglm
from lesion.core.model.hub import Source
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import GB
from lesion.core.runs.files import json_bytes

#: A file of weights is closed once it has this many bytes. One file's tensors are in memory together.
_FILE_BYTES = GB


def source_of(info: ModelInfo) -> Source:
    """Return the checkpoint whose own weights are to be edited, or refuse a model that has none."""
    if not info.sources:
        raise LesionError(
            "A model is saved from its checkpoint's own files, and one that you hold has none. Write it with "
            "save_pretrained, and give that folder."
        )
    if info.sources[0].is_adapter:
        raise LesionError(
            f"{info.identity.name} is an adapter, which has no checkpoint to edit. Merge it with PEFT's "
            "merge_and_unload, save that model, and give its folder."
        )
    if info.sources[0].is_quantised:
        raise LesionError(
            f"{info.identity.name} is published quantised, and an edit of such weights would not be exact. "
            f"{info.sources[0].instead()} The same units can be changed there, and saving takes no more memory."
        )
    if info.sources[0].config["model_type"] in qwen_chatglm.FORMATS:
        raise LesionError(
            f"{info.identity.name} loads only with its own code, so no plain checkpoint can be made of it."
        )
    return info.sources[0]


class Tensors(Mapping[str, Tensor]):
    """A checkpoint's tensors by their names in its files. Each is read when it is asked for."""

    def __init__(self, source: Source) -> None:
        self._unpickled = lru_cache(maxsize=1)(load_state_dict)
        paths = [source.folder / name for name in source.weight_files()]
        self._files = {key: path for path in paths for key in self._keys(path)}

    def _keys(self, path: Path) -> Iterable[str]:
        if path.suffix != ".safetensors":
            return list(self._unpickled(path))
        with safetensors.safe_open(path, "pt") as file:
            return list(file.keys())

    def __getitem__(self, key: str) -> Tensor:
        path = self._files[key]
        if path.suffix != ".safetensors":
            return self._unpickled(path)[key].clone()  # a pickle can hold one tensor under two names
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def require_room(info: ModelInfo, growth: float, folder: Path) -> None:
    """Refuse a disk that cannot hold the model, with `growth` more bytes, and what checking it writes for a while."""
    source = info.sources[0]
    files = [source.folder / name for name in source.weight_files()]
    rearranged = info.family.experts or files[0].suffix != ".safetensors"
    needed = sum(path.stat().st_size for path in files) + growth
    needed += 4 * info.identity.parameters if rearranged else 0
    if needed > (free := shutil.disk_usage(folder).free):
        raise LesionError(
            f"Saving and checking the model takes {needed / GB:.1f} GB, and the disk has {free / GB:.1f} GB free. "
            "Free some space, or choose a folder on another disk."
        )


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise LesionError(
            f"The weights could not be written ({first_line(error)}). Free some space, or choose another folder."
        ) from error


def write(tensors: Iterable[tuple[str, Tensor]], folder: Path, tell: Callable[[str], None]) -> None:
    """Write tensors beside a folder's configuration: as one file, or as several and their index."""
    parts: dict[str, int] = {}
    waiting: dict[str, Tensor] = {}
    count = size = 0

    def save_waiting() -> None:
        nonlocal count, size
        count, size = count + 1, size + sum(tensor.nbytes for tensor in waiting.values())
        _save(waiting, path := folder / f"{count}.part")
        shutil.copymode(folder / "config.json", path)  # safetensors lets only its owner read a file
        parts.update(dict.fromkeys(waiting, count))
        waiting.clear()
        tell(f"Wrote {size / GB:.2g} GB of weights")

    for key, tensor in tensors:
        waiting[key] = tensor.contiguous()
        del tensor
        if sum(tensor.nbytes for tensor in waiting.values()) >= _FILE_BYTES:
            save_waiting()
    if waiting:
        save_waiting()
    names = {n: f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)}
    for number, name in names.items():
        (folder / f"{number}.part").rename(folder / (name if count > 1 else "model.safetensors"))
    if count > 1:
        index = {"metadata": {"total_size": size}, "weight_map": {key: names[n] for key, n in parts.items()}}
        (folder / "model.safetensors.index.json").write_bytes(json_bytes(index))


def configure(folder: Path, settings: Mapping[str, bool]) -> None:
    """Change settings of the language model in a folder's configuration."""
    config = json.loads((path := folder / "config.json").read_bytes())
    config.get("text_config", config).update(settings)
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
