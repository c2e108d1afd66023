"""The code with which plain transformers gives a saved model's replies just as Lesion gave them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from lesion.core.export.reloading import loader_of
from lesion.core.loading import tokenizers
from lesion.core.model.info import ModelInfo
from lesion.core.model.tokens import Tokens

_PROMPT = {True: "What is the capital of France?", False: "The capital of France is"}


def _literal(value: Any) -> str:
    """Return Python for a text, in double quotes, or for any other plain value."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _encoding(tokenizer: Any, tokens: Tokens, system: str | None) -> list[str]:
    """Return the lines that make Lesion's tokens of `prompt`: the usual call if that gives them, or else spelt out."""
    prompt = _PROMPT[tokens.chat]
    wanted = list(tokens.encode_prompt(prompt))
    if not tokens.chat and tokenizer.encode(prompt) == wanted:
        return ["ids = tokenizer.encode(prompt)"]
    messages = [{"role": "system", "content": system}] if system else []
    with suppress(Exception):  # a template can raise anything, and plain transformers may not find it
        asked = [*messages, {"role": "user", "content": prompt}]
        usual = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        if tokens.chat and usual == wanted:
            earlier = "".join(f"{json.dumps(message, ensure_ascii=False)}, " for message in messages)
            return [
                f'messages = [{earlier}{{"role": "user", "content": prompt}}]',
                "ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)",
            ]
    before, _, after = tokens.prompt(prompt).rpartition(prompt)
    text = " + ".join(
        [*map(_literal, filter(None, [before])), "prompt", *map(_literal, filter(None, [after]))]
    )
    extra = len(wanted) - len(tokenizer.encode(tokens.prompt(prompt), add_special_tokens=False))
    opening, cut = f"{wanted[:extra]} + " if extra > 0 else "", f"[{-extra}:]" if extra < 0 else ""
    return [f"text = {text}", f"ids = {opening}tokenizer.encode(text, add_special_tokens=False){cut}"]


def loading_code(info: ModelInfo, tokens: Tokens, system: str | None, folder: Path) -> str:
    """Return the code for the model in `folder`, but for its first line, which is to set `folder`.

    Left to its defaults, transformers computes in the checkpoint's 16 bits, and may sample or penalise repetition.
    """
    loader = loader_of(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)).__name__
    options = tokenizers.options_for(info.sources[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    given = "".join(f", {name}={_literal(value)}" for name, value in options.items())
    endings = sorted(tokens.endings)
    stops = f"eos_token_id={endings}, pad_token_id={endings[0]}" if endings else ""
    lines = [
        "import torch",
        f"from transformers import {loader}, AutoTokenizer, GenerationConfig",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained(folder{given})",
        f'model = {loader}.from_pretrained(folder, dtype="float32", attn_implementation="eager")',
        f"model.generation_config = GenerationConfig({stops})  # always the likeliest token",
        "",
        f"prompt = {_literal(_PROMPT[tokens.chat])}",
        *_encoding(tokenizer, tokens, system),
        "inputs = torch.tensor([ids])",
        "output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=64)",
        "print(tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def for_folder(code: str, folder: str) -> str:
    return f"folder = {_literal(folder)}\n\n{code}"
