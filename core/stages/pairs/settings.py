"""The settings of any task whose samples are pairs."""

from typing import Any, Literal

from lesion.core.methods.metrics import METRICS, Scale
from lesion.core.stages.options import setting
from lesion.core.stages.settings import Settings, count_setting, share_setting


def metric_setting(default: str, help: str) -> Any:
    return setting(default, "Metric", help, choices=tuple(METRICS))


def mean_setting(default: str) -> Any:
    return setting(
        default,
        "Take means over",
        "Which prompts an ablated unit's mean comes from. If all counterfactuals are of one class, their mean alone "
        "writes that class in.",
    )


class PatchSettings(Settings):
    """What arithmetic and the user's own pairs have in common."""

    found_at = "last"

    metric: str = metric_setting("logit", "What every patch is measured by.")
    effect_scale: Scale | None = setting(
        None,
        "Effects as a share of",
        "The gap between prompt and counterfactual, the metric's unpatched mean, or nothing (raw). By default the "
        "gap for logit-diff and prob-diff, the mean for logit, and otherwise raw.",
    )
    mean_over: Literal["both", "counterfactuals"] = mean_setting("counterfactuals")
    neurons_at: str | None = setting(
        None,
        "Rank neurons at",
        "A named position, such as a template's slot, at which neurons are ranked by their total effect. By default "
        "they are ranked by their direct effect at the last position.",
    )
    top: int = count_setting(10, "Key heads", "How many of the strongest heads are knocked out.")
    keep_share: int | float = share_setting(
        0.9, "Accuracy to keep", "The share that the smallest set of heads must keep."
    )
    estimate: bool = setting(
        False,
        "Estimate weak heads (faster)",
        "Rank all heads by a gradient, and patch only the strongest 32.",
    )
    reverse: bool = setting(
        False, "Patch in reverse", "Patch the prompt's values into the counterfactual run."
    )
    receivers: int = count_setting(1, "Heads to trace", "How many key heads have their inputs traced.")
    receiver_samples: int = count_setting(
        4,
        "Pairs to trace",
        "How many pairs are used to trace paths into heads, and to patch by layer and token.",
    )
    receiver_exact: int | None = count_setting(
        12,
        "Paths to measure exactly",
        "How many of the paths into a traced head are patched. The rest are estimated. Leave it empty to patch all.",
    )
    total_samples: int = count_setting(
        64, "Pairs for total effects", "The most pairs that total effects are measured on."
    )
    edge_samples: int = count_setting(
        50, "Pairs for a circuit", "The most pairs that find a circuit, and the most that test it."
    )
    edge_steps: int = count_setting(
        400, "Steps of the circuit search", "How long the order of edges is learned."
    )
    edge_seeds: int = count_setting(
        2,
        "Repeats of the circuit search",
        "How many times the search is made, each with its own seed, to see how far they agree.",
        high=10,
    )
    drop_unequal: bool = setting(
        False, "Leave out unequal pairs", "Let the edges stage leave out pairs whose token counts differ."
    )
    #: A circuit from another tool, packed as a text, for the `graph` stage to measure.
    graph: str = ""
    #: That circuit's file, without its folder. It is only shown.
    graph_file: str = ""

    @property
    def averaged_inputs(self) -> tuple[str, ...]:
        return ("prompt", "counterfactual") if self.mean_over == "both" else ("counterfactual",)

    @property
    def metric_name(self) -> str:
        return self.metric


#: What the two larger presets change.
STANDARD = {"draws": 5, "receivers": 2, "receiver_samples": 16, "receiver_exact": 16}
PAPER = {"draws": 20, "receivers": 2, "receiver_samples": 500, "receiver_exact": None}
