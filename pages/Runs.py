"""Stored runs and saved sets."""

from lesion.ui import frame, library

with frame.page("Runs"):
    library.runs()
    library.importer()
    library.saved_sets()
    library.storage()
