"""A change as edits of a checkpoint's tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lesion.core.engine.edits import Means, removed_basis
from lesion.core.model.answers import BETWEEN
from lesion.core.model.changes import Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.units import Unit

#: The tensors of a checkpoint that are no part of its language model's own pass.
_ELSEWHERE = re.compile(r"vision|visual|audio|multi_modal|(^|\.)mtp")
_EXPERTS_DOWN = re.compile(
    r"(mlp|block_sparse_moe|feed_forward)\.(.*\.)?(down_proj|w2)(?P<bias>[._]bias)?(\.weight)?"
)
#: For the heads and for the MLP, the setting with which some architectures give their linear layers biases.
_BIAS_SETTINGS = {"head": "attention_bias", "mlp": "mlp_bias"}
_GATE = "mlp.gate_proj"
#: Rows that are worked on together, so that a large table needs no second copy.
_BLOCK = 4096


def _skeleton(info: ModelInfo, settings: Mapping[str, bool]) -> Any:
    config = deepcopy(info.config)
    config.update(dict(settings))
    with torch.device("meta"):
        return info.architecture(config)


def _part_of(unit: Unit) -> str:
    return "head" if unit.kind == "head" else "mlp"


class Layout:
    """Where a model's weights write to the residual stream, and which biases they have or can be given."""

    def __init__(self, info: ModelInfo) -> None:
        self.info, family = info, info.family
        self.paths = {"head": f"{family.attention}.{family.projection}", "mlp": family.down}
        self.net = _skeleton(info, {})
        self._with_biases = _skeleton(info, dict.fromkeys(_BIAS_SETTINGS.values(), True))

    def module(self, layer: int, path: str, net: Any = None) -> Any:
        """Return one of a layer's modules, which has no weights, or `None` if the layer lacks it."""
        with suppress(AttributeError):
            return (net or self.net).base_model.get_submodule(f"{self.info.family.layers}.{layer}.{path}")
        return None

    def has_bias(self, layer: int, path: str, net: Any = None) -> bool:
        return getattr(self.module(layer, path, net), "bias", None) is not None

    def can_have_bias(self, layer: int, path: str) -> bool:
        return self.has_bias(layer, path) or self.has_bias(layer, path, self._with_biases)

    def is_gated(self, layer: int) -> bool:
        """Return whether the layer's neurons multiply other values, and are not themselves its MLP's last input."""
        return any(
            self.module(layer, path) for path in ("mlp.up_proj", "mlp.gate_up_proj", "feed_forward.w3")
        )

    def biased_path(self, unit: Unit) -> str:
        """Return the module whose bias holds a unit's mean."""
        gated = unit.kind == "neuron" and self.is_gated(unit.layer)
        return _GATE if gated else self.paths[_part_of(unit)]

    def name_of(self, module: nn.Module) -> str:
        return next(str(name) for name, found in self.net.named_modules() if found is module)

    def within_layer(self, key: str) -> tuple[int, str] | None:
        """Return the layer that a checkpoint's tensor belongs to, and its name in that layer."""
        found = re.search(rf"(?:^|\.){re.escape(self.info.family.layers)}\.(\d+)\.(.+)", key)
        if not found or _ELSEWHERE.search(key) or int(found[1]) >= self.info.shape.layers:
            return None
        return int(found[1]), found[2]

    def writer(self, name: str) -> tuple[str, bool] | None:
        """Return whether a layer's tensor writes for the `head`s or for the `mlp`, and whether it is a bias."""
        for part, path in self.paths.items():
            if name in (f"{path}.weight", f"{path}.bias"):
                return part, name.endswith(".bias")
        if name in (f"{self.info.family.recurrent}.out_proj.{end}" for end in ("weight", "bias")):
            return "head", name.endswith(".bias")  # it has no heads, but writes as they do
        down = _EXPERTS_DOWN.fullmatch(name) if self.info.family.experts else None
        return ("mlp", bool(down["bias"])) if down else None

    def by_input(self, key: str, weight: Tensor) -> Tensor:
        """Return a view of a weight with a row for each input. GPT-2's are stored so, and GPT-OSS's experts."""
        kind = self.info.config.model_type
        return weight if kind == "gpt2" or (kind == "gpt_oss" and ".experts." in key) else weight.mT

    def is_embedding(self, key: str, tokens_only: bool = False) -> bool:
        tables = [self.net.get_input_embeddings()]
        if not tokens_only:
            tables += [module for module in self.net.modules() if isinstance(module, nn.Embedding)]
        return any(
            f".{key}".endswith(f".{self.name_of(table).rpartition('.')[2]}.weight") for table in tables
        )


