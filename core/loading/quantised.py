"""Loading checkpoints that are published quantised.

Their weights stay in memory as they are published, and each is widened to float32 for its product. In a precision of
16 or 32 bits they are widened once, after loading. So a model has the logits of its dequantised weights either way.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from lesion.core.engine.stored import Quantised, Stored, quantised_linear
from lesion.core.errors import LesionError
from lesion.core.loading.architectures import text_name
from lesion.core.model.families import Family
from lesion.core.model.formats import FLOATS, quantisation_of
from lesion.core.model.hub import Source
from lesion.core.model.info import ModelInfo

_SCALES = ("weight_scale_inv", "weight_scale")
#: What FP8 checkpoints have for rounding activations, which Lesion never rounds.
_FOR_ACTIVATIONS = [r"\.(input|activation|k|v|kv)_scale$"]


def _frozen(shape: tuple[int, ...], dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


@dataclass(frozen=True, kw_only=True)
class _Fp8(Stored):
    """A weight in 8-bit floats, with a scale for each tile of `tile` rows and columns."""

    grid: Tensor
    tile: tuple[int, int]

    def blocks(self, unpacked: torch.dtype = torch.float32) -> Iterator[Tensor]:
        rows, columns = (torch.arange(size, device=self.data.device) for size in self.shape)
        by_column = self.grid[:, columns // self.tile[1]] if self.grid.shape[1] > 1 else self.grid
        for block, own in zip(self.data.split(step := self._block_rows()), rows.split(step), strict=True):
            yield block.float().mul_(by_column[own // self.tile[0]]).to(unpacked)


class _Fp8Linear(Quantised):
    def __init__(self, layer: nn.Linear, dtype: torch.dtype, scale: str, grid: list[int], block: Any) -> None:
        """`scale` and `grid` are the name and the shape of its scales in the checkpoint."""
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = _frozen(layer.weight.shape, dtype), layer.bias
        self._scale, self._block = scale, block
        self.register_parameter(scale, _frozen(tuple(grid), torch.float32))

    def stored(self) -> Stored:
        scales = self.get_parameter(self._scale).data
        grid = scales if scales.dim() == 2 else scales.view(-1, 1)
        whole = self.out_features // len(grid), self.in_features // grid.shape[1]
        return _Fp8(self.weight.data, grid=grid, tile=tuple(self._block or whole))


@dataclass(frozen=True, kw_only=True)
class _Mxfp4(Stored):
    """One expert's weight in 4-bit floats, as outputs × groups × 16 bytes, with an exponent for each group."""

    exponents: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.data), 32 * self.data.shape[1]

    def blocks(self, unpacked: torch.dtype = torch.float32) -> Iterator[Tensor]:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        step = self._block_rows()
        for codes, exponents in zip(self.data.split(step), self.exponents.split(step), strict=True):
            yield convert_moe_packed_tensors(codes[None], exponents[None], dtype=unpacked)[0].T


class _Expert(NamedTuple):
    """One projection of one expert, as `quantised_linear` needs it."""

    weight: Tensor
    exponents: Tensor
    bias: Tensor

    def stored(self) -> Stored:
        return _Mxfp4(self.weight, exponents=self.exponents)


