"""Which device to use, what fits on it, and how large a batch may be."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from lesion.core.engine import integers, kernels
from lesion.core.errors import LesionError
from lesion.core.model import memory
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import GB, PRECISIONS, memory_needed
from lesion.core.model.units import Shape

#: Operations in a brief batch. On a CPU that is about two seconds of two cores, so that a toggle never waits longer.
_CPU_BATCH = 2.2e11
_GPU_BATCH = 4e13
#: With fewer rows than these a matmul waits on memory, so smaller turns would only make the job longer.
_CPU_ROWS = 96
_GPU_ROWS = 1024
#: Reading the weights takes a CPU as long as multiplying 70 rows does, which is a tenth of a batch of so many.
_AMPLE_ROWS = 640


def choose_device(wanted: str) -> str:
    """Resolve `auto`, and refuse a device that is absent. `cuda` is all visible GPUs, and `cuda:1` one of them."""
    counted, mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    gpus = counted if counted and torch.cuda.is_available() else 0  # an old driver's are counted too
    present = ["cpu", *(f"cuda:{n}" for n in range(gpus))]
    if mps:
        present.append("mps")
    if gpus:
        present.append("cuda")
    if wanted == "auto":
        return "cuda" if gpus else "mps" if mps else "cpu"
    if wanted.startswith("cuda") and not gpus and (counted or memory.installed_gpus()):
        raise LesionError(
            f"PyTorch {torch.__version__} cannot use this machine's GPU. Install a CUDA build of it that "
            "suits the NVIDIA driver, or choose the device cpu."
        )
    if wanted not in present:
        raise LesionError(f"This machine has no device {wanted!r}. Choose auto, {', '.join(present)}.")
    return wanted


def capacity(device: str) -> int:
    """Return a device's total memory. With its free memory, `auto` could pick another precision on each run."""
    if device.startswith("cuda"):
        gpus = range(torch.cuda.device_count()) if device == "cuda" else [int(device[5:])]
        return sum(torch.cuda.get_device_properties(n).total_memory for n in gpus)
    return int(torch.mps.recommended_max_memory()) if device == "mps" else memory.ram()


def choose_precision(
    name: str,
    wanted: str,
    parameters: float,
    unquantised: float,
    room: float | None,
    one_device: float | None = None,
    narrow: str = "bfloat16",
) -> str:
    """Resolve `auto`, and refuse what does not fit in `room` bytes. `None` is room enough.

    `auto` is float32 if that fits, and else the 16-bit precision `narrow`. If the room is that of several GPUs, it
    does not spread float32 over them when 16 bits fit on `one_device`.
    """
    needs = {p: memory_needed(parameters, unquantised, p) for p in PRECISIONS if p != "auto"}
    fitting = [precision for precision, need in needs.items() if room is None or need <= room]
    spread = one_device is not None and needs["bfloat16"] <= one_device < needs["float32"]
    precision = wanted if wanted != "auto" else "float32" if "float32" in fitting and not spread else narrow
    if room is not None and precision not in fitting:
        remedy = (
            f"It would fit in {fitting[0]} ({needs[fitting[0]] / GB:.1f} GB): choose that precision."
            if fitting
            else f"Even 4bit needs {needs['4bit'] / GB:.1f} GB: choose a smaller model or a larger machine."
        )
        raise LesionError(
            f"{name} needs about {needs[precision] / GB:.1f} GB in {precision}, and this device has "
            f"{room / GB:.1f} GB. {remedy}"
        )
    return precision


def faster_in_bfloat16(device: str) -> bool:
    """Return whether the device multiplies in bfloat16 faster than in float32."""
    if device.startswith("cuda"):
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and kernels.speed(torch.bfloat16) >= 1.3


def rounding_type(precision: str, device: torch.device) -> torch.dtype | None:
    """Return the type in which differences from a reference run are multiplied, or `None` if that gains nothing."""
    if precision == "8bit" and integers.worthwhile(device):
        return torch.int8
    fits = precision in ("bfloat16", "8bit", "4bit")
    return torch.bfloat16 if fits and faster_in_bfloat16(device.type) else None


def sixteen_bits(device: str) -> str:
    """Return the 16-bit precision that suits a device. A GPU before Ampere multiplies only float16 quickly."""
    return "float16" if device.startswith("cuda") and not faster_in_bfloat16(device) else "bfloat16"


def smaller(precision: str) -> str:
    """Return the words after "Choose" that say what would take less memory than a model in this precision."""
    lower = {"float32": "bfloat16, 8bit", "8bit": "4bit", "4bit": ""}.get(precision, "8bit, 4bit")
    return f"{lower} or a smaller model" if lower else "a smaller model"


def no_room(precision: str) -> str:
    return (
        f"Memory ran out on the smallest possible batch, in {precision}. Choose {smaller(precision)}, "
        "shorten the prompts or close other programs, and run again: finished work is kept."
    )


def out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or bool(re.search("out of memory|can't allocate memory|not enough memory", str(error)))