class WeightEdits:
    """The edits that make a change which weights can hold (see `holding.py`). Making one reads no weights.

    A change whose action is `mean` gives each unit one mean at every position.
    """

    def __init__(self, layout: Layout, change: Change) -> None:
        self._layout, self._change, self._shape = layout, change, layout.info.shape
        self._keep = change.amount if change.action == "scale" else 0.0
        self._basis = removed_basis(change)
        units = sorted(change.changed_units(self._shape), key=lambda unit: (unit.kind == "mlp", unit))
        self._units: dict[tuple[int, str], list[Unit]] = defaultdict(list)
        for unit in units:
            self._units[unit.layer, _part_of(unit)].append(unit)
        biased = {(layer - 1, "mlp", layout.paths["mlp"]) for one in change.added for layer in one.shifts}
        if change.action == "mean":
            biased |= {(unit.layer, _part_of(unit), layout.biased_path(unit)) for unit in units}
        #: The settings of the configuration that the edited weights need.
        self.settings = {
            _BIAS_SETTINGS[part]: True for n, part, path in biased if not layout.has_bias(n, path)
        }
        if self._basis is not None and getattr(layout.info.config, "tie_word_embeddings", False):
            self.settings["tie_word_embeddings"] = False
        self._new_net = _skeleton(layout.info, self.settings)
        #: Whether some tensor has been given a wider type than it had, since that would have rounded it.
        self.widened = False

    @property
    def growth(self) -> int:
        """An upper bound on the bytes by which the checkpoint grows, if it has 16 bits a weight."""
        layout, shape = self._layout, self._shape
        if self._basis is None:
            rounded = self._keep or self._change.action == "mean"
            writers = [layout.module(n, layout.paths[part]) for n, part in self._units] if rounded else []
            return 2 * sum(module.weight.numel() for module in writers if module)
        tensors = layout.net.state_dict().items()
        places = ((layout.within_layer(key), tensor) for key, tensor in tensors)
        writers = [tensor for place, tensor in places if place and layout.writer(place[1])]
        return int(2 * sum(map(Tensor.numel, writers)) + 4 * layout.info.config.vocab_size * shape.hidden)

    def _gated_means(self, layer: int) -> list[Unit]:
        """Return the layer's neurons whose mean is held by their gate, which is then the same on every token."""
        units = self._units.get((layer, "mlp"), []) if self._change.action == "mean" else []
        return [unit for unit in units if self._layout.biased_path(unit) == _GATE]

    def _mean(self, unit: Unit, means: Means) -> Tensor:
        return torch.tensor(means[unit.kind][unit.layer][BETWEEN, self._shape.columns(unit)])

    def _inputs(self, unit: Unit, rows: Tensor) -> slice:
        """Return which of a weight's rows a unit feeds. In some families a head's width differs by layer."""
        if unit.kind == "mlp":
            return slice(None)
        width = rows.shape[-2] // self._shape.heads if unit.kind == "head" else 1
        return slice(unit.number * width, (unit.number + 1) * width)

    def _project(self, rows: Tensor) -> None:
        """Scale the removed directions in these vectors of the residual stream, which lie along the last axis."""
        if self._basis is not None:
            for block in torch.atleast_2d(rows).split(_BLOCK, dim=-2):
                block.sub_((1 - self._keep) * (block @ self._basis) @ self._basis.T)

    def _edit_weight(self, layer: int, part: str, rows: Tensor, means: Means) -> None:
        gated = set(self._gated_means(layer))
        for unit in self._units.get((layer, part), []):
            keep: Tensor | float = self._keep
            if unit in gated:  # its gate becomes 1
                activation = self._layout.module(layer, self._layout.info.family.activation)
                keep = self._mean(unit, means) / activation(torch.ones(1))
            rows[..., self._inputs(unit, rows), :] *= keep
        self._project(rows)

    def _edit_bias(self, key: str, bias: Tensor, layer: int, part: str, source: Any, means: Means) -> None:
        units, gated = self._units.get((layer, part), []), set(self._gated_means(layer))
        if self._change.action == "mean" and units:
            rows = self._layout.by_input(key, source[key.removesuffix("bias") + "weight"])
        for unit in units:  # a whole MLP comes last, and overrides its neurons
            if self._change.action != "mean":
                bias *= self._keep if unit.kind == "mlp" else 1
            elif unit.kind == "mlp":
                bias.copy_(self._mean(unit, means))
            elif unit not in gated:
                own = rows[self._inputs(unit, rows)].float()
                bias += self._mean(unit, means)[: len(own)] @ own
        self._project(bias)
        multiplier = getattr(self._layout.info.config, "residual_multiplier", None) or 1
        for one in self._change.added if part == "mlp" else ():
            if (shift := one.shifts.get(layer + 1)) is not None:
                bias += torch.tensor(shift) / multiplier

    def _edited(self, key: str, tensor: Tensor, source: Mapping[str, Tensor], means: Means) -> Tensor | None:
        """Return a tensor's new value in float32, or `None` if the change leaves it alone."""
        layout = self._layout
        if (place := layout.within_layer(key)) is None:
            if self._basis is None or not layout.is_embedding(key):
                return None
            self._project(new := tensor.to(torch.float32, copy=True))
            return new
        layer, name = place
        if name in (f"{_GATE}.weight", f"{_GATE}.bias") and (gated := self._gated_means(layer)):
            new = tensor.to(torch.float32, copy=True)
            new[[unit.number for unit in gated]] = 1.0 if name.endswith("bias") else 0.0
            return new
        family = layout.info.family
        if family.mlp == family.after_mlp:  # Gemma 4's mixture, whose output is a norm's
            if name == f"{family.mlp}.weight" and (layer, "mlp") in self._units:
                return tensor.float() * self._keep
            if name.startswith("mlp."):
                return None
        if (writer := layout.writer(name)) is None:
            return None
        part, is_bias = writer
        if not is_bias and self._basis is None and (layer, part) not in self._units:
            return None
        new = tensor.to(torch.float32, copy=True)
        if is_bias:
            self._edit_bias(key, new, layer, part, source, means)
        else:
            self._edit_weight(layer, part, layout.by_input(key, new), means)
        return new

    def _stored(self, key: str, tensor: Tensor, source: Mapping[str, Tensor], means: Means) -> Tensor:
        """Return what is written for a tensor. It keeps its type, unless that would round the change."""
        if (new := self._edited(key, tensor, source, means)) is None:
            return tensor
        if all(torch.equal(block.to(tensor.dtype).float(), block) for block in new.split(_BLOCK)):
            return new.to(tensor.dtype)
        self.widened = True
        return new

    def _gains_bias(self, key: str) -> bool:
        """Return whether this is the weight of a module to which `settings` give a bias."""
        place = self._layout.within_layer(key)
        if not place or not key.endswith(".weight"):
            return False
        layer, path = place[0], place[1].removesuffix(".weight")
        return self._layout.has_bias(layer, path, self._new_net) and not self._layout.has_bias(layer, path)

    def tensors(self, source: Mapping[str, Tensor], means: Means) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor of the changed checkpoint, with its name."""
        layout = self._layout
        if "tie_word_embeddings" in self.settings:
            # A checkpoint with tied tables may have either one, or both. If they differ, each is used as it is.
            head = f"{layout.name_of(layout.net.get_output_embeddings())}.weight"
            embedding = next((key for key in source if layout.is_embedding(key, tokens_only=True)), None)
            if embedding is None:
                key = f"{layout.name_of(layout.net.get_input_embeddings())}.weight"
                yield key, self._stored(key, source[head], source, means)
            elif head not in source:
                yield head, source[embedding]
        for key in source:
            yield key, self._stored(key, source[key], source, means)
            if self._gains_bias(key):
                bias, zeros = key.removesuffix("weight") + "bias", torch.zeros_like(source[key][:, 0])
                yield bias, self._stored(bias, zeros, source, means)
