"""Stored runs, alone and side by side."""

from lesion.ui import frame
from lesion.ui.panels import comparing, library

with frame.page("Runs"):
    library.runs()
    comparing.draw()
    library.importer()
    library.storage()