class _Mxfp4Experts(nn.Module):
    """Takes the place of gpt-oss's experts. transformers keeps them packed only for a kernel that rounds inputs."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self._gate = experts._apply_gate
        for name in ("gate_up_proj", "down_proj"):
            count, inputs, outputs = getattr(experts, name).shape
            self.register_parameter(
                f"{name}_blocks", _frozen((count, outputs, inputs // 32, 16), torch.uint8)
            )
            self.register_parameter(f"{name}_scales", _frozen((count, outputs, inputs // 32), torch.uint8))
            self.register_parameter(f"{name}_bias", getattr(experts, f"{name}_bias"))

    def _project(self, name: str, expert: int, values: Tensor) -> Tensor:
        parts = (getattr(self, f"{name}_{part}")[expert] for part in ("blocks", "scales", "bias"))
        layer: Any = _Expert(*parts)
        return quantised_linear(values, layer)

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for expert in router_indices.unique().tolist():
            tokens, choice = torch.where(router_indices == expert)
            inner = self._gate(self._project("gate_up_proj", expert, hidden_states[tokens]))
            output = self._project("down_proj", expert, inner) * routing_weights[tokens, choice, None]
            result = result.index_add(0, tokens, output)
        return result


def _fp8_layers(source: Source) -> dict[str, tuple[torch.dtype, str, list[int]]]:
    """Return, for each layer that a checkpoint has in FP8, its type, and the name and shape of its scales."""
    types, shapes = {}, {}
    for name in source.weight_files():
        with safe_open(source.folder / name, "pt") as file:
            for key in list(file.keys()):
                types[key], shapes[key] = file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()
    known, found = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}, {}
    for key in (key for key in types if types[key].startswith("F8")):
        layer = key.removesuffix(".weight")
        scale = next(
            (name for name in _SCALES if types.get(f"{layer}.{name}") in ("F32", "BF16", "F16")), None
        )
        if scale is None or types[key] not in known:
            raise LesionError(
                f"{source.name} has {key} in a kind of FP8 that Lesion cannot read. {source.instead()}"
            )
        found[text_name(layer)] = known[types[key]], scale, shapes[f"{layer}.{scale}"]
    return found


def _with_published_layers(architecture: Any, source: Source, reader: str) -> Any:
    """Return a class like `architecture`, whose layers have the parameters that the checkpoint has."""
    settings = quantisation_of(source.config)
    groups = (settings.get("config_groups") or {}).values()
    block = settings.get("weight_block_size") or next(
        (g["weights"].get("block_structure") for g in groups), None
    )
    layers = _fp8_layers(source) if reader == "fp8" else {}

    def build(net: Any, config: Any) -> None:
        architecture.__init__(net, config)
        for name, module in list(net.named_modules()):
            if name in layers and not isinstance(module, nn.Linear):
                raise LesionError(
                    f"{source.name} has {name} in FP8, which is no linear layer. {source.instead()}"
                )
            if name in layers:
                net.set_submodule(name, _Fp8Linear(module, *layers[name], block))
            elif reader == "mxfp4" and name.endswith(".experts"):
                net.set_submodule(name, _Mxfp4Experts(module))

    ignored = [*(architecture._keys_to_ignore_on_load_unexpected or ()), *_FOR_ACTIVATIONS]
    own = {
        "__init__": build,
        "__module__": architecture.__module__,
        "_keys_to_ignore_on_load_unexpected": ignored,
    }
    return type(architecture.__name__, (architecture,), own)


def precisions(sources: list[Source], family: Family) -> tuple[str, ...]:
    """Return the precisions in which a quantised checkpoint can be used. One that keeps it as published is first."""
    source = sources[-1]
    published, method = source.format, quantisation_of(source.config).get("quant_method")
    assert published is not None
    if published.reader == "fp8" and family.experts:  # transformers merges experts as it loads them
        if method != "fp8":
            raise LesionError(
                f"{source.name} has its experts in FP8, which Lesion cannot read. {source.instead()}"
            )
        return FLOATS
    if published.precision is None or (sources[0].is_adapter and published.reader != "bitsandbytes"):
        return FLOATS
    return published.precision, *FLOATS


def in_sixteen_bits(source: Source, skeleton: Any) -> int:
    """Return how many parameters of linear layers and embeddings a quantised checkpoint leaves in 16 bits."""
    settings = quantisation_of(source.config)
    skipped = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert") or []
    pattern = re.compile("|".join(rf"(^|\.){re.escape(text_name(name))}($|\.)" for name in skipped) or "^$")
    only_experts = source.format is not None and source.format.reader == "mxfp4"
    kept = {skeleton.get_output_embeddings().weight}
    for name, module in skeleton.named_modules():
        linear = isinstance(module, nn.Linear)
        if isinstance(module, nn.Embedding) or (linear and (only_experts or pattern.search(name))):
            kept.add(module.weight)
    return sum(weight.numel() for weight in kept)


def reading(info: ModelInfo, config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the class that loads a quantised checkpoint, and the options of its `from_pretrained`."""
    source, precision, config = info.sources[-1], info.identity.precision, copy.deepcopy(config)
    assert source.format is not None and source.format.reader is not None
    reader, settings = source.format.reader, quantisation_of(source.config)
    # What is not quantised keeps the checkpoint's own type, so that nothing is rounded.
    options = {"config": config, "dtype": precision if precision in FLOATS else "auto"}
    if reader == "gguf":
        dequantised = transformers.GgufConfig(dequantize=True)
        return info.architecture, options | {"gguf_file": source.gguf, "quantization_config": dequantised}
    if reader == "bitsandbytes":
        if skipped := settings.get("llm_int8_skip_modules"):
            settings["llm_int8_skip_modules"] = [*skipped, *map(text_name, skipped)]
        config.quantization_config = settings | {"quant_method": "bitsandbytes"}
    elif info.family.experts and precision in FLOATS:
        config.quantization_config = settings | {"dequantize": True}
    else:
        return _with_published_layers(info.architecture, source, reader), options
    return info.architecture, options


def _widen_layers(net: Any, dtype: torch.dtype, names: list[str]) -> None:
    for name in names:
        layer = net.get_submodule(name)
        plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        plain.weight, plain.bias = nn.Parameter(layer.stored().widened().to(dtype), False), layer.bias
        net.set_submodule(name, plain)


def widen(net: Any, dtype: torch.dtype) -> None:
    """Make a quantised model a plain one of this type, a layer at a time."""
    _widen_layers(net, dtype, [name for name, module in net.named_modules() if isinstance(module, Quantised)])
    for parameter in net.parameters():
        parameter.data = parameter.data.to(dtype)
    if getattr(net, "hf_quantizer", None):
        net.hf_quantizer.remove_quantization_config(net)
        net.is_loaded_in_4bit = net.is_loaded_in_8bit = False  # by which PEFT chooses its layers


def widen_unembedding(net: Any) -> None:
    """Dequantise the unembedding, in the few checkpoints that quantise it. Lesion reads its rows one by one."""
    if isinstance(head := net.get_output_embeddings(), Quantised):
        _widen_layers(net, torch.float32, [name for name, module in net.named_modules() if module is head])
