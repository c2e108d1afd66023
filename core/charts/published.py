"""Values printed in the two papers, for a labelled reference beside a user's own runs."""

import pandas as pd

from lesion.core.charts.figure import Paper

TYPO_PAPER = Paper(
    "Tsuji et al.",
    "Tsuji, Hiraoka, Cheng, Aramaki and Iwakura, “Investigating Neurons and Heads in Transformer-based LLMs for "
    "Typographical Errors”.",
)
_ADDITION = "“Interpreting the Inner Mechanisms of Large Language Models in Mathematical Addition”"
ADDITION_PAPER = Paper(f"{_ADDITION}.", f"{_ADDITION} (anonymous).")

# Tsuji et al., Tables 1 to 4 and 6: accuracy with one typo, with nothing, random neurons, typo neurons,
# random heads and typo heads ablated; then the mean and SD of the heads' Δ.
TYPOS = pd.DataFrame(
    [
        ("Gemma 2 2B", 0.86, 0.87, 0.73, 0.80, 0.75, -0.0045, 0.0038),
        ("Gemma 2 9B", 0.93, 0.96, 0.90, 0.76, 0.81, -0.0042, 0.0041),
        ("Gemma 2 27B", 0.95, 0.94, 0.91, 0.33, 0.67, -0.0032, 0.0049),
        ("Llama 3.2 1B", 0.69, 0.61, 0.46, 0.04, 0.00, -0.0040, 0.0045),
        ("Llama 3.2 3B", 0.90, 0.89, 0.79, 0.10, 0.17, -0.0039, 0.0040),
        ("Llama 3.1 8B", 0.94, 0.93, 0.80, 0.08, 0.09, -0.0049, 0.0044),
        ("Qwen 2.5 3B", 0.92, 0.91, 0.71, 0.88, 0.41, -0.0043, 0.0046),
        ("Qwen 2.5 7B", 0.92, 0.92, 0.80, 0.53, 0.37, -0.0053, 0.0056),
        ("Qwen 2.5 14B", 0.95, 0.94, 0.82, 0.09, 0.12, -0.0047, 0.0052),
        ("Qwen 2.5 32B", 0.96, 0.96, 0.85, 0.16, 0.15, -0.0050, 0.0057),
    ],
    columns=[
        "model",
        "nothing ablated",
        "random neurons",
        "typo neurons",
        "random heads",
        "typo heads",
        "mean Δ of heads",
        "SD of Δ of heads",
    ],
)

# The addition paper's Section 4.1 and Figure 6b, for LLaMA2-7B, which has 32 layers.
ADDITION_MODEL, ADDITION_LAYERS = "LLaMA2-7B", 32
ADDITION_HEADS = pd.DataFrame({"layer": [13, 12], "head": [11, 22], "effect": [-0.121, -0.096]})
ADDITION_KNOCKOUT = pd.DataFrame({"order": ["effect", "keep"], "k": 10, "accuracy": [1 - 0.698, 1 - 0.063]})
