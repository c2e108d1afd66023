"""The modules that hold routines, imported on first use so that declaring a stage does not import torch.

A routine is a function of a model, some items and plain arguments that returns arrays. A stage names one as
`routines.ablation.answer`, which the type checker follows.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lesion.core.methods import (
        ablation,
        attribution,
        behaviour,
        changed_metric,
        circuits,
        deltas,
        explaining,
        habits,
        patching,
        pruning,
        receivers,
        screening,
        search,
        states,
        total,
    )

    __all__ = [
        "ablation",
        "attribution",
        "behaviour",
        "changed_metric",
        "circuits",
        "deltas",
        "explaining",
        "habits",
        "patching",
        "pruning",
        "receivers",
        "screening",
        "search",
        "states",
        "total",
    ]
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        return import_module(f"{__package__}.{name}")