def _free(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def _least_free(devices: Collection[torch.device]) -> int:
    """Return the free memory of the fullest GPU that holds the model. Asking another would start a context on it."""
    return min(map(_free, [device for device in devices if device.type == "cuda"] or devices))


def attention_values(devices: Collection[torch.device]) -> int:
    """Return how many float32 values attention may gather at one time: a sixth of the free memory, or less."""
    return min(
        _least_free(devices) // 6 // 4, 2**22 if all(device.type == "cpu" for device in devices) else 2**29
    )


def _layer_values(shape: Shape) -> int:
    neurons = shape.neurons or 8 * shape.hidden  # about what a token's experts have together
    return 8 * shape.hidden + 3 * neurons


def gradient_cost(shape: Shape, tokens: float, keys: int, edges: bool = False) -> float:
    """Return what a row keeps for a backward pass, in units of one token that attends to none.

    Each layer keeps the row's own copy of its keys and values, and its attention. In the edge pass, every head has
    three inputs of its own, and a sender's output is kept too.
    """
    attention = keys * (2 * shape.heads * shape.head_width + 2 * shape.heads * tokens)
    return tokens + (attention + edges * tokens * 16 * shape.heads * shape.hidden) / _layer_values(shape)


def tokens_in_memory(info: ModelInfo, devices: Collection[torch.device], grad: bool = False) -> int:
    """Return how many tokens a third of the free memory holds, on the devices that hold the model."""
    shape, gpus = info.shape, sum(device.type == "cuda" for device in devices)
    # A backward pass keeps all of every layer. Without one, a layer leaves its input, keys and values.
    kept = _layer_values(shape) if grad else 3 * shape.hidden
    values = _layer_values(shape) + kept * shape.layers / max(1, gpus) + 2 * info.config.vocab_size
    widened = (
        0 if info.identity.precision == "float32" else 2 * shape.hidden * (shape.neurons or 8 * shape.hidden)
    )
    return max(1, int((_least_free(devices) - 4 * widened) / 3 / (4 * values)))


def cached_tokens(info: ModelInfo, devices: Collection[torch.device]) -> int:
    """Return for how many tokens a third of the free memory holds the keys and values of every layer."""
    shape, gpus = info.shape, sum(device.type == "cuda" for device in devices)
    # Gemma 4's layers differ in their number, and transformers then refuses to name one for the model.
    own = info.config.per_layer_config[0] if info.family.uneven_heads else info.config
    heads = getattr(own, "num_key_value_heads", None) or shape.heads
    values = 2 * heads * shape.head_width * len(shape.layers_of("head")) + shape.hidden * len(shape.recurrent)
    return int(_least_free(devices) * max(1, gpus) / 3 / (4 * values))


def batch_tokens(info: ModelInfo, devices: Collection[torch.device], brief: bool = False) -> int:
    """Return the tokens of a batch, within what memory holds. `brief` ones are slower, but let a click cut in."""
    on_gpu = any(device.type in ("cuda", "mps") for device in devices)
    operations, fewest = (_GPU_BATCH, _GPU_ROWS) if on_gpu else (_CPU_BATCH, _CPU_ROWS)
    tokens = max(int(operations / (2 * info.identity.parameters)), fewest, 0 if brief else _AMPLE_ROWS)
    return min(tokens, 8192, tokens_in_memory(info, devices))


def pass_overhead(device: torch.device) -> int:
    """Return about how many tokens take as long as a pass does with none, in reading weights and calling kernels."""
    return 40 if device.type == "cpu" else 500


def keep_freed_memory() -> None:
    """Have the C library reuse a batch's memory, which is faster than touching fresh pages at every layer.

    glibc hands large blocks back to the system, but not those smaller than one that it has already freed, up to 32 MB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def split_type(precision: str, devices: Collection[torch.device]) -> torch.dtype | None:
    """Return the 16-bit type that the devices' tensor cores multiply, unless they have none or weights are float32."""
    if precision == "float32" or any(device.type != "cuda" for device in devices):
        return None
    oldest = min(map(torch.cuda.get_device_capability, devices))
    if oldest < (7, 0):
        return None
    return torch.bfloat16 if oldest >= (8, 0) and precision != "float16" else torch.float16


@dataclass
class BatchLimit:
    """A limit on batches since memory ran out. It doubles again after enough batches have fitted."""

    tokens: float = float("inf")
    _fitted: int = 0
    _patience: int = 2

    def ran_out(self, spent: float) -> None:
        # Each failure makes the next attempt rarer, so that a lasting shortage wastes little.
        self.tokens, self._fitted, self._patience = max(1.0, spent / 2), 0, min(2 * self._patience, 64)

    def fitted(self) -> None:
        self._fitted += 1
        if self._fitted >= self._patience:
            self.tokens, self._fitted = 2 * self.tokens, 0


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Suspend the caller's TF32 and autocast, which would round float32 products to three digits or fewer."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    matmul = backend.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before
