"""The strongest units, from off to tripled."""

from lesion.ui import frame

with frame.study("Dose", "head", "neuron") as results:
    if results.finding("dose"):
        results.figure("dose")
