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
        "Hold out and resample by",
        "What is kept whole: samples of one template are not independent.",
    )
    keep_leaks: bool = setting(
        False, "Keep leaks", "Keep counterfactuals on which the model still gives the answer."
    )
    side_samples: int = count_setting(
        8, "Samples of side stages", "For each transfer template, operation and kind of sentence.", low=2
    )
