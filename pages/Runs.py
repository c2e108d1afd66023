"""Stored runs and saved sets."""

from lesion.ui import frame
from lesion.ui.panels import library

with frame.page("Runs"):
    library.runs()
    library.importer()
    library.saved_sets()
    library.storage()
