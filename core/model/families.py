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
    mlp: str = "mlp"  # in a layer; its output is the MLP's
    activation: str = "mlp.act_fn"  # in a layer; its outputs are the neurons
    down: str = "mlp.down_proj"
    recurrent: str = ""  # what some layers of a hybrid have in the place of `attention`
    returns_tuple: bool = False  # whether a layer does
    own_attention: bool = False  # whether it attends in its own `_attn`, outside transformers' interface
    after_attention: str | None = None  # a norm of the output, before it joins the residual stream
    after_mlp: str | None = None
    experts: bool = False  # whether MLPs are mixtures of experts, which have no `activation` and no `down`
    uneven_heads: bool = False  # whether heads are wider in some layers than in others
    bare_activation: bool = False  # whether `activation` is only a function, until a pass makes it a module
    wiring: Wiring | None = Wiring()
    #: If it has no `wiring`, why that is.
    no_edges: str = (
        "it normalises queries and keys across all heads together, so a head has no input of its own"
    )

    def writers(self, recurrent: bool = False) -> dict[str, str]:
        """Return, for each of a layer's two sublayers, the module whose output joins the residual stream."""
        mixer = self.recurrent if recurrent else self.after_attention or f"{self.attention}.{self.projection}"
        return {"attention_write": mixer, "mlp_write": self.after_mlp or self.mlp}

    def is_recurrent(self, layer: Any) -> bool:
        return bool(self.recurrent) and hasattr(layer, self.recurrent)

    def lacking(self, base: Any) -> str | None:
        """Return the first of these modules that a base model lacks, in any layer. Some of a mixture's may be dense."""
        path = self.layers
        try:
            layers = list(base.get_submodule(path))
            base.get_submodule(path := self.final_norm)
            for layer in layers:
                recurrent = self.is_recurrent(layer)
                heads = [] if recurrent else [f"{self.attention}.{self.projection}"]
                neurons = [self.down] if self.bare_activation else [self.activation, self.down]
                neurons = [] if self.experts else neurons
                for path in (*heads, self.mlp, *neurons, *self.writers(recurrent).values()):
                    layer.get_submodule(path)
        except (AttributeError, TypeError):
            return path
        if not self.after_mlp and any(hasattr(layer, norm) for layer in layers for norm in _NORMS_AFTER_MLP):
            return "an MLP that writes straight to the stream"
        mixture = any(
            hasattr(own, "experts") for layer in layers for own in (layer, layer.get_submodule(self.mlp))
        )
        return None if layers and mixture == self.experts else f"{self.mlp}.experts"


_LLAMA = Family()
_GLM = Family(activation="mlp.activation_fn")
_PARALLEL = Wiring(mlp_norm="input_layernorm")
_OLMO = Family(
    after_attention="post_attention_layernorm", after_mlp="post_feedforward_layernorm", wiring=None
)
_GEMMA = replace(_OLMO, wiring=Wiring(mlp_norm="pre_feedforward_layernorm"))
_GPT2 = Family(
    "h",
    "ln_f",
    "attn",
    "c_proj",
    activation="mlp.act",
    down="mlp.c_proj",
    wiring=Wiring("ln_1", "ln_2", qkv=("c_attn",)),
)
_UNWIRED = "Lesion's edge pass cannot yet take this family's layers apart"
_HYBRID = Family(
    recurrent="linear_attn",
    wiring=None,
    no_edges="its recurrent layers are neither heads nor MLPs, so they are no nodes",
)
_GEMMA4 = replace(_OLMO, uneven_heads=True, no_edges=_UNWIRED)
_LFM2 = replace(
    _HYBRID,
    final_norm="embedding_norm",
    projection="out_proj",
    mlp="feed_forward",
    activation="feed_forward.act_fn",
    down="feed_forward.w2",
    recurrent="conv",
    bare_activation=True,
)

#: By the `model_type` of a configuration.
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": _LLAMA,
    "smollm3": _LLAMA,
    "granite": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "cohere": Family(wiring=_PARALLEL),
    "glm": _GLM,
    "glm4": replace(_GLM, after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
    "phi3": replace(_GLM, wiring=Wiring(qkv=("qkv_proj",))),
    "phi": replace(_GLM, final_norm="final_layernorm", projection="dense", down="mlp.fc2", wiring=_PARALLEL),
    "gpt2": _GPT2,
    "gptj": replace(_GPT2, projection="out_proj", down="mlp.fc_out", wiring=Wiring("ln_1", "ln_1")),
    "gpt_neo": replace(
        _GPT2,
        attention="attn.attention",
        projection="out_proj",
        returns_tuple=True,
        own_attention=True,
        wiring=None,
        no_edges=_UNWIRED,
    ),
    "opt": Family(
        layers="decoder.layers",
        final_norm="decoder.final_layer_norm",
        projection="out_proj",
        mlp="fc2",
        activation="activation_fn",
        down="fc2",
        wiring=None,
        no_edges=_UNWIRED,
    ),
    "gpt_neox": Family(
        final_norm="final_layer_norm",
        attention="attention",
        projection="dense",
        activation="mlp.act",
        down="mlp.dense_4h_to_h",
        wiring=Wiring(qkv=("query_key_value",), by_head=True),
    ),
    "mixtral": Family(experts=True),
    "qwen3_moe": Family(experts=True),
    "olmoe": Family(experts=True, wiring=None),
    "gpt_oss": Family(experts=True),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": replace(_HYBRID, experts=True),
    "qwen3_next": replace(_HYBRID, experts=True),
    "lfm2": _LFM2,
    "lfm2_moe": replace(_LFM2, experts=True),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
}
#: For a type that is dense or a mixture, the mixture. Gemma 4's has a dense MLP beside the experts, and a norm of
#: their sum, whose output is therefore the whole MLP's.
_MIXTURES = {"gemma4_text": replace(_GEMMA4, mlp="post_feedforward_layernorm", experts=True)}
#: The multimodal types whose text model is studied alone, each with that model's type if it is not its own.
#: On text, Qwen-VL's rotary embedding over three axes is the ordinary one.
MULTIMODAL = {
    "gemma3": "",
    "mistral3": "",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_5": "",
    "qwen3_5_moe": "",
    "gemma4": "",
    "gemma4_unified": "",
}


def listed_rows(model_type: str) -> list[Family]:
    return [rows[model_type] for rows in (FAMILIES, _MIXTURES) if model_type in rows]


def find_family(base: Any) -> Family | None:
    """Return a listed type's own row, or else the first row whose module names fit.

    The self-check then tests it.
    """
    rows = [*listed_rows(base.config.model_type), *FAMILIES.values(), replace(_OLMO, experts=True)]
    return next((family for family in rows if not family.lacking(base)), None)
