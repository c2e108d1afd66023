"""The settings of the arithmetic study."""

from typing import Any, ClassVar, Literal

from lesion.core.stages.options import setting
from lesion.core.stages.pairs.settings import PAPER, STANDARD, PatchSettings
from lesion.core.stages.settings import SAMPLES_SETTING, count_setting


class ArithmeticSettings(PatchSettings):
    study = "arithmetic"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "standard": STANDARD | {"samples": 256, "side_samples": 36},
        "paper": PAPER | {"samples": 100_000, "side_samples": 500, "counterfactual": "words"},
    }

    counterfactual: Literal["operands", "words"] = setting(
        "operands", "Counterfactual", "Other numbers, or (the paper's) other words."
    )
    samples: int = SAMPLES_SETTING
    group: Literal["prompt", "template", "operands"] = setting(
        "prompt",
        "Samples that belong together",
        "Samples that share this are held out together, and count as one in an interval.",
    )
    keep_leaks: bool = setting(
        False,
        "Keep weak counterfactuals",
        "Keep counterfactuals after which the model still gives the original answer.",
    )
    side_samples: int = count_setting(
        8,
        "Samples for each other kind of sum",
        "How many are used for each new wording, each operation and each kind of sentence.",
        low=2,
    )
