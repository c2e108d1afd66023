"""A change as edits of a checkpoint's tensors, or the reason why weights cannot hold it."""

import re
from collections import defaultdict
from typing import NoReturn

import torch
from torch import Tensor, nn

from lesion.core.engine.edits import Means, removed_basis
from lesion.core.errors import LesionError
from lesion.core.model.answers import BETWEEN
from lesion.core.model.changes import Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.units import Unit, format_units

#: The tensors of a checkpoint that are no part of its language model's own pass.
_ELSEWHERE = re.compile(r"vision|visual|multi_modal|(^|\.)mtp")
_EXPERTS_DOWN = re.compile(r"(mlp|block_sparse_moe)\.(.*\.)?(down_proj|w2)(?P<bias>[._]bias)?(\.weight)?")


class WeightEdits:
    """Making one refuses a change that cannot be held. It reads no weights."""

    def __init__(self, info: ModelInfo, change: Change) -> None:
        self.info, self.change, family = info, change, info.family
        with torch.device("meta"):
            self._net = info.architecture(info.config)
        self._layers = self._net.base_model.get_submodule(family.layers)
        self._paths = {"head": f"{family.attention}.{family.projection}", "mlp": family.down}
        self._keep = change.amount if change.action == "scale" else 0.0
        self._units: dict[tuple[int, str], list[Unit]] = defaultdict(list)
        for unit in sorted(change.changed_units(info.shape)):
            self._units[unit.layer, "head" if unit.kind == "head" else "mlp"].append(unit)
        self.basis = removed_basis(change)
        self._require_holdable()

    def _refuse(self, why: str, nearest: str = "") -> NoReturn:
        if not nearest:
            names = format_units(self.change.units) if len(self.change.units) <= 20 else "UNITS"
            nearest = f"to zero the units at every position (--zero {names})"
        raise LesionError(
            f"Weights cannot hold this change: {why}. The nearest that they can hold is {nearest}."
        )

    def _has_bias(self, layer: int, part: str) -> bool:
        dense = part == "head" or not self.info.family.experts
        return dense and self._layers[layer].get_submodule(self._paths[part]).bias is not None

    def _require_holdable(self) -> None:
        change, family = self.change, self.info.family
        if change.common_positions != "all":
            self._refuse(f"it acts only {change.at()}, and weights act at every position")
        if change.units and change.action == "resample":
            self._refuse("it takes its values from other prompts")
        for (layer, part), units in self._units.items() if change.action == "mean" else ():
            if not self._has_bias(layer, part):
                self._refuse(
                    f"a mean needs a bias after {units[0].noun} {units[0]}, and this architecture has none"
                )
            if units[0].kind == "neuron" and any(
                "up_proj" in name for name, _ in self._layers[layer].named_modules()
            ):
                self._refuse("a gate multiplies each neuron, so its mean adds no constant")
        vector = (
            "a control vector for llama.cpp, which is direction.gguf in the export of the direction's run"
        )
        if change.directions and family.after_mlp:
            self._refuse(
                "a norm follows each sublayer of this model, and undoes any edit of a direction", vector
            )
        if self.basis is not None and "vision_config" in self.info.sources[-1].config:
            self._refuse("images write to this model's residual stream too", vector)
        for unit in change.added:
            if not (layer := unit.direction.layer) or not self._has_bias(layer - 1, "mlp"):
                why = f"adding {unit} needs a bias after an MLP, and this architecture has none"
                self._refuse(why, f"to remove the direction (--zero {unit}). To add it, use {vector}")

    @property
    def unties(self) -> bool:
        """Whether the unembedding needs a copy of the embedding, which is about to change."""
        return self.basis is not None and bool(getattr(self.info.config, "tie_word_embeddings", False))

    def _name(self, module: nn.Module) -> str:
        return next(str(name) for name, found in self._net.named_modules() if found is module)

    @property
    def unembedding(self) -> str:
        return f"{self._name(self._net.get_output_embeddings())}.weight"

    def is_embedding(self, key: str, tokens_only: bool = False) -> bool:
        tables = [self._net.get_input_embeddings()]
        tables += (
            []
            if tokens_only
            else [module for module in self._net.modules() if isinstance(module, nn.Embedding)]
        )
        return any(f".{key}".endswith(f".{self._name(table).rpartition('.')[2]}.weight") for table in tables)

    def _projected(self, rows: Tensor) -> Tensor:
        """Return vectors of the stream (the last axis) with the removed directions scaled."""
        return rows if self.basis is None else rows - (1 - self._keep) * (rows @ self.basis) @ self.basis.T

    def place_of(self, key: str) -> tuple[int, str, bool] | None:
        """Return a tensor's layer, whether it writes for the `head`s or for the `mlp`, and whether it is a bias."""
        found = re.search(rf"(?:^|\.){re.escape(self.info.family.layers)}\.(\d+)\.(.+)", key)
        if not found or _ELSEWHERE.search(key) or int(found[1]) >= self.info.shape.layers:
            return None
        for part, path in self._paths.items():
            if found[2] in (f"{path}.weight", f"{path}.bias"):
                return int(found[1]), part, found[2].endswith(".bias")
        if found[2] == f"{self.info.family.recurrent}.out_proj.weight":
            return int(found[1]), "head", False  # it has no heads, but writes as they do
        down = _EXPERTS_DOWN.fullmatch(found[2]) if self.info.family.experts else None
        return (int(found[1]), "mlp", bool(down["bias"])) if down else None

    def _inputs_first(self, key: str) -> bool:
        """Return whether a weight is stored as inputs × outputs, as GPT-2's are, and GPT-OSS's experts."""
        kind = self.info.config.model_type
        return bool(kind == "gpt2" or (kind == "gpt_oss" and ".experts." in key))

    def _bias(self, layer: int, part: str, bias: Tensor, rows: Tensor | None, means: Means) -> Tensor:
        """Return the new bias. `rows` are the weight's, one for each input, and are needed only for means."""
        units = self._units.get((layer, part), [])
        for unit in sorted(units, key=lambda unit: unit.kind == "mlp"):
            columns = self.info.shape.columns(unit)
            if self.change.action == "mean" and rows is not None:
                mean = torch.tensor(means[unit.kind][layer][BETWEEN, columns])
                bias = mean if unit.kind == "mlp" else bias + mean @ rows[columns]
            elif unit.kind == "mlp":
                bias = self._keep * bias
        bias = self._projected(bias)
        for steering in self.change.added:
            if (layer + 1, part) == (steering.direction.layer, "mlp"):
                multiplier = getattr(self.info.config, "residual_multiplier", None) or 1
                bias = bias + (steering.strength or 0.0) * torch.tensor(steering.vector) / multiplier
        return bias

    def touches(self, key: str) -> bool:
        if self.basis is not None and self.is_embedding(key):
            return True
        if (place := self.place_of(key)) is None:
            return False
        added = {(steering.direction.layer - 1, "mlp", True) for steering in self.change.added}
        return self.basis is not None or place[:2] in self._units or place in added

    def edited(self, key: str, tensor: Tensor, weight: Tensor | None, means: Means) -> Tensor:
        """Return the new float32 value of a tensor that it `touches`. A bias that takes a mean needs its `weight`."""
        if (place := self.place_of(key)) is None:
            return self._projected(tensor.float())
        layer, part, is_bias = place

        def by_input(matrix: Tensor) -> Tensor:
            return matrix if self._inputs_first(key) else matrix.mT

        if is_bias:
            return self._bias(
                layer, part, tensor.float(), None if weight is None else by_input(weight.float()), means
            )
        rows = by_input(tensor.to(torch.float32, copy=True))
        for unit in self._units.get((layer, part), []):
            rows[..., slice(None) if unit.kind == "mlp" else self.info.shape.columns(unit), :] *= self._keep
        return by_input(self._projected(rows))
