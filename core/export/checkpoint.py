"""Writing a changed checkpoint, one file at a time, and reading it back with plain transformers."""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import transformers
from torch import Tensor

from lesion.core.engine.edits import Means
from lesion.core.engine.upcast import Widened
from lesion.core.errors import LesionError, first_line
from lesion.core.export.weights import WeightEdits
from lesion.core.loading import loading, qwen_chatglm
from lesion.core.model.hub import Source
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import GB
from lesion.core.model.tokens import Ids
from lesion.core.runs.files import json_bytes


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
    if info.sources[0].config["model_type"] in qwen_chatglm.FORMATS:
        raise LesionError(
            f"{info.identity.name} loads only with its own code, so no plain checkpoint can be made of it."
        )
    return info.sources[0]


def require_room(source: Source, folder: Path) -> None:
    needed = sum((source.folder / name).stat().st_size for name in source.weight_files())
    if needed > (free := shutil.disk_usage(folder).free):
        raise LesionError(
            f"The model takes {needed / GB:.1f} GB, and the disk has {free / GB:.1f} GB free. Free some space, or "
            "choose a folder on another disk."
        )


def _tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    # A pickle can hold one tensor under two names, which safetensors refuses.
    return {
        key: value.clone() for key, value in torch.load(path, map_location="cpu", weights_only=True).items()
    }


def _one_tensor(source: Source, key: str) -> Tensor:
    return next(
        found[key] for name in source.weight_files() if key in (found := _tensors(source.folder / name))
    )


def write(
    source: Source, edits: WeightEdits, means: Means, folder: Path, tell: Callable[[str], None]
) -> torch.dtype | None:
    """Write the edited checkpoint into a new folder. Return the type of its weights if that rounded any of them."""
    folder.mkdir()
    names, places, size, rounded = source.weight_files(), dict[str, str](), 0, None
    for number, name in enumerate(names, start=1):
        tell(f"Writing the weights: file {number} of {len(names)}")
        before = _tensors(source.folder / name)
        after = {
            key: tensor for key, tensor in before.items() if not (edits.unties and key == edits.unembedding)
        }
        for key in filter(edits.touches, before):
            weight = None
            if means and key.endswith(".bias"):
                own = key.removesuffix("bias") + "weight"
                weight = before[own] if own in before else _one_tensor(source, own)
            exact = edits.edited(key, before[key], weight, means)
            after[key] = exact.to(before[key].dtype).contiguous()
            rounded = rounded if torch.equal(after[key].float(), exact) else before[key].dtype
            if edits.unties and edits.is_embedding(key, tokens_only=True):
                after[edits.unembedding] = before[key]
        file = f"model-{number:05}-of-{len(names):05}.safetensors" if len(names) > 1 else "model.safetensors"
        try:
            safetensors.torch.save_file(after, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise LesionError(
                f"The weights could not be written ({first_line(error)}). Free some space, or choose another folder."
            ) from error
        places |= dict.fromkeys(after, file)
        size += sum(tensor.nbytes for tensor in after.values())
        del before, after
    if len(names) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_bytes(json_bytes(index))
    for path in source.companions():
        shutil.copyfile(path, folder / path.name)
    config = {key: value for key, value in source.config.items() if key != "_name_or_path"}
    config |= {"tie_word_embeddings": False} if edits.unties else {}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return rounded


def plain_logits(folder: Path, prompts: Sequence[Ids], precision: str) -> Tensor:
    """Return the last logits of each prompt, from a folder as plain transformers loads it, in float32 arithmetic."""
    multimodal = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    loader: Any = (
        transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    )
    with loading.no_progress_bars():
        net, report = loader.from_pretrained(
            folder, dtype=precision, attn_implementation="eager", output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise LesionError(
            f"The saved model would lack the weight {missing[0]}, so nothing was saved. Please report this."
        )
    with torch.no_grad(), nullcontext() if precision == "float32" else Widened():
        return torch.stack(
            [net(torch.tensor([ids]), use_cache=False).logits[0, -1].float() for ids in prompts]
        )
