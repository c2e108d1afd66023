"""Where each architecture keeps the modules that we hook. A new family is one more row."""

from dataclasses import dataclass, replace
from typing import Any

_NORMS_AFTER_MLP = ("post_feedforward_layernorm", "post_mlp_layernorm")


@dataclass(frozen=True)
class Wiring:
    """What the edge pass needs to know of a layer: the norms before attention and MLP, and q, k and v."""

    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"  # the same as `attention_norm` where the two share one
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # in the attention module; one name if fused
    by_head: bool = False  # whether the fused output is q, k and v of one head after another


@dataclass(frozen=True)
class Family:
    """The names of an architecture's modules. The defaults are Llama's."""

    layers: str = "layers"  # in the base model
    final_norm: str = "norm"
    attention: str = "self_attn"  # in a layer
    projection: str = "o_proj"  # in the attention module; its input is `z`
    activation: str = "act_fn"  # in the layer's `mlp`; its outputs are the neurons
    down: str = "down_proj"
    after_attention: str | None = None  # a norm of the output, before it joins the residual stream
    after_mlp: str | None = None
    experts: bool = False  # whether MLPs are mixtures of experts, which have neither of the last two
    wiring: Wiring | None = Wiring()  # None where q and k are normalised across heads

    @property
    def down_path(self) -> str:
        return f"mlp.{self.down}"

    @property
    def writers(self) -> dict[str, str]:
        """For each of a layer's two sublayers, the module whose output joins the residual stream."""
        attention = self.after_attention or f"{self.attention}.{self.projection}"
        return {"attention_write": attention, "mlp_write": self.after_mlp or "mlp"}

    def fits(self, base: Any) -> bool:
        """Whether a base model has these modules, in every layer. Some of a mixture's may be dense."""
        in_mlp = ["mlp"] if self.experts else [f"mlp.{self.activation}", f"mlp.{self.down}"]
        try:
            base.get_submodule(self.final_norm)
            layers = list(base.get_submodule(self.layers))
            for layer in layers:
                for path in (f"{self.attention}.{self.projection}", *in_mlp, *self.writers.values()):
                    layer.get_submodule(path)
                if not self.after_mlp and any(hasattr(layer, norm) for norm in _NORMS_AFTER_MLP):
                    return False
        except (AttributeError, TypeError):
            return False
        return bool(layers) and self.experts == any(hasattr(layer.mlp, "experts") for layer in layers)


_LLAMA = Family()
_GLM = Family(activation="activation_fn")
_PARALLEL = Wiring(mlp_norm="input_layernorm")
_OLMO = Family(
    after_attention="post_attention_layernorm", after_mlp="post_feedforward_layernorm", wiring=None
)
_GEMMA = replace(_OLMO, wiring=Wiring(mlp_norm="pre_feedforward_layernorm"))

#: By the `model_type` of a configuration.
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _LLAMA,
    "granite": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "cohere": Family(wiring=_PARALLEL),
    "glm": _GLM,
    "glm4": replace(_GLM, after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
    "phi3": replace(_GLM, wiring=Wiring(qkv=("qkv_proj",))),
    "phi": replace(_GLM, final_norm="final_layernorm", projection="dense", down="fc2", wiring=_PARALLEL),
    "gpt2": Family(
        "h", "ln_f", "attn", "c_proj", "act", "c_proj", wiring=Wiring("ln_1", "ln_2", qkv=("c_attn",))
    ),
    "gpt_neox": Family(
        final_norm="final_layer_norm",
        attention="attention",
        projection="dense",
        activation="act",
        down="dense_4h_to_h",
        wiring=Wiring(qkv=("query_key_value",), by_head=True),
    ),
    "mixtral": Family(experts=True),
    "qwen3_moe": Family(experts=True),
    "olmoe": Family(experts=True, wiring=None),
}


def find_family(base: Any) -> Family | None:
    """Return a listed type's own row, or else the first row whose module names fit.

    The self-check then tests it.
    """
    own = FAMILIES.get(base.config.model_type)
    rows = [own, *FAMILIES.values()] if own else FAMILIES.values()
    return next((family for family in rows if family.fits(base)), None)
