"""A methods paragraph, written from a run's settings and from the stages that it has."""

from typing import Any

from lesion.core.requests.matching import outdated
from lesion.core.runs.run import Run
from lesion.core.stages.stage import NARROW_INTERVALS
from lesion.core.tasks.registry import TASKS, methods_sentences

_INTERVALS = (
    "Unless said otherwise, intervals are at 95%: Wilson's for accuracies, and for means and effects a t interval "
    "corrected for skew, over independent samples. That of a random control also allows for its draws."
)
_OLD_INTERVALS = (
    "Intervals are at 95%: Wilson's for accuracies, and a paired bootstrap of 2,000 resamples for effects."
)
_TESTS = (
    "A set's p is (1 + the random sets that did at least as much) / (1 + all of them), on the same samples."
)


def _opening(record: dict[str, Any]) -> list[str]:
    """Whether prompts began with BOS, if the record says."""
    began = record.get("began_with_bos", None if record["settings"].get("bos", True) else False)
    if began is None:
        return []
    return ["Each prompt began with a BOS token." if began else "No BOS token was put before a prompt."]


def methods_paragraph(run: Run) -> str:
    record = run.record
    model, intervals = record["model"], _OLD_INTERVALS if NARROW_INTERVALS in outdated(run) else _INTERVALS
    return " ".join(
        [
            f"We studied {model['name']} (revision {model['revision'][:10]}) in {model['precision']}, with Lesion "
            f"{record['versions']['lesion']} and seed {record['settings']['seed']}.",
            *_opening(record),
            *methods_sentences(run),
            *([intervals] if TASKS[run.study].tests_sets else []),
            *([_TESTS] if any(name.endswith("_tests") for name in run) else []),
        ]
    )
