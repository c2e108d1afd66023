"""Control vectors in the GGUF format of repeng and llama.cpp.

Both add the tensor `direction.N` to the output of layer N, counted from 0, at every token. That output is the stream
that enters layer N + 1, which is how Lesion numbers it.
"""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesion.core.errors import LesionError, first_line

#: The largest models' control vectors have 8 MB.
MAX_BYTES = 20 * 10**6
#: Lesion writes this key as false, since it does not add a direction at a text's first token.
_FIRST_TOKEN = "lesion.at_first_token"


class ControlVector(NamedTuple):
    #: The vector that is added to the stream that enters each layer.
    by_layer: dict[int, np.ndarray]
    at_first_token: bool


def as_gguf(vector: ControlVector, family: str, layers: int) -> bytes:
    """Return the file for a model of this family with so many layers."""
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder) / "direction.gguf", "controlvector")
        writer.add_string("controlvector.model_hint", family)
        writer.add_uint32("controlvector.layer_count", layers - 1)
        writer.add_bool(_FIRST_TOKEN, vector.at_first_token)
        for layer, values in vector.by_layer.items():
            writer.add_tensor(f"direction.{layer - 1}", values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def _contents(data: bytes) -> tuple[dict[str, np.ndarray], bool]:
    """Return a GGUF file's tensors by name, and whether they are added at the first token."""
    import gguf

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # The library reads on past the end, for ever if a damaged length says so.
            if int(offset) + int(count) * np.dtype(dtype).itemsize > len(data):
                raise ValueError("it ends too early")
            return super()._get(offset, dtype, count, override_order)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder) / "vector.gguf").write_bytes(data)
        try:
            reader = Reader(path)
            marked = reader.get_field(_FIRST_TOKEN)
            tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
            return tensors, marked is None or bool(marked.contents())
        except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
            raise LesionError(f"It is damaged ({first_line(error)}). Copy or export it again.") from error


def from_gguf(data: bytes) -> ControlVector:
    """Read a control vector, or say why these bytes are none."""
    remedy = "Give a file from repeng's export_gguf, or from llama.cpp's cvector-generator."
    if not data.startswith(b"GGUF"):
        raise LesionError(f"It is not a GGUF file. {remedy}")
    if len(data) > MAX_BYTES:
        raise LesionError(f"It has over {MAX_BYTES // 10**6} MB, so it may be a whole model. {remedy}")
    tensors, at_first_token = _contents(data)
    by_layer = {}
    for name, values in tensors.items():
        if not (found := re.fullmatch(r"direction\.(0|[1-9][0-9]{0,2})", name)):
            raise LesionError(f"It has a tensor {name!r:.60}, so it is no control vector. {remedy}")
        if values.dtype.kind != "f" or values.squeeze().ndim != 1:
            raise LesionError(f"Its tensor {name} is not one row of floating-point numbers. {remedy}")
        by_layer[int(found[1]) + 1] = values.ravel().astype(np.float32)
    if len({len(values) for values in by_layer.values()}) > 1:
        raise LesionError("Its vectors have different widths. Copy or export it again.")
    if not all(np.isfinite(values).all() for values in by_layer.values()):
        raise LesionError("Some of its numbers are infinite or NaN. Make the vector again.")
    if not (by_layer := {layer: values for layer, values in sorted(by_layer.items()) if values.any()}):
        raise LesionError(f"It has no vector that is not zero. {remedy}")
    return ControlVector(by_layer, at_first_token)
