"""Path patching from every head."""

from lesion.ui import frame
from lesion.ui.panels import examples

with frame.study("Heads", "head") as results:
    if results.finding("set"):
        results.figure("named_set")
    if results.finding("patch"):
        results.figures("heads", "strongest_heads", "heads_by_template")
        if results.study == "pairs" and results.finding("total", "Which units act through other heads?"):
            results.figure("strongest_totals")
        examples.tokenisations(results)
        results.folded("What it says after a prompt, and after its counterfactual", "predictions")
        results.folded("How the intact model does on each template", "templates")
