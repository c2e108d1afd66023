"""MLPs, neurons, and the paths into the key heads."""

from lesion.ui import frame

with frame.study("Circuit", "head", "neuron") as results:
    if results.finding("neurons"):
        results.figures(
            "circuit", "mlps", "strongest_neurons", "neuron_knockout", "neuron_tests", "neuron_grid"
        )
    if results.finding("receivers", "Which heads feed the key heads?"):
        results.figure("receivers")
    if results.finding("positions", "Where does the difference travel?"):
        results.figures("position_spans", "positions")
