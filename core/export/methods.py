"""A methods paragraph, written from a run's settings and from the stages that it has."""

from lesion.core.runs.run import Run
from lesion.core.studies.registry import methods_sentences


def methods_paragraph(run: Run) -> str:
    record = run.record
    model = record["model"]
    return " ".join(
        [
            f"We studied {model['name']} (revision {model['revision'][:10]}) in {model['precision']}, with Lesion "
            f"{record['versions']['lesion']} and seed {record['settings']['seed']}.",
            *methods_sentences(run),
            "Intervals are at 95%: Wilson's for accuracies, and a paired bootstrap of 2,000 resamples for effects.",
        ]
    )
