"""Models that the user loaded. They may change at any time, so their identity is computed again before each use."""

import hashlib
import uuid
from dataclasses import asdict
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules import module as all_modules

from lesion.core.engine import adapters
from lesion.core.engine.model import Model, lock_of
from lesion.core.errors import LesionError
from lesion.core.loading import architectures, loading
from lesion.core.loading.self_check import require_sound
from lesion.core.loading.tokenizers import tokens_of
from lesion.core.model.info import ModelInfo
from lesion.core.model.spec import IN_MEMORY, UNKNOWABLE, Identity, ModelSpec

#: Packages whose modules compute from their tensors and their plain attributes alone.
_KNOWN = ("torch", "transformers", "peft", "accelerate", "kernels")


class UserModel(Model):
    """A model, with the objects that the user gave for it."""

    given: tuple[Any, Any]
    #: Its `_outline` when it was checked.
    outline: list[Any]

    def require_ready(self) -> None:
        if any(module.training for module in self.net.modules()):
            raise LesionError(
                "The model is in training mode, where dropout makes results random. Call model.eval() first."
            )


def _known(code: Any) -> bool:
    function = getattr(code, "func", code)  # of a partial
    # Its globals tell where a function was written, even if it wraps another and takes that one's name.
    home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", "")
    return str(home).partition(".")[0] in _KNOWN


def _runs_own_code(net: nn.Module) -> bool:
    """Whether a hook, a module or a patched function of the user's takes part, whose effect cannot be known."""
    code = [*all_modules._global_forward_hooks.values(), *all_modules._global_forward_pre_hooks.values()]
    for module in net.modules():
        hooks = (
            module._forward_hooks,
            module._forward_pre_hooks,
            module._backward_hooks,
            module._backward_pre_hooks,
        )
        code += [type(module), module.forward, *(hook for some in hooks for hook in some.values())]
        code += filter(callable, vars(module).values())
    return not all(map(_known, code))


def _plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool | int | float | str)


def _revision(net: Any, tokenizer: Any) -> str:
    """A digest of all that its results depend on. The weights are read whole: `.data` changes leave no trace."""
    if _runs_own_code(net):
        return f"{UNKNOWABLE}{uuid.uuid4().hex[:24]}"
    state = hashlib.sha256(net.config.to_json_string().encode())
    state.update(f"{tokenizer.backend_tokenizer.to_str()}{tokenizer.chat_template}".encode())
    state.update(repr((tokenizer.special_tokens_map, net.generation_config.eos_token_id)).encode())
    for name, module in net.named_modules():
        attributes = {key: value for key, value in vars(module).items() if _plain(value) and value != {}}
        attributes.pop("_output_capturing_hooks_installed", None)  # set by asking for hidden states
        state.update(repr((name, type(module).__name__, sorted(attributes.items()))).encode())
        loose = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *loose):
            state.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return f"{IN_MEMORY}{state.hexdigest()[:32]}"


def _outline(net: Any, tokenizer: Any) -> list[Any]:
    """Return what the self-check and the tokens depend on, which is quick to read: all but the weights' values."""
    found: list[Any] = [
        dict(vars(net.config)),
        len(tokenizer),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
    ]
    found += [
        net.generation_config.eos_token_id,
        *all_modules._global_forward_hooks,
        *all_modules._global_forward_pre_hooks,
    ]
    for module in net.modules():
        found += [
            module,
            type(module).forward,
            vars(module).get("forward"),
            *module._forward_hooks,
            *module._forward_pre_hooks,
        ]
        found += [
            (tensor.dtype, tensor.device, tensor.shape)
            for tensor in module._parameters.values()
            if tensor is not None
        ]
    return found


def _language_model(given: Any) -> Any:
    net = given
    if hasattr(given, "get_base_model"):  # PEFT's wrapper; the adapter's layers are inside the base model
        for name, config in given.peft_config.items():
            adapters.require_lora(f"The adapter {name!r}", asdict(config))
        net = given.get_base_model()
    if not isinstance(net, transformers.PreTrainedModel) or net.get_output_embeddings() is None:
        raise LesionError("That is not a language model. Load it with AutoModelForCausalLM.")
    if getattr(net, "is_quantized", False):
        raise LesionError(
            "The model is quantised. Give Lesion its name or its folder, and not the loaded model."
        )
    if any(parameter.is_meta for parameter in net.parameters()):
        raise LesionError(
            "Some of the model's weights are offloaded. Load it whole, or give Lesion its name."
        )
    return architectures.text_model(net)


def _described(given: Any, tokenizer: Any) -> UserModel:
    net = _language_model(given)
    precision, name = str(net.dtype).removeprefix("torch."), given.name_or_path or net.config.model_type
    ModelSpec(name, precision)
    tokens = tokens_of(name, tokenizer, net.config, net.generation_config)
    with lock_of(net).locked():
        family, (parameters, unquantised) = architectures.family_of(net), architectures.counts(net)
        identity = Identity(name, _revision(net, tokenizer), precision, parameters)
        shape = architectures.shape_of(net, family)
    info = ModelInfo(identity, str(net.device), shape, family, tokens, net.config, type(net), unquantised)
    model = UserModel(info, net)
    model.given, model.outermost, model.outline = (given, tokenizer), given, _outline(given, tokenizer)
    return model


def adopt(net: Any, tokenizer: Any) -> Model:
    """Check a model that the user loaded. It is never changed, and nothing of it is copied."""
    model = _described(net, tokenizer)
    require_sound(model)
    return model


def current(model: Model) -> Model:
    """The model as it is now, checked again if the user has changed it. Call this before using the store."""
    if not isinstance(model, UserModel):
        return loading.reloaded(model)
    now = _described(*model.given)
    now.require_ready()
    if (now.info.identity, now.info.device) == (model.info.identity, model.info.device):
        return model
    require_sound(now)
    return now


def ready(model: Model) -> Model:
    """Like `current`, for a pass that stores nothing. It is quicker, as it does not read the weights."""
    if isinstance(model, UserModel):
        with model.lock.locked():
            if _outline(*model.given) == model.outline:
                return model
    return current(model)
