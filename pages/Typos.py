"""Δ of neurons and heads."""

from lesion.ui import frame
from lesion.ui.panels import examples

with frame.study("Typos", "head", "neuron") as results:
    if results.finding("set"):
        results.figure("named_set")
    if results.finding("deltas"):
        results.figures("heads", "strongest_neurons", "strongest_heads")
        results.figures("neuron_layers", "neuron_bands", "delta_distribution")
        examples.tokenisations(results)
        results.folded("Where the strongest typo head looks", "attention")
