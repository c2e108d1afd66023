"""The model to suggest in the place of one that Lesion cannot use."""

import re
from pathlib import PurePath

from lesion.core.model.sizes import LISTED
from lesion.core.model.spec import DEFAULT_MODEL, GB

#: For a pattern of refused model types: a model that Lesion can use, and what the two have in common.
_NEAREST = {
    "gemma3n|gemma4": ("google/gemma-4-E4B-it", "of the same line"),
    "gemma|paligemma|recurrent_gemma": ("google/gemma-3-4b-it", "of the same line"),
    "llama4|mllama|llava": ("meta-llama/Llama-3.1-8B-Instruct", "of the same line"),
    "opt$": ("facebook/opt-125m", "of the same line, as are the larger ones"),
    "qwen": ("Qwen/Qwen3-4B", "of the same line"),
    "phi": ("microsoft/Phi-4-mini-instruct", "of the same line"),
    "granite": ("ibm-granite/granite-3.3-2b-instruct", "of the same line"),
    "deepseek|kimi": ("deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", "which is distilled from such a model"),
    "chatglm|glm": ("zai-org/GLM-4-9B-0414", "of the same line"),
    "lfm|.*mamba|jamba|zamba|bamba|falcon_h|nemotron_h|rwkv|xlstm|minimax": (
        "LiquidAI/LFM2-350M",
        "in which most layers have no attention either",
    ),
    "starcoder|gpt_bigcode|codegen": ("Qwen/Qwen2.5-Coder-1.5B", "which is trained on code too"),
    "bloom|xglm": ("Qwen/Qwen2.5-1.5B", "which knows many languages too"),
    ".*bert|.*t5|bart|electra|xlnet|openai-gpt": ("openai-community/gpt2", "a decoder of the same years"),
    "falcon|mpt|stablelm|persimmon": ("EleutherAI/pythia-1.4b", "an open decoder of the same years"),
}


def of_type(model_type: str | None) -> str:
    """Return a sentence that names the nearest model to one of this type."""
    for pattern, (name, reason) in _NEAREST.items():
        if re.match(pattern, str(model_type)):
            return f"The nearest model that Lesion can use is {name}, {reason}."
    return f"Choose a model of a family that Lesion knows, such as Llama, Qwen or Gemma, or {DEFAULT_MODEL}."


def that_fits(name: str, room: float) -> str:
    """Return a sentence that names the largest listed model that fits, of the same line if one does; or ""."""
    line = PurePath(name).name.lower().partition("-")[0]

    def nearness(other: str) -> tuple[bool, bool, float]:
        own = PurePath(other).name.lower().partition("-")[0]
        return own == line, own[:4] == line[:4], LISTED[other].parameters

    best = max(
        (other for other in LISTED if LISTED[other].memory("8bit") <= room), key=nearness, default=None
    )
    if best is None:
        return ""
    return f"{best} would fit in 8bit ({LISTED[best].memory('8bit') / GB:.1f} GB)."
