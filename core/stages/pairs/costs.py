"""What the steps of pair studies cost, in tokens through the whole model."""

from lesion.core.methods.replacing import where_of
from lesion.core.stages.settings import PatchSettings
from lesion.core.stages.stage import Sizes


def sweep_cost(settings: PatchSettings, sizes: Sizes) -> float:
    """Patching every head on one pair. A sender runs the MLPs, three quarters of a layer, in half of the layers."""
    return 3 * sizes.length + (12 if settings.estimate else 0.38 * sizes.heads)


def condition_cost(settings: PatchSettings, sizes: Sizes, named: bool = False) -> float:
    """One knockout on one prompt. At every position it resumes, on average, at the middle layer."""
    return 1 if where_of(settings.as_json(), named) == "last" else 0.6 * sizes.length
