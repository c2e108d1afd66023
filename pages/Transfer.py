"""The same heads on other tasks, and with the other kind of counterfactual."""

from lesion.ui import frame

with frame.study("Transfer", "head") as results:
    if results.finding("transfer"):
        results.figures("transfer", "transfer_templates")
        results.folded("The five likeliest tokens, before and after", "transfer_tokens")
    if results.finding("operations", "Do the four operations use the same heads?"):
        results.figures("operation_overlap", "operations")
    if results.finding("counterfactuals", "Does the kind of counterfactual matter?"):
        results.figures("counterfactuals", "leak", "counterfactual_knockout")
