"""Naming a model, without importing torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from lesion.core.errors import LesionError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M"
PRECISIONS = ("auto", "float32", "bfloat16", "float16", "8bit", "4bit")
PRECISION_HELP = (
    "How weights are stored; the arithmetic stays in float32. auto is float32 if that fits, else bfloat16. "
    "bfloat16 and 8bit rank heads almost as float32 does; 4bit is a visibly different model."
)
GB = 1e9
#: How the revision begins of a model that was handed over already loaded.
IN_MEMORY = "memory-"
#: How it begins if the model also runs the user's own code, such as a hook. The rest of it is new each time.
UNKNOWABLE = f"{IN_MEMORY}unknown-"
#: Old ids on the hub, in lower case, with the ids to which those models have moved.
MOVED = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    "distilgpt2": "distilbert/distilgpt2",
}


@dataclass(frozen=True)
class ModelSpec:
    """Which model to use: a hub id or a folder, with a precision, a device and optionally a hub revision."""

    name: str = DEFAULT_MODEL
    precision: str = "auto"
    device: str = "auto"
    revision: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise LesionError(f"There is no precision {self.precision!r}. Choose {', '.join(PRECISIONS)}.")
        name = str(self.name).strip()
        if not name:
            raise LesionError(f"No model was named. Give a hub id such as {DEFAULT_MODEL}, or a folder.")
        object.__setattr__(self, "name", full_name(name))
        revision = None if self.revision is None else str(self.revision).strip() or None
        if revision and (not re.fullmatch(r"\w[\w./+@=,-]{0,199}", revision) or ".." in revision):
            raise LesionError(
                f"{revision!r} is no revision. Give a branch, a tag or a commit, such as step1000."
            )
        object.__setattr__(self, "revision", revision)


@dataclass(frozen=True)
class Identity:
    """All that makes one model's numbers differ from another's. It keys the store."""

    name: str
    revision: str
    precision: str
    parameters: int

    @property
    def storable(self) -> bool:
        """Whether the same identity later means the same model, so that its results may be kept."""
        return not self.revision.startswith(UNKNOWABLE)


def local_folder(name: str) -> Path | None:
    """Return the absolute path of a model that is named by its folder, or by its GGUF file."""
    try:
        path = Path(name).expanduser()
        if path.suffix == ".gguf" and path.is_file():
            return (
                path.parent.resolve() / path.name
            )  # in the hub's cache it is a link to a file with no suffix
        return path.resolve() if path.is_dir() else None
    except (OSError, RuntimeError, ValueError):
        return None


def full_name(name: str) -> str:
    """Return a folder's absolute path, or the id that a model has on the hub today."""
    folder = local_folder(name)
    return str(folder) if folder else MOVED.get(name.casefold(), name)


def memory_needed(parameters: float, unquantised: float, precision: str) -> float:
    """Bytes for the weights, and a tenth more plus 1 GB to work in.

    8bit and 4bit keep the `unquantised` parameters, which are embeddings and experts, in 16 bits.
    """
    width = {"float32": 4, "8bit": 1, "4bit": 0.516}.get(precision, 2)  # NF4's scales add 0.127 bits
    return 1.1 * (width * (parameters - unquantised) + max(width, 2) * unquantised) + GB
