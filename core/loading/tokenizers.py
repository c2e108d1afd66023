"""Reading a model's tokenizer and chat template, so that they give the tokens that its own card's code gives."""

import json
from types import SimpleNamespace
from typing import Any

from transformers import AutoTokenizer

from lesion.core.errors import LesionError
from lesion.core.loading import qwen_chatglm
from lesion.core.model.chat import ChatTemplate
from lesion.core.model.hub import Source
from lesion.core.model.tokens import Tokens

_MISTRAL = ("mistral", "mistral3", "ministral", "ministral3", "mixtral")


def _endings(*sources: Any) -> set[int]:
    """Return the EOS ids of a tokenizer and of configurations, each of which may have none, one or a list."""
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return {
        token for ids in found for token in (ids if isinstance(ids, list) else [ids]) if token is not None
    }


def tokens_of(name: str, tokenizer: Any, *configs: Any) -> Tokens:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Given no files, transformers builds a tokenizer of special tokens alone.
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise LesionError(f"{name} has no tokenizer that Lesion can read. Put its tokenizer.json beside it.")
    template = ChatTemplate(tokenizer, name) if tokenizer.chat_template else None
    return Tokens(backend, template, _endings(tokenizer, *configs), bos=tokenizer.bos_token_id)


def _is_tekken(source: Source) -> bool:
    """Return whether a model has Mistral's own byte-level vocabulary. Some of its architecture have another's."""
    path = source.folder / "tokenizer.json"
    content = path.read_bytes() if path.is_file() else b""
    return b'"[INST]"' in content and b'"ByteLevel"' in content


def options_for(source: Source) -> dict[str, Any]:
    """Return the keyword arguments with which `AutoTokenizer.from_pretrained` gives this model its right tokens."""
    if source.gguf:
        return {"gguf_file": source.gguf}
    # Some of Mistral's files split text by another pattern than the model was trained with.
    is_mistral = source.config.get("model_type") in _MISTRAL
    return {"fix_mistral_regex": _is_tekken(source)} if is_mistral else {}


def processors_template(source: Source) -> str | None:
    """Return the chat template that a multimodal model keeps for its processor, which no tokenizer reads."""
    path = source.folder / "chat_template.json"
    return json.loads(path.read_bytes())["chat_template"] if path.is_file() else None


def read_tokens(sources: list[Source], config: Any) -> Tokens:
    """Read an adapter's own tokenizer if it has one, and else the model's."""
    configs = config, SimpleNamespace(eos_token_id=sources[-1].generation_endings())
    if old := qwen_chatglm.FORMATS.get(sources[-1].config.get("model_type", "")):
        return Tokens(old.tokenizer(sources[-1].fetch(old.tokenizer_file)), endings=_endings(*configs))
    for source in sources:
        source.fetch_tokenizer()
        if source.has_tokenizer:
            break
    tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False, **options_for(source))
    tokenizer.chat_template = tokenizer.chat_template or processors_template(source)
    return tokens_of(source.name, tokenizer, *configs)
