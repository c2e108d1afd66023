"""Runs side by side."""

from lesion.ui import frame
from lesion.ui.panels import comparing

with frame.page("Compare"):
    runs = comparing.chosen_runs()
    typos = {name: run for name, run in runs.items() if run.study == "typos"}
    patching = {name: run for name, run in runs.items() if run.study != "typos"}
    if patching:
        comparing.patching(patching)
    if typos:
        comparing.typos(typos)
    comparing.shared_heads(typos, patching)
    comparing.paired(runs)
