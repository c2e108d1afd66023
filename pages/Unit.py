"""What one head, neuron or MLP does."""

from lesion.ui import frame
from lesion.ui.panels import details, examples, sections

with frame.study("Unit", also=("patch", "deltas", "layers", "growth")) as results:
    details.chooser(results)
    examples.first(results)
    sections.draw(results, first=False)
