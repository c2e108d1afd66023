"""LoRA adapters, through PEFT."""

import re
from typing import Any

from torch import Tensor, nn

from lesion.core.errors import LesionError, first_line
from lesion.core.model.hub import Source


def require_lora(name: str, config: dict[str, Any]) -> None:
    """Refuse any adapter but LoRA. Others add tokens or switch on within a prompt, which our passes would miss."""
    kind = "activated LoRA" if config.get("alora_invocation_tokens") else config.get("peft_type")
    if kind != "LORA":
        raise LesionError(
            f"{name} is an adapter of the kind {getattr(kind, 'value', kind)}, and Lesion reads only LoRA. If "
            "PEFT can merge it, save the merged model and give that folder."
        )
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise LesionError(f"{name} was not trained to predict the next token. Choose a CAUSAL_LM adapter.")


def require_precision(name: str, config: dict[str, Any], precision: str) -> None:
    """Refuse an adapter that needs the base model's weights more exactly than this precision stores them."""
    start = str(config.get("init_lora_weights"))
    rewrites = {"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA", "loftq": "LoftQ"}.get(start[:5])
    if rewrites and precision != "float32":
        kind, choices = rewrites, "float32"
    elif config.get("use_dora") and precision in ("8bit", "4bit"):
        kind, choices = "DoRA", "bfloat16 or float32"
    else:
        return
    raise LesionError(
        f"{name} is a {kind} adapter, which is computed from the base model's own weights, and {precision} rounds "
        f"those. Choose {choices}, or merge it with PEFT and give the merged model's folder."
    )


def vocabulary_of(adapter: Source) -> int | None:
    """Return how many tokens an adapter's own embedding or unembedding has, if it has one."""
    from peft import load_peft_weights

    adapter.fetch_weights()
    ends = re.compile(r"\.(embed_tokens|wte|embed_in|lm_head|embed_out)(\.base_layer)?\.weight$")
    weights = load_peft_weights(str(adapter.folder), device="cpu")
    return next((len(weight) for name, weight in weights.items() if ends.search(name)), None)


def _is_repeated(name: str, weights: dict[str, Tensor]) -> bool:
    """Return whether PEFT saved this weight only as a second copy, as it does for a resized table that it trains."""
    plain = re.sub(r"\.modules_to_save(\.default)?(?=\.)", "", name)
    return plain != name and plain in weights


def applied(net: Any, adapter: Source) -> Any:
    """Wrap a model in an adapter, as PEFT does. The adapter's layers go into `net` itself."""
    from peft import PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict

    config: Any = PeftConfig.from_pretrained(str(adapter.folder))
    config.base_model_name_or_path = None  # or PEFT warns that the base was loaded from a folder
    weights = load_peft_weights(str(adapter.folder), device="cpu")
    if any("language_model." in name for name in weights):  # of a multimodal model, whose text model this is
        prefix = re.compile(r"model\.language_model\.|language_model\.model\.")
        weights = {
            prefix.sub("model.", name): weight for name, weight in weights.items() if prefix.search(name)
        }
        config.target_modules = {
            name.removeprefix("base_model.model.").partition(".lora_")[0]
            for name in weights
            if ".lora_" in name
        }
    try:
        adapted = get_peft_model(net, config)
        report: Any = set_peft_model_state_dict(adapted, weights)
        problems = [f"it lacks {name}" for name in report.missing_keys if ".lora_" in name]
        problems += [
            f"the model has no {name}" for name in report.unexpected_keys if not _is_repeated(name, weights)
        ]
    except ImportError as error:  # as in Colab, whose torchao is too old for its own PEFT
        raise LesionError(
            f"PEFT cannot apply an adapter with the packages that are installed ({first_line(error)}). Upgrade or "
            "uninstall the package that it names."
        ) from error
    except (RuntimeError, ValueError) as error:
        problems = [first_line(error)]
    if problems:
        raise LesionError(
            f"The adapter {adapter.name} does not fit its base model ({problems[0]}). Merge it with PEFT's "
            "merge_and_unload, save that model, and give its folder."
        )
    return adapted.eval()


def merged(adapted: Any) -> Any:
    """Add an adapter to its model's weights, which must be float32: narrower ones would round it away.

    If the embedding and the unembedding share a weight, an adapter on one would be added to both. So the
    unembedding first gets a copy of its own.
    """
    net = adapted.get_base_model()
    ends = net.get_input_embeddings(), net.get_output_embeddings()
    table, head = (getattr(end, "base_layer", end) for end in ends)
    if head.weight is table.weight and (table, head) != ends:
        head.weight = nn.Parameter(head.weight.detach().clone())
        net.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def rows_of(layer: Any, index: Tensor) -> Tensor:
    """Some rows of a linear layer's weight in float32, with the change of any adapter that is not merged."""
    rows = layer.weight[index.to(layer.weight.device)].float()
    if not hasattr(layer, "lora_A") or layer.merged or layer.disable_adapters:
        return rows
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        up, down = layer.lora_B[name].weight[index.to(rows.device)], layer.lora_A[name].weight
        rows = rows + layer.scaling[name] * up.float() @ down.float()
        if name in layer.lora_magnitude_vector:  # DoRA learns each row's length
            lengths = layer.lora_magnitude_vector[name].weight[index.to(rows.device)]
            rows = nn.functional.normalize(rows, dim=-1) * lengths[:, None]
    return rows.detach()
