"""Write a checkpoint with a published model's configuration and random weights, a layer at a time.

It has the outliers of real models: large biases on the first layer's q and k, where the family has biases, and two
huge activations at the first token. A few neurons of the last layer give fixed answers, so that a study finds samples
that the model gets right. The tokenizer is a small one of our own.
"""

import argparse
import json
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_QWEN = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": False,
}
#: The settings in each model's published config.json that decide what it computes.
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen2.5-7B": _QWEN,
    "gemma-2-2b": {
        "model_type": "gemma2",
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
    "Llama-3.2-1B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": True,
    },
    # No published model: Qwen's settings at a size that a processor runs in seconds.
    "small": _QWEN
    | {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
}
#: After each of these tokens the model says the next. A sum's prompt ends in a space, so it answers every sum with 9.
ANSWERS = {" ": "9", ":": " word", "=": " means", " word": ".", " means": "."}
_EMBEDDING = 0.02  # the standard deviation of the embedding and the unembedding
_WRITE = 0.25  # what a sublayer adds to the stream, as a share of an embedding
_BIAS = 300  # on four of the slowest rotations' pairs, which makes q · k about 7e5
_HUGE, _HUGE_COLUMNS = 2000, [7, 101]  # the first token's activations, as a multiple of an embedding's


def tiny() -> Any:
    """Return the module in which the tests build their tokenizers and models."""
    return import_module("lesion.tests.tiny")


class _Weights:
    def __init__(self, config: Any, device: str) -> None:
        self.config, self.generator = config, torch.Generator(device).manual_seed(0)
        with torch.device("meta"):
            self.skeleton = AutoModelForCausalLM.from_config(config)
        self.gemma = config.model_type == "gemma2"
        #: The standard deviation of an embedding as it enters the stream.
        self.stream = _EMBEDDING * config.hidden_size**0.5 if self.gemma else _EMBEDDING
        self.embedding = self.random((config.vocab_size, config.hidden_size), _EMBEDDING)
        tied = config.tie_word_embeddings
        self.unembedding = self.embedding if tied else self.random(self.embedding.shape, _EMBEDDING)

    def random(self, shape: tuple[int, ...], deviation: float) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.generator.device)
        return values.mul_(deviation).to("cpu", torch.bfloat16)

    def gain(self, value: float) -> float:
        """Return the weight with which a norm multiplies by `value`."""
        return value - 1 if self.gemma else value

    def plain_layer(self, number: int) -> dict[str, Tensor]:
        weights = {}
        for name, weight in self.skeleton.model.layers[number].named_parameters():
            if "norm" in name:
                after = self.gemma and name.startswith("post_")
                weights[name] = torch.full(weight.shape, self.gain(_WRITE * self.stream if after else 1.0))
            elif name.endswith("bias"):
                weights[name] = self.random(weight.shape, 0.1)
            else:
                writes = not self.gemma and ("o_proj" in name or "down_proj" in name)
                scale = 2 * _WRITE * self.stream if writes else 1
                weights[name] = self.random(weight.shape, scale / weight.shape[1] ** 0.5)
        return weights

    def plant(self, weights: dict[str, Tensor], neuron: int, token: int, write: Tensor) -> None:
        """Make a neuron fire on one token. It adds `write` if the stream holds nothing but that token."""
        own = self.embedding[token].float()
        for name in ("mlp.gate_proj.weight", "mlp.up_proj.weight"):
            weights[name][neuron] = own / own.norm()
        weights["mlp.down_proj.weight"][:, neuron] = write / self.config.hidden_size

    def layer(self, number: int, answers: dict[int, int]) -> dict[str, Tensor]:
        weights, after = self.plain_layer(number), "post_feedforward_layernorm.weight"
        if number == 0 and "self_attn.q_proj.bias" in weights:
            width = self.config.hidden_size // self.config.num_attention_heads
            for name in ("self_attn.q_proj", "self_attn.k_proj"):
                weights[f"{name}.bias"].view(-1, 2, width // 2)[..., -4:] = _BIAS
                # Or the bias times those weights would give one token all the attention, and hide the rounding.
                weights[f"{name}.weight"].unflatten(0, (-1, 2, width // 2))[:, :, -4:] /= _BIAS
        if number == 1:
            write = torch.zeros(self.config.hidden_size)
            write[_HUGE_COLUMNS] = _HUGE * self.stream
            weights["mlp.down_proj.weight"][_HUGE_COLUMNS] = 0
            self.plant(weights, 0, self.config.bos_token_id, write)
            if self.gemma:  # whose norm would take the size away again
                weights[after][_HUGE_COLUMNS] = _HUGE * self.stream * (2 / self.config.hidden_size) ** 0.5
        if number == self.config.num_hidden_layers - 1:
            for neuron, (token, answer) in enumerate(answers.items()):
                self.plant(
                    weights, neuron, token, 16 * self.stream / _EMBEDDING * self.unembedding[answer].float()
                )
            if self.gemma:
                weights[after].fill_(self.gain(6 * self.stream))
        return {f"model.layers.{number}.{name}": weight.bfloat16() for name, weight in weights.items()}

    def files(self, answers: dict[int, int]) -> Iterator[dict[str, Tensor]]:
        norm = torch.full([self.config.hidden_size], self.gain(1.0), dtype=torch.bfloat16)
        yield {"model.embed_tokens.weight": self.embedding, "model.norm.weight": norm}
        for number in range(self.config.num_hidden_layers):
            yield self.layer(number, answers)
        if not self.config.tie_word_embeddings:
            yield {"lm_head.weight": self.unembedding}


def write(shape: str, folder: Path, device: str = "cpu") -> Path:
    """Write the checkpoint in bfloat16, unless the folder has it. `device` draws the random numbers."""
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        return folder
    config = AutoConfig.for_model(
        **SHAPES[shape], bos_token_id=0, eos_token_id=0, pad_token_id=None, dtype="bfloat16"
    )
    config.save_pretrained(folder)
    backend, mark = tiny().byte_level(bos=True), "<|endoftext|>"
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=mark, eos_token=mark).save_pretrained(folder)

    def token(text: str) -> int:
        (only,) = backend.encode(text, add_special_tokens=False).ids
        return int(only)

    answers, places = {token(last): token(answer) for last, answer in ANSWERS.items()}, dict[str, str]()
    for number, weights in enumerate(_Weights(config, device).files(answers)):
        save_file(weights, folder / (name := f"model-{number:05}.safetensors"), {"format": "pt"})
        places |= dict.fromkeys(weights, name)
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write(arguments.shape, arguments.folder)


if __name__ == "__main__":
    main()
