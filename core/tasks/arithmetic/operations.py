"""The `operations` stage: the head maps of the four operations, side by side."""

import pandas as pd

from lesion.core.data.papers import arithmetic
from lesion.core.errors import Unavailable
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.pairs.ranking import patch_units, sweep_cost, unit_effects
from lesion.core.stages.sentences import counted, paragraphs
from lesion.core.stages.stage import NARROW_INTERVALS, Stage, Table
from lesion.core.stages.tables import labelled
from lesion.core.tasks.arithmetic.build import SUMMARY, ArithmeticStudy, screen, screening_summary
from lesion.core.tasks.arithmetic.overlaps import OVERLAPS, overlaps
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings


def operations(study: ArithmeticStudy) -> Tables:
    """Appendix B. Counterfactuals here always change the operands."""
    found, screening = {}, []
    for operation in arithmetic.OPERATIONS:
        templates = arithmetic.operation_templates(operation)
        screened = screen(study, f"Screening {operation}", templates, study.settings.side_samples, "operands")
        if screened.tried:
            summary = screening_summary(study, pd.DataFrame(screened.tried))
            screening.append({"operation": operation, **summary, "kept": len(screened.samples)})
        if len(screened.samples) < 2:
            study.notes.append(
                f"The model answers too few {operation} prompts for a map. Try a stronger one."
            )
            continue
        patched = patch_units(
            study, f"Patching {operation}", screened.samples, "head", study.settings.estimate
        )
        found[operation] = (screened.samples, patched)
    if len(found) < 2:
        raise Unavailable(
            "The model can do fewer than two of the four operations, so there is nothing to compare."
        )
    maps = {
        operation: unit_effects(study, samples, "head", patched)
        for operation, (samples, patched) in found.items()
    }
    return {
        "operation_heads": labelled("operation", maps),
        "operation_overlap": overlaps(study, found),
        "operation_screening": pd.DataFrame(screening),
    }


def _finding(tables: Tables, settings: ArithmeticSettings) -> str:
    table = tables["operation_overlap"]
    shared = (table["overlap"] * table["units"]).round().astype(int)
    each = [
        f"{one} and {other} share {n}"
        for one, other, n in zip(table["first"], table["second"], shared, strict=True)
    ]
    span = f"{shared.min()}" if shared.min() == shared.max() else f"{shared.min()} to {shared.max()}"
    return paragraphs(
        f"Any two operations have {span} of their top {table['units'].iloc[0]} heads in common.",
        f"{'; '.join(each).capitalize()}. Each operation's heads were found on at least "
        f"{counted(table['n'].min(), 'pair')}.",
    )


def _methods(tables: Tables, settings: ArithmeticSettings) -> str:
    counts = tables["operation_heads"].groupby("operation", sort=False)["n"].first()
    sizes = ", ".join(f"{name} on {counted(n, 'pair')}" for name, n in counts.items())
    return f"Heads were patched for each operation that the model can do, with other operands: {sizes}."


_OPERATION = {"operation": "`addition`, `subtraction`, `multiplication` or `division`"}
OPERATIONS = Stage(
    name="operations",
    question="Do the four operations use the same heads?",
    compute=operations,
    tables={
        "operation_heads": Table("Each head's effect in each operation", _OPERATION | c.HEAD | c.ESTIMATED),
        "operation_overlap": Table("How far two operations' key heads agree", OVERLAPS),
        "operation_screening": Table(
            "How well the model does each", _OPERATION | SUMMARY | {"kept": "Samples kept"}
        ),
    },
    cost=lambda settings, sizes: 4 * settings.side_samples * sweep_cost(settings, sizes),
    finding=_finding,
    methods=_methods,
    changes=(NARROW_INTERVALS,),
)
