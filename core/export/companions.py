"""The files that go with a checkpoint's weights: its tokenizer, templates, licence and whatever else it has."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from lesion.core.errors import LesionError
from lesion.core.model import hub
from lesion.core.model.hub import Source

_CARD = "README.md"
#: Weights in any format, with their indexes, and a trainer's state. A copy of them would be the unchanged model.
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|ggml|h5|msgpack|ot|tflite|onnx|onnx_data\w*|mlmodel|npz|nemo|distcp)"
    r"(\.index\.json)?$"
)
#: A larger file is taken for weights in a format that is not listed.
_LARGEST = 200e6
#: What is asked for by name from a mirror of the hub that cannot list a model's files.
_USUAL = (
    *(_CARD, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"),
    *("chat_template.json", "tekken.json", "preprocessor_config.json", "processor_config.json"),
)


def _wanted(sizes: dict[str, int]) -> list[str]:
    """Return which of these files are copied. A hidden one is not, nor is a subfolder that holds weights."""
    weights = {name for name, size in sizes.items() if _WEIGHTS.search(name) or size > _LARGEST}
    tops = {name.partition("/")[0] for name in weights}
    return [
        name
        for name in sorted(sizes)
        if name.partition("/")[0] not in tops
        and not any(p.startswith(".") for p in PurePosixPath(name).parts)
    ]


def _download(source: Source) -> bool:
    """Download the companions of a model on the hub. Return whether all of them are now known to be here."""
    try:
        with hub.explained(source.name):
            tree = huggingface_hub.HfApi().list_repo_tree(source.name, revision=source.commit, recursive=True)
            for name in _wanted({file.path: file.size for file in tree if hasattr(file, "size")}):
                source.fetch(name)
    except LesionError:
        for name in _USUAL:
            with suppress(LesionError), hub.explained(source.name):
                source.fetch(name)
        return False
    return True


def copy(source: Source, folder: Path) -> list[str]:
    """Copy every file but the weights and the card. Return a sentence on anything else that is, or may be, left out."""
    whole = source.commit is None or _download(source)
    files = (path for path in source.folder.rglob("*") if path.is_file())
    sizes = {path.relative_to(source.folder).as_posix(): path.stat().st_size for path in files}
    wanted = _wanted(sizes)
    for name in set(wanted) - {_CARD}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)
    for name in ("config.json", "tokenizer_config.json"):
        _without_own_code(folder / name)
    said = []
    left = {name.partition("/")[0] for name in sizes.keys() - {*wanted, *source.weight_files()}}
    if left := {name for name in left if not name.startswith(".") and not name.endswith(".index.json")}:
        said.append(f"These were not copied, as they may hold unchanged weights: {', '.join(sorted(left))}.")
    if not whole:
        said.append(
            "The hub did not list the original's files, so only the usual ones were copied. Before you share this "
            "model, look on the original's page for a licence or a use policy that is missing here."
        )
    return said


def _without_own_code(path: Path) -> None:
    """Make a configuration name no code of its own, so that `trust_remote_code` loads the class that was checked."""
    if path.is_file() and {"auto_map", "_name_or_path"} & (content := json.loads(path.read_bytes())).keys():
        kept = {key: value for key, value in content.items() if key not in ("auto_map", "_name_or_path")}
        path.write_text(json.dumps(kept, indent=2) + "\n", encoding="utf-8")


def licence(source: Source) -> dict[str, Any]:
    """Return the fields of the original card's header that give its licence. `copy` has downloaded that card."""
    with suppress(LesionError), hub.explained(source.name):  # there may be no card, or a damaged one
        header = huggingface_hub.metadata_load(source.folder / _CARD) or {}
        return {key: header[key] for key in ("license", "license_name", "license_link") if key in header}
    return {}
