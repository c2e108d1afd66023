"""The library. The names in `__all__` are its public interface; everything else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lesion.core.charts.catalogue import figures
    from lesion.core.errors import LesionError
    from lesion.core.interface.notebook import show_app
    from lesion.core.interface.prompts import (
        activations,
        ask,
        describe_unit,
        generate,
        load_model,
        patch_heads,
    )
    from lesion.core.interface.saving import save_model
    from lesion.core.interface.studies import (
        diff_runs,
        explain,
        export_run,
        find_direction,
        open_run,
        rerun,
        run_arithmetic,
        run_pairs,
        run_prompts,
        run_replies,
        run_task,
        run_typos,
    )
    from lesion.core.runs.run import Run

__all__ = [
    "LesionError",
    "Run",
    "activations",
    "ask",
    "describe_unit",
    "diff_runs",
    "explain",
    "export_run",
    "figures",
    "find_direction",
    "generate",
    "load_model",
    "open_run",
    "patch_heads",
    "rerun",
    "run_arithmetic",
    "run_pairs",
    "run_prompts",
    "run_replies",
    "run_task",
    "run_typos",
    "save_model",
    "show_app",
]
_HOMES = {
    "LesionError": "errors",
    "Run": "runs.run",
    "figures": "charts.catalogue",
    "save_model": "interface.saving",
    "show_app": "interface.notebook",
}
_HOMES |= dict.fromkeys(
    ("activations", "ask", "describe_unit", "generate", "load_model", "patch_heads"), "interface.prompts"
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the app's first page and `lesion --help` do not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'interface.studies')}"), name)
