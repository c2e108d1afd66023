"""Whether what was found holds on other prompts."""

from lesion.ui import frame
from lesion.ui.panels import library, sections

with frame.study("Transfer") as results:
    sections.draw(results)
    library.saved_sets()
