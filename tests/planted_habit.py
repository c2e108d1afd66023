"""A GPT-2 whose weights are written by hand, so that the cause of its habit is known.

It counts through a list of words. After "five", each of three neurons is enough to make it say " sorry". A fourth
neuron pushes " sorry" more than any of them, but the model needs it at every other token. The rest do little.
"""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

NUMBERS = [
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
]
OTHERS = ["sorry", "pardon", "again", "end", "junk"]
WORDS = NUMBERS + OTHERS
CAUSES, NEEDED = ("n0.7", "n1.5", "n1.40"), "n1.20"
_HIDDEN, _SIZE = 64, 100.0
#: Each feature is two columns of opposite signs. A word's is its place in `WORDS`.
_BALLAST, _PUSH, _SHARP, _IDLE = len(WORDS), len(WORDS) + 1, len(WORDS) + 2, len(WORDS) + 3
PROMPTS = [f"{letter} {start}" for letter in "abcdefghijkl" for start in NUMBERS[:3]]


def tokenizer():
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    pieces = [*(f"Ġ{word}" for word in WORDS), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    made.model = models.BPE({piece: n for n, piece in enumerate(pieces)}, [], ignore_merges=True)
    return made


def _feature(number):
    vector = torch.zeros(_HIDDEN)
    vector[2 * number], vector[2 * number + 1] = 1, -1
    return vector


@torch.no_grad()
def net(instead="six"):
    """`instead` is what follows "five" without the habit: " again" loops, and " end" ends the reply."""
    sizes = {"n_embd": _HIDDEN, "n_head": 4, "n_layer": 2, "n_inner": 256, "n_positions": 256}
    ends = {"bos_token_id": 0, "eos_token_id": WORDS.index("end"), "tie_word_embeddings": False}
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(
            "gpt2", vocab_size=tokenizer().get_vocab_size(), activation_function="relu", **sizes, **ends
        )
    )
    body, read = (
        made.transformer,
        _SIZE * (2 / _HIDDEN) ** 0.5 / 2,
    )  # undoes the norm, which divides by the ballast
    body.wte.weight[:, : 2 * _IDLE], made.lm_head.weight[:, : 2 * _IDLE] = 0, 0
    body.wpe.weight[:] = _SIZE * _feature(_BALLAST)
    for block in body.h:
        for output in (block.attn.c_proj, block.mlp.c_proj):
            output.weight[:, : 2 * _IDLE] = 0
    after = dict(zip(NUMBERS, [*NUMBERS[1:], "end"], strict=True))
    after |= {"five": instead, "sorry": "six", "pardon": "six", "again": "again"}
    for word, following in after.items():
        body.wte.weight[WORDS.index(word)] += _feature(WORDS.index(word))
        made.lm_head.weight[WORDS.index(following)] += 12 * read * _feature(WORDS.index(word))
    made.lm_head.weight[WORDS.index("sorry")] += read * _feature(_PUSH)
    made.lm_head.weight[len(WORDS) :] += read * torch.randn(256, 1) * _feature(_SHARP)

    def plant(name, reads, writes):
        layer, number = map(int, name[1:].split("."))
        mlp = body.h[layer].mlp
        mlp.c_fc.weight[:, number], mlp.c_proj.weight[number] = read * reads, writes

    for name in CAUSES:
        plant(name, _feature(WORDS.index("five")), 14 * _feature(_PUSH))
    plant(NEEDED, _feature(_BALLAST) / _SIZE, 20 * _feature(_PUSH) + _feature(_SHARP))
    # With that neuron on, " sorry" is back at the level of any other token.
    made.lm_head.weight[WORDS.index("sorry")] -= 20 * read * _feature(_BALLAST) / _SIZE
    return made.eval()
